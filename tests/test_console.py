"""Console logging and progress reporting, on a pseudo-terminal and on other streams."""

import fcntl
import logging
import os
import struct
import sys
import termios
from contextlib import contextmanager, suppress

import pytest

from tempcf import console
from tempcf.console import configure_console, suppress_info_logs, track_progress
from tempcf.spark.session import _build_local_defaults

logger = logging.getLogger("tempcf.test")


@contextmanager
def attach_terminal(stream_name):
    """Replace `sys.<stream_name>` with a pseudo-terminal. The yielded bytearray has its output after the block."""
    reader, writer = os.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
    os.set_blocking(reader, False)
    output = bytearray()
    with os.fdopen(writer, "w", encoding="utf-8") as stream, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, stream_name, stream)
        yield output
    with suppress(OSError):  # Linux raises EIO at the end of a closed terminal's output
        while chunk := os.read(reader, 4096):
            output.extend(chunk)
    os.close(reader)


def report_three_epochs():
    with track_progress(logger, "epoch") as update_progress:
        for epoch in (1, 2, 3):
            update_progress(epoch, 3, f"loss {epoch}")


def test_progress_is_a_bar_on_a_terminal():
    with attach_terminal("stdout") as output, configure_console(logging.INFO):
        report_three_epochs()
    text = output.decode()
    assert "100%|" in text and "3/3" in text and "loss 3" in text
    assert text.count("\n") == 1


def test_a_log_record_does_not_share_its_line_with_the_bar():
    with (
        attach_terminal("stdout") as output,
        configure_console(logging.INFO),
        track_progress(logger, "epoch") as update_progress,
    ):
        update_progress(1, 2, "")
        logger.info("checkpoint saved")
    assert "\rcheckpoint saved\r\n" in output.decode()


def test_progress_is_hidden_at_warning_level_on_a_terminal():
    with attach_terminal("stdout") as output, configure_console(logging.WARNING):
        report_three_epochs()
    assert not output


def test_progress_is_logged_without_a_bar_if_the_console_is_not_configured(caplog):
    with attach_terminal("stdout") as output, caplog.at_level(logging.INFO, "tempcf"):
        report_three_epochs()
    assert not output
    assert caplog.messages[-1] == "epoch 3/3  loss 3"


@pytest.mark.parametrize(("interval", "expected_epochs"), [(3600, [1, 3]), (0, [1, 2, 3])])
def test_progress_is_rate_limited_lines_on_other_streams(capsys, monkeypatch, interval, expected_epochs):
    monkeypatch.setattr(console, "MIN_SECONDS_BETWEEN_LINES", interval)
    with configure_console(logging.INFO):
        report_three_epochs()
    assert capsys.readouterr().out.splitlines() == [f"epoch {epoch}/3  loss {epoch}" for epoch in expected_epochs]


@pytest.mark.parametrize(
    ("stderr_only", "expected"), [(False, ("info\n", "WARNING: warning\n")), (True, ("", "info\nWARNING: warning\n"))]
)
def test_records_are_routed_by_level(capsys, stderr_only, expected):
    with configure_console(logging.INFO, stderr_only):
        logger.debug("debug")
        logger.info("info")
        logger.warning("warning")
    assert tuple(capsys.readouterr()) == expected


@pytest.mark.parametrize(("level", "expected"), [(logging.INFO, "outer\n"), (logging.DEBUG, "nested\nouter\n")])
def test_nested_jobs_log_only_at_debug_level(capsys, level, expected):
    with configure_console(level):
        with suppress_info_logs():
            logger.info("nested")
        logger.info("outer")
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize(("level", "expected"), [(logging.INFO, "true"), (logging.WARNING, "false")])
def test_the_spark_progress_bar_needs_a_terminal_and_info_level(capsys, level, expected):
    name = "spark.ui.showConsoleProgress"
    with configure_console(level):
        assert _build_local_defaults(quick_start=True)[name] == "false"
        with attach_terminal("stderr"):
            assert _build_local_defaults(quick_start=True)[name] == expected
