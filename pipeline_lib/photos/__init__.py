"""Image discovery and decoding."""

import os

from pipeline_lib.errors import InputError

ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}


class PhotoError(InputError):
    """An image cannot be read. The message names the image and the cause."""


def escape_undecodable_bytes(text: str) -> str:
    """Replace the bytes of a file name that are not valid UTF-8 by \\xNN escapes."""
    return os.fsencode(text).decode(errors="backslashreplace")


def escape_control_characters(text: str) -> str:
    """Escape control characters and undecodable bytes, so that a file name is safe to print on one line."""
    return escape_undecodable_bytes(text).translate(ESCAPES)
