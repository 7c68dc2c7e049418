"""The zero-shot baseline: the similarity of one template and the image's global vector."""

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.scorer import Scores, Tensors, global_scores
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings


class Params(Settings):
    pass


def learn(data: TrainingData, params: Params) -> Tensors:
    return {"prompts": data.photo_prompts()}


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    return global_scores(tensors["prompts"], features)
