"""Step 5 of the default algorithm: the calibration features of each class in each image.

Input: the ridge head's scores of step 4 (methods/ridge.py), and the embeddings of steps 1 and 2.
Output: one value for each of `FEATURE_NAMES`, the input of step 6 (mlp.py).

A score alone does not determine whether a class is present. A cat scores high as a dog, a car in an aerial
image scores low as anything, and a beagle scores nearly as high as a basset hound. Each score is therefore
compared with the scores of the reference concepts and of competing classes on the same image. The unit is
the standard deviation of the reference concepts' scores, so one network serves every backbone and needs no
reference images.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline_lib.backbones.features import Features, unit
from pipeline_lib.calibration.competition import COMPETITION_SCALE, Competitors
from pipeline_lib.calibration.view_scores import ViewScores, compute_std
from pipeline_lib.methods.ridge import reduce_hyponym_scores
from pipeline_lib.training.class_matching import Hyponyms
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings

# The input order of stored networks. Never reorder or remove a name; append new ones at the end.
# An image's "subject" is what its highest-scoring reference concepts describe.
FEATURE_NAMES = (
    # The class's own scores, divided by its specificity.
    "total_score",
    "region_max",
    "region_top_3_mean",
    "region_top_fifth_mean",
    "region_mean",
    "region_std",
    "prompt_cosine",  # the zero-shot cosine of the class or of its best hyponym
    # The image's reference scores.
    "subject_similarity",  # the text similarity of the class and the subject
    "subject_score",  # the highest cosine of a reference concept
    "region_clarity",  # the mean over regions of their highest reference score
    "region_uniformity",  # high if all regions favour the same reference concepts
    # Properties of the class alone.
    "specificity",
    "breadth",
    # How surely a competitor (competition.py) outscores this class.
    "any_competitor",
    "similar_competitor",
    "near_identical_competitor",
    "near_identical_lead",  # like the previous one, even if that class is not the subject
    # Networks of tagger format 2 lack the remaining features.
    "dense_list_margin",  # the competitor margin, if the list has many classes like this one
    "exclusive_list_defeat",  # how surely a competitor wins, if all classes exclude each other
    # The inputs of the network's single-label branch.
    "competitor_margin",  # the class's lead over its best competitor
    "subject_margin",  # the class's cosine less that of the subject
    "competitor_density",  # high if the list has many classes like this one
    # Added to the multi-label branch with a fixed weight.
    "ranking_score",
)

SUBJECT_CONCEPT_COUNT = 16
FORMAT_2_COMPETITOR_COUNT = 4
CONCEPT_STRIDE = 4  # regions are scored against every fourth concept, which is as informative as all
HYPONYM_COSINE_SCALE = 0.9
# Cosines of whitened embeddings, and the slope of the sigmoid that thresholds them.
SIMILAR_COSINE = 0.3
NEAR_IDENTICAL_COSINE = 0.5
SIMILARITY_SLOPE = 15
TYPICAL_CONCEPT_STD = (
    0.04  # of the reference concepts' scores on one image; 0.03 to 0.045 on tested backbones
)
TYPICAL_THRESHOLD_SCORE = 7.5  # of `total_score`; centring on it keeps the number of tags about the same


@dataclass(frozen=True)
class ClassStatistics:
    """The inputs of the calibration features that do not depend on the image."""

    reference: ReferenceEmbeddings
    sentences: Tensor  # [C, D], see `ClassEmbeddings`
    prompts: Tensor  # [C, D], see `ClassEmbeddings`
    heads: Tensor  # [C, D], the ridge head
    hyponyms: Hyponyms
    competitors: Competitors | None  # None in tagger format 2

    @cached_property
    def competition_prompts(self) -> Tensor:
        """[C, D]: `prompts` mixed with the plain sentence, which separates similar classes best."""
        return (self.unit_prompts + unit(self.sentences)) / 2

    @cached_property
    def unit_prompts(self) -> Tensor:
        """The normalized `prompts` [C, D]."""
        return unit(self.prompts)

    @cached_property
    def whitened(self) -> Tensor:
        """The whitened `sentences` [C, D]."""
        return self.reference.whiten(self.sentences)

    @cached_property
    def specificity(self) -> Tensor:
        """[C]: the prompt margin relative to that of the concepts. "keeshond" exceeds "dog"."""
        reference = self.reference
        concept_margins = ((reference.vectors - reference.mean) * reference.heads).sum(1)
        class_margins = ((self.prompts - reference.mean) * self.heads).sum(1)
        return (class_margins / concept_margins.mean()).clamp(0.7, 1.6)

    @cached_property
    def breadth(self) -> Tensor:
        """[C]: the mean similarity to the 3rd to 20th nearest concepts. It is high for a broad word."""
        return (self.whitened @ self.reference.whitened.T).topk(20).values[:, 2:].mean(1)

    @cached_property
    def competitor_similarity(self) -> Tensor:
        """[C, K]: the text similarity of each class to its competitors."""
        assert self.competitors is not None
        return self.competitors.compute_similarity(self.whitened)

    @cached_property
    def competitor_density(self) -> Tensor:
        """[C]: the logarithm of the number of competitors, each weighted by its squared similarity."""
        assert self.competitors is not None
        return ((self.competitors.weights * self.competitor_similarity.relu() ** 2).sum(1) + 0.02).log()


class Cosines(NamedTuple):
    """Zero-shot cosines of B images, standardized by those of the reference concepts on the same image."""

    prompts: Tensor  # [B, C]
    with_hyponyms: Tensor  # [B, C], the maximum of `prompts` and the hyponyms' cosines
    competition: Tensor  # [B, C], of `ClassStatistics.competition_prompts`
    subject: Tensor  # [B, 1], the highest cosine of any reference concept


def compute_calibration_features(classes: ClassStatistics, scores: ViewScores, features: Features) -> Tensor:
    """Return the calibration features [B, C, F], in the order of `FEATURE_NAMES`.

    Args:
        classes: The statistics of the tagger's classes.
        scores: The ridge head's scores of `features`.
        features: B images with one view each.
    """
    reference = classes.reference
    concept_scores = features.pooled @ reference.heads.T  # [B, W]
    concept_regions = features.against(reference.heads[::CONCEPT_STRIDE])  # [B, R, W / 4]
    sampled_regions = concept_regions[:, :, ::CONCEPT_STRIDE]
    global_std = concept_scores.std(1, keepdim=True)
    local_std = compute_std(sampled_regions.flatten(1))[:, None]
    cosines = _compute_cosines(classes, features.pooled)

    class_scores = {
        "total_score": scores.total / global_std,
        "region_max": scores.top_regions[:, 0] / local_std,
        "region_top_3_mean": scores.top_3_mean / local_std,
        "region_top_fifth_mean": scores.top_fifth_mean / local_std,
        "region_mean": scores.mean / local_std,
        "region_std": scores.std / local_std,
        "prompt_cosine": cosines.with_hyponyms,
    }
    values = {
        # A general word such as "person" never scores as high as a specific one.
        **{name: value / classes.specificity for name, value in class_scores.items()},
        "subject_similarity": _compute_subject_similarity(classes, concept_scores / global_std),
        "subject_score": cosines.subject,
        "region_clarity": concept_regions.amax(2).mean(1, keepdim=True) / local_std,
        "region_uniformity": sampled_regions.mean(1).std(1, keepdim=True) / local_std,
        "specificity": classes.specificity,
        "breadth": classes.breadth,
    }
    if classes.competitors is None:
        values |= _compute_format_2_competition(classes, cosines.prompts, cosines.subject)
    else:
        values |= _compute_competition(classes, cosines, class_scores["total_score"])
        # Dividing by the image's own deviation helps to find a threshold, but ranks images worse. The clamp
        # bounds the effect of undoing it on a backbone with another scale.
        unscaled_scores = values["total_score"] * (global_std / TYPICAL_CONCEPT_STD).clamp(0.7, 1.3)
        values["ranking_score"] = compute_ranking_scores(classes.competitors, unscaled_scores)
    columns = [values[name] for name in FEATURE_NAMES if name in values]
    return torch.stack(torch.broadcast_tensors(*columns), 2)


def compute_ranking_scores(competitors: Competitors, scores: Tensor) -> Tensor:
    """Centre ridge `scores` [B, C]. The result is 0 in an exclusive list, where competition ranks better."""
    return (1 - competitors.compute_exclusivity()) * (scores - TYPICAL_THRESHOLD_SCORE)


def summarize_margins(competitors: Competitors, margins: Tensor, density: Tensor) -> dict[str, Tensor]:
    """Return the features [B, C] of the competitor `margins` [B, C], given the competitor `density` [C]."""
    return {
        "dense_list_margin": margins.clamp(-6, 2) * (2 * density).sigmoid(),
        "exclusive_list_defeat": (-2 * margins).sigmoid() * competitors.compute_exclusivity(),
    }


def _compute_cosines(classes: ClassStatistics, pooled: Tensor) -> Cosines:
    """The cosine ranks a class's images worse than the ridge head does, but compares two classes better."""
    concepts = pooled @ classes.reference.vectors.T
    mean, std = concepts.mean(1, keepdim=True), concepts.std(1, keepdim=True)
    prompts = (pooled @ classes.unit_prompts.T - mean) / std
    class_indices, concept_indices, confidence = classes.hyponyms
    hyponyms = HYPONYM_COSINE_SCALE * confidence * (concepts[:, concept_indices] - mean) / std
    return Cosines(
        prompts=prompts,
        with_hyponyms=reduce_hyponym_scores(torch.cat([prompts, hyponyms], 1), class_indices),
        competition=(pooled @ classes.competition_prompts.T - mean) / std,
        subject=(concepts.amax(1, keepdim=True) - mean) / std,
    )


