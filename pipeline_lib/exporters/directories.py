"""Exports tags as directories: links to each class's images, or a Hugging Face imagefolder."""

import itertools
import json
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline_lib.errors import InputError
from pipeline_lib.exporters.output_directory import OutputDirectory
from pipeline_lib.exporters.tables import TagWriter, round_probability
from pipeline_lib.photos.file_types import get_suffix

if TYPE_CHECKING:
    from pipeline_lib.library.predictor import TaggedImage

# These two texts are stored in the manifests of output directories.
LINKS_KIND = "a folder of links"
IMAGEFOLDER_KIND = "an imagefolder"
METADATA_NAME = "metadata.jsonl"
# The formats that the `datasets` library reads. Other images are converted to JPEG.
DATASETS_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
    ".jp2",
}
MIN_CONVERTED_SIDE = 1024
MAX_STEM_BYTES = 200  # file systems allow names of 255 bytes
UNSAFE_CHARACTERS = re.compile(r'[\0-\x1f<>:"/\\|?*]|^\.|[. ]$')


@contextmanager
def open_link_writer(directory: OutputDirectory, classes: Sequence[str]) -> Iterator[TagWriter]:
    """Yield a writer that creates the link CLASS/IMAGE for each tag."""
    class_allocator = _NameAllocator(lambda name: not (directory.path / name).is_file())
    subdirectories = {name: class_allocator.allocate_name("", name) for name in classes}
    link_allocator = _NameAllocator(directory.is_available)
    with directory.replace_files() as staging_directory:

        def write_links(image: TaggedImage) -> None:
            path = Path(image.path.encode(errors="replace").decode())
            for tag in image.tags:
                name = link_allocator.allocate_name(f"{subdirectories[tag]}/", path.stem, path.suffix)
                _link_or_copy(image.path, staging_directory / name)

        yield write_links


@contextmanager
def open_imagefolder_writer(directory: OutputDirectory) -> Iterator[TagWriter]:
    """Yield a writer of numbered images, since `datasets` infers splits from words in file names."""
    from pipeline_lib.photos.decoding import load_image  # slow to import

    if not directory.is_available(METADATA_NAME):
        raise InputError(
            f"{directory.path / METADATA_NAME} has changed since wordsight wrote it: "
            "move it, or choose a new directory"
        )
    allocator, counter = _NameAllocator(directory.is_available), itertools.count()
    with (
        directory.replace_files() as staging_directory,
        (staging_directory / METADATA_NAME).open("w", encoding="utf-8") as metadata,
    ):
        (staging_directory / "images").mkdir()

        def write_image(image: TaggedImage) -> None:
            stem, suffix = f"{next(counter):06}", get_suffix(image.path)
            if suffix in DATASETS_SUFFIXES:
                name = allocator.allocate_name("images/", stem, suffix)
                _link_or_copy(image.path, staging_directory / name)
            else:
                name = allocator.allocate_name("images/", stem, ".jpg")
                load_image(image.path, min_side=MIN_CONVERTED_SIDE).save(staging_directory / name, quality=95)
            row = {
                "file_name": name,
                "path": image.printable_path,
                "labels": list(image.tags),
                "probabilities": list(map(round_probability, image.tags.values())),
            }
            print(json.dumps(row, ensure_ascii=False), file=metadata)

        yield write_image


class _NameAllocator:
    """Allocates names that are valid and distinct on every file system, including case-insensitive ones."""

    def __init__(self, is_available: Callable[[str], bool]) -> None:
        self._is_available = is_available
        self._use_counts = Counter[str]()

    def allocate_name(self, prefix: str, stem: str, suffix: str = "") -> str:
        stem = UNSAFE_CHARACTERS.sub("_", stem).encode()[:MAX_STEM_BYTES].decode(errors="ignore")
        name = f"{prefix}{stem}{suffix}"
        collision_key = f"{name}/"  # counts the collisions of this name; no name ends in a slash
        while self._count_use(name) > 1 or not self._is_available(name):
            name = f"{prefix}{stem} ({self._count_use(collision_key) + 1}){suffix}"
        return name

    def _count_use(self, name: str) -> int:
        key = unicodedata.normalize("NFC", name).casefold()
        self._use_counts[key] += 1
        return self._use_counts[key]


def _link_or_copy(source: str, destination: Path) -> None:
    destination.parent.mkdir(exist_ok=True)
    try:
        destination.symlink_to(Path(source).resolve())
    except OSError:  # memory cards, and Windows by default, do not support symbolic links
        shutil.copyfile(source, destination)
