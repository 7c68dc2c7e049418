"""TAI-Adapter: a small classifier that is trained on noisy caption embeddings and applied to images.

No reference implementation is known. This one has two layers and uses the asymmetric loss.
"""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import linear

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.scorer import Scores, Tensors
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings
from pipeline_lib.training.loop import Schedule, train
from pipeline_lib.training.losses import asymmetric_loss


class Params(Settings):
    hidden: PositiveInt
    noise: NonNegativeFloat
    lr: PositiveFloat
    schedule: Schedule


def classify_vectors(tensors: Tensors, vectors: Tensor) -> Tensor:
    """Map unit vectors [..., D] to logits [..., C]."""
    hidden = linear(vectors * vectors.shape[-1] ** 0.5, tensors["0.weight"], tensors["0.bias"]).relu()
    return linear(hidden, tensors["1.weight"], tensors["1.bias"])


def learn(data: TrainingData, params: Params) -> Tensors:
    corpus = data.corpus
    layers = nn.ModuleList(
        [nn.Linear(corpus.shards.dim, params.hidden), nn.Linear(params.hidden, corpus.class_count)]
    )
    tensors: Tensors = dict(layers.to(data.device).named_parameters())

    def compute_losses(step: int) -> dict[str, Tensor]:
        batch = corpus.batch(step, params.schedule.batch, data.device)
        return {
            "asymmetric": asymmetric_loss(classify_vectors(tensors, batch.noisy(params.noise)), batch.labels)
        }

    train(
        data, {layers: params.lr}, compute_losses, params.schedule, params.schedule.count_steps(len(corpus))
    )
    return tensors


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    return Scores(classify_vectors(tensors, features.pooled), classify_vectors(tensors, features.regions))
