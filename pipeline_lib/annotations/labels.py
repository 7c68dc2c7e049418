"""Reads the labels of a document with the common label table reader, and edits them without side effects."""

import re
from pathlib import Path

import numpy as np

from pipeline_lib.annotations.document import Document, ImageRecord
from pipeline_lib.annotations.layouts import Edits, WideLayout, select_layout
from pipeline_lib.datasets.image_table import ImageTable
from pipeline_lib.datasets.label_table import parse_label_table
from pipeline_lib.datasets.matching import map_to_vocabulary
from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.labels import UNKNOWN, propagate_labels
from pipeline_lib.vocabulary.vocabulary import Vocabulary, normalize_name

MAX_REPAIR_PASSES = 3

type Labels = dict[ImageRecord, np.ndarray]  # int8 [classes] each


def read_labels(document: Document, vocabulary: Vocabulary, table_path: Path) -> Labels:
    """Return the labels of each record. Errors name `table_path`."""
    records = list(dict.fromkeys(row.record for row in document.rows))
    layout = select_layout(document, vocabulary)
    if not records or (isinstance(layout, WideLayout) and not layout.class_columns):
        return {record: np.full(len(vocabulary), UNKNOWN, np.int8) for record in records}
    # The reader identifies an image by its path, which two records may share, so each gets a unique prefix.
    names = {record: f"/record-{index}/{record.path.name}" for index, record in enumerate(records)}
    rows = ((row.line_number, names[row.record], row.cells) for row in document.rows)
    try:
        images = parse_label_table(table_path, ImageTable(document.header, rows), vocabulary)
    except InputError as error:
        raise InputError(re.sub(r"/record-\d+/", "", str(error))) from None
    if not images.classes:
        return {record: np.full(len(vocabulary), UNKNOWN, np.int8) for record in records}
    labels = np.ascontiguousarray(map_to_vocabulary(images, vocabulary, table_path).labels)
    return dict(zip(records, labels, strict=True))


def edit_labels(
    document: Document, vocabulary: Vocabulary, labels: Labels, edits: Edits, table_path: Path
) -> Labels:
    """Apply `edits` to a document that has `labels`, and return its new labels.

    An empty cell or an unlisted label can mean no or unknown, depending on the rest of the table. Where an
    edit would change that meaning, the label is written out. This includes labels outside `vocabulary`.
    """
    layout = select_layout(document, vocabulary)
    new_labels = _apply_to_labels(labels, edits, vocabulary)
    if not layout.has_implicit_labels:
        layout.apply_edits(edits)
        return new_labels

    expectations = [(vocabulary, new_labels)]
    foreign_names = {normalize_name(label): label for label in layout.get_foreign_labels()}
    if foreign_names:
        # The classes that are asked for affect the reading too, so check these alone and with the others.
        foreign = Vocabulary.from_names(foreign_names.values())
        foreign_labels = read_labels(document, foreign, table_path)
        unknown = np.full(len(foreign), UNKNOWN, np.int8)
        all_labels = {
            record: np.concatenate([row, foreign_labels.get(record, unknown)])
            for record, row in new_labels.items()
        }
        expectations += [
            (foreign, foreign_labels),
            (Vocabulary(vocabulary.definitions + foreign.definitions), all_labels),
        ]
    layout.apply_edits(edits)
    for _ in range(MAX_REPAIR_PASSES):
        repair_counts = [_repair_labels(document, *expectation, table_path) for expectation in expectations]
        if not any(repair_counts):
            return new_labels
    raise InputError(f"{table_path} cannot store this answer without changing other labels: use a new table")


def _apply_to_labels(labels: Labels, edits: Edits, vocabulary: Vocabulary) -> Labels:
    unknown = np.full(len(vocabulary), UNKNOWN, np.int8)
    edited = {record: labels.get(record, unknown).copy() for record, _ in edits}
    for (record, index), label in edits.items():
        edited[record][index] = label
    rows = np.array(list(edited.values()), np.int8).reshape(-1, len(vocabulary))
    rows = propagate_labels(vocabulary, rows, infer_negatives=False, overwrite_ancestors=True)
    return labels | dict(zip(edited, rows, strict=True))


def _repair_labels(document: Document, vocabulary: Vocabulary, expected: Labels, table_path: Path) -> int:
    """Write each label that is not read as `expected`, and return their number."""
    unknown = np.full(len(vocabulary), UNKNOWN, np.int8)
    actual, edits = read_labels(document, vocabulary, table_path), {}
    for record in expected | actual:
        row, expected_row = actual.get(record, unknown), expected.get(record, unknown)
        for index in np.flatnonzero(row != expected_row).tolist():
            edits[record, index] = int(expected_row[index])
    if edits:
        select_layout(document, vocabulary).apply_edits(edits)
    return len(edits)
