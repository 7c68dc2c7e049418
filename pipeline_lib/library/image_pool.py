"""The images that a review can show or learn from, with their features and fingerprints."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from pipeline_lib.annotations.fingerprint import Fingerprint, Fingerprinter, FingerprintIndex
from pipeline_lib.annotations.table import ImageFile
from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.datasets.image_set import to_absolute_path
from pipeline_lib.library.index import Index
from pipeline_lib.store.cache import Cache, get_cache_directory

# Takes paths and, if they are known, the SHA-256 digests of the files. Returns a boolean mask.
type HeldOutFinder = Callable[[list[Path], list[str] | None], np.ndarray]


class ImagePool:
    """Images by row number. Their features stay in memory, so their files may move meanwhile.

    Args:
        encoder: Computes the features.
        find_held_out: Selects the images that must not be trained on. By default, there are none.

    Attributes:
        files: Each row's absolute path and fingerprint.
        held_out: Whether each row is excluded from training.
    """

    def __init__(self, encoder: ImageEncoder, find_held_out: HeldOutFinder | None = None) -> None:
        self._encoder, self._find_held_out = encoder, find_held_out
        self.files: list[ImageFile] = []
        self.held_out = np.zeros(0, bool)
        self._parts: list[Features] = []  # of consecutive rows
        self._unloaded: list[Iterable[Features]] = []  # the rows after those
        self._index = FingerprintIndex([])

    def __len__(self) -> int:
        return len(self.files)

    def add_images(
        self, paths: Sequence[Path], progress: Callable[[int, int], object] | None = None
    ) -> Index:
        """Append a row for each readable image, and return the index of the new rows."""
        index = Index(self._encoder, paths, progress)
        files = []
        fingerprints = Fingerprinter().compute_all(map(Path, index.paths))
        for path, fingerprint in zip(index.paths, fingerprints, strict=True):
            if fingerprint is None:
                raise FileNotFoundError(f"{path} was removed while it was being read")
            files.append(ImageFile(to_absolute_path(path), fingerprint))
        self._append_rows(files, index.batches())
        return index

    def add_cached_images(self, offline_files: Sequence[ImageFile]) -> None:
        """Append a row for each image that is no longer at its path, if the cache has its features."""
        files, hashes, features = [], [], []
        with Cache(get_cache_directory(), self._encoder.identity) as cache:
            for file in offline_files:
                keys = cache.find_keys(f"{file.fingerprint.file_digest:015x}")  # they start with the SHA-256
                stored_row = cache.get(keys[0]) if keys else None
                if stored_row:
                    files.append(file)
                    hashes.append(keys[0].split()[0])
                    features.append(Features.from_rows([stored_row], self._encoder.dim))
        self._append_rows(files, features, hashes)

    def find_rows(self, fingerprint: Fingerprint | None) -> list[int]:
        """Return the rows of an image and of its copies."""
        return self._index.find_all(fingerprint)

    def load_features(self) -> Features:
        """Load the features of the rows that were added since the last call, and return them."""
        row_count = len(self) - sum(map(len, self._parts))
        self._parts.append(Features.concat(chain.from_iterable(self._unloaded), row_count))
        self._unloaded = []
        return self._parts[-1]

    def get_features(self, rows: Sequence[int]) -> Features:
        """Return the features of `rows`, of which there is at least one."""
        if self._unloaded:
            self.load_features()
        return Features.concat(map(self._get_row_features, rows), len(rows))

    def _append_rows(
        self, files: list[ImageFile], batches: Iterable[Features], hashes: list[str] | None = None
    ) -> None:
        if not files:
            return
        paths = [file.path for file in files]
        held_out = self._find_held_out(paths, hashes) if self._find_held_out else np.zeros(len(files), bool)
        self.held_out = np.append(self.held_out, held_out)
        self.files += files
        self._unloaded.append(batches)
        self._index = FingerprintIndex(file.fingerprint for file in self.files)

    def _get_row_features(self, row: int) -> Features:
        for part in self._parts:
            if row < len(part):
                break
            row -= len(part)
        return part[row : row + 1]
