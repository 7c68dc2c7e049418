"""Labels as one record per image, in JSON, JSON Lines or Parquet.

This is the form of a Hugging Face `metadata.jsonl`, and of the tags that `wordsight tag -o` writes.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import polars as pl

from pipeline_lib.datasets.image_set import ImageSet, MissingLabelsError
from pipeline_lib.datasets.image_table import ImageTable, resolve_table_paths
from pipeline_lib.datasets.label_table import LIST_HEADINGS, parse_label_table
from pipeline_lib.datasets.matching import create_set_from_label_lists, create_unlabelled_set
from pipeline_lib.datasets.tag_tables import locate_tagged_images
from pipeline_lib.errors import InputError
from pipeline_lib.photos.discovery import is_image_name
from pipeline_lib.store.text_tables import normalize_heading, read_text
from pipeline_lib.vocabulary.vocabulary import Vocabulary

type Record = dict[str, Any]


def load_records(file: Path) -> list[Record]:
    """Return the records of a `.parquet`, `.json` or `.jsonl` file. There is at least one."""
    if file.suffix.lower() == ".parquet":
        try:
            columns = [
                name for name, data_type in pl.read_parquet_schema(file).items() if not _has_binary(data_type)
            ]
            records = pl.read_parquet(file, columns=columns, glob=False).to_dicts()
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{file} is not a valid Parquet file: {str(error).splitlines()[0]}") from None
    elif file.suffix.lower() == ".json":
        records = _parse_json(read_text(file), str(file))
    else:
        lines = enumerate(read_text(file).split("\n"), 1)
        records = [_parse_json(line, f"{file}, line {number}") for number, line in lines if line.strip()]
    if not isinstance(records, list) or not records or not all(isinstance(item, dict) for item in records):
        raise InputError(f"{file} has an unknown structure: expected one JSON object for each image")
    return records


def read_records(file: Path, records: list[Record], vocabulary: Vocabulary | None) -> ImageSet:
    """Read a field that lists each image's labels, or else take the fields as a label table's columns."""
    path_field = _find_path_field(file, records[0])
    names = [record.get(path_field) or "" for record in records]
    for number, name in enumerate(names, 1):
        if not isinstance(name, str) or not name:
            raise InputError(f"{file}, record {number}: {path_field!r} is not an image's path")
    paths, indices = (
        locate_tagged_images(file, names) if path_field == "path" else resolve_table_paths(file, names)
    )
    if vocabulary is None:
        return create_unlabelled_set(paths)

    values = [_find_label_values(record) for record in records]
    if not any(isinstance(value, list | dict) for record_values in values for value in record_values):
        return parse_label_table(file, _convert_to_table(file, records, path_field, names), vocabulary)
    labels: dict[Path, list[str]] = defaultdict(list)
    for number, (index, record_values) in enumerate(zip(indices, values, strict=True), 1):
        for value in record_values:
            labels[paths[index]] += _list_labels(value, f"{file}, record {number}")
    images = create_set_from_label_lists(list(labels), list(labels.values()), vocabulary)
    if len(labels) < len(paths):
        return images.with_notes(f"images whose labels are null, skipped: {len(paths) - len(labels)}")
    return images


def _has_binary(data_type: pl.DataType) -> bool:
    """Embedded images are not needed, and may be most of the file."""
    if isinstance(data_type, pl.Struct):
        return any(field.dtype == pl.Binary for field in data_type.fields)
    return data_type == pl.Binary


def _parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{location} is not valid JSON: {error}") from None


def _find_path_field(file: Path, record: Record) -> str:
    """`file_name` comes first: `--imagefolder` also writes the `path` of the original."""
    image_fields = [
        field for field, value in record.items() if isinstance(value, str) and is_image_name(value)
    ]
    for field in ("file_name", "path", *image_fields):
        if field in record:
            return field
    raise MissingLabelsError(f"{file} names no images: each record needs a 'file_name' or 'path'")


def _find_label_values(record: Record) -> list[Any]:
    """Return the values of fields such as `labels`, including `objects.category` of detection datasets."""
    fields = list(record.items())
    objects = record.get("objects")
    if isinstance(objects, dict):
        fields += objects.items()
    values = [
        value for field, value in fields if normalize_heading(field) in LIST_HEADINGS and value is not None
    ]
    if isinstance(objects, list):
        nested = (_find_label_values(item) if isinstance(item, dict) else [item] for item in objects)
        values.append([value for item_values in nested for value in item_values])
    return values


def _list_labels(value: Any, location: str) -> list[str]:
    """A mapping gives each tag's probability, as `wordsight tag` writes it."""
    if isinstance(value, dict):
        if not all(isinstance(number, int | float) and 0 <= number <= 1 for number in value.values()):
            raise InputError(f"{location}: expected a number from 0 to 1 for each label")
        return [label for label, probability in value.items() if probability]
    labels = value if isinstance(value, list) else [value]
    if not all(isinstance(label, str | int) for label in labels):
        raise InputError(f"{location}: expected a list of class names")
    return [str(label).strip() for label in labels]


def _convert_to_table(file: Path, records: list[Record], path_field: str, names: list[str]) -> ImageTable:
    header = list(dict.fromkeys(field for record in records for field in record if field != path_field))
    if not header:
        raise MissingLabelsError(f"{file} has no field named 'labels'")
    # A field that is null or missing is unknown, whereas an empty cell in a table may mean absent.
    cells = (
        ["?" if record.get(field) is None else str(record[field]) for field in header] for record in records
    )
    return ImageTable(header, zip(range(1, len(records) + 1), names, cells, strict=True))
