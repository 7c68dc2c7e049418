"""A linear probe: the correction that labelled images add to a tagger's logits.

For each class, it is a linear function of an image's global vector and of the mean of the regions that best
match the class's text embedding. `tagger.fine_tuning` fits it.
"""

from dataclasses import replace

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.scorer import Scorer, Scores, Tensors
from pipeline_lib.settings import Settings


class Params(Settings):
    """The prior standard deviations of the weights. Larger values give each label more influence."""

    global_std: PositiveFloat = 5
    local_std: PositiveFloat = 4
    bias_std: PositiveFloat = 2.4
    top_regions: PositiveInt = 3


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    """Return the corrections [B, C] to the logits, and the region scores [B, R, C]."""
    region_scores = features.against(tensors["local"])
    top_regions = select_top_regions(tensors["queries"], params, features)
    local_scores = region_scores.gather(1, top_regions).mean(1)
    return Scores(features.pooled @ tensors["global"].T + local_scores + tensors["bias"], region_scores)


def select_top_regions(queries: Tensor, params: Params, features: Features) -> Tensor:
    """Return the indices [B, top_regions, C] of the regions most similar to each of `queries` [C, D]."""
    similarities = features.against(queries)
    return similarities.topk(min(params.top_regions, features.region_count), dim=1).indices


def build_inputs(features: Features, top_regions: Tensor) -> Tensor:
    """Return one class's regression inputs [B, 2D + 1], given its region indices [B, top_regions]."""
    local_vectors = features.gather_regions(top_regions).mean(1)
    return torch.cat([features.pooled, local_vectors, torch.ones(len(features), 1)], 1)


def concatenate_weights(probe: Scorer) -> Tensor:
    """Return the weights [C, 2D + 1], in the order of `build_inputs`."""
    return torch.cat([probe.tensors["global"], probe.tensors["local"], probe.tensors["bias"][:, None]], 1)


def replace_weights(probe: Scorer, weights: Tensor, queries: Tensor | None = None) -> Scorer:
    """Return `probe` with new `weights` [C, 2D + 1], and with new `queries` [C, D] if they are given."""
    global_weights, local_weights = weights[:, :-1].chunk(2, 1)
    tensors = probe.tensors | {
        "global": global_weights.clone(),
        "local": local_weights.clone(),
        "bias": weights[:, -1].clone(),
    }
    if queries is not None:
        tensors["queries"] = queries
    return replace(probe, tensors=tensors)


def create_zero_probe(queries: Tensor, params: Params, backbone_checksum: str) -> Scorer:
    """Return a probe whose weights are zero. `queries` [C, D] select each class's regions."""
    zeros = torch.zeros(len(queries), 2 * queries.shape[1] + 1)
    return replace_weights(Scorer("probe", params, {"queries": queries.clone()}, backbone_checksum), zeros)


def append_class(probe: Scorer, query: Tensor) -> Scorer:
    """Return `probe` with one more class, whose weights are zero. `query` [D] selects its regions."""
    weights = concatenate_weights(probe)
    queries = torch.cat([probe.tensors["queries"], query[None]])
    return replace_weights(probe, torch.cat([weights, torch.zeros_like(weights[:1])]), queries)


class Prior:
    """One class's Gaussian prior, as a linear map from standard normal coefficients to weights.

    The inputs are centred, because their common part would shift the logits of all images equally.

    Args:
        params: The standard deviations of the global and local weights.
        settings: [2D + 1], the centre of the inputs, followed by the standard deviation of the bias.
    """

    def __init__(self, params: Params, settings: Tensor) -> None:
        self.settings = settings.half()  # rounded as they are stored
        self._centre = torch.cat([self.settings[:-1].float(), torch.zeros(1)])
        stds = torch.tensor([params.global_std, params.local_std]).repeat_interleave(len(settings) // 2)
        self._std = torch.cat([stds, self.settings[-1:].float()])

    def compute_design_matrix(self, inputs: Tensor) -> Tensor:
        """Return `inputs` [B, 2D + 1], centred and scaled by the prior's standard deviations."""
        return (inputs - self._centre) * self._std

    def compute_weights(self, coefficients: Tensor) -> Tensor:
        """Return w [2D + 1], such that `inputs @ w` equals `compute_design_matrix(inputs) @ coefficients`."""
        weights = coefficients * self._std
        weights[-1] -= weights @ self._centre
        return weights
