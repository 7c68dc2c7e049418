"""CALIP: parameter-free attention between regions and class prompts (class concepts, Eq. 5-7)."""

from pydantic import NonNegativeFloat, PositiveFloat

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.scorer import Scores, Tensors
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings


class Params(Settings):
    text_scale: PositiveFloat  # 1/α_t
    visual_scale: PositiveFloat  # 1/α_v
    beta2: NonNegativeFloat  # β1 is 1
    beta3: NonNegativeFloat


def learn(data: TrainingData, params: Params) -> Tensors:
    return {"prompts": data.photo_prompts()}


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    # The paper's notation: text features T [C, D], local features F [B, R, D], global features f [B, D].
    T, F, f = tensors["prompts"], features.regions, features.pooled
    A = F @ T.T  # the attention map [B, R, C]
    updated_text = ((params.visual_scale * A).softmax(1) * (F @ f[:, :, None])).sum(1)  # f·Tᵃ, Eq. 6
    updated_image = (params.text_scale * A).softmax(2).mean(1) @ T @ T.T  # Fᵃ·T, mean-pooled, Eq. 5
    return Scores(f @ T.T + params.beta2 * updated_text + params.beta3 * updated_image, A)
