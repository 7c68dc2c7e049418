"""Class concepts (Eq. 1), scored on context-guided features from sequential attention (Eq. 2-4).

The attention reads a bank of caption embeddings. A query's similarity to a weighted mean is the weighted
mean of its similarities, so each level of attention runs on scalars, the levels' weights are multiplied,
and the bank is read once more at the end. The bank is stored as its mean and its coordinates on its
principal axes, which makes both matrix products smaller.
"""

import math

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import pad

from pipeline_lib.backbones.features import Features, unit
from pipeline_lib.device import get_dtype
from pipeline_lib.methods.scorer import Rivalry, Scores, Tensors, centred, dual_scores
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings

QUERY_BATCH_SIZE = 256


class Params(Settings):
    texts: PositiveInt  # the maximum number of captions in the bank
    levels: int = Field(ge=0, le=8)  # G; 1 is one flat softmax, and 0 no attention
    global_scale: PositiveFloat  # 1/α_f
    local_scale: PositiveFloat  # 1/α_F
    spatial_scale: NonNegativeFloat
    rivalry: Rivalry = 0
    rank: PositiveInt | None  # the number of principal axes; None keeps all
    centre: bool


def learn(data: TrainingData, params: Params) -> Tensors:
    corpus = data.corpus
    permutation = torch.randperm(len(corpus))  # selects the captions of the bank, and their groups
    sums = torch.zeros(corpus.class_count, corpus.shards.dim)
    bank = torch.zeros(min(params.texts, len(corpus)), corpus.shards.dim)
    for captions, bank_indices in zip(corpus, permutation.split(corpus.shards.counts), strict=True):
        pooled = captions.pooled.float()
        in_bank = bank_indices < len(bank)
        sums += captions.labels.T.float() @ pooled  # Eq. 1
        bank[bank_indices[in_bank]] = pooled[in_bank]
    mean = bank.mean(0)
    bank -= mean
    axes = torch.linalg.eigh(bank.T @ bank).eigenvectors.flip(1)[:, : params.rank]
    concepts = centred(unit(sums), enabled=params.centre)
    return {"concepts": concepts, "mean": mean, "axes": axes, "bank": (bank @ axes).bfloat16()}


def compute_group_sizes(text_count: int, levels: int) -> list[int]:
    """Return nearly equal group sizes M_1..M_G whose product is at least `text_count`."""
    sizes = []
    for remaining_levels in range(levels, 0, -1):
        sizes.append(math.ceil(text_count ** (1 / remaining_levels) - 1e-9))
        text_count = math.ceil(text_count / sizes[-1])
    return sizes


def compute_attention_weights(logits: Tensor, sizes: list[int]) -> Tensor:
    """Return each text's final weight [Q, M] in Eq. 2-3, from the scaled similarities `logits` [Q, M]."""
    if len(sizes) == 1:
        return logits.softmax(1)
    groups = logits.unflatten(1, (sizes[0], -1))  # strided groups vectorize better than contiguous ones
    within = groups.softmax(1)
    between = compute_attention_weights((within * groups).sum(1), sizes[1:])
    return within.mul_(between[:, None]).flatten(1)


def compute_guided_features(tensors: Tensors, queries: Tensor, levels: int) -> Tensor:
    """Return the context-guided features [Q, D] of `queries` [Q, D] that are already divided by α."""
    if not levels:
        return unit(queries)
    bank = tensors["bank"].to(get_dtype(queries.device))
    sizes = compute_group_sizes(len(bank), levels)
    weighted_means = []
    for batch in (queries @ tensors["axes"]).to(bank.dtype).split(QUERY_BATCH_SIZE):
        # The padding that fills the last groups gets no weight.
        logits = pad(batch @ bank.T, (0, math.prod(sizes) - len(bank)), value=-1e4)
        weighted_means.append(compute_attention_weights(logits, sizes)[:, : len(bank)] @ bank)
    return unit(tensors["mean"] + torch.cat(weighted_means).float() @ tensors["axes"].T)


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    pooled, regions = params.global_scale * features.pooled[:, None], params.local_scale * features.regions
    vectors = compute_guided_features(tensors, torch.cat([pooled, regions], 1).flatten(0, 1), params.levels)
    similarity = (vectors @ tensors["concepts"].T).unflatten(0, (len(features), -1))
    return dual_scores(similarity[:, 0], similarity[:, 1:], params.spatial_scale, params.rivalry)  # Eq. 4
