"""Fine-tunes a tagger on labelled images, with one logistic regression per class.

The tagger's logit is a fixed offset in the regression, and the weights have a zero-mean Gaussian prior.
So a class without labels is unchanged, and a class with few labels changes little.

A class is confirmed once a label shows that it occurs: a positive one, or a negative one for a negated class.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from tqdm import tqdm

from pipeline_lib.backbones.features import Features
from pipeline_lib.calibration.optimization import minimize_loss
from pipeline_lib.methods import probe
from pipeline_lib.tagger.example_record import ClassFit, ExampleRecord, add_examples, remove_examples
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, propagate_labels

MAX_EXAMPLES_PER_CLASS = 2000  # bounds the time of a fit
# The solver's relative tolerance. `example_record` can remove an example only from a converged fit.
DEFAULT_TOLERANCE = 1e-7
# Labels that are all negative or all positive are often hand-picked errors. They do not locate the decision
# boundary, so the prior standard deviation of the bias is scaled by this factor.
ONE_SIDED_BIAS_SCALE = 0.25
# They do show whether the class occurs. If adaptation left that in doubt, this is the standard deviation that
# the bias gains, so that the first answer tags a present class, or removes the tags of an absent one.
PRESENCE_BIAS_STD = 2.0
# F1 is highest at a threshold below 0.5, especially while the model is uncertain. So the fit of a confirmed
# class is biased towards positive, by log odds and by extra weight on its positive labels.
POSITIVE_LOGIT_BIAS = 0.7
POSITIVE_EXTRA_WEIGHT = 2.25
POSITIVE_HALVING_COUNT = 20  # the number of labels at which both have decayed to half
# Few labelled images are more alike than the collection is. So the centre of a confirmed class's inputs is
# their mean, shrunk by this fraction. What they have in common can then be learned.
CENTRE_SHRINKAGE = 0.6
CENTRE_HALVING_COUNT = 6
GROUP_PASS_COUNT = 3  # each class of a group is fitted against the current logits of the others
UPDATE_BATCH_SIZE = 64  # small batches reuse their memory, which halves the time


def fine_tune(
    tagger: Tagger, features: Features, labels: Tensor, params: probe.Params | None = None
) -> Tagger:
    """Return `tagger` with a probe that is fitted to labelled images.

    A tagger that already has a probe keeps what it learned. A new label for an image and a class that it
    has seen replaces the old label.

    Args:
        tagger: The tagger to start from. It is not modified.
        features: The features of N images.
        labels: [N, C], 1 for positive, 0 for negative and -1 for unknown.
        params: The prior of a new probe. An existing probe keeps its own.

    Returns:
        A new tagger, or `tagger` itself if every label is unknown.
    """
    labels = torch.from_numpy(propagate_labels(tagger.vocabulary, labels.numpy()))
    class_indices = (labels >= 0).any(0).nonzero()[:, 0].tolist()
    if not class_indices:
        return tagger
    trainer = ProbeTrainer(tagger, features, labels, params)
    trainer.fit_classes(labels, class_indices)
    return trainer.build_tagger()


class ProbeTrainer:
    """Fits a probe one class at a time, on a fixed set of images whose labels may change.

    Args:
        tagger: The tagger to start from.
        features: The features of N images.
        labels: [N, C]. What `tagger` learned from the known ones is removed, so that none counts twice.
        params: The prior, if `tagger` has no probe yet.

    Attributes:
        logits: [N, C]. After `fit_class`, a class's column is stale until it is updated.
        competing_classes: For each class, the other classes of its group.
    """

    def __init__(
        self, tagger: Tagger, features: Features, labels: Tensor, params: probe.Params | None
    ) -> None:
        if tagger.probe:
            self._probe = remove_examples(tagger.probe, features, labels)
            tagger = replace(tagger, probe=self._probe)
        else:
            params = params or probe.Params()
            self._probe = probe.create_zero_probe(tagger.class_vectors, params, tagger.encoder.checksum)
        assert isinstance(self._probe.params, probe.Params)
        self._tagger, self._features, self._params = tagger, features, self._probe.params

        offsets, top_regions = [], []
        for batch in features.batches():
            offsets.append(tagger.logits(batch))
            top_regions.append(
                probe.select_top_regions(self._probe.tensors["queries"], self._params, batch).int()
            )
        self._offsets = torch.cat(offsets)  # [N, C]
        self._top_regions = torch.cat(top_regions)  # [N, top_regions, C]
        self._weight_deltas = torch.zeros_like(probe.concatenate_weights(self._probe))  # [C, 2D + 1]
        self._fits: dict[int, ClassFit] = {}
        self._local_vectors: dict[int, Tensor] = {}  # [N, D] by class, from `cache_inputs`
        self.logits = self._offsets.clone()
        recorded_classes = ExampleRecord.from_probe(self._probe).examples[:, 2]
        self._recorded_counts = recorded_classes.bincount(minlength=len(tagger.classes)).tolist()
        # A negated class mirrors its positive class. In an exactly-one group, no class is favoured.
        self._bias_signs = [
            0 if tagger.vocabulary.is_in_exactly_one_group(index) else sign
            for index, sign in enumerate(tagger.vocabulary.score_signs)
        ]
        self.competing_classes = [
            list(tagger.vocabulary.get_exclusive_siblings(index)) for index in range(len(tagger.classes))
        ]

    def cache_inputs(self, class_indices: list[int]) -> None:
        """Precompute the inputs of `class_indices` for repeated fits, and discard those of other classes."""
        self._local_vectors = {}
        if not class_indices:
            return
        shape = len(class_indices), *self._features.pooled.shape
        vectors = torch.empty(shape, dtype=torch.float16)
        for rows, batch in self._iter_batches(None):
            top_regions = self._top_regions[rows][..., class_indices].long()  # [B, top_regions, classes]
            regions = batch.gather_regions(top_regions.flatten(1)).unflatten(1, top_regions.shape[1:])
            vectors[:, rows] = regions.mean(1).transpose(0, 1).half()
        self._local_vectors = dict(zip(class_indices, vectors, strict=True))

    def fit_classes(
        self, labels: Tensor, class_indices: list[int], tolerance: float = DEFAULT_TOLERANCE
    ) -> None:
        """Fit the classes `class_indices` to `labels` [N, C], replacing their previous fits."""
        grouped_indices = [index for index in class_indices if self.competing_classes[index]]
        schedule = class_indices + grouped_indices * (GROUP_PASS_COUNT - 1)
        for index in tqdm(schedule, desc="fine-tuning", leave=False, delay=2, disable=None):
            self.fit_class(index, labels[:, index], tolerance)

    def fit_class(self, index: int, labels: Tensor, tolerance: float = DEFAULT_TOLERANCE) -> None:
        """Fit class `index` to its `labels` [N], replacing its previous fit."""
        rows = (labels >= 0).nonzero()[:, 0]
        label_count, sign = self._recorded_counts[index] + len(rows), self._bias_signs[index]
        is_confirming = labels == (NEGATIVE if sign < 0 else POSITIVE)  # [N]
        is_confirmed = bool(is_confirming.any())
        emphasis = _compute_decay(label_count, POSITIVE_HALVING_COUNT) if sign and is_confirmed else 0
        shrinkage = (
            CENTRE_SHRINKAGE * _compute_decay(label_count, CENTRE_HALVING_COUNT) if is_confirmed else 0
        )

        offsets = self._offsets[rows, index] - self._compute_competing_logits(index, rows)
        offsets -= sign * emphasis * POSITIVE_LOGIT_BIAS
        sampled, sample_weights = _sample_examples(offsets * (1 - 2 * labels[rows]))
        rows, offsets = rows[sampled], offsets[sampled]
        inputs, targets = self._build_inputs(index, rows), labels[rows]
        sample_weights *= 1 + is_confirming[rows] * emphasis * POSITIVE_EXTRA_WEIGHT

        centre = (1 - shrinkage) * inputs[:, :-1].sum(0) / max(1, len(inputs))
        bias_std = self._compute_bias_std(index, targets)
        prior = probe.Prior(self._params, torch.cat([centre, torch.tensor([bias_std])]))
        design_matrix = prior.compute_design_matrix(inputs)
        coefficients = torch.from_numpy(
            fit_logistic_regression(
                design_matrix.numpy(), offsets.numpy(), targets.numpy(), sample_weights.numpy(), tolerance
            )
        )
        self._weight_deltas[index] = prior.compute_weights(coefficients)
        residuals = sample_weights * (targets - (offsets + design_matrix @ coefficients).sigmoid())
        self._fits[index] = ClassFit(prior, rows, residuals)
        self.logits[rows, index] = self._offsets[rows, index] + inputs @ self._weight_deltas[index]

    def update_row_logits(self, index: int, rows: Tensor) -> None:
        """Recompute `logits[rows, index]` from the class's latest fit."""
        for batch_rows in rows.split(UPDATE_BATCH_SIZE):
            deltas = self._build_inputs(index, batch_rows) @ self._weight_deltas[index]
            self.logits[batch_rows, index] = self._offsets[batch_rows, index] + deltas

    def update_class_logits(self, indices: list[int], rows: Tensor | None = None) -> None:
        """Recompute the columns `indices` of `logits` from the latest fits, at `rows` or for all images."""
        global_weights, local_weights = self._weight_deltas[indices, :-1].chunk(2, 1)
        columns = torch.tensor(indices, dtype=torch.long)
        for batch_rows, batch in self._iter_batches(rows):
            top_regions = self._top_regions[batch_rows][..., columns].long()
            local_deltas = batch.against(local_weights).gather(1, top_regions).mean(1)
            deltas = batch.pooled @ global_weights.T + local_deltas + self._weight_deltas[columns, -1]
            cells = batch_rows[:, None], columns
            self.logits[cells] = self._offsets[cells] + deltas

    def get_presence_doubt(self, index: int) -> float:
        """Return from 0 to 1 how much adaptation doubts that the class occurs, if no earlier label tells."""
        adaptation, column = self._tagger.adaptation, self._tagger.vocabulary.score_columns[index]
        gates = adaptation.tensors.get("gate", ()) if adaptation else ()  # format 2 has none
        if column >= len(gates) or self._recorded_counts[index]:  # an added class has no gate
            return 0
        return float(1 - gates[column])

    def compute_mean_similarity(self, rows: Tensor, other_rows: Tensor) -> Tensor:
        """Return the mean cosine of the global vector at each of `rows` with those at `other_rows`."""
        return self._features.pooled[rows] @ self._features.pooled[other_rows].mean(0)

    def compute_log_odds(self, index: int, rows: Tensor) -> Tensor:
        """Return the log odds of the class against its absence, which includes its competing classes."""
        return self.logits[rows, index] - self._compute_competing_logits(index, rows)

    def build_tagger(self) -> Tagger:
        """Return the tagger with the latest fits."""
        weights = probe.concatenate_weights(self._probe) + self._weight_deltas
        fitted_probe = probe.replace_weights(self._probe, weights)
        return replace(self._tagger, probe=add_examples(fitted_probe, self._features, self._fits))

    def _compute_bias_std(self, index: int, targets: Tensor) -> float:
        if len(targets.unique()) == 2:
            return self._params.bias_std
        # The power keeps the variance near 0 unless the gate is nearly closed.
        presence_variance = PRESENCE_BIAS_STD**2 * self.get_presence_doubt(index) ** 3
        return math.sqrt((ONE_SIDED_BIAS_SCALE * self._params.bias_std) ** 2 + presence_variance)

    def _iter_batches(self, rows: Tensor | None) -> Iterator[tuple[Tensor, Features]]:
        """Yield the rows and the features of each batch of `rows`, or of all images."""
        if rows is not None:
            for batch_rows in rows.split(UPDATE_BATCH_SIZE):
                yield batch_rows, self._features[batch_rows]
            return
        start = 0
        for batch in self._features.batches():  # views, which are faster than indexed copies
            yield torch.arange(start, start + len(batch)), batch
            start += len(batch)

    def _build_inputs(self, index: int, rows: Tensor) -> Tensor:
        if not len(rows):
            return self._weight_deltas[:0]
        if index in self._local_vectors:
            cached_inputs = torch.empty(len(rows), self._weight_deltas.shape[1])
            global_vectors, local_vectors = cached_inputs[:, :-1].chunk(2, 1)
            global_vectors.copy_(self._features.pooled.index_select(0, rows))
            local_vectors.copy_(self._local_vectors[index].index_select(0, rows))
            cached_inputs[:, -1] = 1
            return cached_inputs
        inputs = [
            probe.build_inputs(batch, self._top_regions[batch_rows, :, index].long())
            for batch_rows, batch in self._iter_batches(rows)
        ]
        return torch.cat(inputs)

    def _compute_competing_logits(self, index: int, rows: Tensor) -> Tensor:
        """Return the logit of "another class of the group, or none of them" if the group allows that."""
        logits = self.logits[rows[:, None], torch.tensor(self.competing_classes[index], dtype=torch.long)]
        if self._tagger.vocabulary.is_in_exactly_one_group(index):
            return logits.logsumexp(1)
        return torch.cat([logits, torch.zeros(len(rows), 1)], 1).logsumexp(1)


