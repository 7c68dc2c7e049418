"""TAI++ stage 2: pixel prompts, text prompts and the dual adapter, learned together (Eq. 4-5)."""

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from pipeline_lib.backbones.features import Features, unit
from pipeline_lib.device import get_dtype
from pipeline_lib.errors import InputError
from pipeline_lib.methods.scorer import Rivalry, Scores, Tensors, aggregate_regions, apply_rivalry, centred
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings
from pipeline_lib.training.loop import Schedule, train
from pipeline_lib.training.losses import LossName, RankingParams, contrastive_loss, label_loss
from pipeline_lib.training.prompts import ContextParams, PixelPrompts, TextPrompts


class Params(Settings):
    lambda_: float = Field(alias="lambda", ge=0, le=1)  # a top-level key of params.yaml
    context: ContextParams
    pixel_lr: NonNegativeFloat
    classes_per_step: PositiveInt | None
    adapter_lr: PositiveFloat
    adapter_dropout: float = Field(ge=0, lt=1)
    noise: NonNegativeFloat
    tau: PositiveFloat
    gamma: NonNegativeFloat  # weight of L_vtc
    eta: NonNegativeFloat  # weight of L_visual
    nu: NonNegativeFloat  # weight of L_text
    contrastive_loss: LossName
    label_loss: LossName
    ranking: RankingParams
    token_scale: NonNegativeFloat
    spatial_scale: NonNegativeFloat
    rivalry: Rivalry = 0
    schedule: Schedule


def apply_adapter(x: Tensor, weights: Tensor, lambda_: float, dropout_rate: float = 0.0) -> Tensor:
    """Return (1 − λ)·adapter(x) + λ·x, normalized (Eq. 4). `weights` [2, D, D] are the two layers."""
    if lambda_ == 1:
        return x
    hidden = dropout(linear(x.to(weights.dtype), weights[0]).relu(), dropout_rate)
    return unit((1 - lambda_) * linear(hidden, weights[1]) + lambda_ * x)


def learn(data: TrainingData, params: Params) -> Tensors:
    if "pixels" not in data.start:
        raise InputError("tai_pp continues pvp: list it under methods.colearn")
    pixels = PixelPrompts(data, data.start["pixels"], params.classes_per_step, data.start.get("axes"))
    texts = TextPrompts(data, params.context, sets=2)
    dim = pixels.vectors.shape[1]
    initial = (2 * torch.rand(2, 2, dim, dim) - 1) * dim**-0.5  # the initialization of nn.Linear
    adapters = nn.ParameterList(list(initial.to(data.device)))

    def compute_losses(step: int) -> dict[str, Tensor]:
        batch = data.corpus.batch(step, params.schedule.batch, data.device)
        # The notation of Eq. 4: g and h are the visual and the text adapter. U, G and E are the adapted
        # embeddings of the pixel prompts, the captions and the text prompts.
        g, h = (weights.to(get_dtype(data.device)) for weights in adapters)
        U = apply_adapter(pixels(step), g, params.lambda_, params.adapter_dropout)
        G = apply_adapter(batch.noisy(params.noise), h, params.lambda_, params.adapter_dropout)
        E, E_local = apply_adapter(texts(), h, params.lambda_, params.adapter_dropout)
        local = batch.local_similarity(torch.cat([U, E_local]), params.token_scale).chunk(2, 1)

        def sum_label_losses(*similarities: Tensor) -> Tensor:
            terms = [
                label_loss(params.label_loss, similarity, batch.labels, params.ranking, params.tau)
                for similarity in similarities
            ]
            return torch.stack(terms).sum()

        return {  # Eq. 5
            "vtc": params.gamma * contrastive_loss(params.contrastive_loss, U, E, params.ranking, params.tau),
            "visual": params.eta * sum_label_losses(G @ U.T, local[0]),
            "text": params.nu * sum_label_losses(G @ E.T, local[1]),
        }

    rates = {pixels: params.pixel_lr, texts: params.context.lr, adapters: params.adapter_lr}
    train(data, rates, compute_losses, params.schedule, params.schedule.count_steps(len(data.corpus)))
    g, h = adapters
    return {
        "pixels": pixels.pixels,
        "context": texts.context,
        "visual": centred(
            apply_adapter(pixels.encode_all(), g, params.lambda_), enabled=params.ranking.centre
        ),
        "text": centred(apply_adapter(texts(), h, params.lambda_), enabled=params.ranking.centre),
        "adapter": h,
    }


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    """Sum four scores: the global and the local similarity to the pixel and to the text prompts."""
    U = tensors["visual"]
    E, E_local = tensors["text"]
    pooled = apply_adapter(features.pooled, tensors["adapter"], params.lambda_)
    visual, text = features.against(torch.cat([U, E_local])).chunk(2, 2)
    total = (
        pooled @ (U + E).T
        + aggregate_regions(visual, params.spatial_scale)
        + aggregate_regions(text, params.spatial_scale)
    )
    return Scores(2 * apply_rivalry(total / 2, params.rivalry), visual + text)
