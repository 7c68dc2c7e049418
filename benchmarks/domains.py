"""Compare taggers built from class names with the zero-shot baseline: `python -m benchmarks.domains DIR...`.

Each directory holds `classes.txt` and `labels.csv`. The table has one column per directory, and their mean.
It uses the package's constants; `benchmarks.calibration` cross-validates them.
"""

from pathlib import Path
from statistics import fmean

from benchmarks.harness import Row, print_table
from benchmarks.tag_sets import TagSet
from pipeline_lib.evaluation.metrics import compute_mean_ap
from stages.common import run_script


def measure_dataset(tag_set: TagSet) -> dict[str, float]:
    """Return macro-F1 at probability 0.5 and mAP, in percent."""
    tagger, features = tag_set.tagger, tag_set.features
    adapted = tagger.adapt_to_features(features.batches())
    probabilities_by_model = {
        "zero-shot baseline": tag_set.compute_zero_shot_probabilities(),
        "names": tagger.score_batches(features.batches()),
        "adapted": adapted.score_batches(features.batches()),
    }
    metrics = {}
    for model, probabilities in probabilities_by_model.items():
        metrics[f"Macro-F1, {model}"] = tag_set.compute_f1(probabilities)
    for model, probabilities in probabilities_by_model.items():
        metrics[f"mAP, {model}"] = 100 * compute_mean_ap(probabilities, tag_set.labels)
    return metrics


def build_table(sets: list[TagSet]) -> list[Row]:
    """Return one row per metric and model."""
    columns = {tag_set.name: measure_dataset(tag_set) for tag_set in sets}
    rows = []
    for metric in next(iter(columns.values())):
        cells = {name: column[metric] for name, column in columns.items()}
        rows.append({"": metric, **cells, "Mean": fmean(cells.values())})
    return rows


def main(directories: list[Path], backbone: str | None = None) -> None:
    sets = [TagSet.from_directory(directory, backbone) for directory in directories]
    print_table("taggers built from class names", build_table(sets))


if __name__ == "__main__":
    run_script(main)
