"""Detection of changed images: DVC tracks their directory, or the stage `stamp_images` checks each file."""

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline_lib.store.project_layout import ProjectLayout

# DVC hashes every file of a tracked directory, and a few labelled images may be in a huge library.
MAX_EXTRA_FILES = 1000
MAX_FILES_PER_IMAGE = 10


def find_trackable_directory(image_paths: Iterable[Path], project_directory: Path) -> Path | None:
    """Return the common ancestor of the absolute `image_paths`, unless too large or above the project."""
    parents = [path.parent for path in image_paths]
    try:
        directory = Path(os.path.commonpath(set(parents)))
    except ValueError:  # the paths are on different drives
        return None
    if project_directory.is_relative_to(directory.resolve()):
        return None
    max_file_count = MAX_EXTRA_FILES + MAX_FILES_PER_IMAGE * len(parents)
    is_too_large = any(islice(directory.rglob("*"), max_file_count, None))
    return None if is_too_large else directory


def enable_stamp_stage(params: dict[str, Any], role: str) -> None:
    """Make the image set of `role` depend on the stage `stamp_images` instead of on a directory."""
    params[role]["images"]["folder"] = (ProjectLayout.stamps_directory / role).as_posix()
    params["unwatched"] = list(dict.fromkeys([*params.get("unwatched", []), role]))
