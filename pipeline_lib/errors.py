"""The exception for invalid user input, and how programs report it."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

MAX_LISTED_CLASSES = 20  # in one line of a message


class InputError(ValueError):
    """An argument, a parameter or an input file is invalid. The message names the cause."""


def format_truncated_list(items: Sequence[object], max_items: int = 5) -> str:
    """Return the first `max_items` items, quoted, and the number of the others."""
    text = ", ".join(repr(str(item)) for item in items[:max_items])
    if len(items) > max_items:
        text += f" and {len(items) - max_items} more"
    return text


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Log to standard error, and exit with a one-line message on an InputError or an OSError.

    Other exceptions are bugs, and keep their traceback.
    """
    log = logging.getLogger("pipeline_lib")
    log.setLevel(logging.INFO)
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
