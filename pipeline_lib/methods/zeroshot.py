"""Zero-shot CLIP as both papers report it: one template, with global plus local similarity."""

from pydantic import NonNegativeFloat

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.scorer import Scores, Tensors, dual_scores
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings


class Params(Settings):
    spatial_scale: NonNegativeFloat


def learn(data: TrainingData, params: Params) -> Tensors:
    return {"prompts": data.photo_prompts()}


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    prompts = tensors["prompts"]
    return dual_scores(features.pooled @ prompts.T, features.against(prompts), params.spatial_scale)
