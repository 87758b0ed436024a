"""The owner, group, mode and POSIX ACLs of local outputs, which an overwrite preserves."""

import errno
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

MAX_CHECKED_ENTRIES = 10_000  # of each input, when a new output's mode is chosen
_ACL_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default", "system.nfs4_acl")
_GENERATED_ID = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def is_writable(directory: Path) -> bool:
    """Return whether this process may create and delete entries in `directory`."""
    return os.access(directory, os.W_OK | os.X_OK, effective_ids=os.access in os.supports_effective_ids)


def can_create_sibling(directory: Path) -> bool:
    """Return whether a sibling of `directory` can have the same mount, owner and group. True if it is missing."""
    if not directory.is_dir():
        return True
    status = directory.stat()
    is_owner = status.st_uid == os.geteuid() and status.st_gid in (os.getegid(), *os.getgroups())
    return (is_owner or os.geteuid() == 0) and is_writable(directory.parent) and not _is_mount_point(directory)


def _is_mount_point(directory: Path) -> bool:
    # is_mount compares devices, so it misses a bind mount within one file system.
    return directory.is_mount() or any(mount.mountpoint == str(directory) for mount in psutil.disk_partitions(all=True))


def copy_permissions(source: Path, target: Path) -> bool:
    """Give `target` the owner, group, ACLs and mode of `source`.

    Returns:
        Whether all were copied. If the group or an ACL was not, `target` grants its group class nothing.
    """
    status = source.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(target, owner, group)
    target_status = target.stat()
    has_same_group_class = _copy_acls(source, target) and target_status.st_gid == status.st_gid
    mode = stat.S_IMODE(status.st_mode)
    with suppress(OSError):  # some mounts have one fixed mode, and reject chmod
        target.chmod(mode if has_same_group_class else mode & ~stat.S_IRWXG)
    return has_same_group_class and (target_status.st_uid, target.stat().st_mode) == (status.st_uid, status.st_mode)


def _copy_acls(source: Path, target: Path) -> bool:
    if not hasattr(os, "listxattr"):  # Linux only
        return True
    try:
        source_names = os.listxattr(source)
        target_names = os.listxattr(target)
        for name in _ACL_ATTRIBUTES:
            if name in source_names:
                os.setxattr(target, name, os.getxattr(source, name))
            elif name in target_names:  # inherited from the parent's default ACL
                os.removexattr(target, name)
    except OSError as error:
        return error.errno in (errno.ENOTSUP, errno.ENOSYS)
    return True


def create_directory_like(output_path: Path, directory: Path) -> None:
    """Create `directory` with no more access than `output_path`, a file or directory, grants if it exists."""
    if not output_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        return
    directory.mkdir(mode=stat.S_IRWXU, exist_ok=True)
    copy_permissions(output_path, directory)
    mode = stat.S_IMODE(directory.stat().st_mode) | stat.S_IRWXU
    if output_path.is_file():
        mode |= (mode & 0o044) >> 2  # whoever may read the file may traverse the directory
    with suppress(OSError):
        directory.chmod(mode)


def restrict_to_input_readers(directory: Path, input_paths: Iterable[Path]) -> None:
    """Remove from the new `directory` the group or other access that any of `input_paths` lacks.

    An output contains its inputs' data. An input, which may be a glob, lacks access if it or a file below it is
    unreadable, or if it is in a private directory that `directory` is not in.
    """
    apply_restrictions(directory, find_restrictions(input_paths))


def find_restrictions(input_paths: Iterable[Path]) -> dict[Path, int]:
    """Return the group and other mode bits that `input_paths`, their parents and the files below them deny, by path."""
    paths: set[Path] = set()
    for input_path in map(Path.resolve, input_paths):
        paths.update(input_path.parents, islice(_iter_input_entries(input_path), MAX_CHECKED_ENTRIES))
    return {path: denied_bits for path in paths if (denied_bits := _get_denied_bits(path))}


def apply_restrictions(directory: Path, restrictions: Mapping[Path, int]) -> None:
    """Remove the mode bits in `restrictions` from `directory`, except those that a parent of it still denies."""
    mode = stat.S_IMODE(directory.stat().st_mode)
    parents = set(directory.resolve().parents)
    for path, denied_bits in restrictions.items():
        if path not in parents or _get_denied_bits(path) != denied_bits:
            mode &= ~denied_bits
    with suppress(OSError):
        directory.chmod(mode)


def _get_denied_bits(path: Path) -> int:
    try:
        mode = path.stat().st_mode
    except OSError:
        return 0
    is_directory = stat.S_ISDIR(mode)
    if mode & (stat.S_IXOTH if is_directory else stat.S_IROTH):
        return 0
    if mode & (stat.S_IXGRP if is_directory else stat.S_IRGRP):
        return stat.S_IRWXO
    return stat.S_IRWXO | stat.S_IRWXG


def _iter_input_entries(input_path: Path) -> Iterator[Path]:
    # Path.glob would raise on patterns that Hadoop accepts, such as "a**".
    for match in [input_path] if input_path.exists() else map(Path, glob.iglob(str(input_path))):  # noqa: PTH207
        yield match
        yield from match.rglob("[!._]*")


def copy_nested_permissions(old_root: Path, new_root: Path) -> None:
    """Copy permissions from the entries below `old_root` to those below `new_root`, ignoring generated ids in names."""
    old_paths = {str(path.relative_to(old_root)): path for path in old_root.rglob("*") if not path.is_symlink()}
    by_pattern = {_GENERATED_ID.sub("*", name): path for name, path in old_paths.items()}
    for target in list(new_root.rglob("*")):
        name = str(target.relative_to(new_root))
        source = old_paths.get(name) or by_pattern.get(_GENERATED_ID.sub("*", name))
        with suppress(FileNotFoundError):
            if source and source.is_dir() and target.is_dir():
                create_directory_like(source, target)
            elif source and source.is_file() and target.is_file():
                copy_permissions(source, target)
