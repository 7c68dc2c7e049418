"""Tip-Adapter: zero-shot logits plus the labels of cached training images, weighted by similarity.

It was designed for one label per image and balanced classes. With several labels, nearly every cached image
votes for a frequent class. With `centre`, the images that lack a class vote against it.
"""

from pydantic import NonNegativeFloat

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.scorer import Scores, Tensors, aggregate_regions, centred, global_scores
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN

CLIP_LOGIT_SCALE = 100


class Params(Settings):
    alpha: NonNegativeFloat
    beta: NonNegativeFloat
    centre: bool = False
    spatial_scale: NonNegativeFloat | None = None  # None uses only the global vector


def learn(data: TrainingData, params: Params) -> Tensors:
    images, labels = data.labelled()
    prompts = data.photo_prompts()
    values = (labels == POSITIVE).float()
    if params.centre:
        is_known = labels != UNKNOWN
        positive_counts = values.sum(0)
        positive_rates = positive_counts / is_known.sum(0).clamp_min(1)
        # With the square root, a class's votes grow with its image count without dominating the text.
        values = is_known * (values - positive_rates) / positive_counts.clamp_min(1).sqrt()
        prompts = centred(prompts)
    return {"prompts": prompts, "keys": images.pooled, "values": values}


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    total, regions = global_scores(CLIP_LOGIT_SCALE * tensors["prompts"], features)
    if params.spatial_scale is not None:
        total = total + aggregate_regions(regions, params.spatial_scale / CLIP_LOGIT_SCALE)
    affinity = (-params.beta * (1 - features.pooled @ tensors["keys"].T)).exp()
    return Scores(total + params.alpha * affinity @ tensors["values"], regions)
