"""The identity of an image: a checksum of its file, and a digest of the image without its metadata."""

import hashlib
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from pipeline_lib.annotations.image_digest import NO_DIGEST, compute_image_digest
from pipeline_lib.store.cache import Cache, get_cache_directory
from pipeline_lib.store.code_hashes import compute_code_hash
from pipeline_lib.store.digests import READER_THREADS, compute_file_digests, hash_file, open_digest_cache

BATCH_SIZE = 256  # files per cache transaction


class Fingerprint(NamedTuple):
    """Two files hold the same image if their file digests or their image digests are equal."""

    file_size: int
    file_digest: int  # the first 60 bits of the SHA-256
    image_digest: int = NO_DIGEST

    @staticmethod
    def from_sha256(file_size: int, sha256: str, image_digest: int = NO_DIGEST) -> Fingerprint:
        return Fingerprint(file_size, int(sha256[:15], 16), image_digest)

    def get_keys(self) -> list[tuple[int, ...]]:
        """Return the values of which an equal image shares at least one."""
        file_key = (self.file_size, self.file_digest)
        return [file_key] if self.image_digest == NO_DIGEST else [(self.image_digest,), file_key]

    def matches(self, other: Fingerprint | None) -> bool:
        return other is not None and not set(self.get_keys()).isdisjoint(other.get_keys())


class FingerprintIndex:
    """Finds the positions in a list of fingerprints that match another fingerprint."""

    def __init__(self, fingerprints: Iterable[Fingerprint | None]) -> None:
        self._positions: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for position, fingerprint in enumerate(fingerprints):
            for key in fingerprint.get_keys() if fingerprint else ():
                self._positions[key].append(position)

    def find_all(self, fingerprint: Fingerprint | None) -> list[int]:
        """Return the matching positions in ascending order."""
        keys = fingerprint.get_keys() if fingerprint else []
        return sorted({position for key in keys for position in self._positions.get(key, ())})


class Fingerprinter:
    """Computes fingerprints. With `use_cache`, an unchanged file is not read again."""

    def __init__(self, *, use_cache: bool = True) -> None:
        self._use_cache = use_cache

    def compute(self, source: Path | bytes, *, decode: bool = True) -> Fingerprint | None:
        """Return the fingerprint of a file or of its content, or None if the file cannot be read.

        Without `decode`, the image digest may be omitted for the formats that must be decoded.
        """
        if isinstance(source, bytes):
            image_digest = compute_image_digest(source, decode=decode)
            return Fingerprint.from_sha256(len(source), hashlib.sha256(source).hexdigest(), image_digest)
        if self._use_cache:
            return self._compute_cached([source], decode=decode)[0]
        return _compute_uncached(source, decode=decode)

    def compute_all(self, paths: Iterable[Path]) -> list[Fingerprint | None]:
        """Return `compute(path)` for each path."""
        if not self._use_cache:
            return [self.compute(path) for path in paths]
        batches = batched(paths, BATCH_SIZE, strict=False)
        return [fingerprint for batch in batches for fingerprint in self._compute_cached(batch, decode=True)]

    @cached_property
    def _caches(self) -> tuple[Cache, Cache]:
        caches = (
            open_digest_cache(),
            Cache(get_cache_directory(), f"fingerprints-{compute_code_hash(__file__)}"),
        )
        for cache in caches:
            weakref.finalize(self, cache.close)
        return caches

    def _compute_cached(self, paths: Sequence[Path], *, decode: bool) -> list[Fingerprint | None]:
        file_cache, image_cache = self._caches
        file_digests = compute_file_digests([os.fspath(path.absolute()) for path in paths], file_cache)
        keys = [digest.sha256 if digest else "" for digest in file_digests]
        found = {
            key: Fingerprint.from_sha256(int(value[8:]), key, int.from_bytes(value[:8]))
            for key, value in zip(keys, image_cache.get_many(keys), strict=True)
            if value
        }
        missing = {key: path for key, path in zip(keys, paths, strict=True) if key and key not in found}
        with ThreadPoolExecutor(READER_THREADS) as pool:
            results = pool.map(lambda key: _add_image_digest(missing[key], key, decode=decode), missing)
            computed = {key: result for key, result in zip(missing, results, strict=True) if result}
        image_cache.put(
            (key, b"%b%d" % (fingerprint.image_digest.to_bytes(8), fingerprint.file_size))
            for key, fingerprint in computed.items()
            if fingerprint.image_digest != NO_DIGEST
        )
        return [found.get(key) or computed.get(key) for key in keys]


def _compute_uncached(path: Path, *, decode: bool) -> Fingerprint | None:
    if not path.is_file():
        return None
    try:
        sha256 = hash_file(path)
    except OSError:
        return None
    return _add_image_digest(path, sha256, decode=decode)


def _add_image_digest(path: Path, sha256: str, *, decode: bool) -> Fingerprint | None:
    try:
        return Fingerprint.from_sha256(path.stat().st_size, sha256, compute_image_digest(path, decode=decode))
    except OSError:
        return None
