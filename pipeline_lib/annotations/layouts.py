"""Edits a label in a table of either layout: one column per class, or a column that names the labels."""

import re
from collections import defaultdict
from collections.abc import Mapping

from pipeline_lib.annotations.document import Document, ImageRecord, Row
from pipeline_lib.datasets.label_table import (
    CELL_CODES,
    EMPTY_CELL,
    LABEL_SEPARATORS,
    LIST_HEADINGS,
    MINUS_ONE_CELL,
    VALUE_HEADINGS,
)
from pipeline_lib.store.text_tables import escape_formula, normalize_heading, unescape_formula
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN
from pipeline_lib.vocabulary.vocabulary import Vocabulary

DEFAULT_MARKS = {POSITIVE: "1", NEGATIVE: "0", UNKNOWN: "?"}
SEPARATOR_PATTERN = re.compile(f"([{LABEL_SEPARATORS}] *)")

type Edits = Mapping[tuple[ImageRecord, int], int]  # the new label, by image and class index


def select_layout(document: Document, vocabulary: Vocabulary) -> WideLayout | LongLayout:
    """Return the layout in which `read_label_table` would read `document`."""
    if document.header and not any(document.header):  # a table without a header lists labels
        document.header = ["labels"] * len(document.header)
    wide = WideLayout(document, vocabulary)
    has_class_column = not set(wide.class_columns).isdisjoint(wide.mark_columns)
    list_columns = [
        column
        for column, heading in enumerate(document.header)
        if normalize_heading(heading) in LIST_HEADINGS
    ]
    if has_class_column or not list_columns:
        return wide
    for column in reversed(range(len(document.header))):  # labels whose commas were not quoted
        if document.header[column]:
            break
        document.header[column] = "labels"
        list_columns.append(column)
    return LongLayout(document, vocabulary, list_columns)


class WideLayout:
    """One column per class, with a mark such as 1, 0 or ? in each cell."""

    def __init__(self, document: Document, vocabulary: Vocabulary) -> None:
        self._document, self._vocabulary = document, vocabulary
        class_indices = map(vocabulary.find_label, document.header)
        self.class_columns = {
            column: index for column, index in enumerate(class_indices) if index is not None
        }
        values = [{row.cells[column] for row in document.rows} for column in range(len(document.header))]
        self.mark_columns = [  # of this tagger's classes and of others
            column
            for column, cells in enumerate(values)
            if document.header[column] and cells != {""} and all(cell.lower() in CELL_CODES for cell in cells)
            if cells or column in self.class_columns
        ]
        label_columns = {*self.class_columns, *self.mark_columns}
        self._marks = _find_marks({cell for column in label_columns for cell in values[column]})
        # The meaning of an empty cell depends on the other cells.
        self.has_implicit_labels = any("" in values[column] for column in label_columns)

    def get_foreign_labels(self) -> list[str]:
        """Return the headings of the label columns that are not among the classes."""
        return [
            self._document.header[column] for column in self.mark_columns if column not in self.class_columns
        ]

    def apply_edits(self, edits: Edits) -> None:
        document = self._document
        indices = {index for _, index in edits} if document.rows else range(len(self._vocabulary))
        for index in sorted(set(indices) - set(self.class_columns.values())):
            column = document.add_column(self._vocabulary.names[index], DEFAULT_MARKS[UNKNOWN])
            self.class_columns[column] = index
        label_columns = {*self.class_columns, *self.mark_columns}
        unlabelled_cells = ["?" if column in label_columns else "" for column in range(len(document.header))]
        columns_by_class = defaultdict(list)
        for column, index in self.class_columns.items():
            columns_by_class[index].append(column)

        rows = _group_rows(document)
        for (record, index), label in edits.items():
            if record not in rows:
                rows[record].append(Row(record, unlabelled_cells.copy()))
                document.rows += rows[record]
            for row in rows[record]:
                for column in columns_by_class[index]:
                    row.cells[column] = self._marks[label]
        edited = {record for record, _ in edits}
        document.rows = [
            row for row in document.rows if row.record not in edited or row.cells != unlabelled_cells
        ]

    def rename_class(self, index: int, new_name: str) -> None:
        for column in self.class_columns:
            if self.class_columns[column] == index:
                self._document.header[column] = new_name


