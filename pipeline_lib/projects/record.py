"""A project's record, .wordsight.json: its format version, id and recipe, and its original defaults."""

import re
from pathlib import Path
from typing import Any

from pipeline_lib.errors import InputError
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.store.records import read_json

RECORD_VERSION = 3  # migration.py describes the earlier versions
REPOSITORY_PROJECT_ID = "6f1d0c5b8a7e4c39b2d4e9a1f3c87d50"  # wordsight's own repository has no record


def read_record(project_directory: Path) -> dict[str, Any] | None:
    """Return the record, or None in wordsight's own repository and in a project of version 1."""
    record_file = ProjectLayout(project_directory).record_file
    return read_json(record_file, RECORD_VERSION) if record_file.exists() else None


def read_project_id(project_directory: Path) -> str:
    """Return the id that every build of the project's tagger receives."""
    record = read_record(project_directory)
    return record["id"] if record else REPOSITORY_PROJECT_ID


def check_project_version(project_directory: Path) -> None:
    """Raise an InputError for an older project, whose dvc.yaml lacks dependencies of the installed stages."""
    if record := read_record(project_directory):
        is_outdated = "id" not in record
    else:
        params_text = ProjectLayout(project_directory).params_file.read_bytes()
        is_outdated = re.search(rb"(?m)^code:", params_text) is not None
    if is_outdated:
        raise InputError("an older version of wordsight created this project: run `wordsight upgrade` in it")
