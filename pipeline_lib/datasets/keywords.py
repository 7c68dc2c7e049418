"""The keywords that a user has given to the images of a photo library, read as positive labels."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from pipeline_lib.datasets.image_set import ImageSet
from pipeline_lib.datasets.matching import (
    add_positive_classes,
    create_set_from_label_lists,
    create_unlabelled_set,
    map_to_vocabulary,
)
from pipeline_lib.datasets.read import has_label_file
from pipeline_lib.errors import InputError
from pipeline_lib.photos import escape_control_characters
from pipeline_lib.photos.discovery import SkippedFiles, find_images
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN
from pipeline_lib.vocabulary.vocabulary import Vocabulary
from pipeline_lib.xmp.files import SidecarLocator
from pipeline_lib.xmp.sidecars import read_user_keywords

log = logging.getLogger(__name__)


class KeywordLibrary(NamedTuple):
    """A directory's images, and those that have a class as a keyword.

    The others are not among `labelled`, because their owner may never have looked at them.
    """

    images: ImageSet  # without labels
    labelled: ImageSet  # a class is positive if it is a keyword, and otherwise unknown


def read_keyword_library(path: Path, vocabulary: Vocabulary) -> KeywordLibrary | None:
    """Read the keywords of the images in `path`. Every level of a hierarchical keyword can match a class.

    Returns:
        None if `path` is not a directory, has no keywords, or has a better source of labels: a label file,
        or class directories that label at least as many images.

    Raises:
        MissingLabelsError: If keywords are the only labels, and none of them is a class.
    """
    label_classes = add_positive_classes(vocabulary)
    if not path.is_dir() or has_label_file(path, label_classes):
        return None
    paths = list(find_images([path], SkippedFiles()))
    class_directory_count = _count_class_directory_images(paths, path, label_classes)
    if class_directory_count == len(paths):
        return None
    names_by_path = _read_keyword_names(paths)
    if not names_by_path:
        if paths and not class_directory_count:
            log.info("no image in %s has a keyword; those that wordsight wrote do not count", path)
        return None
    images = create_set_from_label_lists(list(names_by_path), list(names_by_path.values()), label_classes)
    is_positive = images.labels == POSITIVE
    rows = np.flatnonzero(is_positive.any(1)).tolist()
    if class_directory_count >= max(1, len(rows)):
        return None
    images = replace(images, labels=np.where(is_positive, POSITIVE, UNKNOWN).astype(np.int8)).take(rows)
    images = images.with_notes(f"{len(rows)} of the {len(paths)} images in {path} have a class as a keyword")
    labelled = map_to_vocabulary(images, vocabulary, path, infer_opposites=True)
    return KeywordLibrary(create_unlabelled_set(paths), labelled)


def _read_keyword_names(paths: list[Path]) -> dict[Path, list[str]]:
    """Return the names on all levels of the user's keywords, for each image that has any."""
    locator, names_by_path = SidecarLocator(), {}
    for path in tqdm(paths, desc="reading keywords", leave=False, delay=2, disable=None):
        try:
            keywords = read_user_keywords(path, locator)
        except (InputError, OSError) as error:
            log.warning(escape_control_characters(f"keywords skipped: {error}"))
            continue
        if keywords:
            names_by_path[path] = [name for keyword in keywords for name in keyword if name]
    return names_by_path


def _count_class_directory_images(paths: list[Path], root: Path, vocabulary: Vocabulary) -> int:
    """Return the number of `paths` inside a subdirectory of `root` that is named after a class."""
    return sum(
        any(vocabulary.find_label(name) is not None for name in path.relative_to(root).parts[:-1])
        for path in paths
    )