class LongLayout:
    """A column that names one or more labels, and a column that says whether the image has them."""

    has_implicit_labels = True  # the meaning of a label that an image lacks depends on the other rows

    def __init__(self, document: Document, vocabulary: Vocabulary, list_columns: list[int]) -> None:
        self._document, self._vocabulary, self._list_columns = document, vocabulary, list_columns

    def get_foreign_labels(self) -> list[str]:
        """Return the labels that are not among the classes."""
        cells = {row.cells[column] for row in self._document.rows for column in self._list_columns}
        labels = {_clean_label(part) for cell in cells for part in self._split_cell(cell)[::2]}
        return sorted(
            label
            for label in labels
            if label.lower() not in CELL_CODES and self._vocabulary.find_label(label) is None
        )

    def apply_edits(self, edits: Edits) -> None:
        document = self._document
        cells = {row.cells[column] for row in document.rows for column in self._list_columns}
        has_lists = any(len(self._split_cell(cell)) > 1 for cell in cells)
        keys = [normalize_heading(heading) for heading in document.header]
        value_column = next((column for column, key in enumerate(keys) if key in VALUE_HEADINGS), None)
        if value_column is None:
            value_column, has_lists = document.add_column("value", DEFAULT_MARKS[POSITIVE]), True
        marks = _find_marks({row.cells[value_column] for row in document.rows})

        rows = _group_rows(document)
        obsolete_rows: set[Row] = set()
        new_labels: defaultdict[tuple[ImageRecord, int, str], list[str]] = defaultdict(list)
        for (record, index), label in edits.items():
            updated = [row for row in rows[record] if self._edit_row(row, index, value_column, marks[label])]
            if label == UNKNOWN:  # a row with only a label and its value says nothing any more
                obsolete_rows.update(row for row in updated if sum(map(bool, row.cells)) == 2)
            if not updated:
                name = self._vocabulary.names[index]
                shares_row = has_lists and not SEPARATOR_PATTERN.search(name)
                new_labels[record, label, "" if shares_row else name].append(name)
        document.rows = [row for row in document.rows if row not in obsolete_rows]
        for (record, label, _), names in new_labels.items():
            row = Row(record, [""] * len(document.header))
            row.cells[self._list_columns[0]] = escape_formula(";".join(names))
            row.cells[value_column] = marks[label]
            document.rows.append(row)

    def rename_class(self, index: int, new_name: str) -> None:
        for row in self._document.rows:
            for column in self._list_columns:
                parts = self._split_cell(row.cells[column])
                renamed = [new_name if self._is_class(part, index) else part for part in parts]
                if renamed != parts:
                    row.cells[column] = _join_cell(renamed, row.cells[column])

    def _edit_row(self, row: Row, index: int, value_column: int, mark: str) -> bool:
        """Set the value of a row that names only the class, and return True. Else remove the class."""
        parts_by_column = {column: self._split_cell(row.cells[column]) for column in self._list_columns}
        labels = [part for parts in parts_by_column.values() for part in parts[::2] if part]
        if len(labels) == 1 and self._is_class(labels[0], index) and "?" not in labels[0]:
            row.cells[value_column] = mark
            return True
        for column, parts in parts_by_column.items():
            kept = [i for i in range(0, len(parts), 2) if not self._is_class(parts[i], index)]
            if len(kept) < len(parts[::2]):
                remaining = [part for i in kept for part in parts[i : i + 2]][: 2 * len(kept) - 1]
                row.cells[column] = _join_cell(remaining, row.cells[column])
        return False

    def _split_cell(self, cell: str) -> list[str]:
        """Return the cell's labels at the even indices, and the separators between them."""
        cell = unescape_formula(cell)
        if self._vocabulary.find_label(cell) is not None:
            return [cell]
        return SEPARATOR_PATTERN.split(cell.removeprefix("[").removesuffix("]"))

    def _is_class(self, label: str, index: int) -> bool:
        return index in (self._vocabulary.find_label(label), self._vocabulary.find_label(_clean_label(label)))


def _clean_label(label: str) -> str:
    """Remove quotation marks, and the question mark that makes a label unknown."""
    return label.replace("(?)", "").strip("'\"? ")


def _join_cell(parts: list[str], original_cell: str) -> str:
    text = "".join(parts)
    return f"[{text}]" if original_cell.startswith("[") else escape_formula(text)


def _group_rows(document: Document) -> defaultdict[ImageRecord, list[Row]]:
    rows = defaultdict(list)
    for row in document.rows:
        rows[row.record].append(row)
    return rows


def _find_marks(cells: set[str]) -> dict[int, str]:
    """Return the text to write for each label: the table's own spelling of yes and no, if it has one."""
    marks = dict(DEFAULT_MARKS)
    for cell in sorted(cells):
        meaning = CELL_CODES.get(cell.lower(), EMPTY_CELL)
        if meaning in (POSITIVE, NEGATIVE, MINUS_ONE_CELL):
            marks[POSITIVE if meaning == POSITIVE else NEGATIVE] = cell
    return marks
