"""Builds every tagger: from class names or learned scorers, then unlabelled images, then labels.

No evaluation label reaches this module.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.backbones.weights import verify_checksum
from pipeline_lib.calibration.linear import (
    LinearCalibrationParams,
    LinearCalibrator,
    compute_median_deviation,
)
from pipeline_lib.calibration.mlp import MlpCalibrator
from pipeline_lib.calibration.threshold_goal import ThresholdParams
from pipeline_lib.methods import probe, ridge
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.recipes import load_recipe_params
from pipeline_lib.settings import Settings
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.training.corpus import encode_template_corpus, get_text_encoder
from pipeline_lib.vocabulary.vocabulary import Vocabulary


class TaggerParams(Settings):
    """The `tagger` section of params.yaml."""

    methods: list[str] = Field(min_length=1)
    shares: dict[str, PositiveFloat]  # each method's relative weight in an ensemble; 1 by default
    calibration: LinearCalibrationParams
    probe: probe.Params
    thresholds: ThresholdParams = ThresholdParams()

    def compute_ensemble_weight(self, scorer: Scorer, reference: Features) -> float:
        """Return the method's share divided by the spread of its scores on the `reference` images."""
        return (
            self.shares.get(scorer.method, 1)
            / compute_median_deviation(scorer.compute_totals(reference)).item()
        )


class LearnedScorers(NamedTuple):
    """The scorers that a pipeline has trained, and the inputs of their calibration."""

    scorers: list[Scorer]  # in the order of `params.methods`
    data: TrainingData
    reference: Features  # of the reference images
    params: TaggerParams


class LabelledFeatures(NamedTuple):
    """Encoded training images with their labels."""

    features: Features
    labels: Tensor  # [images, classes]: 1, 0, or -1 for unknown


def build_tagger(
    vocabulary: Vocabulary,
    encoder: ImageEncoder,
    *,
    learned: LearnedScorers | None = None,
    unlabelled: Iterable[Features] | None = None,
    labelled: LabelledFeatures | None = None,
) -> Tagger:
    """Build a calibrated tagger.

    Args:
        vocabulary: The classes.
        encoder: The image encoder.
        learned: The scorers to combine. By default, a ridge head is learned from the class names.
        unlabelled: Batches of encoded images to adapt the tagger to.
        labelled: Encoded images to fine-tune the tagger on, after any adaptation.

    Raises:
        InputError: If the backbone's weights do not match `encoder`, or `unlabelled` has too few images.
    """
    if learned is None:
        tagger = _build_from_names(vocabulary, encoder)
    else:
        tagger = _build_from_scorers(vocabulary, encoder, learned)
    if unlabelled is not None:
        tagger = tagger.adapt_to_features(unlabelled)
    if labelled is not None:
        from pipeline_lib.tagger.fine_tuning import fine_tune  # SciPy is slow to import

        probe_params = learned.params.probe if learned else None
        tagger = fine_tune(tagger, labelled.features, labelled.labels, probe_params)
    return tagger


def build_ridge_tagger(vocabulary: Vocabulary, encoder: ImageEncoder, data: TrainingData) -> Tagger:
    """Learn and calibrate the `fast` recipe's ridge head from `data`, the text of `vocabulary.positive`."""
    params = _load_ridge_params()
    scorer = Scorer("ridge", params, ridge.learn(data, params), encoder.checksum)
    return Tagger(vocabulary, encoder, [scorer], MlpCalibrator.fit(data, scorer))


def _build_from_names(vocabulary: Vocabulary, encoder: ImageEncoder) -> Tagger:
    """Learn a ridge head from template captions, as a pipeline does when it has no other captions."""
    verify_checksum(encoder.backbone, encoder.checksum)
    data = _encode_template_captions(vocabulary.positive, encoder.backbone)
    return build_ridge_tagger(vocabulary, encoder, data)


def _build_from_scorers(vocabulary: Vocabulary, encoder: ImageEncoder, learned: LearnedScorers) -> Tagger:
    """Calibrate a lone ridge head with the MLP, unless the parameters set the linear calibration."""
    scorers, data, reference, params = learned
    if params.methods == ["ridge"] and not params.calibration.overrides:
        return Tagger(vocabulary, encoder, scorers, MlpCalibrator.fit(data, scorers[0]))
    weights = torch.tensor([params.compute_ensemble_weight(scorer, reference) for scorer in scorers])
    calibration = LinearCalibrator.fit(data, scorers, weights, reference, params.calibration)
    return Tagger(vocabulary, encoder, scorers, calibration)


def _encode_template_captions(vocabulary: Vocabulary, backbone: str) -> TrainingData:
    cache_directory = get_cache_directory()
    corpus = encode_template_corpus(vocabulary, get_text_encoder(backbone), cache_directory)
    return TrainingData(backbone, vocabulary, corpus, seed=0, cache=cache_directory)


@cache
def _load_ridge_params() -> ridge.Params:
    return ridge.Params(**load_recipe_params("fast")["ridge"])
