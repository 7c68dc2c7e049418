"""The CSV tables that `wordsight tag` writes, read as labels, with or without a user's corrections."""

import re
from itertools import islice
from pathlib import Path

import numpy as np

from pipeline_lib.datasets.image_set import ImageSet, get_image_id, to_absolute_path
from pipeline_lib.datasets.image_table import ImageTable, open_image_table, resolve_table_paths
from pipeline_lib.datasets.label_table import SAMPLE_ROW_COUNT, split_labels
from pipeline_lib.datasets.matching import create_set_from_label_lists
from pipeline_lib.errors import InputError
from pipeline_lib.store.text_tables import normalize_heading, unescape_formula
from pipeline_lib.vocabulary.vocabulary import Vocabulary

COMMENT_HEADINGS = {"note", "notes", "comment", "comments"}
SCORE_THRESHOLD = 0.5
# `--scores` writes nine digits. A typed value such as 0.5 may mean "unsure", so it is not taken for a score.
MANY_DIGITS = re.compile(r"[.,]\d{6}")


def is_tag_table(table: ImageTable) -> bool:
    """Return whether `table` has the header of `tags.csv`, and no added column that may hold corrections."""
    keys = sorted(normalize_heading(heading) for heading in table.header if heading)
    return [key for key in keys if key not in COMMENT_HEADINGS] == ["probability", "tag"]


def is_question_table(table: ImageTable) -> bool:
    """Return whether `table` has the columns of a question list, whose rows are not labels."""
    return {"issue", "class", "probability"} <= set(map(normalize_heading, table.header))


def is_score_table(table: ImageTable) -> bool:
    """Return whether the first rows of `table`, which it consumes, hold only computed probabilities."""
    cells = [cell for _, _, row in islice(table.rows, SAMPLE_ROW_COUNT) for cell in row if cell]
    if not any(map(MANY_DIGITS.search, cells)) or None in map(parse_probability, cells):
        return False
    # A label table may have one column of computed numbers beside its zeros and ones.
    return sum(cell not in ("0", "1") for cell in cells) * 2 > len(cells)


def locate_tagged_images(file: Path, names: list[str]) -> tuple[list[Path], list[int]]:
    """`photos_named` for paths relative to where `wordsight tag` ran, which may be above `file`."""
    return resolve_table_paths(file, names, to_absolute_path(file).parents)


def read_tag_table(file: Path, vocabulary: Vocabulary) -> ImageSet:
    """An image has the tags of its rows and no others. A probability of 0 removes a row's tag."""
    table = open_image_table(file)
    keys = list(map(normalize_heading, table.header))
    tag_column, probability_column = keys.index("tag"), keys.index("probability")
    rows = list(table.rows)
    paths, indices = locate_tagged_images(file, [name for _, name, _ in rows])
    labels: list[list[str]] = [[] for _ in paths]
    removed = []
    for index, (line, _, cells) in zip(indices, rows, strict=True):
        tags = split_labels(
            unescape_formula(cells[tag_column]), lambda tag: vocabulary.find_label(tag) is not None
        )
        if _require_probability(cells[probability_column] or "1", file, line):
            labels[index] += tags
        else:
            removed += tags
    # The extra row makes a class whose every tag was removed absent, and not unknown.
    return create_set_from_label_lists([*paths, file], [*labels, removed], vocabulary).take(range(len(paths)))


def read_score_table(file: Path) -> ImageSet:
    """A class is present where its probability reaches `SCORE_THRESHOLD`."""
    table = open_image_table(file)
    columns = [index for index, heading in enumerate(table.header) if heading]
    names, values = [], bytearray()
    for line, name, cells in table.rows:
        names.append(name)
        values.extend(_require_probability(cells[i], file, line) >= SCORE_THRESHOLD for i in columns)
    paths, indices = locate_tagged_images(file, names)
    row_labels = np.frombuffer(values, np.int8).reshape(len(names), len(columns))
    labels = np.zeros((len(paths), len(columns)), np.int8)
    labels[indices] = row_labels
    conflicts = (labels[indices] != row_labels).any(axis=1)
    if conflicts.any():
        raise InputError(f"{file} lists {names[conflicts.argmax()]} twice, with scores that disagree")
    note = f"probabilities of {SCORE_THRESHOLD} or more read as present"
    return ImageSet(
        paths, list(map(get_image_id, paths)), [table.header[i] for i in columns], labels, (note,)
    )


def parse_probability(cell: str) -> float | None:
    try:
        value = float(cell.replace(",", ".").removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return None
    return value if 0 <= value <= 1 else None


def _require_probability(cell: str, file: Path, line: int) -> float:
    probability = parse_probability(cell)
    if probability is None:
        raise InputError(f"{file}, line {line}: {cell!r} is not a probability from 0 to 1")
    return probability
