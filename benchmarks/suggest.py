"""Measures class suggestions: `python -m benchmarks.suggest SET...`.

Each set is a directory with `classes.txt` and `labels.csv`. The first table removes every fifth class from
the list, for each of the five offsets, and counts those that return. The second compares the estimated
counts of a list that is suggested from nothing with the tags that the list then gives.
"""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.harness import Row, print_table
from benchmarks.tag_sets import TagSet
from pipeline_lib.calibration.thresholds import DEFAULT_THRESHOLD
from pipeline_lib.suggestion.suggest import suggest
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.vocabulary import normalize_spelling
from stages.common import run_script

FOLD_COUNT = 5
SUGGESTION_COUNT = 30
MIN_IMAGE_COUNT = 10
# A suggestion matches a class by its name or by this table. A broader or narrower concept does not match.
CONCEPT_BY_CLASS = {
    "cell phone": "mobile phone",
    "keyboard": "computer keyboard",
    "mouse": "computer mouse",
    "orange": "orange fruit",
    "remote": "remote control",
    "sports ball": "ball",
    "stairs": "staircase",
    "streetlight": "street lamp",
    "tie": "necktie",
}


def measure_recovery(tag_set: TagSet) -> Row:
    """Count the removed classes with at least `MIN_IMAGE_COUNT` images that are among the suggestions."""
    names = tag_set.tagger.classes
    image_counts = dict(zip(names, tag_set.is_positive.sum(0).tolist(), strict=True))
    fold_results, returned_count, expected_count = [], 0, 0
    for fold in range(FOLD_COUNT):
        removed = names[fold::FOLD_COUNT]
        suggestions = suggest(
            tag_set.paths, [name for name in names if name not in removed], top=SUGGESTION_COUNT
        )
        suggested = {normalize_spelling(suggestion.name) for suggestion in suggestions.classes}
        expected = [name for name in removed if image_counts[name] >= MIN_IMAGE_COUNT]
        returned = [
            name for name in expected if normalize_spelling(CONCEPT_BY_CLASS.get(name, name)) in suggested
        ]
        fold_results.append(f"{len(returned)}/{len(expected)}")
        returned_count += len(returned)
        expected_count += len(expected)
    return {
        "Set": tag_set.name,
        "Returned, by fold": ", ".join(fold_results),
        "Total": f"{returned_count}/{expected_count}",
        "Percent": round(100 * returned_count / max(1, expected_count)),
    }


def measure_count_error(tag_set: TagSet) -> Row:
    """Compare each estimate with the count of the written list's tagger, adapted as `wordsight tag` does."""
    suggestions = suggest(tag_set.paths)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "classes.yaml")
        suggestions.save(path)
        tagger = Tagger.from_classes(path).adapt_to_features(tag_set.features.batches())
    counts = (tagger.score_batches(tag_set.features.batches()) >= DEFAULT_THRESHOLD).sum(0)
    estimates = np.array([entry.count for entry in [*suggestions.classes, *suggestions.parents]])
    errors = 100 * abs(estimates - counts) / counts.clip(min=1)
    return {
        "Set": tag_set.name,
        "Classes": len(counts),
        "Estimated tags": int(estimates.sum()),
        "Tags": int(counts.sum()),
        "Median error, %": round(np.median(errors)),
        "90th percentile, %": round(np.percentile(errors, 90)),
    }


def main(
    sets: list[Path], only: Annotated[str, typer.Option(help="Run the table whose title has this word.")] = ""
) -> None:
    tag_sets = [TagSet.from_directory(directory) for directory in sets]
    for title, measure in {"recovery": measure_recovery, "counts": measure_count_error}.items():
        if only in title:
            print_table(title, [measure(tag_set) for tag_set in tag_sets])


if __name__ == "__main__":
    run_script(main)
