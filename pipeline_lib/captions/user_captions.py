"""Reading a user's captions: plain text, a table, COCO captions JSON or Localized Narratives JSONL.

Evaluation data must not train the model, so a caption of an evaluation image is marked as dropped.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from pipeline_lib.errors import InputError
from pipeline_lib.photos.discovery import is_image_name
from pipeline_lib.photos.path_columns import (
    PATH_HEADINGS,
    find_image_columns,
    normalize_image_name,
    strip_name_suffix,
)
from pipeline_lib.settings import Settings
from pipeline_lib.store.text_tables import MAX_HEADER_ROWS, normalize_heading, open_table, read_text

TEXT_HEADINGS = ("caption", "captions", "text", "sentence", "description", "comment")
NAMED_CAPTION_PATTERNS = (
    r"(?P<name>[^\t,;|]+)[\t,;|](?: *\d+ *[\t,;|])?(?P<text>.*)",  # with an optional caption number
    r"(?P<name>\S+?):? (?P<text>.*)",
    r"(?P<text>.*)[\t,;|](?P<name>[^\t,;|]+)",
)
type CaptionIterator = Iterator[tuple[str, list[str]]]  # each caption with its image's ids and names


class CaptionsParams(Settings):
    path: Path


def read_captions(path: Path, eval_ids: Iterable[str] = ()) -> pl.DataFrame:
    """Read a caption file.

    Args:
        path: The file. Its format is detected from its suffix and content.
        eval_ids: The ids or paths of the evaluation images.

    Returns:
        A table with the columns `text` and `reason`, which is null unless the caption is dropped.

    Raises:
        InputError: If the file is malformed.
    """
    excluded = set(map(normalize_image_name, eval_ids)) - {""}
    rows = (
        (
            " ".join(text.split()),
            None if excluded.isdisjoint(map(normalize_image_name, images)) else "evaluation image",
        )
        for text, images in _parse_file(path)
        if text.strip()
    )
    return pl.DataFrame(rows, schema={"text": pl.String, "reason": pl.String}, orient="row")


def _parse_file(path: Path) -> CaptionIterator:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _parse_table(path)
    text = read_text(path)
    if suffix == ".json" or re.match(r"\s*\[\s*\{", text):
        return _parse_json_document(text, path)
    lines = text.split("\n")
    if suffix in (".jsonl", ".ndjson") or re.match(r'\s*\{\s*"', text):
        located_lines = ((f"{path}, line {number}: ", line) for number, line in enumerate(lines, 1))
        return _parse_records(
            (location, _load_json(line, location)) for location, line in located_lines if line.strip()
        )
    for line in lines[:MAX_HEADER_ROWS]:  # Flickr8k's table, for example, is named captions.txt
        keys = set(map(normalize_heading, re.split("[,;|\t]", line)))
        if not keys.isdisjoint(TEXT_HEADINGS) and not keys.isdisjoint({*PATH_HEADINGS, "id"}):
            return _parse_table(path)
    return map(_parse_line, lines)


def _parse_line(line: str) -> tuple[str, list[str]]:
    """Parse a caption with an optional file name before or after it, or an id and a tab before it."""
    line = line.strip()
    if match := re.fullmatch(r"(\d+)\t(.*)", line):
        return match[2], [match[1]]
    if not re.search(r"\.\w", line):  # no file extension
        return line, []
    for pattern in NAMED_CAPTION_PATTERNS:
        if match := re.fullmatch(pattern, line):
            name = match["name"].strip('" ')
            if is_image_name(strip_name_suffix(name)):
                return match["text"].strip('" '), [name]
    return line, []


def _load_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location}not valid JSON: {error}") from None


def _parse_json_document(text: str, path: Path) -> CaptionIterator:
    """Parse COCO's format, where `image_id` refers to an entry of `images`, or a plain list of records."""
    content = _load_json(text, f"{path}: ")
    content = content if isinstance(content, dict) else {"annotations": content}
    records, images = content.get("annotations"), content.get("images")
    if not isinstance(records, list):
        raise InputError(f"{path} is not a caption file: it has no list of 'annotations'")
    images = [image for image in images if isinstance(image, dict)] if isinstance(images, list) else []
    names = {str(image.get("id")): _list_image_names(image) for image in images}
    for caption, ids in _parse_records(
        (f"{path}: annotations.{i}.", record) for i, record in enumerate(records)
    ):
        yield caption, ids + [name for image_id in ids for name in names.get(image_id, [])]


def _parse_records(records: Iterable[tuple[str, Any]]) -> CaptionIterator:
    for location, record in records:
        fields = record if isinstance(record, dict) else {}
        text = next((fields[key] for key in TEXT_HEADINGS if key in fields), None)
        texts = text if isinstance(text, list) else [text]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{location}caption is missing, or is not text")
        yield from (
            (str(text).encode(errors="replace").decode(), _list_image_names(fields)) for text in texts
        )


def _list_image_names(record: dict[str, Any]) -> list[str]:
    cells = {key: str(value) for key, value in record.items() if key not in TEXT_HEADINGS}
    values = list(cells.values())
    return [values[i] for i in _find_image_columns(list(cells), [values])]


def _find_image_columns(header: list[str], rows: list[list[str]]) -> list[int]:
    """Return the columns that identify the image. `id` counts only if there is no path column."""
    return find_image_columns(header, rows) or [
        i for i, heading in enumerate(header) if normalize_heading(heading) == "id"
    ]


def _parse_table(path: Path) -> CaptionIterator:
    header, rows = open_table(path, lambda key: key in TEXT_HEADINGS or key in PATH_HEADINGS)
    keys, first_rows = list(map(normalize_heading, header)), list(islice(rows, MAX_HEADER_ROWS))
    heading = next((heading for heading in TEXT_HEADINGS if heading in keys), None)
    if heading is None and (header or any(len(cells) > 1 for _, cells in first_rows)):
        raise InputError(f"{path} needs a header with a 'caption' column (or the suffix .txt)")
    text_columns = [i for i, key in enumerate(keys) if key == heading]  # such as caption_1 to caption_5
    image_columns = [
        i for i in _find_image_columns(header, [cells for _, cells in first_rows]) if i not in text_columns
    ]
    for number, row in chain(first_rows, rows):
        if len(header) <= 1:
            yield _parse_line(", ".join(cell for cell in row if cell))
            continue
        if len(row) > len(header):
            if text_columns != [len(header) - 1]:
                raise InputError(f"{path}, line {number} has more cells than the header: quote the caption")
            row[text_columns[0]] = ", ".join(
                cell for cell in row[text_columns[0] :] if cell
            )  # unquoted commas
        yield from ((row[column], [row[i] for i in image_columns]) for column in text_columns)
