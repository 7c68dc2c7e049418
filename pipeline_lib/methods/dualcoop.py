"""DualCoOp: a positive and a negative prompt per class, trained on partially labelled images.

Both prompts end in the class name, so their difference is initially noise, and training has to relearn from
the labels what the backbone knows about the class. With `from_zeroshot`, the difference is added to the
class's standard prompt instead, and training starts at zero-shot accuracy.

With a context per class, each class needs its own pass through the text encoder. A shared context plus an
offset to each prompt's vector gives each class its own parameters at a fraction of that cost.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.scorer import Scores, Tensors, centred
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings
from pipeline_lib.training.loop import Schedule, train
from pipeline_lib.training.losses import asymmetric_loss, compute_prior_logits, find_best_shift
from pipeline_lib.training.prompts import ContextParams, TextPrompts


class Params(Settings):
    context: ContextParams
    per_class: bool
    offset_lr: NonNegativeFloat = 0
    from_zeroshot: bool = False
    global_weight: NonNegativeFloat = 0  # at 0, the global vector is only one more region
    logit_scale: PositiveFloat
    spatial_scale: NonNegativeFloat
    schedule: Schedule


def learn(data: TrainingData, params: Params) -> Tensors:
    prompts = TextPrompts(data, params.context, sets=2, per_class=params.per_class)
    standard = data.photo_prompts().to(data.device)
    prior_logits = compute_prior_logits(data.labelled()[1]).to(data.device)
    offsets = nn.ParameterList(torch.zeros_like(standard) for _ in range(2))
    if params.from_zeroshot:
        prompts.context.data[1] = prompts.context.data[0]

    def compute_vectors() -> Tensor:
        positive, negative = prompts()
        if params.from_zeroshot:
            positive, negative = centred(positive), centred(negative - standard)
        # The first offset cancels in the prompts' difference, so it changes only the attention over regions.
        attention_offset, logit_offset = offsets
        return torch.stack([positive + attention_offset, negative + attention_offset - logit_offset])

    def compute_losses(step: int) -> dict[str, Tensor]:
        images, labels = data.image_batch(params.schedule.batch)
        logits = score({"prompts": compute_vectors()}, params, images).total
        if params.from_zeroshot:  # centred vectors cannot learn the class priors
            logits = logits - logits.mean(0) + prior_logits
            logits = logits + find_best_shift(logits, labels)
        return {"asymmetric": asymmetric_loss(logits, labels)}

    steps = params.schedule.count_steps(len(data.labelled()[1]))
    train(
        data, {prompts: params.context.lr, offsets: params.offset_lr}, compute_losses, params.schedule, steps
    )
    return {"prompts": compute_vectors(), "context": prompts.context}


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    """Score by positive minus negative similarity. The positive similarity weights the regions."""
    prompts = tensors["prompts"].flatten(0, 1)
    similarity = torch.cat([(features.pooled @ prompts.T)[:, None], features.against(prompts)], 1)
    positive, negative = similarity.chunk(2, 2)
    logits = params.logit_scale * (positive - negative)
    pooled = ((params.spatial_scale * positive).softmax(1) * logits).sum(1)
    return Scores(pooled + params.global_weight * logits[:, 0], logits[:, 1:])
