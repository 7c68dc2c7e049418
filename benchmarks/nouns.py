"""Precision and recall of the noun filter against the true labels of the captions' images."""

from collections import Counter
from pathlib import Path
from typing import Any

from pipeline_lib.captions.nouns import NounFilter
from pipeline_lib.store.text_tables import read_rows
from pipeline_lib.vocabulary.class_list import read_class_list
from stages.common import run_script


def measure(captions: Path, classes: Path) -> list[dict[str, Any]]:
    """`captions` has the columns caption and labels (names joined by |). Counts are over all pairs."""
    vocabulary = read_class_list(classes)
    noun_filter, rows = NounFilter(vocabulary), read_rows(captions)[1:]
    results = []
    for part, subset in (("odd rows", rows[::2]), ("even rows", rows[1::2]), ("all", rows)):
        counts: Counter[str] = Counter()
        for caption, names in subset:
            found, true = (
                set(noun_filter.find_labels(caption)),
                {vocabulary.find(n) for n in names.split("|") if n},
            )
            counts.update(found=len(found), true=len(true), correct=len(found & true))
        precision, recall = counts["correct"] / counts["found"], counts["correct"] / counts["true"]
        results.append({"captions": part, "precision": round(precision, 3), "recall": round(recall, 3)})
    return results


def main(captions: Path, classes: Path) -> None:
    print(*measure(captions, classes), sep="\n")


if __name__ == "__main__":
    run_script(main)
