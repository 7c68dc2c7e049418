"""The model behind a review: incremental fits for its questions, and the fully fine-tuned tagger."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from pipeline_lib.library.image_pool import ImagePool
from pipeline_lib.library.table_training import TableTrainer
from pipeline_lib.review.label_state import Cell
from pipeline_lib.review.sampler import UncertaintySampler
from pipeline_lib.tagger.fine_tuning import ProbeTrainer
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import UNKNOWN


class ClassPredictions(NamedTuple):
    """The predictions of one class."""

    probabilities: np.ndarray  # [images]
    is_tagged: np.ndarray  # [images], at the tagger's thresholds


class ReviewModel:
    """Keeps the predictions in step with the labels. Call `reset` before anything else.

    Args:
        trainer: Fine-tunes on the review's table.
        pool: The review's images, followed by the other answered images. Rows that it gains later are
            used by `get_fine_tuned_tagger` only.
        image_count: The number of the review's own images.

    Attributes:
        base_tagger: The tagger before fine-tuning, with any classes that were added.
        sampler: Selects the questions.
    """

    base_tagger: Tagger
    sampler: UncertaintySampler

    def __init__(self, trainer: TableTrainer, pool: ImagePool, image_count: int) -> None:
        self._trainer, self._pool, self._image_count = trainer, pool, image_count
        self._features, self._held_out = pool.load_features(), pool.held_out
        self._fine_tuned_tagger: Tagger | None = None  # cached until the table changes

    def reset(self, base_tagger: Tagger, labels: np.ndarray, skipped_cells: Iterable[Cell]) -> None:
        """Fit `base_tagger` to `labels` [images, classes], and exclude `skipped_cells` from the questions."""
        self.base_tagger, self._fine_tuned_tagger = base_tagger, None
        training_labels = torch.from_numpy(np.where(self._held_out[:, None], UNKNOWN, labels))
        restored = self._trainer.restore_tagger(base_tagger, self._pool)
        probe_trainer = ProbeTrainer(restored, self._features, training_labels, self._trainer.params)
        eligible_rows = ~self._held_out & (np.arange(len(labels)) < self._image_count)
        self.sampler = UncertaintySampler(probe_trainer, training_labels, torch.from_numpy(eligible_rows))
        for row, index in skipped_cells:
            self.sampler.set_candidate(row, index, is_candidate=False)

    def update_labels(self, labels: Mapping[Cell, int]) -> None:
        """Take in a change to the table, which gave these cells new labels."""
        self._fine_tuned_tagger = None
        for (row, index), label in labels.items():
            if not self._held_out[row]:
                self.sampler.set_label(row, index, label)

    def get_fine_tuned_tagger(self) -> Tagger:
        """Return the tagger fine-tuned on every answer in the table."""
        if self._fine_tuned_tagger is None:
            self._fine_tuned_tagger = self._trainer.fine_tune(self.base_tagger, self._pool)
        return self._fine_tuned_tagger

    def compute_predictions(self, index: int) -> ClassPredictions:
        """Return the fine-tuned tagger's predictions of class `index` for the review's images."""
        probabilities = self.get_fine_tuned_tagger().score_batches(self._features.batches())
        return self._select_class(probabilities, index)

    def estimate_predictions(self, index: int) -> ClassPredictions:
        """Approximate `compute_predictions` from the incremental fits, which is much faster."""
        logits = self.sampler.compute_logits(self.base_tagger.vocabulary.get_dependencies(index))
        return self._select_class(self.base_tagger.constraints.compute_probabilities(logits).numpy(), index)

    def _select_class(self, probabilities: np.ndarray, index: int) -> ClassPredictions:
        probabilities = probabilities[: self._image_count]
        is_tagged = self.base_tagger.tag_rule.select_tag_mask(probabilities)
        return ClassPredictions(probabilities[:, index], is_tagged[:, index])
