"""The manifest of a `--links` or `--imagefolder` directory: its kind and the files that wordsight created."""

from pathlib import Path
from typing import Any

from pipeline_lib.errors import InputError
from pipeline_lib.store.records import read_json, write_json

MANIFEST_NAME = ".wordsight-output.json"
LEGACY_MANIFEST_NAME = ".wordsight.json"  # also the name of a project's record, which has other keys


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest's `kind` and `files`, or None if `directory` has no manifest."""
    if (directory / MANIFEST_NAME).is_file():
        return read_json(directory / MANIFEST_NAME)
    return _read_legacy_manifest(directory)


def write_manifest(directory: Path, kind: str, files: list[tuple[str, str]]) -> None:
    """Write the manifest. `files` holds each file's relative path and stat signature."""
    write_json(directory / MANIFEST_NAME, {"kind": kind, "files": files})
    if _read_legacy_manifest(directory):
        (directory / LEGACY_MANIFEST_NAME).unlink(missing_ok=True)


def is_output_directory(directory: Path) -> bool:
    """Return whether `wordsight tag` filled `directory` with links to images that are stored elsewhere."""
    return (directory / MANIFEST_NAME).is_file() or _read_legacy_manifest(directory) is not None


def _read_legacy_manifest(directory: Path) -> dict[str, Any] | None:
    try:
        content = read_json(directory / LEGACY_MANIFEST_NAME)
    except InputError, OSError:
        return None
    return content if content.keys() == {"kind", "files"} else None
