"""Imports the labels of a read-only source, such as another program's export, into an answers table."""

import logging
from pathlib import Path

import numpy as np

from pipeline_lib.annotations.document import is_answer_table
from pipeline_lib.annotations.fingerprint import FingerprintIndex
from pipeline_lib.annotations.labelled_images import read_labelled_images
from pipeline_lib.annotations.table import AnswerTable, ImageFile, find_path_problem
from pipeline_lib.datasets.image_set import to_absolute_path
from pipeline_lib.datasets.read import is_export
from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.labels import UNKNOWN

ROBOFLOW_TABLE_NAME = "_classes.csv"  # it has the form of a label table, but is part of Roboflow's export

log = logging.getLogger(__name__)


def is_read_only_source(path: Path) -> bool:
    """Return whether `path` holds labels in a format to which answers must not be added."""
    if path.name == ROBOFLOW_TABLE_NAME and path.is_file():
        return not is_answer_table(path)
    return is_export(path)


def import_labels(source: Path, table: AnswerTable) -> None:
    """Copy the labels in `source` to `table`, and log their number.

    The answers that `table` already has take precedence, so repeating an import reverts no correction.

    Args:
        source: A label file or a dataset directory in any supported format. It is not modified.
        table: The answers table to add to.

    Raises:
        InputError: If `source` cannot be read, or names an image that `table` cannot.
    """
    source_labels = _read_labels_by_file(source, table)
    with table.lock():
        table.refresh()
        answered_images = table.get_images()
        answered_index = FingerprintIndex(image.fingerprint for image in answered_images)
        new_labels = {}
        for file, labels in source_labels.items():
            is_new = labels != UNKNOWN
            for position in answered_index.find_all(file.fingerprint):
                is_new &= answered_images[position].labels == UNKNOWN
            for class_index in np.flatnonzero(is_new).tolist():
                new_labels[file, class_index] = int(labels[class_index])
        if new_labels:
            table.write_labels(new_labels)
    log.info("Imported %d new labels from %s into %s", len(new_labels), source, table.path)


def _read_labels_by_file(source: Path, table: AnswerTable) -> dict[ImageFile, np.ndarray]:
    images = read_labelled_images(source, None, table.vocabulary, training=True)
    paths = [to_absolute_path(path) for path in images.paths]
    fingerprints = table.fingerprinter.compute_all(paths)
    labels_by_file = {}
    for path, fingerprint, labels in zip(paths, fingerprints, images.labels, strict=True):
        problem = find_path_problem(path)
        if problem or fingerprint is None:
            raise InputError(f"{source}: cannot import the labels of {path}: {problem or 'it is unreadable'}")
        labels_by_file[ImageFile(path, fingerprint)] = labels
    return labels_by_file
