"""An external model's scores, from a table like the one that `wordsight tag --scores` writes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import logit

from pipeline_lib.datasets.image_set import to_absolute_path
from pipeline_lib.datasets.image_table import normalize_separators, open_image_table
from pipeline_lib.datasets.locate import PathResolver, normalize_file_name
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.vocabulary.vocabulary import Vocabulary

MIN_SATURATED_LOGIT = 16.0  # the smallest logit given to a probability that was rounded to 1


def read_logits(file: Path, paths: Sequence[Path | str], vocabulary: Vocabulary) -> np.ndarray:
    """Read a score table as logits that rank the images exactly as the table does.

    Args:
        file: The table. If all its scores are in [0, 1], they are probabilities; otherwise they are logits.
        paths: The images, in the order of the result's rows.
        vocabulary: The classes, in the order of the result's columns.

    Returns:
        float32 [images, classes].

    Raises:
        InputError: If an image or a class is missing, or a score is invalid.
    """
    scores = read_scores(file, paths, vocabulary)
    if scores.min() >= 0 and scores.max() <= 1:
        scores = logit(scores)
        # Probabilities of 0 and 1 must rank below and above all others.
        limit = 1 + np.abs(scores[np.isfinite(scores)]).max(initial=MIN_SATURATED_LOGIT - 1)
        scores = scores.clip(-limit, limit)
    return scores.astype(np.float32)


def read_scores(file: Path, paths: Sequence[Path | str], vocabulary: Vocabulary) -> np.ndarray:
    """Return the scores of `paths` and `vocabulary` as [images, classes], ignoring other rows and columns."""
    table = open_image_table(file)
    columns = _find_class_columns(file, table.header, vocabulary)
    rows: dict[str, np.ndarray] = {}
    for line, name, cells in table.rows:
        if len(cells) > len(table.header):
            raise InputError(f"{file}, line {line}: there are more cells than headings")
        row = _parse_scores([cells[column] for column in columns], f"{file}, line {line}")
        if not np.array_equal(rows.setdefault(normalize_separators(name), row), row):
            raise InputError(f"{file}, line {line}: {name} is listed twice, with different scores")
    return np.stack([rows[name] for name in _match_rows(file, list(rows), paths)])


def _find_class_columns(file: Path, header: list[str], vocabulary: Vocabulary) -> list[int]:
    column_by_index: dict[int, int] = {}
    for column, name in enumerate(header):
        index = vocabulary.find(name)
        if index is not None and column_by_index.setdefault(index, column) != column:
            raise InputError(
                f"{file} has two columns for one class: {header[column_by_index[index]]!r} and {name!r}"
            )
    missing = [name for index, name in enumerate(vocabulary.names) if index not in column_by_index]
    if missing:
        raise InputError(f"{file} has no column for {format_truncated_list(missing)}")
    return [column_by_index[index] for index in sorted(column_by_index)]


def _parse_scores(cells: list[str], location: str) -> np.ndarray:
    try:
        row = np.array([float(cell.replace(",", ".").replace("−", "-")) for cell in cells])
    except ValueError as error:
        raise InputError(f"{location}: every score must be a number ({error})") from None
    is_finite = np.abs(row) <= np.finfo(np.float32).max
    if not is_finite.all():
        raise InputError(f"{location}: {cells[is_finite.argmin()]!r} is not a score")
    return row


def _match_rows(file: Path, names: list[str], paths: Sequence[Path | str]) -> list[str]:
    """Return the entry of `names` for each of `paths`: by path, or by a file name that is unique in both."""
    image_paths, resolver = [to_absolute_path(path) for path in paths], PathResolver()
    by_path = {
        resolver.resolve(to_absolute_path(base / name)): name
        for base in (file.parent, Path())
        for name in names
    }
    row_keys = [normalize_file_name(Path(name).name) for name in names]
    image_keys = [normalize_file_name(path.name) for path in image_paths]
    row_counts, image_counts = Counter(row_keys), Counter(image_keys)
    by_key = {
        key: name
        for key, name in zip(row_keys, names, strict=True)
        if row_counts[key] == image_counts[key] == 1
    }
    matched = [
        by_path.get(path) or by_key.get(key, "") for path, key in zip(image_paths, image_keys, strict=True)
    ]
    missing = [path for path, name in zip(paths, matched, strict=True) if not name]
    if missing:
        examples = format_truncated_list(missing, 3)
        raise InputError(f"{file} has no row for {len(missing)} of the images: {examples}")
    return matched
