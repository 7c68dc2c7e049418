"""Label tables in two layouts: a column that lists each image's labels, or one column per class.

An omitted label is unknown if the table has an explicit negative anywhere. A table with only positives
lists each image's labels exhaustively, so there an omitted label is negative.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import numpy as np

from pipeline_lib.datasets.image_set import ImageSet, MissingLabelsError, get_image_id
from pipeline_lib.datasets.image_table import ImageRow, ImageTable, open_image_table, resolve_table_paths
from pipeline_lib.datasets.matching import create_set_from_label_lists, create_unlabelled_set
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.store.text_tables import normalize_heading, unescape_formula
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN
from pipeline_lib.vocabulary.vocabulary import Vocabulary, normalize_name

# Headings of a column that lists labels.
LIST_HEADINGS = {
    *("label", "labels", "labelname", "tag", "tags", "tagname", "class", "classes", "classname"),
    *("keyword", "keywords", "category", "categories", "categoryname"),
}
# Headings of a column that states whether the label in the same row is present.
VALUE_HEADINGS = {
    *("value", "present", "ispresent", "presence", "answer", "truth"),
    *("confidence", "score", "probability"),
}
# Headings of a column whose zeros and ones are identifiers.
ID_HEADINGS = {"", "id", "index", "unnamed", "labelid", "classid", "categoryid"}
FINGERPRINT_HEADING = "fingerprint"  # the column that identifies each image in an answer table
LABEL_SEPARATORS = "\n\r\t|;；,，、"
SAMPLE_ROW_COUNT = 1000  # rows from which the layout is detected
# A parsed cell is POSITIVE, NEGATIVE or one of these codes.
EMPTY_CELL, UNKNOWN_CELL, MINUS_ONE_CELL, INVALID_CELL = 2, 3, 4, 5
CELL_CODES = {
    **dict.fromkeys(["1", "x", "y", "yes", "true", "✓", "✔", "☑"], POSITIVE),
    **dict.fromkeys(["0", "n", "no", "false"], NEGATIVE),
    **dict.fromkeys(["?", "unknown", "na", "n/a", "#n/a", "nan", "null"], UNKNOWN_CELL),
    "": EMPTY_CELL,
    "-1": MINUS_ONE_CELL,
}
LABEL_BY_CODE = {POSITIVE: POSITIVE, NEGATIVE: NEGATIVE, MINUS_ONE_CELL: NEGATIVE}


def read_label_table(file: Path, vocabulary: Vocabulary | None) -> ImageSet:
    """Read a CSV or TSV label table, or only its paths if `vocabulary` is None."""
    if vocabulary is None:
        paths, _ = resolve_table_paths(file, [name for _, name, _ in open_image_table(file).rows])
        return create_unlabelled_set(paths)
    return parse_label_table(file, open_image_table(file), vocabulary)


def parse_label_table(file: Path, table: ImageTable, vocabulary: Vocabulary) -> ImageSet:
    """Read the labels in `table`. `file` is named in errors, and relative paths start at its directory."""
    first_rows = list(islice(table.rows, SAMPLE_ROW_COUNT))
    table = ImageTable(table.header, chain(first_rows, table.rows))
    # A class may be named "labels" or "notes", so the cells determine what such a column is.
    class_columns = [i for i, name in enumerate(table.header) if vocabulary.find_label(name) is not None]
    for column in class_columns:
        codes = {_parse_cell(cells[column]) for _, _, cells in first_rows}
        if INVALID_CELL not in codes and codes != {EMPTY_CELL}:
            return _read_class_columns(file, table, vocabulary)
    list_columns = [i for i, name in enumerate(table.header) if normalize_heading(name) in LIST_HEADINGS]
    if class_columns and not list_columns:
        return _read_class_columns(file, table, vocabulary)
    if not list_columns and sum(map(bool, table.header)) > 1:
        raise MissingLabelsError(
            f"{file} has no column named 'labels', and none named after one of the classes"
        )
    return _read_label_lists(file, table, list_columns, vocabulary)


def split_labels(cell: str, is_class: Callable[[str], bool], separators: str = LABEL_SEPARATORS) -> list[str]:
    """Split `cell` at each of `separators` in turn, but never inside a class name."""
    if not is_class(cell):
        cell = cell.strip("[]'\" ")  # a Python or JSON list
    if not separators or (is_class(cell) and not all(map(is_class, re.split(f"[{LABEL_SEPARATORS}]", cell)))):
        return [cell] if cell else []
    return [
        label
        for part in cell.split(separators[0])
        for label in split_labels(part.strip(), is_class, separators[1:])
    ]


def _read_label_lists(
    file: Path, table: ImageTable, list_columns: list[int], vocabulary: Vocabulary
) -> ImageSet:
    rows = list(table.rows)
    label_lists = []
    for line, _, cells in rows:
        if list_columns:  # cells beyond the header are labels whose commas were not quoted
            cells = [cells[column] for column in list_columns] + cells[len(table.header) :]
        label_lists.append(_parse_label_list(cells, vocabulary, f"{file}, line {line}"))
    paths, image_indices = resolve_table_paths(file, [name for _, name, _ in rows])
    value_column = _find_value_column(file, table.header, list_columns, rows, label_lists)

    values: dict[tuple[int, str], int] = {}  # by image index and label
    incomplete_images = set()  # their lists contain "?", so they may have further labels
    for (line, name, cells), image_index, labels in zip(rows, image_indices, label_lists, strict=True):
        code = POSITIVE if value_column is None else _parse_cell(cells[value_column])
        if code == INVALID_CELL and value_column is not None:
            raise _create_invalid_cell_error(file, line, cells[value_column], table.header[value_column])
        for label in labels:
            if vocabulary.find_label(label) is None and _parse_cell(label) == UNKNOWN_CELL:
                incomplete_images.add(image_index)
                continue
            class_name, value = _resolve_label(label, code, vocabulary)
            previous_value = values.get((image_index, class_name), UNKNOWN)
            if {previous_value, value} == {POSITIVE, NEGATIVE}:
                raise InputError(f"{file}, line {line}: {name} is listed twice, with labels that disagree")
            values[image_index, class_name] = max(previous_value, value)
    if value_column is not None:
        codes = {_parse_cell(cells[value_column]) for _, _, cells in rows}
        if {NEGATIVE, MINUS_ONE_CELL} <= codes:
            raise _create_ambiguous_negatives_error(file)
    return _create_set_from_values(paths, values, incomplete_images, vocabulary)


def _parse_label_list(cells: list[str], vocabulary: Vocabulary, location: str) -> list[str]:
    """Return the labels in one row's `cells`, and raise if the row is ambiguous."""

    def is_class(label: str) -> bool:
        return vocabulary.find_label(label) is not None

    labels = [label for cell in cells for label in split_labels(unescape_formula(cell), is_class)]
    match labels:
        case [label] if not is_class(label) and all(map(is_class, label.split())):
            raise InputError(f"{location}: if {label!r} is several labels, put ';' between them")
        case [label, value] if is_class(label) and not is_class(value):
            if _parse_cell(value) in (NEGATIVE, MINUS_ONE_CELL):
                raise InputError(
                    f"{location}: if {value!r} means that {label!r} is absent, "
                    "add the header path,label,value"
                )
    return labels


