"""The statistics of a collection of unlabelled images, and the features that compare an image with them.

Input: `ImageScores` of a sample of the collection.
Output: the inputs of adaptation's two models (adaptation.py): features of each class in each image, and
features of each class in the whole collection.

A class's raw score depends on its name and on the domain: a car scores lower from the air than any car does
from the street. The collection shows each class's usual score. It also shows what the class looks like
there, through ridge regression from the images' global vectors onto pseudo-labels.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline_lib.backbones.features import Features
from pipeline_lib.calibration.calibration_features import (
    ClassStatistics,
    compute_ranking_scores,
    summarize_margins,
)
from pipeline_lib.calibration.competition import COMPETITION_SCALE, Competitors
from pipeline_lib.calibration.view_scores import TOP_REGION_COUNT, select_top_regions
from pipeline_lib.methods import ridge
from pipeline_lib.store.tensors import Tensors

# Part of the stored format, as is the order of the features below.
SCORE_PARAMS = ridge.Params(penalty=12, local_weight=0.6, top_regions=TOP_REGION_COUNT, tile_weight=1.5)
MAX_LOGIT = 10
MAX_Z_SCORE = 10

PENALTY = 4  # of the regression, as a multiple of the covariance's mean eigenvalue
CENTRING_WEIGHT = 0.5  # the share of the collection's mean vector that the zero-shot cosines leave out
SHARE_BATCH_SIZE = 16  # images; each needs one value per class and competitor
MIN_STD = 0.05  # bounds the z-scores when all images are alike


class ImageScores(NamedTuple):
    """What adaptation reads of N images."""

    logits: Tensor  # [N, C], from the first calibrator
    totals: Tensor  # [N, C], the ridge head's score
    regions: Tensor  # [N, C], the mean score of the best regions
    vectors: Tensor  # [N, D], the global vectors

    @staticmethod
    def compute(head: Tensors, logits: Tensor, features: Features) -> ImageScores:
        """Score `features` with the tensors `head` of a ridge scorer."""
        totals, top_regions = [], []
        for batch in features.batches():
            scores = ridge.score(head, SCORE_PARAMS, batch.flatten_views())
            totals.append(scores.total)
            top_regions.append(select_top_regions(scores.regions, TOP_REGION_COUNT))
        return ImageScores.from_views(head, logits, features, torch.cat(totals), torch.cat(top_regions))

    @staticmethod
    def from_views(
        head: Tensors, logits: Tensor, features: Features, view_totals: Tensor, top_regions: Tensor
    ) -> ImageScores:
        """Return the result of `compute`, given `ViewScores.total` and `top_regions` of every view."""
        if features.views > 1:  # each tile's global vector is also a region of the image
            tiles = ridge.reduce_hyponym_scores(features.vectors[:, 1:] @ head["head"].T, head["owners"])
            patches = top_regions.unflatten(0, (-1, features.views)).flatten(1, 2)
            top_regions = select_top_regions(torch.cat([patches, tiles], 1), TOP_REGION_COUNT)
        totals = ridge.combine_view_scores(view_totals, features.views, SCORE_PARAMS.tile_weight)
        return ImageScores(logits, totals, top_regions.mean(1), features.pooled)

    def select(self, rows: Tensor) -> ImageScores:
        """Return the scores of the images at `rows`."""
        return ImageScores(*(field[rows] for field in self))


@dataclass(frozen=True)
class CollectionStatistics:
    """What a collection shows about each of C classes.

    Attributes:
        tensors: The keys are part of the file format.
    """

    tensors: Tensors

    @staticmethod
    def fit(sample: ImageScores, classes: ClassStatistics) -> CollectionStatistics:
        """Fit to a `sample` of the collection."""
        assert classes.competitors is not None
        reference, vectors = classes.reference, sample.vectors
        centre = CENTRING_WEIGHT * vectors.mean(0)
        concept_cosines = (vectors - centre) @ (reference.vectors - reference.mean).T
        cosine_std = concept_cosines.std(1).mean()
        subject = concept_cosines.amax(1, keepdim=True) / cosine_std
        cosine_head = (classes.competition_prompts - reference.mean) / cosine_std
        tensors = {
            **classes.competitors.to_tensors(),
            "competitor_density": classes.competitor_density,
            "specificity": classes.specificity,
            "score_scale": 1 / ((vectors @ reference.heads.T).std(1).mean() * classes.specificity),
            "cosine_head": cosine_head,
            "cosine_offset": -cosine_head @ centre,
            "subject_score": subject.mean(),
        }
        statistics = CollectionStatistics(tensors)
        signals = statistics._compute_signals(sample)
        cosines, probabilities = signals[..., 2], sample.logits.sigmoid()
        pseudo_labels = [
            probabilities,
            statistics._compute_shares(cosines),
            (COMPETITION_SCALE * (cosines - subject)).sigmoid(),
            (COMPETITION_SCALE * (cosines - cosines.mean(0)) - 2).sigmoid(),
        ]
        tensors |= _regress_pseudo_labels(vectors, torch.stack(pseudo_labels, 2))
        tensors |= {
            "signal_mean": signals.mean(0),
            "signal_std": signals.std(0, correction=0) + MIN_STD,
            "signal_top": _compute_top_mean(signals),
            "context": _compute_context(probabilities, vectors, classes.competitors),
        }
        return statistics

    def compute_image_features(self, scores: ImageScores) -> Tensor:
        """Return the features [N, C, F] of any images. The last four are as in `FEATURE_NAMES`."""
        tensors, competitors = self.tensors, self._competitors
        signals = self._compute_signals(scores)
        cosines = signals[..., 2]
        predictions = scores.vectors @ tensors["label_head"].float().T + tensors["label_offset"]
        predictions = predictions.unflatten(1, (signals.shape[1], -1))
        density = tensors["competitor_density"]
        margins = competitors.compute_margins(cosines, signals[..., 0] * tensors["specificity"])
        competition = [
            margins.sigmoid() * self._has_competitors,
            *summarize_margins(competitors, margins, density).values(),
        ]
        outside_mlp = [
            margins,
            cosines - tensors["subject_score"],
            density.expand_as(cosines),
            compute_ranking_scores(competitors, signals[..., 0]),
        ]
        columns = [
            signals[..., :3],
            (signals - tensors["signal_top"])[..., :3],
            ((signals - tensors["signal_mean"]) / tensors["signal_std"]).clamp(-MAX_Z_SCORE, MAX_Z_SCORE),
            predictions,
            (predictions / tensors["label_top"]).clamp(-0.5, 1.5),
            torch.stack(competition, 2),
            tensors["context"].expand(signals.shape[0], -1, -1),
            torch.stack(outside_mlp, 2),
        ]
        return torch.cat(columns, 2)

    def compute_class_features(self, sample: ImageScores) -> Tensor:
        """Return the features [C, G] that indicate whether each class occurs in the fitted `sample`."""
        tensors = self.tensors
        signals = self._compute_signals(sample)
        z_scores = (signals - tensors["signal_mean"]) / tensors["signal_std"]
        shares = self._compute_shares(signals[..., 2])
        evidence = torch.cat([signals, z_scores[..., :1], shares[..., None]], 2)
        top_logits = tensors["signal_top"][:, 1]
        scalars = [
            (sample.logits.sigmoid().mean(0) + 0.005).log(),  # the prevalence
            tensors["competitor_density"],
            self._has_competitors,
            top_logits - top_logits.median(),
            top_logits.sigmoid().mean().expand_as(top_logits),  # the share of the classes that occur
            torch.full_like(top_logits, math.log(len(signals))),
        ]
        columns = [
            evidence.amax(0),
            _compute_top_mean(evidence),
            tensors["signal_mean"][:, :2],
            tensors["signal_std"][:, [0, 3]],
            tensors["context"],
            torch.stack(scalars, 1),
        ]
        return torch.cat(columns, 1)

    @property
    def _competitors(self) -> Competitors:
        return Competitors.from_tensors(self.tensors)

    @property
    def _has_competitors(self) -> Tensor:
        """[C]: 0 for a class without competitors, approaching 1 with more."""
        return 1 - (-self._competitors.weights.sum(1)).exp()

    def _compute_signals(self, scores: ImageScores) -> Tensor:
        """Return [N, C, 4]: the ridge score, the logit, the zero-shot cosine and the best regions' score."""
        tensors = self.tensors
        signals = [
            scores.totals * tensors["score_scale"],
            scores.logits.clamp(-MAX_LOGIT, MAX_LOGIT),
            scores.vectors @ tensors["cosine_head"].T + tensors["cosine_offset"],
            scores.regions * tensors["score_scale"],
        ]
        return torch.stack(signals, 2)

    def _compute_shares(self, cosines: Tensor) -> Tensor:
        """Return each class's softmax share [N, C] among its competitors, or 0 if it has none."""
        batches = map(self._competitors.compute_share_logits, cosines.split(SHARE_BATCH_SIZE))
        return torch.cat(list(batches)).sigmoid() * self._has_competitors


