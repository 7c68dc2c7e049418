"""A linear probe: one logistic regression per class on the global vectors of labelled images.

It uses no text, so it is the baseline for what the labels alone achieve.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.scorer import Scores, Tensors, global_scores
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings
from pipeline_lib.training.loop import Schedule, train
from pipeline_lib.training.losses import compute_prior_logits
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN


class Params(Settings):
    penalty: NonNegativeFloat  # 1/C of scikit-learn's LogisticRegression
    lr: PositiveFloat
    schedule: Schedule


def learn(data: TrainingData, params: Params) -> Tensors:
    images, labels = data.labelled()
    pooled, labels = images.pooled.to(data.device), labels.to(data.device)
    mean = pooled.mean(0)  # centring decorrelates the weights and the bias
    layer = nn.ParameterList([mean.new_zeros(labels.shape[1], len(mean)), compute_prior_logits(labels)])
    weights, bias = layer

    def compute_losses(step: int) -> dict[str, Tensor]:
        rows = torch.randperm(len(labels))[: params.schedule.batch]
        logits = (pooled[rows] - mean) @ weights.T + bias
        targets = labels[rows]
        entropies = binary_cross_entropy_with_logits(logits, (targets == POSITIVE).float(), reduction="none")
        return {
            "cross_entropy": (entropies * (targets != UNKNOWN)).sum() / len(rows),
            "penalty": params.penalty * weights.square().sum() / (2 * len(labels)),
        }

    train(data, {layer: params.lr}, compute_losses, params.schedule, params.schedule.count_steps(len(labels)))
    return {"weights": weights, "bias": bias - weights @ mean}


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    total, regions = global_scores(tensors["weights"], features)
    return Scores(total + tensors["bias"], regions)
