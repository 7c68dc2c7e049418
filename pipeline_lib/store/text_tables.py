"""Reads text files and tables in any common encoding and dialect, and escapes spreadsheet formulas."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain, islice, takewhile, tee
from pathlib import Path

from pipeline_lib.errors import InputError

MAX_BYTES = 2**31  # scores of 107,859 images for 1,000 classes take about 1.2 GB
SEPARATORS = "\t;,|"  # on a tie, the one least likely to be part of a cell comes first
SAMPLE_ROWS = 200
MAX_HEADER_ROWS = 50  # the header must be among these; the rows above it are a title
DOCUMENT_START = re.compile(r"\s*(?:\{\\rtf|%PDF-|<\?xml|<!doctype\s|<html[\s>])", re.IGNORECASE)
FORMULA_START = re.compile(r"'*[=+\-@\t\r]")

type Rows = Iterator[tuple[int, list[str]]]  # the line on which each row starts, and its cells


def read_text(path: Path) -> str:
    """Return the text of a file, with its encoding detected and its line endings converted to `\\n`."""
    return _decode_file(path).replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a text file, without surrounding whitespace."""
    lines = (line.strip() for line in read_text(path).split("\n"))
    return [line for line in lines if line]


def _decode_file(path: Path) -> str:
    import chardet  # slow to import, and `wordsight tag` with a stored tagger only writes tables

    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES / 2**30:g} GiB for a text file")
    data = path.read_bytes()
    # If DOS, Mac and ISO code pages were candidates too, short Western lists would often be misdetected.
    encoding = chardet.detect(
        data, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, max_bytes=MAX_BYTES
    )["encoding"]
    try:
        text = data.decode(encoding) if encoding else None
    except UnicodeError as error:
        raise InputError(f"{path} is corrupt: {error}") from None
    if text is None or "\0" in text or DOCUMENT_START.match(text):
        raise InputError(f"{path} is not a text file but a document or data: save it as CSV or plain text")
    if "```" in text:  # the Markdown code fence around a pasted file
        text = re.sub(r"(?m)^```\w* *(?=\r?$)", "", text)
    return text


def read_rows(path: Path) -> list[list[str]]:
    """Return the non-empty rows of a table, with its separator detected and its cells stripped."""
    return [row for _, row in read_numbered_rows(path)]


def read_numbered_rows(path: Path) -> Rows:
    """Yield the rows of `read_rows`, each with the number of the line on which it starts."""
    text = _decode_file(path)  # line endings are preserved, since a quoted file name may contain one
    declared = re.match(r'"?sep=(.)"?[\r\n]', text)  # Excel's separator declaration
    separator = declared[1] if declared else max(SEPARATORS, key=lambda s: _score_separator(text[: 2**20], s))
    lines, source_lines = tee(match[0] for match in re.finditer(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n", text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            source = list(islice(source_lines, reader.line_num + 1 - line))
            if len(source) > 1:  # parse multi-line rows strictly, to detect an unclosed quotation mark
                next(csv.reader(source, reader.dialect, strict=True))
            cells = [cell.strip() for cell in row]
            if any(cells) and not (declared and line == 1):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Is a quotation mark left open?") from None


@lru_cache(maxsize=1024)
def normalize_heading(heading: str) -> str:
    """Return the lower-case letters outside parentheses: "label" for "Label_1" and "Label (optional)"."""
    return "".join(filter(str.isalpha, re.sub(r"(?<=.)\([^()]*\)", "", heading).lower()))


def open_table(
    path: Path, is_heading: Callable[[str], object], is_data: Callable[[str], object] = lambda _: False
) -> tuple[list[str], Rows]:
    """Find the header of a table that may have a title above it.

    The header is the row with the most known headings among those above the first data cell. If no heading
    is known, it is the row just above that cell.

    Args:
        path: The table.
        is_heading: Returns whether a cell, passed through `normalize_heading`, is a known heading.
        is_data: Returns whether a cell is certainly data.

    Returns:
        The header, which is empty if there is none, and the rows below it, padded to its width.
    """
    rows = read_numbered_rows(path)
    first_rows = list(islice(rows, MAX_HEADER_ROWS))
    candidates = list(
        takewhile(lambda cells: not any(map(is_data, cells)), (cells for _, cells in first_rows))
    )
    scores = [
        (sum(bool(is_heading(normalize_heading(cell))) for cell in cells), sum(map(bool, cells)))
        for cells in candidates
    ]
    start = len(candidates) if len(candidates) < len(first_rows) else 0
    if any(known_count for known_count, _ in scores):
        start = scores.index(max(scores)) + 1
    header = candidates[start - 1] if start else []

    def iterate_data_rows() -> Rows:
        for line, cells in chain(first_rows[start:], rows):
            if cells != header:  # concatenated tables repeat the header
                while len(cells) > len(header) and not cells[-1]:
                    cells.pop()
                yield line, cells + [""] * (len(header) - len(cells))

    return header, iterate_data_rows()


def _score_separator(sample: str, separator: str) -> tuple[int, int]:
    """Return the number of rows that `separator` splits, and the largest number of those with equal width.

    csv.Sniffer is not used: it fails on a title above the header and on lists inside cells.
    """
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        widths = Counter(len(row) for row in islice(reader, SAMPLE_ROWS) if len(row) > 1)
    except csv.Error:
        return -1, 0
    return widths.total(), max(widths.values(), default=0)


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if FORMULA_START.match(text) else text


def unescape_formula(text: str) -> str:
    """Undo `escape_formula`."""
    return text[1:] if text.startswith("'") and FORMULA_START.match(text) else text
