"""Finds image files on disk and in S3."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from pipeline_lib.errors import InputError
from pipeline_lib.photos.discovery import HIDDEN, PROGRAM, SkippedFiles, find_images, is_image_name
from pipeline_lib.photos.file_types import is_program_directory
from pipeline_lib.store.s3 import is_remote, list_objects


class ImageFile(NamedTuple):
    path: str  # as the user named it
    location: str  # the absolute path or the s3:// URL
    etag: str  # empty for a local file


def find_files(locations: Sequence[str], skipped: SkippedFiles | None = None) -> Iterator[ImageFile]:
    """Like `find_images`, but `locations` may include s3:// URLs, whose images come last."""
    all_skipped = skipped or SkippedFiles()
    local_paths = find_images((location for location in locations if not is_remote(location)), all_skipped)
    remote_files = [
        _find_remote_files(url, all_skipped) for url in dict.fromkeys(filter(is_remote, locations))
    ]

    def iterate_files() -> Iterator[ImageFile]:
        yield from (ImageFile(str(path), str(path.absolute()), "") for path in local_paths)
        yield from chain.from_iterable(remote_files)
        if skipped is None:
            all_skipped.log_summary()

    return iterate_files()


def _find_remote_files(url: str, skipped: SkippedFiles) -> Iterator[ImageFile]:
    """Request the first image immediately, so that a wrong URL fails before any work is done."""
    files = _iterate_remote_files(url, skipped)
    first_file = next(files, None)
    if first_file is None:
        raise InputError(f"no image at {url}")
    return chain([first_file], files)


def _iterate_remote_files(url: str, skipped: SkippedFiles) -> Iterator[ImageFile]:
    skipped_directories = set()
    for location, etag in list_objects(url):
        *directories, name = location.removeprefix(url.rstrip("/")).split("/")
        program_directory = next(filter(is_program_directory, directories), None)
        if "/." in "/".join([*directories, name]):
            skipped.add(HIDDEN)
        elif program_directory:
            directory_key = location.partition(f"/{program_directory}/")[:2]
            if directory_key not in skipped_directories:
                skipped_directories.add(directory_key)
                skipped.add(PROGRAM, program_directory)
        elif location == url or is_image_name(name):
            yield ImageFile(location, location, etag)
        elif name:
            skipped.add_file(name)
