"""Lists the decisions that may be wrong as a question list, for a person to decide in `wordsight review`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from pipeline_lib.exporters.question_list import ListedIssue, open_issue_writer
from pipeline_lib.exporters.tables import TagWriter

if TYPE_CHECKING:
    from pipeline_lib.calibration.thresholds import TagRule
    from pipeline_lib.library.predictor import TaggedImage

MIN_ERROR_PROBABILITY = 0.25


@contextmanager
def open_uncertain_writer(location: str, rule: TagRule) -> Iterator[TagWriter]:
    """Yield a writer that lists each image's uncertain classes, with probabilities nearest to 0.5 first."""
    rows: list[ListedIssue] = []

    def collect_rows(image: TaggedImage) -> None:
        rows.extend(_list_uncertain_classes(image, rule))

    with open_issue_writer(location) as write_row:
        yield collect_rows
        for row in sorted(rows, key=lambda row: abs((row.probability or 0) - 0.5)):
            write_row(row)


def _list_uncertain_classes(image: TaggedImage, rule: TagRule) -> Iterator[ListedIssue]:
    """Yield the improbable tags, and the plausible classes that are not tags.

    Answered classes have a probability of 0 or 1, and a class that only `--top` removed is not uncertain.
    """
    names, probabilities = rule.vocabulary.names, image.probabilities
    max_probabilities = np.maximum(rule.thresholds, 1 - MIN_ERROR_PROBABILITY)
    for index in np.flatnonzero(probabilities < max_probabilities):
        name, probability = names[index], float(probabilities[index])
        if name in image.tags and probability < 1 - MIN_ERROR_PROBABILITY:
            yield ListedIssue(image.path, "uncertain", name, probability=probability, explanation="tagged")
        elif name not in image.tags and probability >= MIN_ERROR_PROBABILITY:
            yield ListedIssue(
                image.path, "uncertain", name, probability=probability, explanation="not tagged"
            )
