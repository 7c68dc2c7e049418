"""A tagger's id, by which it owns keywords in sidecars. It survives a rebuild, fine-tuning and a move."""

import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline_lib.errors import InputError
from pipeline_lib.store.records import read_json
from pipeline_lib.store.transaction import read_snapshot
from pipeline_lib.vocabulary.class_list import read_class_list, resolve_class_list
from pipeline_lib.vocabulary.class_list_ids import resolve_class_list_id

MANIFEST_NAME = "tagger.json"
FORMAT_VERSION = 3  # of the manifest; versions 1 and 2 have no id


def is_class_list(source: Path) -> bool:
    """Return whether the TAGGER argument `source` is anything other than a tagger directory."""
    return not (source / MANIFEST_NAME).is_file()


def resolve_tagger_id(source: Path, *, register: bool = True) -> str:
    """Return the id of the tagger that `source` names.

    Args:
        source: A tagger directory, a class list file, or the name of a built-in class list.
        register: Whether to record `source` if it is a class list file. A new list's id lasts only then.

    Raises:
        InputError: If `source` is none of those.
    """
    manifest = read_snapshot(source, MANIFEST_NAME, _read_manifest)
    if manifest:
        origin = None if "id" in manifest else _find_origin(source, manifest["classes"])
        if origin is None:
            return read_snapshot(source, MANIFEST_NAME, read_tagger_id)
        return read_tagger_id(origin) if (origin / MANIFEST_NAME).is_file() else resolve_tagger_id(origin)
    if source.is_file():
        return resolve_class_list_id(source, register=register)
    built_in_list = resolve_class_list(source)
    if not built_in_list.is_file():
        raise InputError(f"{source} is not a tagger directory, a class list file or a built-in class list")
    return uuid.uuid5(uuid.NAMESPACE_URL, f"wordsight:class-list:{built_in_list.stem}").hex


def read_tagger_id(directory: Path) -> str:
    """Return the id stored in `directory`. For formats 1 and 2, derive one without writing anything."""
    manifest = read_json(directory / MANIFEST_NAME, FORMAT_VERSION)
    if manifest.get("id"):
        return manifest["id"]
    from pipeline_lib.tagger.migration import derive_tagger_id  # imports torch

    return derive_tagger_id(directory, manifest["methods"])


def create_tagger_id() -> str:
    """Return a new random id."""
    return uuid.uuid4().hex


def _read_manifest(directory: Path) -> dict[str, Any] | None:
    path = directory / MANIFEST_NAME
    return read_json(path, FORMAT_VERSION) if path.is_file() else None


def _find_origin(directory: Path, classes: list[str]) -> Path | None:
    """Return the tagger or class list that a review fine-tuned into the format 2 tagger in `directory`."""
    from pipeline_lib.tagger.migration import list_origin_candidates  # imports torch

    for candidate in list_origin_candidates(directory):
        with suppress(InputError, OSError):
            if not set(classes).isdisjoint(_read_class_names(candidate)):
                return candidate
    return None


def _read_class_names(source: Path) -> list[str]:
    manifest = _read_manifest(source)
    return manifest["classes"] if manifest else read_class_list(source).names
