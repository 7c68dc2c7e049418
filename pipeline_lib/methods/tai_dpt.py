"""TaI-DPT: a global and a local text prompt, trained on captions in place of images."""

from pydantic import NonNegativeFloat
from torch import Tensor

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods.scorer import Rivalry, Scores, Tensors, centred, dual_scores
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings
from pipeline_lib.training.loop import Schedule, train
from pipeline_lib.training.losses import RankingParams, ranking_loss
from pipeline_lib.training.prompts import ContextParams, TextPrompts


class Params(Settings):
    context: ContextParams
    ranking: RankingParams
    token_scale: NonNegativeFloat
    spatial_scale: NonNegativeFloat
    rivalry: Rivalry = 0
    schedule: Schedule


def learn(data: TrainingData, params: Params) -> Tensors:
    prompts = TextPrompts(data, params.context, sets=2)

    def compute_losses(step: int) -> dict[str, Tensor]:
        batch = data.corpus.batch(step, params.schedule.batch, data.device)
        global_prompts, local_prompts = prompts()
        similarities = {
            "global": batch.pooled @ global_prompts.T,
            "local": batch.local_similarity(local_prompts, params.token_scale),
        }
        return {
            name: ranking_loss(similarity, batch.labels, params.ranking)
            for name, similarity in similarities.items()
        }

    steps = params.schedule.count_steps(len(data.corpus))
    train(data, {prompts: params.context.lr}, compute_losses, params.schedule, steps)
    return {"prompts": centred(prompts(), enabled=params.ranking.centre), "context": prompts.context}


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    global_prompts, local_prompts = tensors["prompts"]
    return dual_scores(
        features.pooled @ global_prompts.T,
        features.against(local_prompts),
        params.spatial_scale,
        params.rivalry,
    )
