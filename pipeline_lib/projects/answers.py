"""Connects answers to a project: its probe parameters, its evaluation images and its class list."""

import io
import json
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from pipeline_lib.annotations.table import AnswerTable
from pipeline_lib.datasets.image_set import to_absolute_path
from pipeline_lib.datasets.manifest import find_shared_images
from pipeline_lib.errors import InputError
from pipeline_lib.exporters.tables import create_csv_writer
from pipeline_lib.library.image_pool import ImagePool
from pipeline_lib.library.table_training import TableTrainer
from pipeline_lib.methods import probe
from pipeline_lib.settings import read_section, validate_value
from pipeline_lib.store.atomic import write_atomically
from pipeline_lib.store.digests import compute_file_digests, open_digest_cache
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.store.records import read_frame
from pipeline_lib.store.text_tables import read_text
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.class_list import read_class_list
from pipeline_lib.vocabulary.vocabulary import ClassDefinition


def fine_tune_on_answers(tagger: Tagger, table_path: Path) -> Tagger:
    """Return `tagger` fine-tuned on the answers in `table_path`, exactly as a review would fine-tune it."""
    project = ProjectLayout.from_answers_table(table_path)
    trainer = TableTrainer(AnswerTable(table_path, tagger.vocabulary), tagger, read_probe_params(project))
    return trainer.fine_tune(tagger, create_image_pool(tagger, project))


def read_probe_params(project: ProjectLayout | None) -> probe.Params:
    """Return the project's `tagger.probe` parameters, or the defaults outside a project."""
    if project is None:
        return probe.Params()
    section = read_section(project.params_file, "tagger", dict)
    return validate_value(probe.Params, section.get("probe", {}), "params.yaml: tagger.probe")


def create_image_pool(tagger: Tagger, project: ProjectLayout | None) -> ImagePool:
    """Return an empty pool that holds out the project's evaluation images."""
    return ImagePool(tagger.encoder, partial(_find_evaluation_images, project) if project else None)


def read_class_list_path(project: ProjectLayout) -> Path:
    """Return the path of the class list that the project's params.yaml names."""
    return project.root / read_section(project.params_file, "classes", str)


def add_project_class(project: ProjectLayout, name: str) -> None:
    """Append `name` to the project's class list, in the first syntax that is read back as that class."""
    path = read_class_list_path(project)
    for key in ("one_of", "exactly_one"):
        if read_section(project.params_file, key, bool, default=False):
            raise InputError(
                f"`{key}` would make '{name}' exclude all other classes. "
                f"If that is intended, add it to {path}"
            )
    vocabulary = read_class_list(path)
    if vocabulary.find(name) is not None:
        return
    original_text = read_text(path).rstrip("\n")
    for line in _format_candidate_lines(name):
        text = f"{original_text}\n{line}\n"
        definitions = _parse_class_list(path, text)
        added = [
            (definition.name, definition.parent, definition.group)
            for definition in definitions[len(vocabulary) :]
        ]
        if definitions[: len(vocabulary)] == vocabulary.definitions and added == [(name, None, None)]:
            _write_text(path, text)
            return
    raise InputError(f"cannot append '{name}' to {path}: add it by hand, and restart the review")


def remove_project_class(project: ProjectLayout, name: str) -> None:
    """Delete the line of the project's class list that defines `name` and nothing else."""
    path = read_class_list_path(project)
    vocabulary = read_class_list(path)
    index = vocabulary.find(name)
    if index is None:
        return
    expected_definitions = vocabulary.definitions[:index] + vocabulary.definitions[index + 1 :]
    lines = read_text(path).splitlines(keepends=True)
    for line_index in reversed(range(len(lines))):
        text = "".join(lines[:line_index] + lines[line_index + 1 :])
        if _parse_class_list(path, text) == expected_definitions:
            _write_text(path, text)
            return
    raise InputError(f"cannot remove '{name}' from {path}: remove it by hand, and restart the review")


def _find_evaluation_images(
    project: ProjectLayout, paths: list[Path], hashes: list[str] | None
) -> np.ndarray:
    """Return a mask of the evaluation images in `paths`. Their SHA-256 `hashes` are computed if None."""
    if not project.eval_manifest_file.is_file() or not read_section(project.params_file, "eval", dict):
        return np.zeros(len(paths), bool)
    if hashes is None:
        with open_digest_cache() as cache:
            file_digests = compute_file_digests([str(to_absolute_path(path)) for path in paths], cache)
        hashes = [digest.sha256 if digest else "" for digest in file_digests]
    manifest = pl.DataFrame({"path": [path.as_posix() for path in paths], "sha256": hashes})
    return find_shared_images(manifest, read_frame(project.eval_manifest_file), project.root)


def _format_candidate_lines(name: str) -> list[str]:
    """Return `name` as a line of text, as a CSV row, as YAML list items, and as a YAML key."""
    csv_row = io.StringIO()
    create_csv_writer(csv_row).writerow([name])
    quoted = json.dumps(name, ensure_ascii=False)
    return [name, csv_row.getvalue().rstrip("\n"), f"- {quoted}", f"  - {quoted}", f"{quoted}:"]


def _parse_class_list(path: Path, text: str) -> tuple[ClassDefinition, ...]:
    """Return the classes that `path` would define with the content `text`, or () if that is invalid."""
    with tempfile.TemporaryDirectory() as directory, suppress(InputError):
        temporary_path = Path(directory) / path.name
        temporary_path.write_text(text, encoding="utf-8")
        return read_class_list(temporary_path).definitions
    return ()


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
