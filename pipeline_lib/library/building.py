"""Reads and encodes image sets on disk for the tagger builder."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.library.collection_adaptation import MIN_ADAPTATION_IMAGES
from pipeline_lib.library.encoding import FileEncoder
from pipeline_lib.library.image_sample import ImageSampler
from pipeline_lib.library.labelled_index import (
    check_readable,
    encode_image_set,
    list_image_files,
    read_images,
    track_progress,
)
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.tagger.builder import LabelledFeatures, build_tagger
from pipeline_lib.tagger.instant import encoder_of
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.class_list import load_vocabulary
from pipeline_lib.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from pipeline_lib.datasets.image_set import ImageSet
    from pipeline_lib.datasets.keywords import KeywordLibrary

MAX_LOGGED_CLASSES = 12

log = logging.getLogger(__name__)


def build(
    classes: Iterable[str] | str | os.PathLike,
    *,
    train: str | os.PathLike | None = None,
    train_split: str | None = None,
    unlabelled: str | os.PathLike | None = None,
    one_of: bool = False,
    exactly_one: bool = False,
    language: str | None = None,
    recipe: str = "fast",
    backbone: str | Path | None = None,
) -> Tagger:
    """Build a tagger from class names and optional images, as `wordsight build` does. It is not saved.

    Args:
        classes: The names, the path of a class list, or "starter".
        train: Labelled images, an answers table, or a directory of images with keywords, to fine-tune on.
        train_split: The split of `train`, for a dataset that has several.
        unlabelled: Images to adapt the tagger to.
        one_of: Whether an image shows at most one of the classes.
        exactly_one: Whether every image shows exactly one of the classes.
        language: The language code of the names, such as "de". The default is English.
        recipe: "fast", or "best", which detects smaller objects and is five times slower per image.
        backbone: An open_clip name or a model directory that replaces the recipe's backbone.

    Raises:
        InputError: If the classes, an image set or an option is invalid.
    """
    return build_tagger_from_paths(
        load_vocabulary(classes, language).with_options(one_of=one_of, exactly_one=exactly_one),
        encoder_of(recipe, backbone),
        Path(unlabelled) if unlabelled else None,
        Path(train) if train else None,
        train_split,
    )


def build_tagger_from_paths(
    vocabulary: Vocabulary,
    encoder: ImageEncoder,
    unlabelled_path: Path | None = None,
    train_path: Path | None = None,
    train_split: str | None = None,
) -> Tagger:
    """Build a tagger from class names and optional image sets. Unreadable images are logged and skipped.

    Args:
        vocabulary: The classes.
        encoder: The image encoder.
        unlabelled_path: Images to adapt the tagger to.
        train_path: Labelled images, a review's table of answers, or a directory of images with keywords, to
            fine-tune the tagger on.
        train_split: The split of `train_path`.

    Raises:
        InputError: If an image set is invalid. Both are checked before any image is encoded.
    """
    from pipeline_lib.datasets.keywords import read_keyword_library  # slow to import

    if train_split and not train_path:
        raise InputError("--train-split requires --train")
    unlabelled_set = read_images(unlabelled_path, None, None, training=True) if unlabelled_path else None
    if train_path and not train_split and (library := read_keyword_library(train_path, vocabulary)):
        return _build_from_keywords(vocabulary, encoder, library, unlabelled_set)
    train_set = read_images(train_path, train_split, vocabulary, training=True) if train_path else None
    log.info("Classes (%d): %s", len(vocabulary), format_truncated_list(vocabulary.names, MAX_LOGGED_CLASSES))
    return build_tagger(
        vocabulary,
        encoder,
        unlabelled=_encode_sample(encoder, unlabelled_set) if unlabelled_set else None,
        labelled=_encode_labelled(encoder, train_set) if train_set else None,
    )


def _build_from_keywords(
    vocabulary: Vocabulary, encoder: ImageEncoder, library: KeywordLibrary, unlabelled_set: ImageSet | None
) -> Tagger:
    """Adapt to `unlabelled_set`, or else to the whole library, and fine-tune on the keywords."""
    from pipeline_lib.tagger.keyword_tuning import fine_tune_on_positives  # SciPy is slow to import

    log.info("\n  ".join(library.labelled.notes))
    if unlabelled_set is None and len(library.images.paths) >= MIN_ADAPTATION_IMAGES:
        unlabelled_set = library.images
    unlabelled = _encode_sample(encoder, unlabelled_set) if unlabelled_set else None
    tagger = build_tagger(vocabulary, encoder, unlabelled=unlabelled)
    return fine_tune_on_positives(tagger, *_encode_labelled(encoder, library.labelled))


def _encode_sample(encoder: ImageEncoder, images: ImageSet) -> Iterator[Features]:
    """Yield the features of the sample to which `wordsight tag` would adapt."""
    with closing(FileEncoder(encoder, get_cache_directory())) as file_encoder:
        sampler = ImageSampler(file_encoder, list_image_files(images), track_progress)
        sample = sampler.encode_sample()
    check_readable(images, len(sample.keys), sampler.errors)
    yield from sample.iterate_features(encoder.dim)


def _encode_labelled(encoder: ImageEncoder, images: ImageSet) -> LabelledFeatures:
    labelled = encode_image_set(encoder, images)
    return LabelledFeatures(labelled.index[:], torch.from_numpy(labelled.labels))
