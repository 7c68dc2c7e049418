"""Applies answers and skips to a review's labels, and undoes them."""

import uuid
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline_lib.annotations.revisions import CellKey, CellRevisions
from pipeline_lib.errors import InputError
from pipeline_lib.review.label_state import Cell, LabelState
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN, get_implied_labels, propagate_labels
from pipeline_lib.vocabulary.vocabulary import Vocabulary


class Change(NamedTuple):
    """One undoable step."""

    id: str
    labels: dict[Cell, tuple[int, int]]  # before and after
    explicit_cells: set[Cell]  # those that it was the first to answer directly
    skipped_cells: set[Cell]  # those that it was the first to skip
    previous_ids: dict[CellKey, str]  # for each cell that it wrote or confirmed, the change before it


class AnswerHistory:
    """The changes that one review has made to `state`.

    Attributes:
        skipped_cells: The questions that are not asked again in this review.
    """

    def __init__(self, state: LabelState) -> None:
        self.skipped_cells: set[Cell] = set()
        self._state = state
        self._revisions = CellRevisions(state.table.path)
        self._changes: dict[str, Change] = {}  # by id, oldest first
        self._explicit_classes: defaultdict[int, set[int]] = defaultdict(set)  # answered directly, by row

    def apply_change(self, index: int, answers: Mapping[int, int], skipped_rows: Iterable[int]) -> Change:
        """Save `answers`, the labels of class `index` by row, and skip `skipped_rows`, as one change."""
        state, change_id = self._state, uuid.uuid4().hex
        skipped_cells = {(row, index) for row in skipped_rows}
        with state.lock_table():
            labels = self._compute_label_changes(index, answers)
            affected_cells = {cell for cell in skipped_cells if state.labels[cell] == UNKNOWN} | labels.keys()
            for row, label in answers.items():
                implied_labels = get_implied_labels(state.table.vocabulary, index, label)
                affected_cells |= {(row, other) for other in (index, *implied_labels)}
            keys = [state.get_cell_key(cell) for cell in affected_cells]
            previous_ids = dict(zip(keys, self._revisions.read_change_ids(keys), strict=True))
            state.write_labels({cell: after for cell, (_, after) in labels.items()})
            self._revisions.write_change_ids(dict.fromkeys(keys, change_id))

        explicit_cells = set()
        for row, label in answers.items():
            if label != UNKNOWN and index not in self._explicit_classes[row]:
                self._explicit_classes[row].add(index)
                explicit_cells.add((row, index))
        change = Change(change_id, labels, explicit_cells, skipped_cells - self.skipped_cells, previous_ids)
        self.skipped_cells |= skipped_cells
        self._changes[change_id] = change
        return change

    def undo_change(self, change_id: str | None) -> Change:
        """Revert and return the change `change_id`, or the latest one if it is None."""
        if change_id is None:
            change_id = next(reversed(self._changes), "")
        if change_id not in self._changes:
            raise InputError("nothing to undo: the change is already undone, or is from an earlier run")
        change = self._changes[change_id]
        if not change.labels and not change.skipped_cells:
            del self._changes[change_id]
            raise InputError("nothing to undo: that answer was already recorded, so it changed nothing")
        with self._state.lock_table():
            if self._is_superseded(change):
                raise InputError("cannot undo: a later answer about the same image and class superseded it")
            self._state.write_labels({cell: before for cell, (before, _) in change.labels.items()})
            self._revisions.write_change_ids(change.previous_ids)
        del self._changes[change_id]
        for row, index in change.explicit_cells:
            self._explicit_classes[row].discard(index)
        self.skipped_cells -= change.skipped_cells
        return change

    def find_reviewed_cells(self, cells: Sequence[Cell]) -> set[Cell]:
        """Return those of `cells` that an answer in any review of the table has set or confirmed."""
        change_ids = self._revisions.read_change_ids(list(map(self._state.get_cell_key, cells)))
        return {cell for cell, change_id in zip(cells, change_ids, strict=True) if change_id}

    def reindex_classes(self, new_indices: Mapping[int, int]) -> None:
        """Map old class indices to new ones. A change that involves an unmapped class is dropped."""

        def reindex_cells(cells: Iterable[Cell]) -> set[Cell]:
            return {(row, new_indices[index]) for row, index in cells if index in new_indices}

        self._changes = {
            change.id: change._replace(
                labels={(row, new_indices[index]): pair for (row, index), pair in change.labels.items()},
                explicit_cells=reindex_cells(change.explicit_cells),
                skipped_cells=reindex_cells(change.skipped_cells),
            )
            for change in self._changes.values()
            if all(index in new_indices for _, index in (*change.labels, *change.skipped_cells))
        }
        self.skipped_cells = reindex_cells(self.skipped_cells)
        for row, indices in self._explicit_classes.items():
            self._explicit_classes[row] = {new_indices[index] for index in indices if index in new_indices}

    def _compute_label_changes(self, index: int, answers: Mapping[int, int]) -> dict[Cell, tuple[int, int]]:
        vocabulary, changes = self._state.table.vocabulary, {}
        for row, label in answers.items():
            old_labels = self._state.labels[row].tolist()
            new_labels = apply_answer(vocabulary, old_labels, index, label, self._explicit_classes[row])
            for other, (before, after) in enumerate(zip(old_labels, new_labels, strict=True)):
                if before != after:
                    changes[row, other] = before, after
        return changes

    def _is_superseded(self, change: Change) -> bool:
        last_ids = self._revisions.read_change_ids(list(change.previous_ids))
        is_edited = any(self._state.labels[cell] != after for cell, (_, after) in change.labels.items())
        return is_edited or any(last_id != change.id for last_id in last_ids)


def apply_answer(
    vocabulary: Vocabulary, labels: Sequence[int], index: int, label: int, explicit_classes: Container[int]
) -> list[int]:
    """Return an image's labels after an answer, which overrides any label that contradicts it.

    Args:
        vocabulary: The classes.
        labels: The image's current label for each class.
        index: The class that is answered.
        label: The answer. UNKNOWN withdraws the previous one.
        explicit_classes: The classes that were answered directly. Any other label that the previous answer
            implied becomes unknown.
    """
    result = list(labels)
    if labels[index] not in (label, UNKNOWN):
        for other, implied_label in get_implied_labels(vocabulary, index, labels[index]).items():
            if result[other] == implied_label and other not in explicit_classes:
                result[other] = UNKNOWN
    result[index] = UNKNOWN

    new_labels = get_implied_labels(vocabulary, index, label)
    contradicted = [
        other for other, value in new_labels.items() if result[other] == POSITIVE and value == NEGATIVE
    ]
    for other in contradicted:
        result = apply_answer(vocabulary, result, other, UNKNOWN, explicit_classes)

    # Restore the labels that the remaining answers still imply.
    remaining = {other: value for other, value in enumerate(result) if other not in new_labels}
    for other, value in remaining.items():
        for implied_index, implied_label in get_implied_labels(vocabulary, other, value).items():
            if result[implied_index] == UNKNOWN:
                result[implied_index] = implied_label
    result = [new_labels.get(other, value) for other, value in enumerate(result)]
    if vocabulary.exactly_one_groups and label != UNKNOWN:  # several answers together can imply a label
        return propagate_labels(vocabulary, np.array([result]))[0].tolist()
    return result
