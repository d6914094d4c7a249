"""Keeps one test's deadlock, and its cached memory, from the tests that follow."""

import faulthandler
import os

import pytest
import torch

WATCHDOG_SECONDS = 60

pytest.register_assert_rewrite("support.families")


@pytest.fixture(autouse=True)
def _watchdog(capfd):
    """A kernel that hangs cannot be stopped, so this prints a traceback and ends the process."""
    with capfd.disabled():
        terminal = os.dup(2)
    faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True, file=terminal)
    yield
    torch.cuda.empty_cache()  # Each stream has blocks of its own.
    faulthandler.cancel_dump_traceback_later()
    os.close(terminal)
