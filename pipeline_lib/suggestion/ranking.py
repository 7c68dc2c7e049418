"""Selects the candidates that add the most to a class list, one at a time.

A candidate's gain is the product of three terms:

- Its novel count: its images, discounted by its redundancy with the classes that are listed or selected.
  "tennis match" adds little to "tennis racket", because they have the same images and similar names.
- Its confidence. A concept that the collection really shows has a few images with very high logits.
- A prior, which prefers subjects to attributes, and the categories of the user's list to other categories.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline_lib.backbones.features import unit
from pipeline_lib.calibration.competition import CATEGORY_SOFTMAX_SCALE, load_concept_categories
from pipeline_lib.suggestion.candidates import SECONDARY_CONCEPTS, get_hypernyms
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from pipeline_lib.vocabulary.reference_concepts import REFERENCE_CONCEPTS

# An image counts as sigmoid(logit - LOGIT_OFFSET), or as 0 below MIN_LOGIT, so that noise does not add up.
LOGIT_OFFSET = 1
MIN_LOGIT = -1

# A candidate's confidence is the mean of its highest logits: one per 40 images, up to three.
IMAGES_PER_TOP_LOGIT = 40
MAX_TOP_LOGIT_COUNT = 3
MIN_CONFIDENCE = 1.75
MAX_CONFIDENCE = 6
CONFIDENCE_SCALE = 0.4
MIN_NOVEL_COUNT_PER_TOP_LOGIT = 0.5

# Similarity is the cosine of whitened text embeddings, and overlap is the cosine of two classes' images.
SYNONYM_SIMILARITY = 0.8
NEAR_SYNONYM_SIMILARITY = 0.6
NEAR_SYNONYM_OVERLAP = 0.5

SECONDARY_WEIGHT = 0.2
HYPONYM_WEIGHT = 0.25  # of a kind of a listed class, as "sedan" is of "car"
HALF_WEIGHT_CLASS_COUNT = 3  # the listed classes of a category that give it half of the full weight
MIN_CATEGORY_WEIGHT = 0.05


class ScoredClasses(NamedTuple):
    """C classes, scored on the same N images."""

    names: Sequence[str]
    whitened: Tensor  # [C, D], the whitened text embeddings
    logits: Tensor  # [N, C]

    def compute_image_weights(self) -> Tensor:
        """Return how much each image counts for each class [C, N]."""
        return ((self.logits - LOGIT_OFFSET).sigmoid() * (self.logits > MIN_LOGIT)).T


def rank_candidates(
    candidates: ScoredClasses,
    listed: ScoredClasses | None,
    excluded: Container[str],
    reference: ReferenceEmbeddings,
    limit: int,
) -> list[str]:
    """Return the names of up to `limit` of `candidates`, in descending order of gain.

    Args:
        candidates: The reference concepts that may be selected.
        listed: The classes of the user's list, if there is one.
        excluded: The names of candidates that must not be selected.
        reference: The reference embeddings, which give each class its category.
        limit: The maximum number of names.
    """
    selection = _GreedySelection(candidates, excluded)
    if listed:
        selection.prior *= _compute_category_weights(candidates, listed, reference)
        for whitened, image_weights in zip(listed.whitened, listed.compute_image_weights(), strict=True):
            selection.add_class(whitened, image_weights)
    names: list[str] = []
    while len(names) < limit and (index := selection.find_best_candidate()) is not None:
        names.append(candidates.names[index])
        selection.add_class(candidates.whitened[index], selection.image_weights[index])
    return names


class _GreedySelection:
    """What each candidate would add to the classes that `add_class` has been given."""

    def __init__(self, candidates: ScoredClasses, excluded: Container[str]) -> None:
        self.image_weights = candidates.compute_image_weights()
        self._candidates = candidates
        self._image_directions = unit(self.image_weights)
        self._redundancy = torch.zeros(len(candidates.names))
        top_count = min(MAX_TOP_LOGIT_COUNT, math.ceil(len(candidates.logits) / IMAGES_PER_TOP_LOGIT))
        confidence = candidates.logits.topk(top_count, dim=0).values.mean(0).clamp_max(MAX_CONFIDENCE)
        self._min_novel_count = MIN_NOVEL_COUNT_PER_TOP_LOGIT * top_count
        is_excluded = torch.tensor([name in excluded for name in candidates.names])
        self._is_eligible = (confidence >= MIN_CONFIDENCE) & ~is_excluded
        self._confidence_weights = (CONFIDENCE_SCALE * confidence).exp()
        is_secondary = torch.tensor([name in SECONDARY_CONCEPTS for name in candidates.names])
        self.prior = torch.where(is_secondary, SECONDARY_WEIGHT, 1)

    def add_class(self, whitened: Tensor, image_weights: Tensor) -> None:
        """Discount the candidates that repeat a class with this embedding [D] and these images [N]."""
        names = self._candidates.names
        similarity = self._candidates.whitened @ whitened
        overlap = self._image_directions @ unit(image_weights)
        redundancy = (overlap * (overlap + similarity.relu())).clamp_max(1)
        self._redundancy = torch.maximum(self._redundancy, redundancy)
        is_near_synonym = (similarity >= NEAR_SYNONYM_SIMILARITY) & (overlap >= NEAR_SYNONYM_OVERLAP)
        self._is_eligible &= (similarity < SYNONYM_SIMILARITY) & ~is_near_synonym
        if similarity.max() >= SYNONYM_SIMILARITY:
            concept = names[int(similarity.argmax())]
            self.prior[torch.tensor([concept in get_hypernyms(name) for name in names])] *= HYPONYM_WEIGHT

    def find_best_candidate(self) -> int | None:
        """Return the index of the eligible candidate with the highest gain, or None if there is none."""
        novel_counts = self.image_weights.sum(1) * (1 - self._redundancy) ** 2
        is_eligible = self._is_eligible & (novel_counts >= self._min_novel_count)
        if not is_eligible.any():
            return None
        return int((is_eligible * novel_counts * self._confidence_weights * self.prior).argmax())


def _compute_category_weights(
    candidates: ScoredClasses, listed: ScoredClasses, reference: ReferenceEmbeddings
) -> Tensor:
    """Return a weight for each candidate, which increases with the listed classes of its category."""
    categories = load_concept_categories()  # [W, categories]
    concept_shares = (CATEGORY_SOFTMAX_SCALE * listed.whitened @ reference.whitened.T).softmax(1)
    class_counts = concept_shares.sum(0) @ categories
    weights = (class_counts / (class_counts + HALF_WEIGHT_CLASS_COUNT)).clamp_min(MIN_CATEGORY_WEIGHT)
    return categories[[REFERENCE_CONCEPTS.index(name) for name in candidates.names]] @ weights
