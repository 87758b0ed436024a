"""Advisory locks on local storage: writers' mutual exclusion, and readers' leases on a version."""

import enum
import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


class LockState(enum.Enum):
    """The result of an attempt to lock a path."""

    ACQUIRED = enum.auto()
    CONTENDED = enum.auto()
    MISSING = enum.auto()
    UNSUPPORTED = enum.auto()  # the file system has no locks, or the path is unreadable


@contextmanager
def lock_path(path: str | os.PathLike[str], shared: bool = False, blocking: bool = True) -> Iterator[LockState]:
    """Hold an `flock` for the block, if it can be acquired.

    Args:
        path: A local file or directory.
        shared: Whether the lock is shared, as opposed to exclusive.
        blocking: Whether to wait for a conflicting lock to be released.

    Yields:
        The result of the attempt. The block runs whatever it is.
    """
    with ExitStack() as stack:
        try:
            descriptor = _open_for_lock(path, shared)
            stack.callback(os.close, descriptor)
            operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            if not blocking:
                operation |= fcntl.LOCK_NB
            fcntl.flock(descriptor, operation)
            state = LockState.ACQUIRED
        except BlockingIOError:
            state = LockState.CONTENDED
        except FileNotFoundError:
            state = LockState.MISSING
        except OSError:
            state = LockState.UNSUPPORTED
        yield state


def _open_for_lock(path: str | os.PathLike[str], shared: bool) -> int:
    if not shared:
        with suppress(OSError):  # NFS grants an exclusive lock only on a file that is open for writing
            return os.open(path, os.O_RDWR)
    return os.open(path, os.O_RDONLY)


class Lease:
    """A shared lock on the file `path`, held until `release()`, garbage collection or the process's exit."""

    def __init__(self, path: str) -> None:
        stack = ExitStack()
        stack.enter_context(lock_path(path, shared=True))
        self.release = weakref.finalize(self, stack.close)