def _resolve_label(label: str, code: int, vocabulary: Vocabulary) -> tuple[str, int]:
    """Return the class name (or `label`, if it is no class) and its value. "dog?" is an unknown "dog"."""
    index = vocabulary.find_label(label)
    if index is None:
        uncertain_index = vocabulary.find_label(label.replace("(?)", "").strip("? "))
        if uncertain_index is not None:
            return vocabulary.names[uncertain_index], UNKNOWN
    return label if index is None else vocabulary.names[index], LABEL_BY_CODE.get(code, UNKNOWN)


def _create_set_from_values(
    paths: list[Path], values: dict[tuple[int, str], int], incomplete_images: set[int], vocabulary: Vocabulary
) -> ImageSet:
    label_lists: list[list[str]] = [[] for _ in paths]
    for image_index, label in values:
        label_lists[image_index].append(label)
    images = create_set_from_label_lists(paths, label_lists, vocabulary)
    if NEGATIVE in values.values():
        images.labels[:] = UNKNOWN
        images = images.with_notes("labels with no row are read as unknown, since the table has negatives")
    else:
        images.labels[list(incomplete_images)] = UNKNOWN
    column_by_class = {name: column for column, name in enumerate(images.classes)}
    for (image_index, label), value in values.items():
        if label in column_by_class:
            images.labels[image_index, column_by_class[label]] = value
    return images


def _find_value_column(
    file: Path, header: list[str], list_columns: list[int], rows: list[ImageRow], label_lists: list[list[str]]
) -> int | None:
    """Return the column that states whether each row's label is present, as in `b.jpg,dog,0`."""
    if not list_columns:
        return None
    other_columns = [column for column, name in enumerate(header) if name and column not in list_columns]
    value_columns = [
        column for column in other_columns if normalize_heading(header[column]) in VALUE_HEADINGS
    ]
    if len(value_columns) > 1:
        headings = format_truncated_list([header[column] for column in value_columns])
        raise InputError(f"{file} has several value columns, {headings}: keep one")
    if value_columns:
        return value_columns[0]
    if all(len(labels) == 1 for labels in label_lists):
        for column in other_columns:
            codes = {_parse_cell(cells[column]) for _, _, cells in rows}
            is_binary = POSITIVE in codes and codes & {NEGATIVE, MINUS_ONE_CELL} and INVALID_CELL not in codes
            if is_binary and normalize_heading(header[column]) not in ID_HEADINGS:
                raise InputError(
                    f"{file}: the column {header[column]!r} may state whether each row's label is present. "
                    "Rename it to 'value' if it does, and otherwise remove it"
                )
    return None


