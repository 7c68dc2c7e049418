"""The parameters and the cache of the project in the working directory, where DVC runs every stage."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, overload

from pipeline_lib.projects.record import check_project_version
from pipeline_lib.settings import read_section
from pipeline_lib.store.project_layout import ProjectLayout


@overload
def read_param[T](key: str, expected_type: type[T], *, default: T | None = None) -> T: ...
@overload
def read_param(key: str, expected_type: Any) -> Any: ...
def read_param(key: str, expected_type: Any, *, default: Any = None) -> Any:
    """Return the value of the top-level `key` of params.yaml, validated as `expected_type`."""
    check_project_version(Path())
    return read_section(ProjectLayout.params_file, key, expected_type, default=default)


def get_project_cache_directory() -> Path:
    """Return the directory for resumable work. DVC_ROOT is the real project, even in a queued experiment."""
    project = ProjectLayout(Path(os.environ.get("DVC_ROOT", ".")))
    return Path(os.environ.get("WORDSIGHT_CACHE", project.cache_directory))


def compute_cache_key(settings: object, input_files: Iterable[Path]) -> str:
    """Hash the `repr` of `settings` and the content of each of `input_files` that exists."""
    digest = hashlib.sha256(repr(settings).encode())
    for file in input_files:
        if file.exists():
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
