"""Fine-tunes a tagger on positive and unlabelled examples, such as the keywords of a photo library.

An image that shows a class has its keyword with some probability c, the label frequency (Elkan and Noto,
2008). So P(keyword) = c·p, where p is the class's probability. The probe of `fine_tuning` is fitted to that
likelihood, in which a missing keyword is only weak evidence of absence.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from tqdm import tqdm

from pipeline_lib.backbones.features import Features
from pipeline_lib.calibration.optimization import minimize_loss
from pipeline_lib.methods import probe
from pipeline_lib.tagger.example_record import ClassFit, add_examples, remove_examples
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN, propagate_labels

BIAS_STD = 1.2  # lower than with full labels, since a higher bias and a lower c explain the same keywords
SHARED_FREQUENCY_WEIGHT = 3  # in images: the pull of each class's c towards that of all classes
MIN_FREQUENCY_RATIO = 0.6  # the lower bound of c, as a fraction of the estimate without image weights
# An overestimate of c suppresses true tags, whereas an underestimate only learns less from missing keywords.
# F1 is also highest at a threshold below 0.5. So the estimate is scaled down.
FREQUENCY_SCALE = 0.45
SAMPLE_SIZE = 1000  # see `_sample_rows`
MIN_PROBABILITY = 1e-6


def fine_tune_on_positives(tagger: Tagger, features: Features, labels: Tensor) -> Tagger:
    """Return `tagger` with a probe that is fitted to labels of which an unknown fraction is missing.

    A class without a positive label is unchanged.

    Args:
        tagger: The tagger to start from. It is not modified.
        features: The features of N images.
        labels: [N, C], 1 for positive and -1 for unknown. Negatives that groups imply are used as such.
    """
    labels = torch.from_numpy(propagate_labels(tagger.vocabulary, labels.numpy()))
    class_indices = (labels == POSITIVE).any(0).nonzero()[:, 0].tolist()
    if not class_indices:
        return tagger
    if tagger.probe:  # so that no image counts twice
        is_fitted = (labels == POSITIVE).any(0).expand_as(labels)
        initial_probe = remove_examples(tagger.probe, features, torch.where(is_fitted, POSITIVE, UNKNOWN))
        tagger = replace(tagger, probe=initial_probe)
    else:
        initial_probe = probe.create_zero_probe(tagger.class_vectors, probe.Params(), tagger.encoder.checksum)
    params, queries = initial_probe.params, initial_probe.tensors["queries"]
    assert isinstance(params, probe.Params)

    probabilities = torch.from_numpy(tagger.score_batches(features.batches()))
    offsets = probabilities.logit(MIN_PROBABILITY)
    frequencies = FREQUENCY_SCALE * estimate_label_frequencies(probabilities, labels)
    top_regions = torch.cat(
        [probe.select_top_regions(queries, params, batch).int() for batch in features.batches()]
    )
    weights, fits = probe.concatenate_weights(initial_probe), {}
    for index in tqdm(class_indices, desc="fine-tuning", delay=2, disable=None):
        rows, row_weights = _sample_rows(offsets[:, index], labels[:, index])
        inputs = probe.build_inputs(features[rows], top_regions[rows, :, index].long())
        prior = probe.Prior(params, torch.cat([inputs[:, :-1].mean(0), torch.tensor([BIAS_STD])]))
        design_matrix = prior.compute_design_matrix(inputs)
        coefficients, residuals = _fit_class(
            design_matrix, offsets[rows, index], labels[rows, index], row_weights, float(frequencies[index])
        )
        weights[index] += prior.compute_weights(coefficients)
        fits[index] = ClassFit(prior, rows, residuals)
    return replace(tagger, probe=add_examples(probe.replace_weights(initial_probe, weights), features, fits))


def estimate_label_frequencies(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return each class's c [C]: its positive labels divided by the number that `probabilities` expects.

    Both arguments are [N, C]. Images are weighted by p², so that the reliable predictions decide.
    """
    is_positive = labels == POSITIVE
    probabilities = probabilities.clamp_min(MIN_PROBABILITY) * is_positive.any(0)
    labelled_counts = (probabilities.square() * is_positive).sum(0)
    expected_counts = probabilities.pow(3).sum(0)
    # A user who adds only the tags that the tagger missed gives none to the reliable predictions.
    shared_minimum = MIN_FREQUENCY_RATIO * is_positive.sum() / probabilities.sum()
    minima = MIN_FREQUENCY_RATIO * is_positive.sum(0) / probabilities.sum(0).clamp_min(MIN_PROBABILITY)

    shared_frequency = (labelled_counts.sum() / expected_counts.sum()).maximum(shared_minimum).clamp_max(1)
    labelled_counts += SHARED_FREQUENCY_WEIGHT * shared_frequency
    frequencies = labelled_counts / (expected_counts + SHARED_FREQUENCY_WEIGHT)
    return frequencies.maximum(minima.minimum(shared_frequency)).clamp_max(1)


def _sample_rows(offsets: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return a bounded sample of one class's rows, and weights with which it represents all of them.

    Of the positives and of the others, it has the SAMPLE_SIZE with the highest loss, and as many of the rest.
    """
    generator = torch.Generator().manual_seed(0)
    is_positive = labels == POSITIVE
    weights = torch.zeros(len(labels))
    order = torch.where(is_positive, offsets, -offsets).argsort(stable=True)
    for ordered_rows in (order[is_positive[order]], order[~is_positive[order]]):
        hardest_rows, other_rows = ordered_rows[:SAMPLE_SIZE], ordered_rows[SAMPLE_SIZE:]
        sampled_rows = other_rows[torch.randperm(len(other_rows), generator=generator)[:SAMPLE_SIZE]]
        weights[hardest_rows] = 1
        weights[sampled_rows] = max(1, len(other_rows) / SAMPLE_SIZE)
    rows = weights.nonzero()[:, 0]
    return rows, weights[rows]


def _fit_class(
    design_matrix: Tensor, offsets: Tensor, labels: Tensor, row_weights: Tensor, frequency: float
) -> tuple[Tensor, Tensor]:
    """Return the MAP coefficients under a standard normal prior, and each example's weighted residual.

    With p = sigmoid(offset + x·w), the likelihood is proportional to p for a positive, 1 − p for a negative,
    and 1 − c·p for an unknown label. Each has the form (a + b·exp(logit)) / (1 + exp(logit)).
    """
    x, weights = design_matrix.numpy(), row_weights.numpy()
    log_a = np.where(labels == POSITIVE, -np.inf, 0)
    log_b = np.select([labels == POSITIVE, labels == NEGATIVE], [0, -np.inf], np.log1p(-frequency))

    def compute_loss_and_residuals(w: np.ndarray) -> tuple[float, np.ndarray]:
        logits = offsets.numpy().astype(float) + x @ w.astype(x.dtype)
        losses = np.logaddexp(0, logits) - np.logaddexp(log_a, log_b + logits)
        residuals = weights * (expit(logits + log_b - log_a) - expit(logits))
        return weights @ losses + w @ w / 2, residuals.astype(x.dtype)

    def compute_loss_and_gradient(w: np.ndarray) -> tuple[float, np.ndarray]:
        loss, residuals = compute_loss_and_residuals(w)
        return loss, w - residuals @ x

    w = minimize_loss(compute_loss_and_gradient, x.shape[1], 1e-7)
    return torch.from_numpy(w).float(), torch.from_numpy(compute_loss_and_residuals(w)[1])
