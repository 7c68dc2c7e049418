"""Label values, and the labels that follow from the class hierarchy, from groups and from negation.

There are five rules:

1. The ancestors of a positive class are positive.
2. The other members of a positive class's group are negative.
3. The descendants of a negative class are negative.
4. A class and its negation have opposite labels.
5. If all but one of the members of an exactly-one group are negative, that one is positive.
"""

from collections import deque

import numpy as np

from pipeline_lib.vocabulary.vocabulary import Vocabulary

POSITIVE, NEGATIVE, UNKNOWN = 1, 0, -1


def propagate_labels(
    vocabulary: Vocabulary,
    labels: np.ndarray,
    *,
    infer_negatives: bool = True,
    overwrite_ancestors: bool = False,
) -> np.ndarray:
    """Return a copy of `labels` in which the unknown labels are inferred where the rules allow.

    Args:
        vocabulary: The classes, in the order of the columns.
        labels: [images, classes] of POSITIVE, NEGATIVE or UNKNOWN.
        infer_negatives: Whether to apply rules 2 to 5 as well as rule 1.
        overwrite_ancestors: Whether rule 1 also replaces negative labels. Otherwise no known label changes.
    """
    labels = labels.copy(order="K")
    _propagate_hierarchy(vocabulary, labels, infer_negatives, overwrite_ancestors)
    while infer_negatives and (
        fill_opposite_labels(vocabulary, labels) or _fill_last_members(vocabulary, labels)
    ):
        _propagate_hierarchy(vocabulary, labels, infer_negatives, overwrite_ancestors)
    return labels


def fill_opposite_labels(vocabulary: Vocabulary, labels: np.ndarray) -> bool:
    """Apply rule 4 to the unknown `labels` [images, classes] in place, and return whether any changed."""
    is_changed = False
    for index in range(len(vocabulary)):
        opposite = vocabulary.get_opposite(index)
        if opposite is not None:
            rows = (labels[:, index] == UNKNOWN) & (labels[:, opposite] != UNKNOWN)
            labels[rows, index] = 1 - labels[rows, opposite]
            is_changed |= bool(rows.any())
    return is_changed


def convert_to_positive_labels(vocabulary: Vocabulary, labels: np.ndarray) -> np.ndarray:
    """Return `labels` [images, classes] for the classes of `vocabulary.positive`."""
    positive_labels = np.full((len(labels), len(vocabulary.positive)), UNKNOWN, labels.dtype)
    for definition, column, values in zip(vocabulary, vocabulary.score_columns, labels.T, strict=True):
        rows = values != UNKNOWN
        positive_labels[rows, column] = 1 - values[rows] if definition.negates else values[rows]
    return positive_labels


def _fill_last_members(vocabulary: Vocabulary, labels: np.ndarray) -> bool:
    """Apply rule 5 in place, and return whether any label changed."""
    is_changed = False
    for members in vocabulary.exactly_one_groups:
        group = labels[:, members]
        is_last = ((group != NEGATIVE).sum(axis=1, keepdims=True) == 1) & (group == UNKNOWN)
        labels[:, members] = np.where(is_last, POSITIVE, group)
        is_changed |= bool(is_last.any())
    return is_changed


def _propagate_hierarchy(
    vocabulary: Vocabulary, labels: np.ndarray, infer_negatives: bool, overwrite_ancestors: bool
) -> None:
    """Apply rules 1 to 3 in place."""
    pairs = [
        (child, ancestor) for child in range(len(vocabulary)) for ancestor in vocabulary.get_ancestors(child)
    ]
    for child, ancestor in pairs:
        rows = labels[:, child] == POSITIVE
        if not overwrite_ancestors:
            rows &= labels[:, ancestor] == UNKNOWN
        labels[rows, ancestor] = POSITIVE
    if not infer_negatives:
        return
    for members in vocabulary.groups.values():
        group = labels[:, members]
        group[(group == POSITIVE).any(axis=1, keepdims=True) & (group == UNKNOWN)] = NEGATIVE
        labels[:, members] = group
    for child, ancestor in pairs:
        labels[(labels[:, ancestor] == NEGATIVE) & (labels[:, child] == UNKNOWN), child] = NEGATIVE


def get_implied_labels(vocabulary: Vocabulary, index: int, label: int) -> dict[int, int]:
    """Return the labels, by class index, that follow from `label` for the class `index`, itself included.

    This is the sparse form of `propagate_labels` for a single label: it visits only the affected classes.
    """
    if label == UNKNOWN:
        return {}
    labels: dict[int, int] = {}
    pending = deque([(index, label)])
    while pending:
        current, value = pending.popleft()
        if current not in labels:
            labels[current] = value
            pending.extend(_list_direct_implications(vocabulary, current, value))
        if not pending:
            for members in vocabulary.exactly_one_groups:
                remaining = [member for member in members if labels.get(member) != NEGATIVE]
                if len(remaining) == 1 and remaining[0] not in labels:
                    pending.append((remaining[0], POSITIVE))
    return labels


def _list_direct_implications(vocabulary: Vocabulary, index: int, label: int) -> list[tuple[int, int]]:
    """Return the pairs of a class index and a label that one application of rules 1 to 4 gives."""
    if label == POSITIVE:
        implied = [(ancestor, POSITIVE) for ancestor in vocabulary.get_ancestors(index)]
        implied += [(sibling, NEGATIVE) for sibling in vocabulary.get_exclusive_siblings(index)]
    else:
        implied = [(descendant, NEGATIVE) for descendant in vocabulary.get_descendants(index)]
    opposite = vocabulary.get_opposite(index)
    return implied if opposite is None else [*implied, (opposite, 1 - label)]
