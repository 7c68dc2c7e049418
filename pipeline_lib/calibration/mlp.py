"""Step 6 of the default algorithm: a small network computes each class's logit.

Input: the calibration features of step 5 (calibration_features.py).
Output: logits, for the remaining calibrators (see calibrator.py).

The network's weights, in mlp.json, are the same for every class, class list and backbone, so calibration
needs only class names. `python -m benchmarks.calibration` fits them on labelled images of several domains.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from pipeline_lib.backbones.features import Features
from pipeline_lib.calibration.calibration_features import ClassStatistics, compute_calibration_features
from pipeline_lib.calibration.calibrator import CalibrationContext
from pipeline_lib.calibration.competition import Competitors, find_competitors
from pipeline_lib.calibration.view_scores import ViewScores
from pipeline_lib.methods import ridge
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.store.tensors import Tensors, read_constants
from pipeline_lib.training.class_matching import Hyponyms, find_hyponyms
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings

CONSTANTS_PATH = Path(__file__).with_suffix(".json")


def compute_logits(network: Tensors, inputs: Tensor) -> Tensor:
    """Map features [..., F] to logits [...].

    The multi-label branch is a linear term plus one hidden layer. The last feature is the ridge score,
    whose fixed weight keeps the order of a class's images close to the ridge head's. The single-label branch
    reads the three features before it, and tags a class that both leads its competitors and describes the
    image's subject. The result is the soft maximum of the two branches.
    """
    width = len(network["direct"])
    hidden = (inputs[..., :width] @ network["hidden"] + network["hidden_bias"]).tanh()
    logits = inputs[..., :width] @ network["direct"] + hidden @ network["output"] + network["bias"]
    if "single_label" not in network:  # tagger format 2
        return logits
    logits = logits + network["ranking_weight"] * inputs[..., -1]
    conditions = inputs[..., width:-1] @ network["single_label"] + network["single_label_bias"]  # [..., 2]
    single_label_logits = -(-conditions).logsumexp(-1)
    return torch.stack([logits, single_label_logits], -1).logsumexp(-1)


@dataclass(frozen=True)
class MlpCalibrator:
    """The first calibrator of a tagger whose only method is the ridge head.

    Attributes:
        tensors: The class statistics, and a copy of the network, so that a stored tagger keeps its
            probabilities when mlp.json changes. The keys are part of the file format.
    """

    tensors: Tensors

    @staticmethod
    def fit(data: TrainingData, scorer: Scorer) -> MlpCalibrator:
        """Create the calibrator for `scorer`, the ridge head that was learned from `data`."""
        classes = data.class_embeddings
        hyponyms = find_hyponyms(data.reference_embeddings, classes.sentences)
        competitors = find_competitors(data.reference_embeddings, classes.sentences, data.vocabulary)
        statistics = {
            "owners": hyponyms.class_indices,
            "kinds": hyponyms.concept_indices,
            "trust": hyponyms.confidence,
            "world": data.reference_embeddings.quantized,
            "sentences": classes.sentences.half(),
            "prompts": classes.prompts.half(),
            "heads": scorer.tensors["head"][: len(data.vocabulary)].half(),
            **competitors.to_tensors(),
        }
        return MlpCalibrator(statistics | read_constants(CONSTANTS_PATH))

    @property
    def weights(self) -> Tensor:
        """The weights [methods, C] of the methods' region scores in heat maps."""
        return torch.ones(1, len(self.tensors["heads"]))

    @cached_property
    def class_statistics(self) -> ClassStatistics:
        tensors, competitors = self.tensors, None
        if "competitors" in tensors:
            competitors = Competitors.from_tensors(tensors)
        return ClassStatistics(
            reference=ReferenceEmbeddings.from_quantized(tensors["world"]),
            sentences=tensors["sentences"].float(),
            prompts=tensors["prompts"].float(),
            heads=tensors["heads"].float(),
            hyponyms=Hyponyms(tensors["owners"], tensors["kinds"], tensors["trust"]),
            competitors=competitors,
        )

    def compute_inputs(self, scorer: Scorer, features: Features) -> Tensor:
        """Return the calibration features [B * views, C, F]. Each view is treated as a separate image."""
        views = features.flatten_views()
        scores = ViewScores.from_scores(scorer.compute_scores(views))
        return compute_calibration_features(self.class_statistics, scores, views)

    def calibrate(self, logits: Tensor, context: CalibrationContext) -> Tensor:
        """Return the logits [B, C] of the ridge head. This calibrator is first, so `logits` is empty."""
        (scorer,) = context.scorers
        assert isinstance(scorer.params, ridge.Params)
        classes = self.class_statistics
        view_logits, totals, top_regions = [], [], []
        for batch in context.features.batches():
            views = batch.flatten_views()
            scores = ViewScores.from_scores(scorer.compute_scores(views))
            inputs = compute_calibration_features(classes, scores, views)
            view_logits.append(compute_logits(self.tensors, inputs))
            totals.append(scores.total)
            top_regions.append(scores.top_regions)
        # Adaptation reads the same head, except in tagger format 2, for which it learns a new one.
        if classes.competitors is not None:
            context.intermediates.update(view_totals=torch.cat(totals), top_regions=torch.cat(top_regions))
        view_count = context.features.views
        return ridge.combine_view_scores(torch.cat(view_logits), view_count, scorer.params.tile_weight)
