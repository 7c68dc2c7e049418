"""Turns the first termination signal into a clean shutdown, which later signals cannot interrupt."""

import os
import signal
from contextlib import suppress
from types import FrameType

SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")  # Ctrl-C, kill, and a closed terminal
STDERR_DESCRIPTOR = 2


def install_shutdown_handler() -> None:
    """Raise KeyboardInterrupt at the first termination signal, and only print a message at later ones."""
    is_stopping = False

    def handle_signal(_number: int, _frame: FrameType | None) -> None:
        nonlocal is_stopping
        if not is_stopping:
            is_stopping = True
            raise KeyboardInterrupt
        # print() is not reentrant, and the terminal may be closed.
        with suppress(OSError):
            os.write(STDERR_DESCRIPTOR, b"\nStill saving the tagger. wordsight exits when it is saved.\n")

    for name in SIGNAL_NAMES:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), handle_signal)