def _read_class_columns(file: Path, table: ImageTable, vocabulary: Vocabulary) -> ImageSet:
    header = table.header
    is_class_column = np.array([vocabulary.find_label(name) is not None for name in header])
    names, codes = _parse_rows(file, table, is_class_column)
    row_labels, notes = _convert_codes_to_labels(file, header, codes, is_class_column)

    paths, image_indices = resolve_table_paths(file, names)
    labels = np.full((len(paths), is_class_column.sum()), UNKNOWN, np.int8)
    for image_index, name, row in zip(image_indices, names, row_labels, strict=True):
        if _find_conflicts(labels[image_index], row).any():
            raise InputError(f"{file} lists {name} twice, with labels that disagree")
        labels[image_index] = np.maximum(labels[image_index], row)

    classes = [header[column] for column in np.flatnonzero(is_class_column)]
    other_headings = [header[column] for column in np.flatnonzero(~is_class_column)]
    unused = tuple(name for name in other_headings if name and normalize_heading(name) != FINGERPRINT_HEADING)
    classes, labels = _merge_duplicate_columns(file, paths, classes, labels, vocabulary)
    return ImageSet(paths, list(map(get_image_id, paths)), classes, labels, tuple(notes), unused)


def _parse_rows(file: Path, table: ImageTable, is_class_column: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return each row's path, and the cell codes as int8 [rows, columns]."""
    names, codes = [], bytearray()
    for line, name, cells in table.rows:
        if len(cells) > len(table.header):
            raise InputError(f"{file}, line {line}: there are more cells than headings")
        row = list(map(_parse_cell, cells))
        if INVALID_CELL in row:
            for column in np.flatnonzero(is_class_column):
                if row[column] == INVALID_CELL:
                    raise _create_invalid_cell_error(file, line, cells[column], table.header[column])
        names.append(name)
        codes.extend(row)
    return names, np.frombuffer(codes, np.int8).reshape(len(names), -1)


def _convert_codes_to_labels(
    file: Path, header: list[str], codes: np.ndarray, is_class_column: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Return the labels of the class columns, and notes on how ambiguous cells were read."""
    has_zero = (codes == NEGATIVE).any(axis=0)
    has_minus_one = (codes == MINUS_ONE_CELL).any(axis=0)
    has_empty = (codes == EMPTY_CELL).any(axis=0)
    has_invalid = (codes == INVALID_CELL).any(axis=0)
    has_heading = np.array([bool(name) for name in header])
    # Another column may be a class of another tagger. It indicates what an empty cell means only if it has
    # both empty cells and negatives. A column without empty cells, such as `rotated`, indicates nothing.
    is_informative = is_class_column | (has_empty & ~has_invalid & has_heading)
    negative_headings = [header[i] for i in np.flatnonzero((has_zero | has_minus_one) & is_informative)]
    if has_zero[is_informative].any() and has_minus_one[is_class_column].any():
        raise _create_ambiguous_negatives_error(file)

    notes = []
    if has_empty[is_class_column].any():
        if negative_headings:
            example = format_truncated_list(negative_headings, 1)
            notes.append(f"empty cells read as unknown, since the table has negatives under {example}")
        else:
            notes.append("empty cells read as no, since no class column has a 0")
    if has_minus_one[is_class_column].any():
        notes.append("-1 read as no")
    label_by_code = LABEL_BY_CODE | {EMPTY_CELL: UNKNOWN if negative_headings else NEGATIVE}
    lookup = np.array([label_by_code.get(code, UNKNOWN) for code in range(INVALID_CELL)], np.int8)
    return lookup[codes[:, is_class_column]], notes


def _merge_duplicate_columns(
    file: Path, paths: list[Path], classes: list[str], labels: np.ndarray, vocabulary: Vocabulary
) -> tuple[list[str], np.ndarray]:
    """Merge the columns that have one class's name. Columns of synonyms may differ, and stay separate."""
    first_columns: dict[int | str, int] = {}
    for column, name in enumerate(classes):
        index = vocabulary.find(name)
        first_column = first_columns.setdefault(normalize_name(name) if index is None else index, column)
        if first_column == column:
            continue
        conflicts = _find_conflicts(labels[:, first_column], labels[:, column])
        if conflicts.any():
            raise InputError(
                f"{file} has two columns for one class, {classes[first_column]!r} and {name!r}, "
                f"which disagree about {paths[conflicts.argmax()].name}: keep one"
            )
        labels[:, first_column] = np.maximum(labels[:, first_column], labels[:, column])
    kept_columns = list(first_columns.values())
    return [classes[column] for column in kept_columns], labels[:, kept_columns]


def _find_conflicts(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return where one label is positive and the other negative. No other pair has that sum."""
    return first + second == POSITIVE + NEGATIVE


@lru_cache(maxsize=1024)
def _parse_cell(cell: str) -> int:
    with suppress(ValueError):
        cell = f"{float(cell.replace(',', '.')):g}"  # 1.0, 1,00 and 1E+00 are all 1
    return CELL_CODES.get(cell.lower(), INVALID_CELL)


def _create_invalid_cell_error(file: Path, line: int, cell: str, heading: str) -> InputError:
    return InputError(f"{file}, line {line}: {cell!r} under {heading!r} is not 1, 0 or ?")


def _create_ambiguous_negatives_error(file: Path) -> InputError:
    return InputError(
        f"{file} has both 0 and -1, and either may mean unknown: write 0 for no and ? for unknown"
    )
