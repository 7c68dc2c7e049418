"""The text of an answers table: its dialect, its cells, and the column that identifies each row's image.

That column's heading holds the table's id, as in `fingerprint (3f9a12c0)`. A cell holds a `Fingerprint` and a
checksum of the file name beside it, which reveals that the user has since entered another name.
"""

import csv
import io
import re
import zlib
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

from pipeline_lib.annotations.fingerprint import Fingerprint, Fingerprinter
from pipeline_lib.annotations.image_digest import NO_DIGEST
from pipeline_lib.annotations.migration import matches_without_xmp, read_checksums
from pipeline_lib.datasets.image_table import resolve_table_paths
from pipeline_lib.datasets.locate import normalize_file_name
from pipeline_lib.errors import InputError
from pipeline_lib.photos.discovery import is_image_name
from pipeline_lib.photos.path_columns import PATH_HEADINGS, find_image_columns
from pipeline_lib.store.text_tables import (
    MAX_HEADER_ROWS,
    SEPARATORS,
    escape_formula,
    open_table,
    read_numbered_rows,
    read_text,
    unescape_formula,
)

FINGERPRINT_HEADING = re.compile(r"fingerprint \(([0-9a-f]{8})\)", re.IGNORECASE)
FINGERPRINT_CELL = re.compile(r"(\d{1,18})-([0-9a-f]{15})-([0-9a-f]{15})-([0-9a-f]{4})", re.IGNORECASE)


@dataclass(eq=False)
class ImageRecord:
    """An image that one or more rows name."""

    name: str  # the path as the table spells it
    path: Path  # absolute
    fingerprint: Fingerprint | None  # None if none is recorded and the file cannot be read


@dataclass(eq=False)
class Row:
    record: ImageRecord
    cells: list[str]  # one per heading of `Document.header`
    line_number: int = 0  # in the file that was read


@dataclass
class Document:
    """A table without its path and fingerprint columns, and what is needed to write it back unchanged."""

    header: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    table_id: int | None = None  # None if there is no fingerprint column
    path_heading: str = "path"
    path_column: int = 0
    preamble: str = ""  # the lines above the header
    delimiter: str = ","
    newline: str = "\n"
    encoding: str = "utf-8"

    def add_column(self, heading: str, cell: str) -> int:
        """Append a column that holds `cell` in every row, and return its index."""
        self.header.append(heading)
        for row in self.rows:
            row.cells.append(cell)
        return len(self.header) - 1

    def serialize(self, table_id: int) -> bytes:
        lines: list[str] = []
        # The writer quotes only the characters of its own line ending, so it keeps the default "\r\n".
        writer = csv.writer(SimpleNamespace(write=lines.append), delimiter=self.delimiter)
        column = self.path_column
        header = [*self.header[:column], self.path_heading, *self.header[column:]]
        writer.writerow([*map(escape_formula, header), f"fingerprint ({table_id:08x})"])
        for row in self.rows:
            name, fingerprint = escape_formula(row.record.name), format_fingerprint(row.record)
            writer.writerow([*row.cells[:column], name, *row.cells[column:], fingerprint])
        text = "".join(line.removesuffix("\r\n") + self.newline for line in lines)
        return (self.preamble.replace("\n", self.newline) + text).encode(self.encoding)


def is_answer_table(path: Path) -> bool:
    """Return whether a review has written to the file at `path`."""
    if path.suffix.lower() != ".csv" or not path.is_file():
        return False
    header, _ = open_table(path, PATH_HEADINGS.__contains__, is_image_name)
    return any(map(FINGERPRINT_HEADING.fullmatch, header)) or bool(read_checksums(path))


def read_document(path: Path, fingerprinter: Fingerprinter) -> Document:
    """Parse a table. A row without a recorded fingerprint gets that of the file that it names.

    A cell beyond the header gets the heading "". A missing or blank file has no columns and no rows.
    """
    if not path.exists() or next(read_numbered_rows(path), None) is None:
        return Document()
    header, row_iterator = open_table(path, PATH_HEADINGS.__contains__, is_image_name)
    rows = list(row_iterator)
    sample = [cells for _, cells in rows[:MAX_HEADER_ROWS]]
    path_columns = find_image_columns(header, sample)
    if not path_columns or (rows and not any(is_image_name(cell) for cells in sample for cell in cells)):
        raise InputError(f"{path} names no images: it needs a column of paths such as photos/dog.jpg")
    document = _read_dialect(path, header or rows[0][1])

    width = max(map(len, [header, *(cells for _, cells in rows)]))
    header = [unescape_formula(heading) for heading in header] + [""] * (width - len(header))
    rows = [(line_number, cells + [""] * (width - len(cells))) for line_number, cells in rows]
    path_column, fingerprint_column = path_columns[0], None
    for column, heading in enumerate(header):
        if match := FINGERPRINT_HEADING.fullmatch(heading):
            document.table_id, fingerprint_column = int(match[1], 16), column
    other_columns = [column for column in range(width) if column not in (path_column, fingerprint_column)]
    document.header = [header[column] for column in other_columns]
    document.path_heading = header[path_column] or "path"
    document.path_column = sum(column < path_column for column in other_columns)

    for line_number, cells in rows:
        if not cells[path_column]:
            raise InputError(f"{path}, line {line_number}: the image's path is empty")
    names = [unescape_formula(cells[path_column]) for _, cells in rows]
    fingerprint_cells = (
        None if fingerprint_column is None else [cells[fingerprint_column] for _, cells in rows]
    )
    records = _create_records(path, names, fingerprint_cells, fingerprinter)
    for record, (line_number, cells) in zip(records, rows, strict=True):
        document.rows.append(Row(record, [cells[column] for column in other_columns], line_number))
    return document


