"""Measures `wordsight calibrate`: calibrates on a random half of each set, and tags the other half.

python -m benchmarks.thresholds SET_DIRECTORY... [--precision P | --recall R] [--per-class] [--splits N]

A set is a directory with `classes.txt` and `labels.csv`. The tagger is adapted to the first half only.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.tag_sets import TagSet, use_calibration_constants
from pipeline_lib.calibration.threshold_goal import ThresholdGoal
from pipeline_lib.evaluation.metrics import compute_tag_quality
from pipeline_lib.evaluation.tagger_calibration import calibrate_on_features

METRICS = ("micro_precision", "micro_recall", "macro_f1")


class SplitResult(NamedTuple):
    metrics: dict[str, float]  # on the held-out half, in percent
    is_goal_reached: bool  # as reported from the calibration half


def measure_split(tag_set: TagSet, goal: ThresholdGoal, seed: int) -> SplitResult:
    rows = torch.from_numpy(np.random.default_rng(seed).permutation(len(tag_set.labels)))
    training_rows, test_rows = rows.tensor_split(2)
    features = tag_set.features[training_rows]
    adapted = tag_set.tagger.adapt_to_features(features.batches())
    result = calibrate_on_features(adapted, features, tag_set.labels[training_rows], goal)
    probabilities = result.tagger.score_batches(tag_set.features[test_rows].batches())
    quality = compute_tag_quality(
        result.tagger.tag_rule.select_tag_mask(probabilities), tag_set.labels[test_rows]
    )
    return SplitResult({name: 100 * quality.overall[name] for name in METRICS}, result.is_goal_reached)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--precision", type=float)
    parser.add_argument("--recall", type=float)
    parser.add_argument("--per-class", action="store_true")
    parser.add_argument("--splits", type=int, default=5, help="the number of random halves of each set")
    parser.add_argument(
        "--constants", type=Path, help="has SET/mlp.json and SET/adaptation.json, fitted without each set"
    )
    arguments = parser.parse_args()
    goal = ThresholdGoal.create(arguments.precision, arguments.recall, per_class=arguments.per_class)

    print("| Set | Micro precision | Micro recall | Macro-F1 | Reported as reached | Lowest of those |")
    print("|---|---|---|---|---|---|")
    set_means = []
    for directory in arguments.directories:
        if arguments.constants:
            use_calibration_constants(arguments.constants / directory.name)
        tag_set = TagSet.from_directory(directory)
        results = [measure_split(tag_set, goal, seed) for seed in range(arguments.splits)]
        set_means.append([np.mean([result.metrics[name] for result in results]) for name in METRICS])
        goal_metric = next(name for name in METRICS if name.endswith(goal.metric))
        reached = [result.metrics[goal_metric] for result in results if result.is_goal_reached]
        cells = [tag_set.name, *(f"{mean:.1f}" for mean in set_means[-1])]
        cells += [f"{len(reached)} of {len(results)}", f"{min(reached):.1f}" if reached else ""]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"| Mean | {' | '.join(f'{mean:.1f}' for mean in np.mean(set_means, axis=0))} | | |")


if __name__ == "__main__":
    main()
