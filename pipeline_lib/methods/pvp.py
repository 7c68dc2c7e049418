"""TAI++ stage 1: pseudo-visual prompts, optimized through the frozen image encoder (Eq. 1-3).

Eq. 3 depends on a prompt only through its embedding, and takes days to converge through the encoder. By
default it is therefore solved for target embeddings first, and each prompt's pixels are then fitted to
its target.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from pipeline_lib.backbones.features import Features, unit
from pipeline_lib.methods.ridge import RidgeRegression, fit_caption_head
from pipeline_lib.methods.scorer import Rivalry, Scores, Tensors, centred, dual_scores
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings
from pipeline_lib.training.loop import Schedule, train
from pipeline_lib.training.losses import RankingParams, ranking_loss
from pipeline_lib.training.prompts import PixelPrompts, project_onto_axes


class TargetParams(Settings):
    """The `targets` section: how the target embeddings are fitted."""

    penalty: PositiveFloat  # of the ridge head that initializes the targets
    lr: PositiveFloat
    schedule: Schedule


class Params(Settings):
    size: int = Field(ge=32, le=1024)
    init_std: NonNegativeFloat
    lr: PositiveFloat
    classes_per_step: PositiveInt | None
    relu_sharpness: PositiveFloat | None = None  # None is the exact gradient
    caption_variance: float | None = Field(
        None, gt=0, le=1
    )  # see `compute_principal_axes`; None keeps all dimensions
    targets: TargetParams | None = None  # None minimises Eq. 3 through the encoder, as the paper does
    noise: NonNegativeFloat
    local_weight: NonNegativeFloat
    ranking: RankingParams
    token_scale: NonNegativeFloat
    spatial_scale: NonNegativeFloat
    rivalry: Rivalry = 0
    schedule: Schedule  # its number of steps is per prompt


def compute_caption_losses(
    data: TrainingData, params: Params, vectors: Tensor, step: int, size: int
) -> Tensors:
    """Return the losses of Eq. 2-3 for the class `vectors` [C, D] on a batch of `size` captions."""
    batch = data.corpus.batch(step, size, data.device)
    terms = {"global": ranking_loss(batch.noisy(params.noise) @ vectors.T, batch.labels, params.ranking)}
    if params.local_weight:
        local = batch.local_similarity(vectors, params.token_scale)
        terms["local"] = params.local_weight * ranking_loss(local, batch.labels, params.ranking)
    return terms


def fit_target_vectors(
    data: TrainingData, params: Params, targets: TargetParams, regression: RidgeRegression
) -> Tensor:
    """Return the unit vectors [C, D] that minimize Eq. 3, optimized directly and not through the encoder."""
    initial = fit_caption_head(data.corpus, regression.with_penalty(targets.penalty))
    parameters = nn.ParameterList([initial.to(data.device)])

    def compute_losses(step: int) -> Tensors:
        return compute_caption_losses(data, params, unit(parameters[0]), step, targets.schedule.batch)

    # This takes seconds, so a resumed run repeats it. The checkpoint is reserved for the pixels.
    with tempfile.TemporaryDirectory() as temporary_directory:
        target_data = replace(data, checkpoint=Path(temporary_directory) / "checkpoint", losses={})
        train(
            target_data,
            {parameters: targets.lr},
            compute_losses,
            targets.schedule,
            targets.schedule.count_steps(len(data.corpus)),
        )
    return unit(centred(unit(parameters[0]), enabled=params.ranking.centre))


def compute_principal_axes(regression: RidgeRegression, fraction: float) -> Tensor:
    """Return the fewest principal axes [D, K] that explain the given fraction of the captions' variance.

    Eq. 3 barely constrains a prompt's embedding along the other axes, which adds noise on images.
    """
    variances, axes = torch.linalg.eigh(regression.covariance)
    is_discarded = variances.cumsum(0) < (1 - fraction) * variances.sum()
    return axes[:, ~is_discarded].float()


def learn(data: TrainingData, params: Params) -> Tensors:
    pixels = params.init_std * torch.randn(len(data.vocabulary), params.size, params.size, 3)
    regression = RidgeRegression.from_batches(captions.pooled for captions in data.corpus)
    axes = compute_principal_axes(regression, params.caption_variance) if params.caption_variance else None
    prompts = PixelPrompts(data, pixels, params.classes_per_step, axes, params.relu_sharpness)
    targets = None
    if params.targets:
        targets = project_onto_axes(fit_target_vectors(data, params, params.targets, regression), axes)

    def compute_losses(step: int) -> Tensors:
        if targets is None:
            return compute_caption_losses(data, params, prompts(step), step, params.schedule.batch)
        return {"distance": (1 - (prompts(step) * targets).sum(1)).sum()}

    steps = params.schedule.count_steps(len(data.corpus)) * len(prompts.groups)
    train(data, {prompts: params.lr}, compute_losses, params.schedule, steps)
    learned = {
        "pixels": prompts.pixels,
        "prompts": centred(prompts.encode_all(), enabled=params.ranking.centre),
    }
    return learned if axes is None else learned | {"axes": axes}


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    prompts = tensors["prompts"]
    return dual_scores(
        features.pooled @ prompts.T, features.against(prompts), params.spatial_scale, params.rivalry
    )
