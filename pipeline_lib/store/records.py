"""Versioned files of records: JSON documents and Parquet tables."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline_lib.errors import InputError
from pipeline_lib.store.atomic import write_atomically

if TYPE_CHECKING:
    import polars as pl

FORMAT_VERSION = 1


def check_version(version: object, path: object, newest: int = FORMAT_VERSION) -> None:
    """Raise an InputError unless `version`, which was read from `path`, is from 1 to `newest`."""
    if str(version) not in map(str, range(1, newest + 1)):
        raise InputError(
            f"{path} has format version {version}, and this wordsight reads up to version {newest}"
        )


def write_json(path: Path, content: dict[str, Any], version: int = FORMAT_VERSION) -> None:
    text = json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    """Return a document without its `format_version`, which may be at most `newest`."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is corrupt: {error}") from None
    check_version(content.pop("format_version", None), path, newest)
    return content


def write_frame(path: Path, frame: pl.DataFrame) -> None:
    with write_atomically(path) as temporary_path:
        frame.write_parquet(temporary_path, metadata={"format_version": str(FORMAT_VERSION)})


def read_frame(path: Path) -> pl.DataFrame:
    import polars as pl  # slow to import, and `wordsight tag` reads only JSON

    check_version(pl.read_parquet_metadata(path).get("format_version"), path)
    return pl.read_parquet(path, glob=False)
