"""Creates a user's DVC project. It contains no code: its stages run the installed package."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from pipeline_lib.errors import InputError
from pipeline_lib.projects import template, yaml_text
from pipeline_lib.projects.record import RECORD_VERSION
from pipeline_lib.recipes import apply_overrides
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.store.records import write_json
from pipeline_lib.tagger.identity import create_tagger_id

log = logging.getLogger(__name__)

DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"
GITIGNORE = (
    "/.cache/\n/dvc_plots/\n/data/*/\n!/data/outside/\n/models/\n/metrics/report.html\n/data/.answers.csv.*\n"
)
EMPTY_ANSWERS_TABLE = b"path\n"
FALLBACK_GIT_IDENTITY = {"user.name": "wordsight", "user.email": "wordsight@localhost"}
PROJECT_FILES = (ProjectLayout.pipeline_file, ProjectLayout.params_file, ProjectLayout.record_file)


def create_project(
    directory: Path, recipe: str, input_files: dict[str, Path | None], overrides: dict[str, Any]
) -> None:
    """Create a project and its git repository. The files are prepared in a temporary directory first.

    Args:
        directory: The project's directory. It may exist and contain other files.
        recipe: `paper`, `fast` or `best`.
        input_files: For each relative path in the project, the file to copy there, or None for a blank file.
        overrides: Values for params.yaml that replace those of the recipe.

    Raises:
        InputError: If the project would overwrite a file, or git is missing or fails.
    """
    directory = directory.resolve()
    new_paths = [".git", ".gitignore", ".dvc", ".dvcignore"]
    new_paths += [path.as_posix() for path in (*PROJECT_FILES, ProjectLayout.answers_table)]
    # An input file that is already at its destination is not a conflict.
    new_paths += [
        name for name, file in input_files.items() if not file or file.resolve() != directory / name
    ]
    record = {"id": create_tagger_id(), **template.render_defaults(recipe)}
    _check_no_conflicts(directory, [*new_paths, *template.iterate_stage_outputs(record["dvc.yaml"])])
    if shutil.which("git") is None:
        raise InputError("git is not installed, and DVC's experiments need it")

    params = yaml_text.parse_yaml(record["params.yaml"])
    apply_overrides(params, yaml_text.quote_strings(overrides))
    params_text = yaml_text.rewrite_yaml(record["params.yaml"], template.remove_unused_params(params))

    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".init-") as temporary_directory:
        staging = ProjectLayout(Path(temporary_directory))
        _write_project_files(staging, record, params_text, input_files)
        _initialize_repository(staging.root)
        for name in new_paths:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staging.root / name, directory / name)


def _check_no_conflicts(directory: Path, new_paths: list[str]) -> None:
    """Raise an InputError if any of `new_paths` exists. DVC deletes a stage's outputs before it runs."""
    conflicts = [
        name for name in dict.fromkeys([*new_paths, "dvc.lock"]) if os.path.lexists(directory / name)
    ]
    conflicts += [name for name in ("data", "models", "metrics") if (directory / name).is_file()]
    if conflicts:
        raise InputError(
            f"{directory} already has {', '.join(conflicts)}. Nothing was changed: choose another directory"
        )


def _write_project_files(
    project: ProjectLayout, record: dict[str, str], params_text: str, input_files: dict[str, Path | None]
) -> None:
    write_json(project.record_file, record, RECORD_VERSION)
    project.pipeline_file.write_text(record["dvc.yaml"], encoding="utf-8")
    project.params_file.write_text(params_text, encoding="utf-8")
    (project.root / ".gitignore").write_text(GITIGNORE)
    for name, file in input_files.items():
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        # DVC warns about an empty file on every run.
        (project.root / name).write_bytes(file.read_bytes() if file else b"\n")
    project.answers_table.write_bytes(EMPTY_ANSWERS_TABLE)


def _initialize_repository(directory: Path) -> None:
    run_git = partial(_run_command, directory, "git")
    run_git("init")
    _run_command(directory, sys.executable, "-m", "dvc", "init")
    (directory / ".dvc" / "config").write_text(DVC_CONFIG)
    # The identity is stored in the repository's configuration, because `dvc exp run` also commits.
    missing_keys = [key for key in FALLBACK_GIT_IDENTITY if not run_git("config", "--default=", "--get", key)]
    for key in missing_keys:
        run_git("config", key, FALLBACK_GIT_IDENTITY[key])
    run_git("add", "--force", *map(str, PROJECT_FILES), "data", ".gitignore", ".dvcignore", ".dvc/config")
    run_git("commit", "--message", "Start a wordsight project")
    if missing_keys:
        log.info("git has no %s, so this project uses a placeholder", " or ".join(missing_keys))


def _run_command(directory: Path, *command: str) -> str:
    # Inside a git hook, these variables would redirect the command to the repository that runs the hook.
    git_variables = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    environment = {name: value for name, value in os.environ.items() if name not in git_variables}
    environment["DVC_NO_ANALYTICS"] = "1"
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, errors="replace")
    if result.returncode:
        raise InputError(f"{' '.join(command)} failed: {' '.join(result.stderr.split())}")
    return result.stdout.strip()
