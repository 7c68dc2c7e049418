"""Image signatures: a file's SHA-256 and a tiny thumbnail, cached by content.

An image has a signature exactly if it can be decoded. `duplicates` compares signatures.
"""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from pipeline_lib.photos import PhotoError
from pipeline_lib.photos.decoding import FORMATS, load_image
from pipeline_lib.photos.pillow_limits import use_wordsight_limits
from pipeline_lib.store.cache import Cache, get_cache_directory
from pipeline_lib.store.code_hashes import compute_code_hash
from pipeline_lib.store.digests import READER_THREADS, compute_file_digests, open_digest_cache

LUMA_SIDE, CHROMA_SIDE = 32, 8
MIN_DECODED_SIDE = 128  # a reduced size is rounded up, which shifts the content by under 1/128 of a side
BATCH_SIZE = 256  # files per cache transaction
SIZE_HEADER = struct.Struct("<II")


class Signature(NamedTuple):
    sha256: str
    size: tuple[int, int]  # as stored in the file
    luma: np.ndarray  # uint8 [LUMA_SIDE, LUMA_SIDE]
    chroma: np.ndarray  # uint8 [CHROMA_SIDE, CHROMA_SIDE, 2]

    @staticmethod
    def from_bytes(sha256: str, value: bytes) -> Signature:
        pixels = np.frombuffer(value, np.uint8, offset=SIZE_HEADER.size)
        luma = pixels[: LUMA_SIDE**2].reshape(LUMA_SIDE, LUMA_SIDE)
        chroma = pixels[LUMA_SIDE**2 :].reshape(CHROMA_SIDE, CHROMA_SIDE, 2)
        return Signature(sha256, SIZE_HEADER.unpack_from(value), luma, chroma)


def iterate_signatures(
    paths: Sequence[str | Path], on_error: Callable[[PhotoError], object] | None = None
) -> Iterator[Signature | None]:
    """Yield each file's signature. Only the images that the cache lacks are decoded.

    Args:
        paths: The image files.
        on_error: Called with the error of each unreadable image, for which None is yielded.
    """
    with (
        open_digest_cache() as digest_cache,
        _open_cache() as cache,
        ThreadPoolExecutor(READER_THREADS) as pool,
        tqdm(desc="Checking images", total=len(paths), leave=False, delay=2, disable=None) as progress,
    ):
        for batch in batched(paths, BATCH_SIZE, strict=False):
            digests = compute_file_digests([os.fspath(Path(path).absolute()) for path in batch], digest_cache)
            keys = [digest.sha256 if digest else "" for digest in digests]
            values: list[bytes | PhotoError | None] = list(cache.get_many(keys))
            missing_rows = [row for row, value in enumerate(values) if value is None]
            new_entries = []
            results = pool.map(_compute_thumbnail, [batch[row] for row in missing_rows])
            for row, result in zip(missing_rows, results, strict=True):
                values[row] = result
                if keys[row] and isinstance(result, bytes):
                    new_entries.append((keys[row], result))
            cache.put(new_entries)
            for key, value in zip(keys, values, strict=True):
                if on_error and isinstance(value, PhotoError):
                    on_error(value)
                yield Signature.from_bytes(key, value) if key and isinstance(value, bytes) else None
            progress.update(len(batch))


def load_signatures(paths: Sequence[str | Path], hashes: Sequence[str]) -> list[Signature | None]:
    """Return the signatures of files whose SHA-256 `hashes` are known. A cached one needs no file."""
    with _open_cache() as cache:
        values = cache.get_many(hashes)
    signatures = [
        Signature.from_bytes(sha256, value) if value else None
        for sha256, value in zip(hashes, values, strict=True)
    ]
    missing_rows = [row for row, signature in enumerate(signatures) if signature is None]
    computed = iterate_signatures([paths[row] for row in missing_rows])
    for row, signature in zip(missing_rows, computed, strict=True):
        signatures[row] = signature
    return signatures


def _open_cache() -> Cache:
    return Cache(get_cache_directory(), f"signatures-{compute_code_hash(__file__)}")


def _compute_thumbnail(path: str | Path) -> bytes | PhotoError:
    """Return the value for `Signature.from_bytes`, or the reason why `path` cannot be decoded."""
    try:
        image = load_image(path, min_side=MIN_DECODED_SIDE)
    except PhotoError as error:
        return error
    thumbnail = image.resize((LUMA_SIDE, LUMA_SIDE), Image.Resampling.BILINEAR).convert("YCbCr")
    luma = np.asarray(thumbnail)[..., 0]
    chroma = np.asarray(thumbnail.reduce(LUMA_SIDE // CHROMA_SIDE))[..., 1:]
    return SIZE_HEADER.pack(*(_read_size(path) or image.size)) + luma.tobytes() + chroma.tobytes()


@use_wordsight_limits()
def _read_size(path: str | Path) -> tuple[int, int] | None:
    """Return the size before `load_image` reduces it, or None for a format that Pillow does not read."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            return image.size
    except OSError, ValueError:
        return None
