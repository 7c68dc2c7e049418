"""Reads a question list: a table of images and classes for a person to decide."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline_lib.annotations.document import ImageRecord, parse_fingerprint
from pipeline_lib.annotations.fingerprint import Fingerprinter
from pipeline_lib.annotations.table import identify_files, locate_records
from pipeline_lib.datasets.image_set import MissingLabelsError
from pipeline_lib.datasets.image_table import open_image_table
from pipeline_lib.datasets.label_table import CELL_CODES
from pipeline_lib.datasets.tag_tables import locate_tagged_images, parse_probability
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.photos import escape_control_characters
from pipeline_lib.store.text_tables import normalize_heading, unescape_formula
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE

log = logging.getLogger(__name__)


class ListedQuestion(NamedTuple):
    """Whether the image `photo` shows the class `name`."""

    photo: Path
    name: str
    label: bool | None = None  # the label that is suspected to be wrong
    probability: float | None = None  # of the class, when the list was written


def read_question_list(file: Path, candidates: Sequence[Path] = ()) -> list[ListedQuestion]:
    """Return the questions in `file`, in order. Rows without a class, such as duplicates, are not questions.

    An image is identified by its row's fingerprint, if it has one. Missing images are logged and skipped.

    Args:
        file: A table with the columns `path` and `class`, and optionally `label`, `probability` and
            `fingerprint`.
        candidates: Images among which to find those that are no longer in their recorded directory.

    Raises:
        InputError: If `file` is invalid or has no question, or if none of its images can be found.
    """
    rows = _read_rows(file)
    names = [row["path"] for row in rows]
    distinct_paths, path_indices = locate_tagged_images(file, names)
    records = []
    for row, path_index in zip(rows, path_indices, strict=True):
        path = distinct_paths[path_index]
        fingerprint = parse_fingerprint(row.get("fingerprint", ""), row["path"], path)
        records.append(ImageRecord(row["path"], path, fingerprint))
    located = _locate_images(records, candidates)

    missing = list(dict.fromkeys(record.name for record in records if record not in located))
    examples = escape_control_characters(format_truncated_list(missing, 3))
    if not located:
        raise InputError(f"{file}: none of its images can be found ({examples}): name their new directory")
    if missing:
        log.warning("%s: %d images are missing or changed, and are skipped: %s", file, len(missing), examples)
    return [
        ListedQuestion(
            located[record],
            unescape_formula(row["class"]),
            _parse_label(row.get("label", "")),
            parse_probability(row.get("probability", "")),
        )
        for row, record in zip(rows, records, strict=True)
        if record in located
    ]


def _read_rows(file: Path) -> list[dict[str, str]]:
    """Return the cells, by normalized heading, of each row that names a class."""
    if not file.is_file():
        raise InputError(f"the question list {file} does not exist or is not a file")
    try:
        table = open_image_table(file)
    except MissingLabelsError:
        raise InputError(f"{file} has no questions: no row names an image") from None
    headings = list(map(normalize_heading, table.header))
    if "class" not in headings:
        raise InputError(f"{file} is not a question list: it has no column named 'class'")
    rows = [dict(zip(headings, cells, strict=False)) | {"path": name} for _, name, cells in table.rows]
    rows = [row for row in rows if row["class"]]
    if not rows:
        raise InputError(f"{file} has no questions: no row names a class")
    return rows


def _locate_images(records: list[ImageRecord], candidates: Sequence[Path]) -> dict[ImageRecord, Path]:
    located = {record: record.path for record in records if not record.fingerprint and record.path.is_file()}
    fingerprinter = Fingerprinter()
    files = locate_records(records, identify_files(candidates, fingerprinter), fingerprinter)
    return located | {record: file.path for record, file in files.items()}


def _parse_label(cell: str) -> bool | None:
    label = CELL_CODES.get(cell.lower(), parse_probability(cell))  # pandas saves the labels as 1.0 and 0.0
    return label == POSITIVE if label in (POSITIVE, NEGATIVE) else None
