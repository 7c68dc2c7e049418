"""Uncertainty sampling: selects the class and the image whose label would be most informative.

A class is refitted only when it is next needed, and a question rescores only a shortlist of images. That
keeps the time per question constant in the number of classes, and nearly so in the number of images.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline_lib.tagger.fine_tuning import ProbeTrainer
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN

SHORTLIST_UNCERTAIN_COUNT = 400  # the images that were most uncertain before the latest fit
SHORTLIST_RANDOM_COUNT = 100
SELECTED_ROW_COUNT = 4  # the next question, and those that are likely to follow
QUESTIONS_PER_TURN = 5  # consecutive questions about one class, which are answered faster and more accurately
PRESENCE_QUESTION_DOUBT = 0.5  # above this, a class's first turn is one question, which settles its presence

# While all of a class's answers agree.
ONE_SIDED_STEP = 0.7  # log odds per answer
SIMILARITY_PENALTY = 10  # log odds per unit of an image's mean cosine with the answered images

# The stopping rule.
MIN_ANSWERS = 10  # before a class can be done
MAX_ANSWERS = 60  # after which it is done
UNCERTAIN_LOG_ODDS = 1.0  # an image is uncertain within this of 0: probabilities from 0.27 to 0.73
MAX_UNCERTAIN_RATIO = 0.05  # uncertain images per tagged image
MAX_ERROR_RATIO = 0.5  # expected errors per positive image


class ClassProgress(NamedTuple):
    fraction: float  # from 0 to 1, at which the class is done
    priority: float  # the expected benefit of another answer, relative to other classes

    @property
    def is_done(self) -> bool:
        return self.fraction >= 1


class UncertaintySampler:
    """Selects questions from the logits of `trainer`, which it refits as the labels change.

    Args:
        trainer: Fits the classes on N images.
        labels: [N, C], the training labels.
        eligible_rows: [N], whether each image may be asked about.
    """

    def __init__(self, trainer: ProbeTrainer, labels: Tensor, eligible_rows: Tensor) -> None:
        self._trainer, self._labels, self._eligible_rows = trainer, labels.clone(), eligible_rows
        self._candidates = eligible_rows[:, None] & (labels == UNKNOWN)  # [N, C]
        self._unfitted_classes = set((labels != UNKNOWN).any(0).nonzero()[:, 0].tolist())
        self._stale_classes = set(self._unfitted_classes)  # whose logits are not current for all rows
        self._progress: dict[int, ClassProgress] = {}
        self._selected_rows: dict[int, list[int]] = {}
        self._turn_class = 0
        self._turn_remaining_count = 0
        self.compute_logits(sorted(self._unfitted_classes))

    def set_label(self, row: int, index: int, label: int) -> None:
        """Change a training label. The class is refitted when it is next needed."""
        self._labels[row, index] = label
        self._unfitted_classes.add(index)
        self._stale_classes.add(index)
        self.set_candidate(row, index, is_candidate=label == UNKNOWN)

    def set_candidate(self, row: int, index: int, *, is_candidate: bool) -> None:
        """Set whether the question about an image and a class may be selected."""
        self._candidates[row, index] = is_candidate and self._eligible_rows[row]
        self._progress.pop(index, None)
        self._selected_rows.pop(index, None)

    def advance_turn(self, index: int) -> None:
        """Count one answer about class `index` towards its turn."""
        if index == self._turn_class and self._turn_remaining_count:
            self._turn_remaining_count -= 1

    def select_class(self) -> int | None:
        """Return the class to ask about, or None if no question is left. Done classes come last."""
        index = self._turn_class
        if (
            self._turn_remaining_count
            and self._has_candidates(index)
            and not self.get_progress(index).is_done
        ):
            return index
        progress = [self.get_progress(other) for other in range(self._labels.shape[1])]
        index = max(
            range(len(progress)), key=lambda other: (not progress[other].is_done, progress[other].priority)
        )
        self._turn_class, self._turn_remaining_count = index, self._get_turn_length(index)
        return index if self._has_candidates(index) else None

    def select_rows(self, index: int) -> list[int]:
        """Return the most informative candidates for class `index`, the most informative first."""
        if index not in self._selected_rows:
            rows = self._candidates[:, index].nonzero()[:, 0]
            if index in self._stale_classes and len(rows):
                rows = self._rescore_shortlist(index, rows)
            distances, order = self._compute_boundary_distances(index, rows).sort(stable=True)
            rows, distances = rows[order[:SHORTLIST_UNCERTAIN_COUNT]], distances[:SHORTLIST_UNCERTAIN_COUNT]
            order = (distances + self._compute_similarity_penalty(index, rows)).argsort(stable=True)
            self._selected_rows[index] = rows[order[:SELECTED_ROW_COUNT]].tolist()
        return self._selected_rows[index]

    def compute_logits(self, indices: list[int]) -> Tensor:
        """Return the logits [N, C], in which the classes `indices` are up to date."""
        stale_indices = [index for index in indices if index in self._stale_classes]
        if stale_indices:
            for index in stale_indices:
                self._fit_if_needed(index)
            self._trainer.update_class_logits(stale_indices)
            self._stale_classes -= set(stale_indices)
            self._progress.clear()
        return self._trainer.logits

    def get_progress(self, index: int) -> ClassProgress:
        """Return how close class `index` is to the stopping rule."""
        if index not in self._progress:
            self._progress[index] = self._compute_progress(index)
        return self._progress[index]

    def _get_turn_length(self, index: int) -> int:
        is_in_doubt = self._trainer.get_presence_doubt(index) > PRESENCE_QUESTION_DOUBT
        return 1 if is_in_doubt and not any(self._count_answers(index)) else QUESTIONS_PER_TURN

    def _has_candidates(self, index: int) -> bool:
        return bool(self._candidates[:, index].any())

    def _rescore_shortlist(self, index: int, rows: Tensor) -> Tensor:
        """Refit the class, update its logits for a shortlist of `rows`, and return that shortlist."""
        self._fit_if_needed(index)
        order = self._compute_boundary_distances(index, rows).argsort(stable=True)
        uncertain, others = order[:SHORTLIST_UNCERTAIN_COUNT], order[SHORTLIST_UNCERTAIN_COUNT:]
        generator = torch.Generator().manual_seed(len(rows))
        sampled = others[torch.randperm(len(others), generator=generator)[:SHORTLIST_RANDOM_COUNT]]
        shortlist = rows[torch.cat([uncertain, sampled])]
        self._trainer.update_row_logits(index, shortlist)
        self._progress.pop(index, None)
        return shortlist

    def _compute_boundary_distances(self, index: int, rows: Tensor) -> Tensor:
        """Return the distance of each of `rows` from the decision boundary, in log odds.

        While all answers agree, the boundary is further away than the fit suggests, so the target is shifted.
        """
        positive_count, negative_count = self._count_answers(index)
        target = 0.0
        if not positive_count or not negative_count:
            target = ONE_SIDED_STEP * (negative_count - positive_count)
        return (self._trainer.compute_log_odds(index, rows) - target).abs()

    def _compute_similarity_penalty(self, index: int, rows: Tensor) -> Tensor:
        """Return a penalty for each of `rows` that resembles the answered images, while all answers agree.

        Otherwise a series of similar false positives would use up the questions before a true one is found.
        """
        positive_count, negative_count = self._count_answers(index)
        if bool(positive_count) == bool(negative_count):
            return torch.zeros(len(rows))
        answered_rows = (self._labels[:, index] == (POSITIVE if positive_count else NEGATIVE)).nonzero()[:, 0]
        return SIMILARITY_PENALTY * self._trainer.compute_mean_similarity(rows, answered_rows)

    def _count_answers(self, index: int) -> tuple[int, int]:
        """Count positives and negatives. A negative that a competing class implies is not informative."""
        labels = self._labels[:, index]
        competing_labels = self._labels[labels == NEGATIVE][:, self._trainer.competing_classes[index]]
        return int((labels == POSITIVE).sum()), int((competing_labels != POSITIVE).all(1).sum())

    def _compute_progress(self, index: int) -> ClassProgress:
        rows = self._candidates[:, index].nonzero()[:, 0]
        if not len(rows):
            return ClassProgress(1, -1)
        positive_count, negative_count = self._count_answers(index)
        answer_count = positive_count + negative_count
        log_odds = self._trainer.compute_log_odds(index, rows)
        tagged_count = ((log_odds > 0).sum() + positive_count).clamp_min(1)
        uncertain_ratio = float((log_odds.abs() < UNCERTAIN_LOG_ODDS).sum() / tagged_count)
        error_ratio = float(
            (-log_odds.abs()).sigmoid().sum() / (log_odds.sigmoid().sum() + positive_count + 1)
        )

        fraction = min(1, answer_count / MIN_ANSWERS)
        fraction *= min(1, MAX_UNCERTAIN_RATIO / max(uncertain_ratio, 1e-9)) ** 0.5
        if positive_count:  # the class occurs, so it is not done while most of its images may be untagged
            fraction *= min(1, MAX_ERROR_RATIO / max(error_ratio, 1e-9))
        # A tagger can be confidently wrong, so a class with few answers has priority whatever its logits are.
        priority = (error_ratio + 0.5 / (answer_count + 1)) / (answer_count + QUESTIONS_PER_TURN)
        return ClassProgress(min(1, max(fraction, answer_count / MAX_ANSWERS)), priority)

    def _fit_if_needed(self, index: int) -> None:
        if index in self._unfitted_classes:
            self._trainer.fit_class(index, self._labels[:, index])
            self._unfitted_classes.remove(index)
