"""Rebuilds a table of the papers as a sweep of DVC experiments: `python -m benchmarks.tables PROJECT TABLE`.

tables.yaml lists each row's parameters. Rows stay in `dvc exp show`, and the project's own parameters
are restored at the end.
"""

import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
import yaml

from benchmarks.harness import print_table
from pipeline_lib.datasets.image_set import read_labels
from pipeline_lib.errors import InputError
from pipeline_lib.evaluation.bootstrap import difference_interval
from pipeline_lib.evaluation.metrics import compute_mean_ap
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.vocabulary.vocabulary import Vocabulary
from stages.common import run_script

SPECIFICATION = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
CLASS_SETS = {name: classes.split(", ") for name, classes in SPECIFICATION["classes"].items()}

Table = Annotated[str, typer.Argument(help=", ".join(SPECIFICATION["tables"]))]
Rows = Annotated[list[str] | None, typer.Argument(help="Only these rows.")]
Seeds = Annotated[int, typer.Option(min=1, help="Run each row with this many seeds, and average.")]


def get_entry(specification: dict[str, Any], kind: str, name: str) -> Any:
    if name not in specification[kind]:
        raise InputError(f"'{name}' is not among the {kind}: choose from {', '.join(specification[kind])}")
    return specification[kind][name] if isinstance(specification[kind], dict) else name


def format_overrides(settings: dict[str, Any]) -> list[str]:
    """Format arguments for `dvc exp run -S`. With `++`, a key is also set if its section does not exist."""

    def format_value(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(repr, value))}]"
        return "null" if value is None else str(value)

    if seen_classes := settings.get("protocol.classes"):
        settings = settings | {"protocol.classes": CLASS_SETS[seen_classes]}
    return [f"++{key}={format_value(value)}" for key, value in settings.items()]


def run_experiment(project: Path, settings: dict[str, Any], methods: set[str]) -> dict[str, np.ndarray]:
    layout = ProjectLayout(project)
    changes = [word for change in format_overrides(settings) for word in ("-S", change)]
    original_params = layout.params_file.read_bytes()
    try:
        command = [sys.executable, "-m", "dvc", "exp", "run", "score@images", *changes]
        if subprocess.run(command, cwd=project, stdout=sys.stderr).returncode:
            raise InputError(f"the experiment failed: {' '.join(changes)}")
    finally:
        layout.params_file.write_bytes(original_params)
    return {name: np.load(layout.eval_scores_directory / f"{name}.npy") for name in methods}


def format_cell(
    method_scores: list[np.ndarray], baseline_scores: list[np.ndarray] | None, labels: np.ndarray
) -> str:
    """Format the mean mAP over seeds, and its gain over the baseline with the union of their intervals."""
    text = f"{100 * np.mean([compute_mean_ap(scores, labels) for scores in method_scores]):.1f}"
    if baseline_scores is None:
        return text
    pairs = zip(method_scores, baseline_scores, strict=True)
    gains, lows, highs = 100 * np.array([difference_interval(*pair, labels) for pair in pairs]).T
    return f"{text} ({gains.mean():+.1f}; {lows.min():+.1f} to {highs.max():+.1f})"


def main(project: Path, table: Table, rows: Rows = None, seeds: Seeds = 1) -> None:
    spec, lines, first_runs = get_entry(SPECIFICATION, "tables", table), [], None
    columns = spec["columns"]  # maps each method to its baseline
    for name, row in [(name, get_entry(spec, "rows", name)) for name in rows or spec["rows"]]:
        runs = [
            run_experiment(project, spec["set"] | row | {"seed": seed}, set(columns)) for seed in range(seeds)
        ]
        first_runs = first_runs or runs
        vocabulary = Vocabulary.load(ProjectLayout(project).classes_file)
        labels = read_labels(ProjectLayout(project).eval_labels_file)
        for title, sets in spec.get("measure_on", {"": None}).items():
            class_indices = slice(None)
            if sets:
                class_indices = [
                    vocabulary.find(class_name) for key in sets for class_name in CLASS_SETS[key]
                ]
            line = {"": f"{name} {title}".strip()}
            for method, baseline in columns.items():
                if baseline == "first row":
                    baseline_scores = (
                        None
                        if first_runs is runs
                        else [scores[method][:, class_indices] for scores in first_runs]
                    )
                else:
                    baseline_scores = (
                        [scores[baseline][:, class_indices] for scores in runs] if baseline else None
                    )
                line[method] = format_cell(
                    [scores[method][:, class_indices] for scores in runs],
                    baseline_scores,
                    labels[:, class_indices],
                )
            lines.append(line)
            print(line, file=sys.stderr)
    print_table(table, lines)


if __name__ == "__main__":
    run_script(main)
