"""Formats paths for messages."""

import os
from pathlib import Path

from pipeline_lib.photos import escape_control_characters


def format_path(path: Path | str) -> str:
    """Format `path` on one line, relative to the working directory if it is inside it."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its own name)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return escape_control_characters(str(path))