def _read_dialect(path: Path, first_row: list[str]) -> Document:
    """Return an empty document in the dialect of `path`, whose header or first data row is `first_row`."""
    line_number = next(number for number, cells in read_numbered_rows(path) if cells == first_row)
    *preamble, body = read_text(path).split("\n", line_number - 1)
    document = Document(preamble="".join(f"{line}\n" for line in preamble))
    for delimiter in SEPARATORS:
        reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
        if len(first_row) > 1 and [cell.strip() for row in islice(reader, 1) for cell in row] == first_row:
            document.delimiter = delimiter
    text = path.read_bytes().decode(errors="replace")
    if text.startswith("\ufeff") or "\ufffd" in text:
        document.encoding = "utf-8-sig"  # Excel needs the byte order mark to recognize UTF-8
    if re.match("[^\n]*\r\0?\n", text):
        document.newline = "\r\n"
    return document


def _create_records(
    table_path: Path, names: list[str], fingerprint_cells: list[str] | None, fingerprinter: Fingerprinter
) -> list[ImageRecord]:
    """Return each row's record. Rows with the same path and the same image share one."""
    distinct_paths, path_indices = resolve_table_paths(table_path, names) if names else ([], [])
    paths = [distinct_paths[index] for index in path_indices]
    if fingerprint_cells is None:
        recorded = list(map(read_checksums(table_path).get, names))
    else:
        recorded = list(map(parse_fingerprint, fingerprint_cells, names, paths, strict=True))
    incomplete_paths = {
        path: None
        for path, fingerprint in zip(paths, recorded, strict=True)
        if fingerprint is None or fingerprint.image_digest == NO_DIGEST
    }
    current = dict(zip(incomplete_paths, fingerprinter.compute_all(incomplete_paths), strict=True))

    records = []
    records_by_path: dict[Path, list[ImageRecord]] = {path: [] for path in distinct_paths}
    for name, path, fingerprint in zip(names, paths, recorded, strict=True):
        fingerprint = _complete_fingerprint(fingerprint, current.get(path), path)
        record = next(
            (other for other in records_by_path[path] if _has_fingerprint(other, fingerprint)), None
        )
        if record is None:
            record = ImageRecord(name, path, fingerprint)
            records_by_path[path].append(record)
        records.append(record)
    return records


def _has_fingerprint(record: ImageRecord, fingerprint: Fingerprint | None) -> bool:
    return record.fingerprint is None if fingerprint is None else fingerprint.matches(record.fingerprint)


def _complete_fingerprint(
    recorded: Fingerprint | None, current: Fingerprint | None, path: Path
) -> Fingerprint | None:
    """Fill in what `recorded` lacks from `current`, the fingerprint of `path`, if that is its file."""
    if recorded is None or current is None:
        return recorded or current
    if recorded.image_digest == NO_DIGEST and (
        recorded.matches(current) or matches_without_xmp(path, recorded)
    ):
        return recorded._replace(image_digest=current.image_digest)
    return recorded


def parse_fingerprint(cell: str, name: str, path: Path) -> Fingerprint | None:
    """Return the fingerprint in `cell`, of a row whose path is spelled `name` and resolves to `path`."""
    match = FINGERPRINT_CELL.fullmatch(cell)
    if not match:
        return None
    if int(match[4], 16) != _checksum_file_name(name) and path.is_file():
        return None  # the user has pointed the row at another file
    return Fingerprint(int(match[1]), int(match[2], 16), int(match[3], 16))


def format_fingerprint(record: ImageRecord) -> str:
    """Return the cell that `parse_fingerprint` reads, which is empty if `record` has no fingerprint."""
    if record.fingerprint is None:
        return ""
    file_size, file_digest, image_digest = record.fingerprint
    return f"{file_size}-{file_digest:015x}-{image_digest:015x}-{_checksum_file_name(record.name):04x}"


def _checksum_file_name(name: str) -> int:
    return zlib.crc32(normalize_file_name(re.split(r"[/\\]", name)[-1]).encode()) & 0xFFFF
