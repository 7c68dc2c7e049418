"""The structure that label and score tables share: an optional title and header, then one image per row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from pipeline_lib.datasets.image_set import MissingLabelsError, to_absolute_path
from pipeline_lib.datasets.locate import locate_files
from pipeline_lib.errors import InputError
from pipeline_lib.photos.discovery import is_image_name
from pipeline_lib.photos.path_columns import PATH_HEADINGS, find_image_columns
from pipeline_lib.store.text_tables import MAX_HEADER_ROWS, Rows, open_table, unescape_formula

type ImageRow = tuple[int, str, list[str]]  # line number, path, and at least one cell per heading


@dataclass(frozen=True)
class ImageTable:
    header: list[str]  # without the column of paths; empty if the table has no header
    rows: Iterator[ImageRow]


def open_image_table(file: Path) -> ImageTable:
    """Open a table. The first image name identifies the path column, and the header is above that row."""
    header, rows = open_table(file, PATH_HEADINGS.__contains__, is_image_name)
    first_rows = list(islice(rows, MAX_HEADER_ROWS))
    if not any(is_image_name(cell) for _, cells in first_rows for cell in cells):
        raise MissingLabelsError(f"{file} names no images: it needs a column of paths such as images/dog.jpg")
    column = find_image_columns(header, [cells for _, cells in first_rows])[0]
    names = [unescape_formula(cell) for cell in header[:column] + header[column + 1 :]]
    # With no other heading, the row was a title or only the heading of the paths.
    return ImageTable(names if any(names) else [], _extract_paths(file, chain(first_rows, rows), column))


def _extract_paths(file: Path, rows: Rows, column: int) -> Iterator[ImageRow]:
    for line, cells in rows:
        path = cells.pop(column) if column < len(cells) else ""
        if not path:
            raise InputError(f"{file}, line {line}: the image path is empty")
        yield line, unescape_formula(path), cells


def resolve_table_paths(
    file: Path, names: list[str], other_directories: Iterable[Path] = ()
) -> tuple[list[Path], list[int]]:
    """Return the distinct images that `names` refer to, and each name's index among them."""
    paths = locate_files(
        list(map(normalize_separators, names)),
        [file.parent, Path(), file.parent / "images", *other_directories],
    )
    index_by_path: dict[Path, int] = {}
    rows = [index_by_path.setdefault(to_absolute_path(path), len(index_by_path)) for path in paths]
    return list(index_by_path), rows


def normalize_separators(path: str) -> str:
    """Convert Windows separators to slashes, unless a file exists with a backslash in its name."""
    return path.replace("\\", "/") if "\\" in path and not Path(path).exists() else path
