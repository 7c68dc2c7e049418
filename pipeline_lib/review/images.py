"""The images that a review was given, numbered by their rows in its pool."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from pipeline_lib.annotations.fingerprint import Fingerprinter
from pipeline_lib.annotations.table import find_path_problem
from pipeline_lib.datasets.image_set import to_absolute_path
from pipeline_lib.errors import InputError
from pipeline_lib.library.image_pool import ImagePool
from pipeline_lib.photos import escape_control_characters
from pipeline_lib.photos.discovery import find_images
from pipeline_lib.store.s3 import is_remote

MAX_IMAGES = 200_000  # their features take 10 GB
MAX_CELLS = 100_000_000  # pairs of an image and a class, at about 25 bytes each

log = logging.getLogger(__name__)

type ImageSources = str | Path | Iterable[str | Path]


class ReviewImages:
    """Finds the images in `sources` and adds them to `pool`, which must be empty.

    Attributes:
        paths: The readable images, spelled as they were given. They are the first rows of `pool`.
        failures: An error message for each other image.
        index: The search index of `paths`.
    """

    def __init__(
        self,
        sources: ImageSources,
        class_count: int,
        pool: ImagePool,
        progress: Callable[[int, int], object] | None,
    ) -> None:
        paths, skipped = find_reviewable_images(sources, class_count)
        self.index = pool.add_images(paths, progress)
        self.failures = [*skipped.values(), *(message for _, message in self.index.failures)]
        for message in self.failures:
            log.warning("skipped: %s", escape_control_characters(message))
        self.paths = [Path(path) for path in self.index.paths]
        if not self.paths:
            raise InputError(f"none of the images can be read: {escape_control_characters(self.failures[0])}")
        self._pool, self._fingerprinter = pool, Fingerprinter()
        self._rows_by_path = {path: row for row, path in enumerate(self.paths)}
        self._rows_by_real_path = {os.path.realpath(path): row for row, path in enumerate(self.paths)}

    def get_row(self, path: str | Path) -> int:
        """Return the row of the image at `path`, which may be spelled differently or be a link."""
        row = self._rows_by_path.get(Path(path))
        if row is None:
            row = self._rows_by_real_path.get(os.path.realpath(path))
        if row is None:
            raise InputError(f"{path} is not among the images of this review")
        return row

    def get_absolute_path(self, path: str | Path) -> Path:
        """Return the path from which the image was encoded."""
        return self._pool.files[self.get_row(path)].path

    def check_unchanged(self, path: str | Path) -> None:
        """Raise InputError if the file now holds another image than the one that was encoded."""
        file = self._pool.files[self.get_row(path)]
        current = self._fingerprinter.compute(file.path)
        if current and not current.matches(file.fingerprint):
            raise InputError(f"{file.path} was replaced by another image: restart the review")


def find_reviewable_images(sources: ImageSources, class_count: int) -> tuple[list[Path], dict[Path, str]]:
    """Return each image file once, and an error message for each file that a label table cannot name."""
    source_list = [sources] if isinstance(sources, str | Path) else list(sources)
    remote_sources = [source for source in source_list if is_remote(str(source))]
    if remote_sources:
        raise InputError(f"{remote_sources[0]}: a review needs local image files")
    max_count = min(MAX_IMAGES, MAX_CELLS // class_count)
    paths_by_real_path: dict[str, Path] = {}
    skipped = {}
    for path in find_images(source_list):
        if problem := find_path_problem(to_absolute_path(path)):
            skipped[path] = f"{path}: {problem}"
        else:
            paths_by_real_path.setdefault(os.path.realpath(path), path)
        if len(paths_by_real_path) > max_count:
            raise InputError(
                f"a review of {class_count:,} classes takes at most {max_count:,} images: give a subset"
            )
    if not paths_by_real_path:
        message = next(iter(skipped.values()), f"no images in {', '.join(map(str, source_list))}")
        raise InputError(escape_control_characters(message))
    return list(paths_by_real_path.values()), skipped
