"""Top-1 accuracy and confusion matrices for groups of mutually exclusive classes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from pipeline_lib.vocabulary.vocabulary import Vocabulary

MAX_MATRIX_CLASSES = 100  # a larger group has only a list of confusions


@dataclass(frozen=True)
class GroupResult:
    classes: list[str]
    pair_counts: Counter[tuple[int, int]]  # image counts by (index of the true class, index of the top-1)
    untagged_count: int  # images that get no tag of the group
    multi_label_count: int  # images excluded because they are labelled with several classes of the group

    @property
    def image_count(self) -> int:
        return self.pair_counts.total()

    @property
    def accuracy(self) -> float:
        correct_count = sum(self.pair_counts[index, index] for index in range(len(self.classes)))
        return correct_count / self.image_count

    @property
    def matrix(self) -> list[list[int]] | None:
        """The confusion matrix, [true class, top-1 class], or None if the group is too large."""
        if len(self.classes) > MAX_MATRIX_CLASSES:
            return None
        indices = range(len(self.classes))
        return [[self.pair_counts[true, predicted] for predicted in indices] for true in indices]

    @property
    def confusions(self) -> list[tuple[str, str, int]]:
        """The errors as (true class, top-1 class, image count), most frequent first."""
        return [
            (self.classes[true], self.classes[predicted], count)
            for (true, predicted), count in self.pair_counts.most_common()
            if true != predicted
        ]


def evaluate_groups(
    probabilities: np.ndarray, is_tagged: np.ndarray, labels: np.ndarray, vocabulary: Vocabulary
) -> dict[str, GroupResult]:
    """Evaluate each group on the images labelled with exactly one of its classes. Omit it if it has none."""
    results = {}
    for name, class_indices in (vocabulary.groups or _infer_groups(labels)).items():
        is_positive = labels[:, class_indices] == 1
        positive_counts = is_positive.sum(axis=1)
        rows = np.flatnonzero(positive_counts == 1)
        if len(class_indices) < 2 or not len(rows):
            continue
        true_classes = is_positive[rows].argmax(axis=1)
        scores = probabilities[:, class_indices][rows]
        is_untagged = ~is_tagged[:, class_indices][rows].any(axis=1)
        results[name] = GroupResult(
            classes=[vocabulary.names[index] for index in class_indices],
            pair_counts=Counter(zip(true_classes.tolist(), scores.argmax(axis=1).tolist(), strict=True)),
            untagged_count=int(is_untagged.sum()),
            multi_label_count=int((positive_counts > 1).sum()),
        )
    return results


def _infer_groups(labels: np.ndarray) -> dict[str, list[int]]:
    """Return one group of the labelled classes if the set is fully labelled and single-label, else none."""
    class_indices = np.flatnonzero((labels >= 0).any(axis=0))
    is_single_label = (labels[:, class_indices] >= 0).all() and ((labels == 1).sum(axis=1) <= 1).all()
    return {"all": class_indices.tolist()} if is_single_label else {}
