"""Splits the files of a run into slices, which are the units of a worker's work and of resuming."""

import hashlib
import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence

from xxhash import xxh3_64_intdigest

from pipeline_lib.photos.files import ImageFile
from pipeline_lib.store.file_identity import get_stat_signature, is_signature_reliable

MIN_MEAN_SIZE, MAX_MEAN_SIZE = 16, 4096


def split_into_slices(files: Iterable[ImageFile]) -> Iterator[list[ImageFile]]:
    """Yield consecutive slices of `files`, each from half to twice the mean size at its position.

    The hashes of the paths select the boundaries, as in content-defined chunking. So adding or removing a
    file changes few slices, where a fixed size would shift all the later ones.
    """
    current_slice: list[ImageFile] = []
    file_count, min_size = 0, MIN_MEAN_SIZE // 2
    for file in files:
        current_slice.append(file)
        if len(current_slice) < min_size:
            continue
        if xxh3_64_intdigest(os.fsencode(file.path)) % min_size == 0 or len(current_slice) == 4 * min_size:
            file_count += len(current_slice)
            yield current_slice
            current_slice, min_size = [], _get_mean_size(file_count) // 2
    if current_slice:
        yield current_slice


def compute_slice_signature(files: Sequence[ImageFile]) -> str:
    """Return a hash that changes with the path or the content of any file, without reading the files."""
    now_ns = time.time_ns()
    digest = hashlib.sha256()
    for file in files:
        version = file.etag or get_stat_signature(file.location)
        if not file.etag and not is_signature_reliable(version, now_ns):
            version = uuid.uuid4().hex  # another write could go unnoticed, so this slice is never reused
        digest.update(ascii((file.path, version)).encode())
    return digest.hexdigest()


def _get_mean_size(preceding_count: int) -> int:
    """Return a power of two that grows with the square root of `preceding_count`.

    Small slices balance the workers of a short run, and large ones keep the parts of a long run few.
    """
    size = 1 << math.isqrt(preceding_count).bit_length()
    return min(max(size, MIN_MEAN_SIZE), MAX_MEAN_SIZE)
