"""The paths of a tagger's answers table and of its fine-tuned copy.

| Tagger                      | Answers table         | Fine-tuned tagger      |
|-----------------------------|-----------------------|------------------------|
| `pets/` or `pets.txt`       | `pets-answers.csv`    | `pets-taught/`         |
| `pets-taught/`              | the same              | the same               |
| a project's `models/tagger` | `data/answers.csv`    | `dvc repro` builds it  |

If `pets/` or `pets.txt` is renamed after a review, it keeps these paths: `pets-taught/` has the same id.
"""

import json
import os
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline_lib.datasets.image_set import to_absolute_path
from pipeline_lib.errors import InputError
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.store.records import read_json, write_json
from pipeline_lib.vocabulary.class_list_ids import resolve_class_list_id

RECORD_NAME = "review.json"  # in a review's output directory: its table, origin and added classes
OUTPUT_SUFFIX = "-taught"


@dataclass(frozen=True)
class ReviewPaths:
    """The files that a review of one tagger reads and writes.

    Attributes:
        table: The answers table.
        output_directory: The directory of the fine-tuned tagger. None if a project's pipeline builds it.
        project: The project whose pipeline trains on `table`, if any.
        source: The tagger directory or class list that the review starts from.
        import_source: A read-only export whose labels are to be imported into `table`, if any.
    """

    table: Path
    output_directory: Path | None
    project: ProjectLayout | None = None
    source: Path | None = field(default=None, compare=False)
    import_source: Path | None = None

    @staticmethod
    def from_tagger(
        source: Path, table: Path | None = None, output_directory: Path | None = None
    ) -> ReviewPaths:
        """Return the paths for the tagger at `source`. The other arguments override the defaults.

        If `table` is an export, it becomes `import_source`, and the answers go to the default table.
        """
        if table:
            from pipeline_lib.annotations.label_import import is_read_only_source  # slow to import

            if is_read_only_source(table):
                return replace(ReviewPaths.from_tagger(source, None, output_directory), import_source=table)
        tagger = to_absolute_path(source)
        if project := ProjectLayout.from_tagger_directory(tagger):
            if not table:
                return ReviewPaths(project.answers_table, output_directory, project, source)
            tagger = project.root / "tagger"  # only the pipeline writes to models/
        source_table = find_source_table(tagger)
        if source_table and source_table.exists():
            return ReviewPaths(table or source_table, output_directory or tagger, source=source)
        name = tagger.name if tagger.is_dir() else tagger.stem
        if not tagger.with_name(f"{name}-answers.csv").exists():
            name = _find_previous_name(tagger) or name
        return ReviewPaths(
            table or tagger.with_name(f"{name}-answers.csv"),
            output_directory or tagger.with_name(f"{name}{OUTPUT_SUFFIX}"),
            source=source,
        )

    def validate(self) -> None:
        """Raise InputError if saving would fail, or would replace files that no review of `table` wrote."""
        if self.project:
            pipeline_text = self.project.pipeline_file.read_text("utf-8")
            if ProjectLayout.answers_table.as_posix() not in pipeline_text:
                raise InputError(
                    f"{self.project.root} is from an older version: run `wordsight upgrade` in it first"
                )
        _check_writable(self.table, "--labels")
        if self.output_directory:
            _check_writable(self.output_directory, "--output")
            _check_replaceable(self.output_directory, self.table)

    def read_added_classes(self) -> list[str]:
        """Return the classes that earlier reviews added by name."""
        return self._read_record().get("added", [])

    def write_record(self, added: Iterable[str] = (), removed: Container[str] = ()) -> None:
        """Mark `output_directory` as a review's output, and update its list of the classes added by name."""
        if self.output_directory is None:
            return
        table = Path(os.path.relpath(self.table, self.output_directory)).as_posix()
        names = [name for name in self.read_added_classes() if name not in removed]
        record = self._read_record() | {"table": table, "added": list(dict.fromkeys([*names, *added]))}
        if self.source and to_absolute_path(self.source) != to_absolute_path(self.output_directory):
            record["origin_name"] = to_absolute_path(self.source).name
        write_json(self.output_directory / RECORD_NAME, record)

    def find_saved_tagger(self) -> Path | None:
        """Return `output_directory` if a review has saved a tagger in it."""
        directory = self.output_directory
        if directory and (directory / "tagger.json").is_file() and self._read_record():
            return directory
        return None

    def _read_record(self) -> dict[str, Any]:
        if self.output_directory and (self.output_directory / RECORD_NAME).is_file():
            return read_json(self.output_directory / RECORD_NAME)
        return {}


def find_fine_tuned_tagger(source: Path) -> Path | None:
    """Return the directory, other than `source`, of the tagger that a review fine-tuned from `source`."""
    directory = ReviewPaths.from_tagger(source).find_saved_tagger()
    return directory if directory and to_absolute_path(directory) != to_absolute_path(source) else None


def find_source_table(directory: Path) -> Path | None:
    """Return the path of the table on which the tagger in `directory` was fine-tuned, if that is recorded."""
    if project := ProjectLayout.from_tagger_directory(directory):
        return project.answers_table
    if (directory / RECORD_NAME).is_file():
        return to_absolute_path(directory / read_json(directory / RECORD_NAME)["table"])
    return None


def _find_previous_name(tagger: Path) -> str | None:
    """Return the stem that `tagger` had at its first review, if it was since renamed in its directory."""
    for record_path in sorted(tagger.parent.glob(f"*{OUTPUT_SUFFIX}/{RECORD_NAME}")):
        with suppress(ValueError, OSError):
            origin_name = read_json(record_path).get("origin_name")
            if not origin_name or (origin_name != tagger.name and (tagger.parent / origin_name).exists()):
                continue  # a copy of a tagger directory has the same id, but its own answers
            tagger_id = _read_id(record_path.parent)
            if tagger_id and tagger_id == _read_id(tagger):
                return record_path.parent.name.removesuffix(OUTPUT_SUFFIX)
    return None


def _read_id(tagger: Path) -> str | None:
    if tagger.is_file():
        return resolve_class_list_id(tagger, register=False)
    return json.loads((tagger / "tagger.json").read_bytes()).get("id")


def _check_writable(path: Path, option_name: str) -> None:
    nearest_existing = next(
        other for other in (to_absolute_path(path), *to_absolute_path(path).parents) if other.exists()
    )
    if not os.access(nearest_existing, os.W_OK):
        raise InputError(f"{path} cannot be written: choose another path with {option_name}")


def _check_replaceable(directory: Path, table: Path) -> None:
    if not directory.exists():
        return
    if not directory.is_dir() or (not (directory / RECORD_NAME).is_file() and any(directory.iterdir())):
        raise InputError(
            f"{directory} exists and is not the output of a review: name a new directory with --output"
        )
    source_table = find_source_table(directory)
    if source_table and source_table.exists() and source_table.resolve() != table.resolve():
        raise InputError(f"{directory} was fine-tuned on {source_table}: name a new directory with --output")
