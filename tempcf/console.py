"""Console logging and progress reporting. The library only logs; `configure_console` decides what is shown."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from tqdm import tqdm

MIN_SECONDS_BETWEEN_LINES = 1.0

_package_logger = logging.getLogger("tempcf")
_active_bars: "list[tqdm]" = []


class _ConsoleHandler(logging.Handler):
    """Writes warnings to stderr and other records to stdout. It looks the streams up for each record."""

    def __init__(self, stderr_only: bool) -> None:
        super().__init__()
        self.stderr_only = stderr_only

    @property
    def info_stream(self) -> TextIO:
        """The stream for progress bars and for records below WARNING."""
        return sys.stderr if self.stderr_only else sys.stdout

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record` above any active progress bar."""
        is_warning = record.levelno >= logging.WARNING
        prefix = f"{record.levelname}: " if is_warning else ""
        with ExitStack() as stack:
            for bar in _active_bars:
                bar.clear()
                stack.callback(bar.refresh)
            print(prefix + self.format(record), file=sys.stderr if is_warning else self.info_stream, flush=True)


def _find_console_handler() -> _ConsoleHandler | None:
    return next((handler for handler in _package_logger.handlers if isinstance(handler, _ConsoleHandler)), None)


@contextmanager
def configure_console(level: int, stderr_only: bool = False) -> Iterator[None]:
    """Print tempcf's log records within the block, and do not propagate them to the root logger.

    Args:
        level: The minimum level to print.
        stderr_only: Write all records to stderr, so that stdout contains only the command's result.
    """
    handler = _ConsoleHandler(stderr_only)
    propagates = _package_logger.propagate
    _package_logger.addHandler(handler)
    _package_logger.propagate = False
    try:
        with override_log_level(level):
            yield
    finally:
        _package_logger.propagate = propagates
        _package_logger.removeHandler(handler)


def get_log_level() -> int:
    """Return the effective level of tempcf's loggers, to pass on to worker processes."""
    return _package_logger.getEffectiveLevel()


@contextmanager
def override_log_level(level: int) -> Iterator[None]:
    """Set tempcf's loggers to `level` within the block."""
    previous_level = _package_logger.level
    _package_logger.setLevel(level)
    try:
        yield
    finally:
        _package_logger.setLevel(previous_level)


@contextmanager
def suppress_info_logs() -> Iterator[None]:
    """Hide the INFO records of a nested job within the block, unless DEBUG records are shown."""
    level = get_log_level()
    with override_log_level(logging.WARNING if level == logging.INFO else level):
        yield


def is_progress_bar_enabled(logger: logging.Logger, stream: TextIO) -> bool:
    """Return whether the console is configured, `logger` is enabled for INFO, and `stream` is a terminal."""
    return _find_console_handler() is not None and logger.isEnabledFor(logging.INFO) and stream.isatty()


@contextmanager
def track_progress(logger: logging.Logger, unit: str) -> Iterator[Callable[[int, int, str], None]]:
    """Show a progress bar on a terminal. Elsewhere log the first update, the last, and one a second between them.

    Args:
        logger: Receives the lines. Nothing is shown unless it is enabled for INFO.
        unit: What is counted, such as "epoch".

    Yields:
        A function that takes the completed count, the total count, and a text of details.
    """
    handler = _find_console_handler()
    if handler is not None and is_progress_bar_enabled(logger, handler.info_stream):
        from tqdm import tqdm

        with tqdm(unit=unit, file=handler.info_stream, dynamic_ncols=True) as bar:

            def update_bar(completed: int, total: int, details: str) -> None:
                bar.total = total
                bar.set_postfix_str(details, refresh=False)
                bar.update(completed - bar.n)

            _active_bars.append(bar)
            try:
                yield update_bar
            finally:
                _active_bars.pop()
        return

    last_logged = float("-inf")

    def log_line(completed: int, total: int, details: str) -> None:
        nonlocal last_logged
        if completed == total or time.monotonic() - last_logged >= MIN_SECONDS_BETWEEN_LINES:
            last_logged = time.monotonic()
            logger.info("%s %*d/%d  %s", unit, len(str(total)), completed, total, details)

    yield log_line
