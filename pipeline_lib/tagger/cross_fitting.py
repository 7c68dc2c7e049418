"""Predicts each labelled image with a tagger that was fine-tuned on the other images only."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods import probe
from pipeline_lib.tagger.copy_groups import group_copies
from pipeline_lib.tagger.fine_tuning import DEFAULT_TOLERANCE, ProbeTrainer
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN, propagate_labels

FOLD_COUNT = 5
FOLD_TOLERANCE = 1e-4  # a fold's fit only predicts, and is not stored
CLASS_BATCH_SIZE = 40  # their cached inputs take about as much memory as the features


def cross_fit_probabilities(
    tagger: Tagger, features: Features, labels: Tensor, params: probe.Params | None = None
) -> np.ndarray:
    """Return out-of-fold probabilities [N, C]. The arguments are those of `CrossFitter`."""
    return CrossFitter(tagger, features, labels, params).predict_out_of_fold()


class CrossFitter:
    """Fine-tunes a tagger on subsets of one labelled set, whose images it scores only once.

    What `tagger` has already learned from the known cells of `labels` is removed first.

    Args:
        tagger: The tagger to start from.
        features: The features of N images.
        labels: [N, C], 1 for positive, 0 for negative and -1 for unknown.
        params: The prior, if `tagger` has no probe yet.
    """

    def __init__(
        self, tagger: Tagger, features: Features, labels: Tensor, params: probe.Params | None = None
    ) -> None:
        self._constraints = tagger.constraints
        self._labels = torch.from_numpy(propagate_labels(tagger.vocabulary, labels.numpy()))
        self._class_indices = (self._labels != UNKNOWN).any(0).nonzero()[:, 0].tolist()
        self._trainer = ProbeTrainer(tagger, features, self._labels, params)
        self._initial_logits = self._trainer.logits.clone()
        self._out_of_fold_logits = self._initial_logits.clone()
        # Copies share a fold. Otherwise each would be predicted from the other's label.
        self._folds = torch.from_numpy(assign_folds(self._labels.numpy(), group_copies(features.pooled)))

    def predict_out_of_fold(self) -> np.ndarray:
        """Return probabilities [N, C], in which no image's labels affect its own row."""
        for class_indices in self._iter_class_batches():
            self._fit_folds(class_indices)
        return self._constraints.compute_probabilities(self._out_of_fold_logits).numpy()

    def predict_and_fine_tune(self) -> tuple[np.ndarray, Tagger]:
        """Return the result of `predict_out_of_fold`, and the tagger fine-tuned on all labels.

        Both use the same cached inputs. At least one label must be known.
        """
        for class_indices in self._iter_class_batches():
            self._fit_folds(class_indices)
            self._fit(self._labels, class_indices, DEFAULT_TOLERANCE)
        probabilities = self._constraints.compute_probabilities(self._out_of_fold_logits).numpy()
        return probabilities, self._trainer.build_tagger()

    def _fit_folds(self, class_indices: list[int]) -> None:
        """Fill the columns `class_indices` of the out-of-fold logits."""
        for fold in self._folds.unique():
            is_held_out = self._folds == fold
            self._fit(self._labels.masked_fill(is_held_out[:, None], UNKNOWN), class_indices, FOLD_TOLERANCE)
            rows = is_held_out.nonzero()[:, 0]
            self._trainer.update_class_logits(class_indices, rows)
            cells = rows[:, None], torch.tensor(class_indices)
            self._out_of_fold_logits[cells] = self._trainer.logits[cells]

    def _iter_class_batches(self) -> Iterator[list[int]]:
        """Yield each batch of classes while the trainer has its inputs cached."""
        batches = self._split_classes()
        for class_indices in tqdm(batches, desc="cross-fitting", leave=False, delay=2, disable=None):
            self._trainer.cache_inputs(class_indices[:CLASS_BATCH_SIZE])
            yield class_indices
        self._trainer.cache_inputs([])

    def _split_classes(self) -> list[list[int]]:
        """Return the labelled classes in batches. A group stays in one batch, however large it is."""
        batches: list[list[int]] = []
        remaining = set(self._class_indices)
        for index in self._class_indices:
            group = sorted(remaining & {index, *self._trainer.competing_classes[index]})
            remaining -= set(group)
            if batches and (not group or len(batches[-1]) + len(group) <= CLASS_BATCH_SIZE):
                batches[-1] += group
            else:
                batches.append(group)
        return batches

    def _fit(self, labels: Tensor, class_indices: list[int], tolerance: float) -> None:
        # A class of a group is fitted against the others' logits, which must not come from another fold.
        self._trainer.logits = self._initial_logits.clone()
        self._trainer.fit_classes(labels, class_indices, tolerance)


def assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each image's fold [N], stratified by its rarest positive class in `labels` [N, C].

    The images with the same value in `groups` [N] share a fold.
    """
    is_positive = labels == POSITIVE
    positive_counts = np.where(is_positive, is_positive.sum(0), len(labels) + 1)
    strata = np.where(is_positive.any(1), positive_counts.argmin(1), -1)
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(0).permutation(len(first_rows))
    order = shuffled[np.argsort(strata[first_rows[shuffled]], kind="stable")]
    group_folds = np.empty(len(order), np.int64)
    group_folds[order] = np.arange(len(order)) % FOLD_COUNT
    return group_folds[group_indices]
