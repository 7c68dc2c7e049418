"""The result type of every reader, and its stored form: a manifest and a label table."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from pipeline_lib.errors import InputError
from pipeline_lib.store.records import read_frame, write_frame

# File names that identify an image of a public dataset, in any release, size or directory.
PUBLIC_ID_PATTERNS = {
    "coco": re.compile(r"(?:^|/)(?:COCO_[a-z]+\d{4}_)?(?=\d{12}\.)0*(\d+)\.\w+$"),
    "voc": re.compile(r"(?:^|/)VOC20\d\d/JPEGImages/((?:20\d\d_)?\d{6})\.\w+$"),
    "nuswide": re.compile(r"(?:^|/)Flickr/[^/]+/(\d{4}_\d+)\.\w+$"),
}


class MissingLabelsError(InputError):
    """A file or directory has no labels at all, as opposed to invalid labels."""


@dataclass(frozen=True)
class ImageSet:
    """Images and their labels.

    Attributes:
        paths: The image files.
        ids: Each image's id in its dataset.
        classes: The name of each column of `labels`.
        labels: int8 [images, classes] of POSITIVE, NEGATIVE or UNKNOWN.
        notes: Messages for the user on how the source was interpreted.
        unused: The source's labels and columns that are not among `classes`.
        merged_copies: Pairs of a file that the reader left out, and the identical file that has its labels.
    """

    paths: list[Path]
    ids: list[str]
    classes: list[str]
    labels: np.ndarray
    notes: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    merged_copies: tuple[tuple[Path, Path], ...] = ()

    def with_notes(self, *notes: str) -> ImageSet:
        """Return a copy with `notes` appended."""
        return replace(self, notes=self.notes + notes)

    def take(self, rows: Sequence[int]) -> ImageSet:
        """Return the subset with the images at the indices `rows`."""
        paths, ids = [self.paths[row] for row in rows], [self.ids[row] for row in rows]
        return replace(self, paths=paths, ids=ids, labels=self.labels[list(rows)])


def parse_public_id(path: Path | str) -> tuple[str, str] | None:
    """Return the public dataset and the id in `path`. Other ids, such as IMG_0001, are not unique."""
    name = Path(path).as_posix()
    for dataset, pattern in PUBLIC_ID_PATTERNS.items():
        if match := pattern.search(name):
            return dataset, match[1]
    return None


def get_image_id(path: Path) -> str:
    """Return the image's id in a public dataset, or otherwise the stem of `path`."""
    public_id = parse_public_id(path)
    return public_id[1] if public_id else path.stem


def to_absolute_path(path: Path | str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (a symbolic link inside the project must not be resolved)


def read_paths(manifest: Path) -> list[Path]:
    """Return the image paths in a manifest file."""
    return [Path(path) for path in read_frame(manifest)["path"]]


def write_labels(path: Path, classes: list[str], labels: np.ndarray) -> None:
    """Write `labels`, int8 [images, classes], as a Parquet table with one column per class."""
    write_frame(path, pl.from_numpy(labels, schema=classes, orient="row"))


def read_labels(path: Path) -> np.ndarray:
    """Read a stored label table.

    Args:
        path: A Parquet file such as `data/eval/labels.parquet`.

    Returns:
        An int8 array [images, classes], with 1 for present, 0 for absent and -1 for unknown.
    """
    return read_frame(path).to_numpy(writable=True)