def _sample_examples(negative_margins: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of at most `MAX_EXAMPLES_PER_CLASS` examples, and their weights in the loss.

    Half are those with the highest loss. The others are a systematic sample that is weighted to represent all
    remaining examples, without which the fit would see only errors and overcorrect.
    """
    count = len(negative_margins)
    if count <= MAX_EXAMPLES_PER_CLASS:
        return torch.arange(count), torch.ones(count)
    half_count = MAX_EXAMPLES_PER_CLASS // 2
    order = negative_margins.argsort(descending=True, stable=True)
    hardest, others = order[:half_count], order[half_count:]
    sampled = others[torch.linspace(0, len(others) - 1, half_count).long()]
    weights = torch.cat([torch.ones(half_count), torch.full((half_count,), len(others) / half_count)])
    return torch.cat([hardest, sampled]), weights


def _compute_decay(count: int, halving_count: int) -> float:
    """Return a factor that is 1 at a `count` of 0, and 0.5 at `halving_count`."""
    return halving_count / (halving_count + count)


def fit_logistic_regression(
    x: np.ndarray,
    offset: np.ndarray,
    y: np.ndarray,
    sample_weights: np.ndarray | float = 1,
    tolerance: float = DEFAULT_TOLERANCE,
) -> np.ndarray:
    """Return the MAP estimate of w, for y ~ sigmoid(offset + x·w) and a standard normal prior on w.

    Each example's loss is multiplied by its value in `sample_weights`. The solver stops when a step reduces
    the loss by less than the fraction `tolerance`.
    """

    def compute_loss_and_gradient(w: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (offset + x @ w.astype(x.dtype)).astype(float)
        loss = (sample_weights * (np.logaddexp(0, logits) - y * logits)).sum() + w @ w / 2
        return loss, (sample_weights * (expit(logits) - y)).astype(x.dtype) @ x + w

    solution = minimize_loss(compute_loss_and_gradient, x.shape[1], tolerance)
    return solution.astype(np.float32)
