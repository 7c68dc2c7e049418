"""The manifest of an image set: each readable image's path, id and content hash."""

import logging
import os
import re
from pathlib import Path

import numpy as np
import polars as pl

from pipeline_lib.datasets.image_set import ImageSet, parse_public_id, to_absolute_path
from pipeline_lib.datasets.signatures import iterate_signatures, load_signatures
from pipeline_lib.errors import InputError
from pipeline_lib.photos import PhotoError, escape_control_characters

log = logging.getLogger(__name__)


def build_manifest(images: ImageSet) -> tuple[pl.DataFrame, ImageSet]:
    """Hash the images, and drop the unreadable ones with a warning before any stage depends on their rows.

    Args:
        images: The images to list.

    Returns:
        The manifest, with the columns `path`, `id` and `sha256`, and the subset of `images` that it lists.
        Paths inside the working directory are relative, so that the project can be moved.

    Raises:
        InputError: If no image is readable.
    """
    paths = [str(to_absolute_path(path)) for path in images.paths]
    hashes = _hash_readable_images(paths)
    rows = [row for row, digest in enumerate(hashes) if digest]
    if not rows:
        raise InputError(f"none of the {len(paths)} images can be read")
    images = images.take(rows)
    project_prefix = os.path.join(Path.cwd(), "")  # noqa: PTH118 (with a trailing separator)
    columns = {
        "path": [paths[row].removeprefix(project_prefix).replace(os.sep, "/") for row in rows],
        "id": images.ids,
        "sha256": [hashes[row] for row in rows],
    }
    return pl.DataFrame(columns), images


def _hash_readable_images(paths: list[str]) -> list[str | None]:
    """Return each file's SHA-256. For an image that cannot be read, log the reason and return None."""
    hashes: list[str | None] = []
    for path, signature in zip(paths, iterate_signatures(paths, _log_skipped), strict=True):
        if signature and re.search("[\ud800-\udfff]", path):
            _log_skipped(PhotoError(f"{path}: its name is not valid Unicode"))
            hashes.append(None)
        else:
            hashes.append(signature.sha256 if signature else None)
    return hashes


def _log_skipped(error: PhotoError) -> None:
    log.warning("skipped: %s", escape_control_characters(str(error)))


def find_shared_images(manifest: pl.DataFrame, other: pl.DataFrame, root: Path = Path()) -> np.ndarray:
    """Return a mask of the images in `manifest` of which `other` has the content, the public id or a copy.

    Args:
        manifest: The images to test, with the columns `path` and `sha256`.
        other: The images to compare them with, with the same columns.
        root: The directory that relative paths start from.
    """
    from pipeline_lib.datasets.duplicates import find_modified_copies  # SciPy is slow to import

    hashes = set(other["sha256"])
    ids = set(map(parse_public_id, other["path"])) - {None}
    pairs = zip(manifest["sha256"], manifest["path"], strict=True)
    is_listed = np.array([digest in hashes or parse_public_id(path) in ids for digest, path in pairs], bool)
    signatures, other_signatures = (
        load_signatures([root / path for path in frame["path"]], frame["sha256"].to_list())
        for frame in (manifest, other)
    )
    return is_listed | find_modified_copies(signatures, other_signatures)
