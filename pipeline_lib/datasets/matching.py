"""Mapping a source's labels to the user's classes, which may be fewer or spelled differently."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline_lib.datasets.image_set import ImageSet, MissingLabelsError, get_image_id
from pipeline_lib.errors import format_truncated_list
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN, fill_opposite_labels, propagate_labels
from pipeline_lib.vocabulary.vocabulary import Vocabulary


def create_unlabelled_set(paths: list[Path]) -> ImageSet:
    return ImageSet(paths, list(map(get_image_id, paths)), [], np.zeros((len(paths), 0), np.int8))


def create_image_set(paths: list[Path], label_lists: list[list[str]], classes: list[str]) -> ImageSet:
    """Create a set for a source that declares its `classes`. A class is negative unless it is listed."""
    columns = {name: column for column, name in enumerate(dict.fromkeys(classes))}
    labels = np.zeros((len(paths), len(columns)), np.int8)
    for row, names in zip(labels, label_lists, strict=True):
        row[[columns[name] for name in names]] = POSITIVE
    return ImageSet(paths, list(map(get_image_id, paths)), list(columns), labels)


def create_set_from_label_lists(
    paths: list[Path], label_lists: list[list[str]], vocabulary: Vocabulary
) -> ImageSet:
    """Create a set from each image's labels. A class that any image lists is negative for the others.

    In a list, a synonym counts as its class even if the class's own name also occurs.
    """
    index_by_label = {label: vocabulary.find_label(label) for names in label_lists for label in names}
    indices = [index for index in dict.fromkeys(index_by_label.values()) if index is not None]
    column_by_index = {index: column for column, index in enumerate(indices)}
    column_by_label = {
        label: column_by_index[index] for label, index in index_by_label.items() if index is not None
    }
    labels = np.zeros((len(paths), len(indices)), np.int8)
    for row, names in zip(labels, label_lists, strict=True):
        row[[column_by_label[label] for label in names if label in column_by_label]] = POSITIVE
    classes = [vocabulary.names[index] for index in indices]
    unused = tuple(label for label in index_by_label if label not in column_by_label)
    return ImageSet(paths, list(map(get_image_id, paths)), classes, labels, unused=unused)


def require_known_class(images: ImageSet, vocabulary: Vocabulary, source: Path) -> None:
    """Raise MissingLabelsError if no label of `images` is a class of `vocabulary`."""
    if all(vocabulary.find_label(label) is None for label in images.classes):
        classes = format_truncated_list(vocabulary.names)
        labels = format_truncated_list([*images.unused, *images.classes]) or "none"
        raise MissingLabelsError(f"{source} labels none of the classes ({classes}). Its labels are: {labels}")


def add_positive_classes(vocabulary: Vocabulary) -> Vocabulary:
    """Append the positive class of each negated class, so that the label "people" decides "no people"."""
    missing = [
        definition for definition in vocabulary.positive if vocabulary.find_label(definition.name) is None
    ]
    return Vocabulary([*vocabulary, *missing], vocabulary.language) if missing else vocabulary


def map_to_vocabulary(
    images: ImageSet, vocabulary: Vocabulary, source: Path, *, infer_opposites: bool = False
) -> ImageSet:
    """Return `images` with one column per class of `vocabulary`. `source` is named in errors.

    A class takes the column with its name, or otherwise those of its synonyms. The ancestors of a positive
    class are positive. With `infer_opposites`, a class and its negation complete each other's labels.
    """
    names = vocabulary.names
    if infer_opposites:
        vocabulary = add_positive_classes(vocabulary)
    require_known_class(images, vocabulary, source)
    named_indices = set(map(vocabulary.find, images.classes))
    columns_by_index: dict[int, list[int]] = {}
    unused = list(images.unused)
    for column, label in enumerate(images.classes):
        index = vocabulary.find_label(label)
        if index is None or (index in named_indices and vocabulary.find(label) is None):
            unused.append(label)
        else:
            columns_by_index.setdefault(index, []).append(column)

    labels = np.full((len(images.paths), len(vocabulary)), UNKNOWN, np.int8, order="F")
    for index, columns in columns_by_index.items():
        values = images.labels[:, columns]
        labels[:, index] = np.where((values == POSITIVE).any(axis=1), POSITIVE, values.min(axis=1))
    labels = propagate_labels(vocabulary, labels, infer_negatives=False, overwrite_ancestors=True)
    covered: set[int | None] = set(columns_by_index)
    if infer_opposites:
        fill_opposite_labels(vocabulary, labels)
        covered.update(map(vocabulary.get_opposite, columns_by_index))

    notes = list(images.notes)
    uncovered = [name for index, name in enumerate(names) if index not in covered]
    if uncovered:
        notes.append(f"classes without labels, read as unknown: {format_truncated_list(uncovered, 20)}")
    if unused:
        notes.append(f"labels that are not among the classes, skipped: {format_truncated_list(unused)}")
    return replace(
        images, classes=names, labels=labels[:, : len(names)], notes=tuple(notes), unused=tuple(unused)
    )
