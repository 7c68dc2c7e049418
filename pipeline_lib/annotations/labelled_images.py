"""Reads any source of labelled images, and resolves the rows of an answers table by image content."""

from contextlib import suppress
from pathlib import Path

from pipeline_lib.annotations.document import is_answer_table
from pipeline_lib.annotations.table import AnswerTable
from pipeline_lib.datasets.image_set import ImageSet, MissingLabelsError
from pipeline_lib.datasets.read import read_image_set, select_listed_images
from pipeline_lib.datasets.splits import MissingSplitError
from pipeline_lib.vocabulary.vocabulary import Vocabulary

# VOC's `trainval` includes `val`, so it is the last choice. "val" also matches its synonyms.
SPLIT_SPELLINGS = {"train": ("train", "training", "trainval"), "val": ("val",), "test": ("test", "testing")}


def read_labelled_images(
    path: Path,
    split: str | None,
    vocabulary: Vocabulary | None,
    *,
    training: bool = False,
    ids: Path | None = None,
) -> ImageSet:
    """Read a set of images in any supported format.

    The rows of an answers table are matched to files by fingerprint, so a renamed image keeps its labels.

    Args:
        path: A label file or a dataset directory.
        split: The split to read, for a dataset that has several.
        vocabulary: The classes whose labels to read. With None, the result has no label columns.
        training: Whether the default split is the training split and not the evaluation split.
        ids: A file with one id or file name per line, which limits the set to those images.

    Raises:
        InputError: If `path` cannot be read, or has no images.
    """
    table_path = None if split else _find_answer_table(path)
    if vocabulary is None or table_path is None:
        return read_image_set(path, split, vocabulary, training=training, ids=ids)
    images = AnswerTable(table_path, vocabulary).read_image_set()
    return select_listed_images(images, ids) if ids else images


def read_splits(path: Path, vocabulary: Vocabulary) -> dict[str, ImageSet]:
    """Read the training, validation and test splits that a source has. Unlabelled ones are left out.

    Returns:
        The images under the keys "train", "val" and "test", or under "" if there is only one set.

    Raises:
        InputError: If `path` cannot be read, or has no images.
    """
    splits = {}
    for name, spellings in SPLIT_SPELLINGS.items():
        for spelling in spellings:
            with suppress(MissingSplitError, MissingLabelsError):
                splits[name] = read_labelled_images(path, spelling, vocabulary)
                break
    if len(splits) > 1:
        return splits
    return {"": read_labelled_images(path, None, vocabulary, training=True)}


def _find_answer_table(path: Path) -> Path | None:
    """Return `path`, or the label file of the directory `path`, if it is an answers table."""
    if path.is_dir():
        csv_paths = list(path.glob("[!.]*.csv"))
        is_only_source = len(csv_paths) == 1 and not any(path.glob("[!.]*/"))
        path = csv_paths[0] if is_only_source else path / "labels.csv"
    return path if is_answer_table(path) else None
