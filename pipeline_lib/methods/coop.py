"""CoOp: one learned context for all classes, trained on labelled images.

CoOp is single-label and has no standard multi-label form. This one uses the ranking loss. It scores regions
as `zeroshot` does, since a small object barely affects the global vector. A shared context has too little
capacity to benefit from more than one shot, so each class may also learn an offset to its vector.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.scorer import Scores, Tensors, centred, dual_scores, global_scores
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings
from pipeline_lib.training.loop import Schedule, train
from pipeline_lib.training.losses import RankingParams, ranking_loss
from pipeline_lib.training.prompts import ContextParams, TextPrompts
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN


class Params(Settings):
    context: ContextParams
    offset_lr: NonNegativeFloat = 0
    ranking: RankingParams
    across_images: NonNegativeFloat = 0  # the weight of a second loss that ranks each class's images
    spatial_scale: NonNegativeFloat | None = None  # None uses only the global vector
    schedule: Schedule


def learn(data: TrainingData, params: Params) -> Tensors:
    prompts = TextPrompts(data, params.context, sets=1)
    offsets = nn.ParameterList([torch.zeros(len(data.vocabulary), data.text.dim, device=data.device)])

    def compute_vectors() -> Tensor:
        return centred(prompts()[0] + offsets[0], enabled=params.ranking.centre)

    def compute_losses(step: int) -> dict[str, Tensor]:
        images, labels = data.image_batch(params.schedule.batch)
        scores = score({"prompts": compute_vectors()}, params, images).total
        positive, negative = labels == POSITIVE, labels == NEGATIVE
        terms = {"classes": ranking_loss(scores, positive, params.ranking, negative)}
        if params.across_images:
            # This scaling gives a positive label the same weight in both losses.
            labelled_class_count = (labels != UNKNOWN).any(0).sum()
            weight = params.across_images * labels.shape[1] * labelled_class_count / len(labels) ** 2
            terms["images"] = weight * ranking_loss(scores.T, positive.T, params.ranking, negative.T)
        return terms

    steps = params.schedule.count_steps(len(data.labelled()[1]))
    train(
        data, {prompts: params.context.lr, offsets: params.offset_lr}, compute_losses, params.schedule, steps
    )
    return {"prompts": compute_vectors(), "context": prompts.context}


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    prompts = tensors["prompts"]
    if params.spatial_scale is None:
        return global_scores(prompts, features)
    return dual_scores(features.pooled @ prompts.T, features.against(prompts), params.spatial_scale)
