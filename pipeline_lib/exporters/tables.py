"""Writes tags and probabilities as tables, one image at a time, and recognizes such files."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from pipeline_lib.photos import escape_control_characters
from pipeline_lib.store.output_file import replace_output
from pipeline_lib.store.records import FORMAT_VERSION
from pipeline_lib.store.text_tables import escape_formula

if TYPE_CHECKING:  # the predictor imports torch, and outputs are validated before that
    from pipeline_lib.library.predictor import TaggedImage

MIN_PATH_WIDTH = 40
ROW_GROUP_SIZE = 10_000
CSV_COLUMNS = ["path", "tag", "probability"]
PARQUET_COLUMNS = ["path", "tags", "probabilities"]
MAX_SAMPLE_BYTES = 2**22  # read from an existing file to recognize its format
SCORE_CELL_LENGTH = 10  # nine significant digits and a decimal point

type TagWriter = Callable[[TaggedImage], None]


def create_csv_writer(stream: IO[str]) -> Any:
    """Return a `csv.writer` that ends lines with a line feed, and quotes cells with a carriage return."""
    # The csv module quotes only the characters of its own line ending, so that ending is replaced afterwards.
    return csv.writer(SimpleNamespace(write=lambda line: stream.write(line[:-2] + "\n")))


def round_probability(probability: float) -> float:
    """Round to six significant digits."""
    return float(f"{probability:.6g}")


def create_table_tag_writer(stream: IO[str]) -> TagWriter:
    """Return a writer of aligned text. Rows are printed at once, so the first column widens as needed."""
    width = MIN_PATH_WIDTH

    def write_row(image: TaggedImage) -> None:
        nonlocal width
        width = max(width, len(image.printable_path))
        tags = ", ".join(f"{name} {probability:.0%}" for name, probability in image.tags.items())
        print(
            escape_control_characters(f"{image.printable_path:<{width}}  {tags or '(no tags)'}"), file=stream
        )

    return write_row


def create_csv_tag_writer(stream: IO[str]) -> TagWriter:
    """Return a writer of one row per tag, since a class name may contain any separator."""
    writer = create_csv_writer(stream)
    writer.writerow(CSV_COLUMNS)

    def write_rows(image: TaggedImage) -> None:
        path = escape_formula(image.printable_path)
        if not image.tags:
            writer.writerow([path, "", ""])
        for name, probability in image.tags.items():
            writer.writerow([path, escape_formula(name), f"{probability:.6g}"])

    return write_rows


def create_jsonl_tag_writer(stream: IO[str]) -> TagWriter:
    """Return a writer of one JSON object per image."""

    def write_line(image: TaggedImage) -> None:
        tags = {name: round_probability(probability) for name, probability in image.tags.items()}
        print(json.dumps({"path": image.printable_path, "tags": tags}, ensure_ascii=False), file=stream)

    return write_line


TEXT_FORMATS = {
    "table": create_table_tag_writer,
    "csv": create_csv_tag_writer,
    "jsonl": create_jsonl_tag_writer,
}


@contextmanager
def open_text_output(location: str) -> Iterator[IO[str]]:
    """Yield a text stream whose content replaces `location` if the block succeeds."""
    with (
        replace_output(location) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as stream,
    ):
        yield stream


@contextmanager
def open_tag_writer(location: str) -> Iterator[TagWriter]:
    """Yield a writer of tags in the format of the suffix of `location`: .csv, .jsonl or .parquet."""
    format_name = PurePath(location).suffix.lower().removeprefix(".")
    if format_name == "parquet":
        with replace_output(location) as temporary_path, open_parquet_writer(temporary_path) as writer:
            yield writer
    else:
        with open_text_output(location) as stream:
            yield TEXT_FORMATS[format_name](stream)


def is_tag_file(path: Path) -> bool:
    """Return whether the file has a format that `open_tag_writer` writes."""
    with path.open("rb") as file:
        first_line = file.readline(MAX_SAMPLE_BYTES)
    if first_line.startswith(b"PAR1"):
        import pyarrow.parquet as pq

        return pq.read_schema(path).names == PARQUET_COLUMNS
    if first_line.startswith(b"{"):
        row = json.loads(first_line)
        return list(row) == ["path", "tags"] and all(
            isinstance(value, float) for value in row["tags"].values()
        )
    return first_line.decode().rstrip().split(",") == CSV_COLUMNS


@contextmanager
def open_score_writer(location: str, classes: Sequence[str]) -> Iterator[TagWriter]:
    """Yield a CSV writer of all probabilities, with the nine digits that preserve a float32 exactly."""
    with open_text_output(location) as stream:
        writer = create_csv_writer(stream)
        writer.writerow(["path", *map(escape_formula, classes)])

        def write_row(image: TaggedImage) -> None:
            cells = [f"{probability:#.9g}" for probability in image.probabilities.tolist()]
            writer.writerow([escape_formula(image.printable_path), *cells])

        yield write_row


def is_score_file(path: Path) -> bool:
    """Return whether `open_score_writer` wrote the file. A label table differs only in its digits."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        header = next(rows)
        cells: list[str] = []
        for row in rows:
            if not row or len(cells) >= MAX_SAMPLE_BYTES // SCORE_CELL_LENGTH:
                break
            cells += row[1:]
    values = np.array(cells, float)
    round_tripped = [float(f"{value:.9g}") for value in values.astype(np.float32).tolist()]
    is_probability = (values == round_tripped) & (values >= 0) & (values <= 1)
    return header[0] == "path" and bool(is_probability.all()) and max(map(len, cells)) >= SCORE_CELL_LENGTH


@contextmanager
def open_parquet_writer(path: Path) -> Iterator[TagWriter]:
    """Yield a writer of one row per image. It writes `path` in place."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = [pa.string(), pa.list_(pa.string()), pa.list_(pa.float32())]
    schema = pa.schema(zip(PARQUET_COLUMNS, types, strict=True), {"format_version": str(FORMAT_VERSION)})
    rows: list[dict[str, Any]] = []

    def flush_rows() -> None:
        writer.write_table(pa.Table.from_pylist(rows, schema))
        rows.clear()

    def write_row(image: TaggedImage) -> None:
        tags = image.tags
        rows.append({"path": image.printable_path, "tags": list(tags), "probabilities": list(tags.values())})
        if len(rows) == ROW_GROUP_SIZE:
            flush_rows()

    with pq.ParquetWriter(path, schema) as writer:
        yield write_row
        flush_rows()