def _compute_subject_similarity(classes: ClassStatistics, concept_scores: Tensor) -> Tensor:
    """Return each class's similarity [B, C] to the best concepts, weighted by the softmax of their scores."""
    top_scores, top_concepts = concept_scores.topk(SUBJECT_CONCEPT_COUNT)
    similarity = classes.reference.whitened[top_concepts] @ classes.whitened.T  # [B, concepts, C]
    return (top_scores.softmax(1)[..., None] * similarity).sum(1)


def _compute_competition(classes: ClassStatistics, cosines: Cosines, scores: Tensor) -> dict[str, Tensor]:
    """Return the features [B, C] that compare classes with their competitors, given ridge `scores` [B, C]."""
    competitors = classes.competitors
    assert competitors is not None
    leads = competitors.compute_leads(cosines.prompts).sigmoid() * competitors.weights
    subject_margins = cosines.prompts - cosines.subject
    margins = competitors.compute_margins(cosines.competition, scores)
    return {
        **_summarize_leads(leads, subject_margins[:, competitors.indices], classes.competitor_similarity),
        **summarize_margins(competitors, margins, classes.competitor_density),
        "competitor_margin": margins,
        "subject_margin": subject_margins,
        "competitor_density": classes.competitor_density,
    }


def _compute_format_2_competition(
    classes: ClassStatistics, cosines: Tensor, subject: Tensor
) -> dict[str, Tensor]:
    """Return the features [B, C] for a network of tagger format 2, in which all classes compete."""
    class_count = cosines.shape[1]
    top_cosines, top_classes = cosines.topk(min(FORMAT_2_COMPETITOR_COUNT, class_count))
    similarity = (classes.whitened[top_classes] @ classes.whitened.T).transpose(1, 2)  # [B, C, competitors]
    is_other_class = top_classes[:, None] != torch.arange(class_count, device=cosines.device)[:, None]
    leads = (COMPETITION_SCALE * (top_cosines[:, None] - cosines[..., None])).sigmoid() * is_other_class
    return _summarize_leads(leads, (top_cosines - subject)[:, None], similarity)


def _summarize_leads(leads: Tensor, subject_margins: Tensor, similarity: Tensor) -> dict[str, Tensor]:
    """Return how surely each image shows a competitor instead of the class [B, C].

    A competitor counts only as far as it is the image's subject: a fork on a plate does not rule out a knife.

    Args:
        leads: The probability [B, C, K] that each competitor outscores its class.
        subject_margins: The competitors' cosines less that of the subject, broadcastable to `leads`.
        similarity: The competitors' text similarity to their class, broadcastable to `leads`.
    """
    is_similar = (SIMILARITY_SLOPE * (similarity - SIMILAR_COSINE)).sigmoid()
    is_near_identical = (SIMILARITY_SLOPE * (similarity - NEAR_IDENTICAL_COSINE)).sigmoid()
    wins = leads * (2 * subject_margins + 2).sigmoid()
    return {
        "any_competitor": wins.amax(2),
        "similar_competitor": (wins * is_similar).amax(2),
        "near_identical_competitor": (wins * is_near_identical).amax(2),
        "near_identical_lead": (leads * is_near_identical).amax(2),
    }
