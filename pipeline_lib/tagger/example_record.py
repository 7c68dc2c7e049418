"""A probe's record of its training examples, so that a new label for an image replaces the old one.

At the optimum of a logistic regression with a standard normal prior, the solution is the sum of the
examples, each multiplied by its residual. The probe stores those residuals and a sketch of each image.
When an image is given again, its example is recomputed, and its term is subtracted exactly.

The terms of a fit are large and mostly cancel, so removing one shifts the logits of all images. Only a new
fit on enough labels corrects that. Otherwise the example stays, and the new label is learned in addition.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.probe import (
    Params,
    Prior,
    build_inputs,
    concatenate_weights,
    replace_weights,
    select_top_regions,
)
from pipeline_lib.methods.scorer import Scorer

SKETCH_DIM = 64
# Two sketches are of the same image within this fraction of the RMS distance between images.
# Encoding an image in another precision moves its sketch by less.
MAX_RELATIVE_DISTANCE = 0.18
MIN_RESIDUAL = 1e-5  # examples with a smaller residual are not stored
MIN_REFIT_LABEL_COUNT = 30  # this many labels, of both signs, can replace examples of a fit of any size
DISTANCE_BATCH_SIZE = 256


class ClassFit(NamedTuple):
    """One class's logistic regression: its prior, the rows of its examples, and their residuals."""

    prior: Prior
    rows: Tensor
    residuals: Tensor


class ExampleRecord(NamedTuple):
    """The examples of a probe. The field names are tensor keys in stored taggers."""

    sketches: Tensor  # [images, SKETCH_DIM]
    priors: Tensor  # [fits, 2D + 1]: `Prior.settings` of each fit
    examples: Tensor  # [examples, 3]: a row of `sketches`, a row of `priors`, and a class index
    residuals: Tensor  # [examples]

    @staticmethod
    def from_probe(probe: Scorer) -> ExampleRecord:
        """Return the record in `probe`, or an empty one if it has none."""
        if "examples" in probe.tensors:
            return ExampleRecord(*(probe.tensors[name] for name in ExampleRecord._fields))
        return ExampleRecord(
            sketches=torch.zeros(0, SKETCH_DIM).half(),
            priors=concatenate_weights(probe)[:0].half(),
            examples=torch.zeros(0, 3).int(),
            residuals=torch.zeros(0),
        )

    def store_in_probe(self, probe: Scorer, mask: Tensor) -> Scorer:
        """Return `probe` with the examples selected by `mask`, and the sketches and priors that they use."""
        sketch_rows, prior_rows, class_indices = self.examples[mask].T
        used_sketch_rows, sketch_rows = sketch_rows.unique(return_inverse=True)
        used_prior_rows, prior_rows = prior_rows.unique(return_inverse=True)
        record = ExampleRecord(
            sketches=self.sketches[used_sketch_rows],
            priors=self.priors[used_prior_rows],
            examples=torch.stack([sketch_rows, prior_rows, class_indices], 1).int(),
            residuals=self.residuals[mask],
        )
        return replace(probe, tensors=probe.tensors | record._asdict())


def add_examples(probe: Scorer, features: Features, fits: dict[int, ClassFit]) -> Scorer:
    """Return `probe` with the examples of `fits` recorded. Each class's `rows` index `features`."""
    existing = ExampleRecord.from_probe(probe)
    new_examples = []
    for prior_row, (class_index, fit) in enumerate(fits.items(), len(existing.priors)):
        sketch_rows = fit.rows + len(existing.sketches)
        prior_rows = torch.full_like(sketch_rows, prior_row)
        new_examples.append(
            torch.stack([sketch_rows, prior_rows, torch.full_like(sketch_rows, class_index)], 1)
        )
    record = ExampleRecord(
        sketches=torch.cat([existing.sketches, _compute_sketches(features.pooled)]),
        priors=torch.cat([existing.priors, *(fit.prior.settings[None] for fit in fits.values())]),
        examples=torch.cat([existing.examples, *new_examples]),
        residuals=torch.cat([existing.residuals, *(fit.residuals for fit in fits.values())]),
    )
    return record.store_in_probe(probe, record.residuals.abs() > MIN_RESIDUAL)


def remove_examples(
    probe: Scorer, features: Features, labels: Tensor, *, is_withdrawal: bool = False
) -> Scorer:
    """Return `probe` without what it learned from the cells that are known in `labels` [N, C].

    Args:
        probe: A probe, with or without a record of its examples.
        features: The features of N images.
        labels: The labels that the caller fits next. Where they are too few, the examples stay.
        is_withdrawal: Whether `labels` are withdrawn instead. Each cell's latest example is then removed.
    """
    record = ExampleRecord.from_probe(probe)
    if not len(record.examples) or not (labels >= 0).any():
        return probe
    rows, is_matched = _match_examples(record, features, labels)
    _, prior_rows, class_indices = record.examples.long().T
    if is_withdrawal:
        is_matched &= _find_latest_examples(rows * labels.shape[1] + class_indices, prior_rows, is_matched)
    else:
        is_matched &= _find_refittable_examples(prior_rows, class_indices, labels)
    weights, params = concatenate_weights(probe), probe.params
    assert isinstance(params, Params)
    for prior_row in prior_rows[is_matched].unique().tolist():
        mask = is_matched & (prior_rows == prior_row)
        prior = Prior(params, record.priors[prior_row])
        class_index = int(class_indices[mask][0])
        matched_features = features[rows[mask]]
        query = probe.tensors["queries"][[class_index]]
        top_regions = torch.cat(
            [select_top_regions(query, params, batch)[..., 0] for batch in matched_features.batches()]
        )
        design_matrix = prior.compute_design_matrix(build_inputs(matched_features, top_regions))
        weights[class_index] -= prior.compute_weights(record.residuals[mask] @ design_matrix)
    return record.store_in_probe(replace_weights(probe, weights), ~is_matched)


