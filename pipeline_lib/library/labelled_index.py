"""Loads a tagger with a set of labelled images, for the commands that take `TAGGER LABELS`."""

import logging
import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.errors import InputError
from pipeline_lib.library.collection_adaptation import adapt_to_collection
from pipeline_lib.library.collection_store import CollectionStore
from pipeline_lib.library.encoding import FileEncoder, FileEntry
from pipeline_lib.library.image_sample import ImageSampler
from pipeline_lib.library.index import Index
from pipeline_lib.photos import escape_control_characters
from pipeline_lib.photos.files import ImageFile
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.tagger.identity import is_class_list
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from pipeline_lib.datasets.image_set import ImageSet

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class LabelledIndex:
    """The N readable images of a labelled set. Row i of `index` is row i of `images`.

    Attributes:
        index: The features, which stay in the cache until they are read, and the unreadable images.
        images: The paths, ids and labels, and the reader's notes.
    """

    index: Index
    images: ImageSet

    @property
    def labels(self) -> np.ndarray:
        """int8 [N, C] of POSITIVE, NEGATIVE or UNKNOWN."""
        return self.images.labels

    @property
    def paths(self) -> list[Path]:
        return self.images.paths


def load_tagger_and_labels(
    tagger: Tagger | str | os.PathLike,
    labels: str | os.PathLike,
    split: str | None = None,
    *,
    adapt: bool = True,
    training: bool = False,
) -> tuple[Tagger, LabelledIndex]:
    """Load a tagger, and encode the images that `labels` lists. Unreadable images are logged and skipped.

    Args:
        tagger: A tagger, a tagger directory, a class list file, or "starter".
        labels: A label file or a dataset directory in any supported format. It is only read.
        split: The split of `labels`, for a dataset that has several.
        adapt: Whether a class list is adapted to the images, without their labels, as `wordsight tag` would
            adapt it. The adaptation is not stored, so it does not affect later runs of `wordsight tag`.
        training: Whether the default split is the training split and not the evaluation split.

    Raises:
        InputError: If `tagger` or `labels` is invalid, or no image can be read.
    """
    tagger, class_list = load_tagger(tagger)
    images = read_images(Path(labels), split, tagger.vocabulary, training=training)
    labelled = encode_image_set(tagger.encoder, images)
    if adapt and class_list:
        tagger = adapt_class_list(tagger, class_list, labelled.index.files)
    return tagger, labelled


def load_tagger(tagger: Tagger | str | os.PathLike) -> tuple[Tagger, Path | None]:
    """Return the tagger, and the path of its class list if this call built it from one."""
    if isinstance(tagger, Tagger):
        return tagger, None
    path = Path(tagger)
    return Tagger.load(path), path if is_class_list(path) else None


def read_images(path: Path, split: str | None, vocabulary: Vocabulary | None, *, training: bool) -> ImageSet:
    """Call `read_labelled_images`, and log the number of images and the reader's notes."""
    from pipeline_lib.annotations.labelled_images import read_labelled_images  # slow to import

    images = read_labelled_images(path, split, vocabulary, training=training)
    log.info("\n  ".join([f"{len(images.paths)} images in {path}", *images.notes]))
    return images


def encode_image_set(encoder: ImageEncoder, images: ImageSet) -> LabelledIndex:
    """Encode the images that the cache lacks. Unreadable images are logged and skipped.

    Raises:
        InputError: If no image can be read.
    """
    with tqdm(total=len(images.paths), unit=" images", leave=False, delay=1, disable=None) as bar:
        index = Index(encoder, list_image_files(images), lambda *_: bar.update())
    check_readable(images, len(index), [message for _, message in index.failures])
    readable_paths = set(index.paths)
    rows = [row for row, path in enumerate(images.paths) if str(path) in readable_paths]
    return LabelledIndex(index, images.take(rows))


def list_image_files(images: ImageSet) -> list[ImageFile]:
    return [ImageFile(str(path), str(path.absolute()), "") for path in images.paths]


def check_readable(images: ImageSet, readable_count: int, errors: list[str]) -> None:
    """Log the `errors` of unreadable images, and raise an InputError if `readable_count` is 0."""
    for message in errors:
        log.warning(escape_control_characters(f"skipped: {message}"))
    if not readable_count:
        raise InputError(f"none of the {len(images.paths)} images can be read")


def track_progress(entries: Iterable[FileEntry], description: str) -> Iterable[FileEntry]:
    return tqdm(entries, desc=description, unit=" images", leave=False, delay=1, disable=None)


def adapt_class_list(tagger: Tagger, class_list: Path, files: list[ImageFile]) -> Tagger:
    """Return the tagger of `class_list` as `wordsight tag` would adapt it to `files`, and store nothing."""
    with closing(FileEncoder(tagger.encoder, get_cache_directory())) as file_encoder:
        sampler = ImageSampler(file_encoder, files, track_progress)
        adaptation = adapt_to_collection(tagger, sampler, CollectionStore(class_list, read_only=True))
    if adaptation is None:
        return tagger
    log.info(adaptation.format_notice())
    return adaptation.tagger