def _regress_pseudo_labels(vectors: Tensor, pseudo_labels: Tensor) -> Tensors:
    """Fit ridge regressions from `vectors` [N, D] onto `pseudo_labels` [N, C, L]."""
    targets, mean = pseudo_labels.flatten(1), vectors.mean(0)
    centred = vectors - mean
    covariance = centred.T @ centred / len(vectors)
    penalty = PENALTY * covariance.diag().mean().clamp_min(1e-5) * torch.eye(len(covariance))
    head = torch.linalg.solve(covariance + penalty, centred.T @ targets / len(vectors)).T.half()
    offset = targets.mean(0) - head.float() @ mean
    predictions = (vectors @ head.float().T + offset).view_as(pseudo_labels)
    return {"label_head": head, "label_offset": offset, "label_top": _compute_top_mean(predictions) + 0.02}


def _compute_context(probabilities: Tensor, vectors: Tensor, competitors: Competitors) -> Tensor:
    """Return [C, 3]: the tags per image, how alike the images are, and each class's family prevalence.

    The family prevalence is the share of the images that show the class or one of its competitors.
    """
    family = probabilities.clone()
    for indices, weights in zip(competitors.indices.T, competitors.weights.T, strict=True):
        family += weights * probabilities[:, indices]
    columns = ((probabilities.sum(1).mean() + 0.1).log(), vectors.mean(0).norm(), family.clamp_max(1).mean(0))
    return torch.stack(torch.broadcast_tensors(*columns), 1)


def _compute_top_mean(values: Tensor) -> Tensor:
    """Return the mean of the highest 1% of `values` [N, ...] along N, and of at least three."""
    count = min(len(values), max(3, len(values) // 100))
    return values.topk(count, dim=0).values.mean(0)