def find_training_images(probe: Scorer, pooled: Tensor) -> Tensor:
    """Return a mask [N] of the images that match an example of `probe`, given their global vectors [N, D]."""
    stored_sketches = ExampleRecord.from_probe(probe).sketches.double()
    if not len(stored_sketches):
        return torch.zeros(len(pooled), dtype=torch.bool)
    new_sketches = _compute_sketches(pooled.float()).double()
    distances = _find_nearest_sketches(new_sketches, stored_sketches)[0]
    return distances < _compute_max_distance(stored_sketches, new_sketches)


def select_classes(sources: list[tuple[Scorer, int]]) -> Scorer:
    """Return a probe with the weights and examples of one class per pair of a probe and a class index.

    Its parameters and any other tensors are those of the first source.
    """
    probes = list({id(probe): probe for probe, _ in sources}.values())
    weights = {id(probe): concatenate_weights(probe) for probe in probes}
    records, sketch_count, prior_count = [], 0, 0
    for probe in probes:
        new_indices = torch.full((len(weights[id(probe)]),), -1)
        for new_index, (source, index) in enumerate(sources):
            if source is probe:
                new_indices[index] = new_index
        record = ExampleRecord.from_probe(probe)
        sketch_rows, prior_rows, class_indices = record.examples.long().T
        columns = [sketch_rows + sketch_count, prior_rows + prior_count, new_indices[class_indices]]
        records.append(record._replace(examples=torch.stack(columns, 1)))
        sketch_count += len(record.sketches)
        prior_count += len(record.priors)
    merged = ExampleRecord(
        sketches=torch.cat([record.sketches for record in records]),
        priors=torch.cat([record.priors for record in records]),
        examples=torch.cat([record.examples for record in records]),
        residuals=torch.cat([record.residuals for record in records]),
    )
    selected = replace_weights(
        probes[0],
        torch.stack([weights[id(probe)][index] for probe, index in sources]),
        torch.stack([probe.tensors["queries"][index] for probe, index in sources]),
    )
    return merged.store_in_probe(selected, merged.examples[:, 2] >= 0)


def _match_examples(record: ExampleRecord, features: Features, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each example's nearest labelled row, and whether that row has its image and labels its class."""
    sketch_rows, _, class_indices = record.examples.long().T
    labelled_rows = (labels >= 0).any(1).nonzero()[:, 0]
    stored_sketches = record.sketches.double()
    new_sketches = _compute_sketches(features.pooled)[labelled_rows].double()
    max_distance = _compute_max_distance(stored_sketches, new_sketches)
    nearest_distances, nearest_indices = _find_nearest_sketches(stored_sketches, new_sketches)
    distances, rows = nearest_distances[sketch_rows], labelled_rows[nearest_indices[sketch_rows]]

    # An image replaces only its closest example of each class, and not the other frames of a burst.
    cells, cell_indices = (rows * labels.shape[1] + class_indices).unique(return_inverse=True)
    min_distances = distances.new_zeros(len(cells)).scatter_reduce(
        0, cell_indices, distances, "amin", include_self=False
    )
    thresholds = (min_distances[cell_indices] + max_distance / 20).clamp_max(max_distance)
    return rows, (labels[rows, class_indices] >= 0) & (distances < thresholds)


def _find_refittable_examples(prior_rows: Tensor, class_indices: Tensor, labels: Tensor) -> Tensor:
    """Return a mask of the examples whose class has enough `labels` [N, C] to correct their removal."""
    label_counts = (labels >= 0).sum(0)
    has_both_signs = (labels == 0).any(0) & (labels == 1).any(0)
    is_sufficient = has_both_signs & (label_counts >= MIN_REFIT_LABEL_COUNT)
    fit_sizes = prior_rows.bincount()[prior_rows]
    return is_sufficient[class_indices] | (2 * label_counts[class_indices] >= fit_sizes)


def _find_latest_examples(cells: Tensor, prior_rows: Tensor, is_matched: Tensor) -> Tensor:
    """Return a mask of the examples that belong to the last fit that has a matched example in their cell."""
    distinct_cells, cell_indices = cells.unique(return_inverse=True)
    last_prior_rows = prior_rows.new_zeros(len(distinct_cells)).scatter_reduce(
        0, cell_indices[is_matched], prior_rows[is_matched], "amax"
    )
    return prior_rows == last_prior_rows[cell_indices]


def _compute_max_distance(stored_sketches: Tensor, new_sketches: Tensor) -> Tensor:
    """Return the distance below which two sketches are of the same image."""
    rms_distance = (2 * torch.cat([stored_sketches, new_sketches]).var(0).sum()).sqrt()
    return MAX_RELATIVE_DISTANCE * rms_distance + 1e-4


def _find_nearest_sketches(queries: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distance and the index of each query's nearest candidate."""
    nearest = [torch.cdist(batch, candidates).min(1) for batch in queries.split(DISTANCE_BATCH_SIZE)]
    return torch.cat([result.values for result in nearest]), torch.cat([result.indices for result in nearest])


def _compute_sketches(pooled: Tensor) -> Tensor:
    """Sum the global vector's blocks of SKETCH_DIM values, which approximately preserves distances."""
    padded = pad(pooled, (0, -pooled.shape[1] % SKETCH_DIM))
    return padded.unflatten(1, (-1, SKETCH_DIM)).sum(1).half()
