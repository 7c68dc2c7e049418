"""An image collection whose features stay in the cache until they are read."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.backbones.features import Features, read_pooled_vectors
from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.library.encoding import FileEncoder, FileEntry
from pipeline_lib.photos import PhotoError
from pipeline_lib.photos.files import ImageFile, find_files
from pipeline_lib.store.cache import get_cache_directory

READ_BATCH_SIZE = 64


class Index:
    """The readable images among `photos`, as rows numbered from 0. Only uncached images are encoded.

    Args:
        encoder: A tagger's `encoder`. Taggers with equal encoders share cached features.
        photos: A file, directory, glob pattern or s3:// URL, several of those, or `ImageFile` objects.
        progress: Called after each image with the number of finished images and the total.
        cache_directory: The directory of the feature cache; by default the user's cache.

    Attributes:
        paths: The path of each readable image.
        failures: The path and the error message of each unreadable image.

    Raises:
        OSError: If the disk of the cache is nearly full.

    Example:
        >>> index = Index(tagger.encoder, "photos/")
        >>> probabilities = tagger.score_batches(index.batches())
    """

    def __init__(
        self,
        encoder: ImageEncoder,
        photos: str | Path | Iterable[str | Path | ImageFile],
        progress: Callable[[int, int], object] | None = None,
        cache_directory: Path | None = None,
    ) -> None:
        files = collect_files(photos)
        self.encoder = encoder
        self.failures: list[tuple[str, str]] = []
        self._entries: list[FileEntry] = []
        self._file_encoder = FileEncoder(
            encoder, cache_directory or get_cache_directory(), require_cache=True
        )
        self._lock = threading.Lock()
        weakref.finalize(self, self._file_encoder.close)
        for finished_count, entry in enumerate(self._file_encoder.encode_entries(files), 1):
            if entry.error:
                self.failures.append((entry.file.path, entry.error))
            else:
                entry.row = b""
                self._entries.append(entry)
            if progress:
                progress(finished_count, len(files))
        self.files = [entry.file for entry in self._entries]
        self.paths = [file.path for file in self.files]

    @property
    def encoded_count(self) -> int:
        """The number of images that were encoded because the cache lacked them."""
        return self._file_encoder.encoded_count

    @cached_property
    def pooled(self) -> Tensor:
        """The global vectors [images, D], in float16."""
        vectors = torch.empty(len(self), self.encoder.dim, dtype=torch.float16)
        for rows in batched(range(len(self)), READ_BATCH_SIZE, strict=False):
            vectors[rows[0] : rows[-1] + 1] = read_pooled_vectors(
                self.read_stored_rows(rows), self.encoder.dim
            )
        return vectors

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, rows: slice | Sequence[int] | Tensor | np.ndarray) -> Features:
        """Load the features of one or more rows into memory: 51 KB each with the `fast` recipe."""
        selected = range(len(self))[rows] if isinstance(rows, slice) else list(map(int, rows))
        if not selected:
            raise IndexError("rows is empty: select at least one image")
        return Features.concat(self.batches(selected), len(selected))

    def batches(self, rows: Iterable[int] | None = None) -> Iterator[Features]:
        """Yield the features of `rows`, by default all, in order and in constant memory."""
        selected = range(len(self)) if rows is None else rows
        return map(self._read_features, batched(selected, READ_BATCH_SIZE, strict=False))

    def read_stored_rows(self, rows: Iterable[int]) -> list[bytes]:
        """Return the serialized features of `rows`, and encode again any that the cache has lost."""
        entries = [replace(self._entries[row]) for row in rows]
        with self._lock:
            stored_rows = self._file_encoder.load_rows(entries)
        errors = [entry.error for entry in entries if entry.error]
        if errors:
            raise PhotoError(errors[0])
        return stored_rows

    def _read_features(self, rows: Iterable[int]) -> Features:
        return Features.from_rows(self.read_stored_rows(rows), self.encoder.dim)


def collect_files(photos: str | Path | Iterable[str | Path | ImageFile]) -> list[ImageFile]:
    """Return the image files of `photos`, which is as in `Index`."""
    sources = [photos] if isinstance(photos, str | Path) else list(photos)
    files = [source for source in sources if isinstance(source, ImageFile)]
    locations = [os.fspath(source) for source in sources if not isinstance(source, ImageFile)]
    if locations:
        files += find_files(locations)
    return files
