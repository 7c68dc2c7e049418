"""Finds, reads and locks sidecar files."""

import hashlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from pipeline_lib.photos.file_types import IMAGE_SUFFIXES, RAW_SUFFIXES, get_suffix
from pipeline_lib.xmp.document import XmpDocument
from pipeline_lib.xmp.embedded import EmbeddedMetadata
from pipeline_lib.xmp.migration import load_record

MAX_SIDECAR_BYTES = 64 * 2**20


class SidecarLocator:
    """Finds images' sidecars. It caches directory listings, so use one instance per run."""

    def __init__(self) -> None:
        self._get_suffixes_by_stem = lru_cache(32)(_list_suffixes_by_stem)

    def find_sidecars(self, image_path: Path) -> list[Path]:
        """Return the existing sidecars that belong to the image: `IMG.jpg.xmp`, and Adobe's `IMG.xmp`."""
        paths = [_find_existing(image_path, image_path.name)]
        shared_path = find_shared_sidecar(image_path)
        if shared_path and self._is_owner(image_path, shared_path):
            paths.append(shared_path)
        return [path for path in paths if path]

    def _is_owner(self, image_path: Path, shared_path: Path) -> bool:
        """The owner is the image that the sidecar names, or else the raw file, or else the only image."""
        suffix = get_suffix(image_path.name)
        if declared_suffix := _read_declared_suffix(shared_path):
            return declared_suffix == suffix
        other_suffixes = self._get_suffixes_by_stem(image_path.parent)[image_path.stem] - {suffix}
        if other_suffixes & (RAW_SUFFIXES - {".dng"}):  # Adobe writes into a DNG, as into a JPEG
            return False
        return not other_suffixes or suffix in RAW_SUFFIXES


def find_shared_sidecar(image_path: Path) -> Path | None:
    """Return `IMG.xmp` if it exists. Programs apply it to every image with that stem."""
    if not image_path.suffix or get_suffix(image_path.stem) in IMAGE_SUFFIXES:  # a.jpg.xmp is not a.jpg.png's
        return None
    return _find_existing(image_path, image_path.stem)


def read_sidecar(path: Path) -> bytes | None:
    """Return the file's content, or None if it does not exist."""
    if not os.path.lexists(path):
        return None
    if not path.is_file():
        raise ValueError("it is not a regular file")
    if path.stat().st_size > MAX_SIDECAR_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_SIDECAR_BYTES // 2**20} MiB for a sidecar")
    return path.read_bytes()


@contextmanager
def lock_sidecar(path: Path) -> Iterator[None]:
    """Exclude other threads and processes from the sidecar's directory, without creating a file there.

    The sidecar itself cannot carry the lock, because it may not exist and each update replaces it.
    """
    directory = Path(os.path.realpath(path)).parent
    with ExitStack() as stack:
        try:
            stack.enter_context(_lock_directory(directory))
        except ImportError, OSError:  # Windows and some network file systems cannot lock a directory
            digest = hashlib.sha256(os.fsencode(os.path.normcase(directory))).hexdigest()
            stack.enter_context(FileLock(Path(tempfile.gettempdir(), f"wordsight-{digest}.lock")))
        yield


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    import fcntl

    with ExitStack() as stack:
        descriptor = os.open(directory, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        yield


def _find_existing(image_path: Path, base_name: str) -> Path | None:
    paths = (image_path.with_name(base_name + suffix) for suffix in (".xmp", ".XMP"))
    return next(filter(os.path.lexists, paths), None)


def _read_declared_suffix(path: Path) -> str:
    """Return the suffix of the image that the sidecar says it describes, or an empty string."""
    try:
        document = XmpDocument(read_sidecar(path) or b"")
        if extension := document.get_text("photoshop:SidecarForExtension"):
            return f".{extension.lower()}"
        raw_suffix = get_suffix(document.get_text("crs:RawFileName"))
        return raw_suffix or load_record(document, EmbeddedMetadata()).image_suffix
    except OSError, ValueError:  # an update of the sidecar reports the cause
        return ""


def _list_suffixes_by_stem(directory: Path) -> dict[str, set[str]]:
    suffixes = defaultdict(set)
    for path in directory.iterdir():
        suffix = get_suffix(path.name)
        if suffix in IMAGE_SUFFIXES:
            suffixes[path.stem].add(suffix)
    return suffixes
