"""The paths of a DVC project's files, and the detection of the project that contains a path."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self


class _ProjectPath:
    """A path: relative when read from the class, and joined to `root` when read from an instance."""

    def __init__(self, relative_path: str) -> None:
        self._relative_path = Path(relative_path)

    def __get__(self, project: ProjectLayout | None, owner: type | None = None) -> Path:
        return self._relative_path if project is None else project.root / self._relative_path


@dataclass(frozen=True)
class ProjectLayout:
    """The files of the project in the directory `root`.

    `ProjectLayout(root).tagger_directory` is `root / "models/tagger"`. Read from the class,
    `ProjectLayout.tagger_directory` is the relative path `models/tagger`.
    """

    root: Path = Path()

    pipeline_file = _ProjectPath("dvc.yaml")
    params_file = _ProjectPath("params.yaml")
    record_file = _ProjectPath(".wordsight.json")
    cache_directory = _ProjectPath(".cache")

    answers_table = _ProjectPath("data/answers.csv")
    code_hashes_directory = _ProjectPath("data/code")
    signatures_directory = _ProjectPath("data/signatures")
    stamps_directory = _ProjectPath("data/stamps")
    toy_directory = _ProjectPath("data/toy")
    classes_file = _ProjectPath("data/inputs/classes.json")

    generated_captions_file = _ProjectPath("data/captions/generated.parquet")
    judged_captions_file = _ProjectPath("data/captions/judged.parquet")
    labelled_captions_file = _ProjectPath("data/captions/labelled.parquet")
    rejected_captions_file = _ProjectPath("data/captions/rejected.parquet")
    features_directory = _ProjectPath("data/features")
    text_features_directory = _ProjectPath("data/features/texts")

    eval_manifest_file = _ProjectPath("data/inputs/eval_images.parquet")
    eval_labels_file = _ProjectPath("data/eval/labels.parquet")
    eval_features_directory = _ProjectPath("data/eval/features")
    eval_scores_directory = _ProjectPath("data/eval/scores")

    models_directory = _ProjectPath("models")
    methods_directory = _ProjectPath("models/methods")
    tagger_directory = _ProjectPath("models/tagger")
    method_weights_file = _ProjectPath("models/weights.json")
    metrics_directory = _ProjectPath("metrics")

    def exists(self) -> bool:
        """Return whether `root` is a project, which is a directory that has a dvc.yaml."""
        return self.pipeline_file.is_file()

    @classmethod
    def find_enclosing(cls, directory: Path) -> Self | None:
        """Return the nearest project among `directory` and its ancestors, or None."""
        directory = _make_absolute(directory)
        for root in (directory, *directory.parents):
            if cls(root).exists():
                return cls(root)
        return None

    @classmethod
    def from_tagger_directory(cls, directory: Path) -> Self | None:
        """Return the project whose `models/tagger` is `directory`, or None."""
        directory = _make_absolute(directory)
        project = cls(directory.parent.parent)
        return project if project.tagger_directory == directory and project.exists() else None

    @classmethod
    def from_answers_table(cls, table: Path) -> Self | None:
        """Return the project whose pipeline trains on `table`, or None. It must have a params.yaml."""
        table = _make_absolute(table)
        project = cls(table.parent.parent)
        if project.answers_table == table and project.exists() and project.params_file.is_file():
            return project
        return None


def _make_absolute(path: Path) -> Path:
    """Remove `..` without resolving symbolic links: a project's `models` or `data` may be a link."""
    return Path(os.path.abspath(path))  # noqa: PTH100
