"""Estimates from their names which classes of a list exclude each other.

Input: the class embeddings of step 2 (training/class_embeddings.py).
Output: `Competitors`, for the calibration features (calibration_features.py) and adaptation (adaptation.py).

A beagle is not a basset hound, so a higher score of one is evidence against the other. A higher score of
"horse riding" is no evidence against "horse". Two classes therefore compete only if they belong to the same
category (competition.yaml) and neither is a narrower name for the other. Every similarity here is a cosine of
whitened embeddings.
"""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from torch import Tensor

from pipeline_lib.backbones.features import unit
from pipeline_lib.store.tensors import Tensors
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from pipeline_lib.vocabulary.reference_concepts import HYPONYMS, REFERENCE_CONCEPTS, get_hyponyms
from pipeline_lib.vocabulary.vocabulary import Vocabulary

MAX_COMPETITORS = 48  # per class: the most similar ones
CLASS_BATCH_SIZE = 1024
COMPETITION_SCALE = 2.2  # logits per standard deviation between two prompts: about SigLIP's own temperature
MARGIN_SHARPNESS = 2.5  # of the soft maximum over the competitors, as a multiple of COMPETITION_SCALE
MAX_MARGIN = 7
# The weights of the score on which classes compete. The zero-shot cosine compares two classes best, and the
# ridge score corrects a name that is close to every image.
COSINE_WEIGHT = 0.85
RIDGE_SCORE_WEIGHT = 0.1
CATEGORY_SOFTMAX_SCALE = 15
PEER_CATEGORY_WEIGHT = 0.8

# Each pair is the range over which a soft decision rises from 0 to 1.
CONCEPT_MATCH_RANGE = (0.65, 0.8)  # similarity at which a class is the same as a reference concept
PEER_SIMILARITY_RANGE = (0.1, 0.2)
PEER_COUNT_RANGE = (3, 7)  # peers that make a list fine-grained, as a list of breeds is
CATEGORY_CONFIDENCE_RANGE = (0.45, 0.75)  # probability of the most probable category
CATEGORY_AGREEMENT_RANGE = (0.45, 0.75)  # cosine of two classes' category probabilities
NARROWER_SIMILARITY_RANGE = (0.3, 0.45)
NARROWER_MARGIN_RANGE = (-0.1, -0.03)  # that similarity, less the similarity to the nearest concept


class Competitors(NamedTuple):
    """For each of C classes, the K classes of the list that are most similar to it."""

    indices: Tensor  # [C, K]
    weights: Tensor  # [C, K]: 1 if the two classes exclude each other, 0 if they can occur together

    @staticmethod
    def from_tensors(tensors: Tensors) -> Competitors:
        """Read the competitors from a calibrator's stored `tensors`."""
        return Competitors(tensors["competitors"].long(), tensors["competitor_weights"].float())

    def to_tensors(self) -> Tensors:
        """Return the stored form. The keys are part of the file format."""
        return {"competitors": self.indices.int(), "competitor_weights": self.weights.half()}

    def compute_leads(self, cosines: Tensor) -> Tensor:
        """Return the logits [B, C, K] of each competitor against its class, from `cosines` [B, C]."""
        return COMPETITION_SCALE * (cosines[:, self.indices] - cosines[..., None])

    def compute_share_logits(self, cosines: Tensor) -> Tensor:
        """Return the logit [B, C] of each class's share in a softmax over itself and its competitors."""
        return -self._sum_odds_against(cosines).clamp(1e-3, 1e3).log()

    def compute_margins(self, cosines: Tensor, ridge_scores: Tensor) -> Tensor:
        """Return each class's lead [B, C] in logits over its best competitor, or `MAX_MARGIN` if it has none.

        Both arguments [B, C] are in standard deviations of the reference concepts' values.
        """
        scores = COSINE_WEIGHT * cosines + RIDGE_SCORE_WEIGHT * ridge_scores
        odds_against = self._sum_odds_against(MARGIN_SHARPNESS * scores).clamp_min(1e-12)
        return (-odds_against.log() / MARGIN_SHARPNESS).clamp(-MAX_MARGIN, MAX_MARGIN)

    def compute_exclusivity(self) -> Tensor:
        """Return a scalar: 1 if all classes exclude each other, and near 0 unless most of them do."""
        other_class_count = max(1, self.weights.shape[1] - 1)
        return (self.weights.sum(1).mean() / other_class_count) ** 3

    def compute_similarity(self, whitened: Tensor) -> Tensor:
        """Return the similarity [C, K] of each class to its competitors, from embeddings [C, D]."""
        return torch.stack([(whitened * whitened[column]).sum(1) for column in self.indices.T], 1)

    def _sum_odds_against(self, cosines: Tensor) -> Tensor:
        return (self.weights * self.compute_leads(cosines).clamp_max(30).exp()).sum(2)


def find_competitors(
    reference: ReferenceEmbeddings, sentences: Tensor, vocabulary: Vocabulary
) -> Competitors:
    """Return the competitors of the classes in `vocabulary`, whose embeddings are `sentences` [C, D]."""
    whitened = reference.whiten(sentences)
    concept_similarity = whitened @ reference.whitened.T  # [C, W]
    neighbour_count = min(MAX_COMPETITORS, len(whitened))
    neighbours = [(batch @ whitened.T).topk(neighbour_count) for batch in whitened.split(CLASS_BATCH_SIZE)]
    similarity = torch.cat([batch.values for batch in neighbours])
    indices = torch.cat([batch.indices for batch in neighbours])

    # A peer is a similar class that no reference concept names, such as a breed in a list of breeds.
    is_concept = compute_ramp(concept_similarity.amax(1), *CONCEPT_MATCH_RANGE)
    is_other = indices != torch.arange(len(indices))[:, None]
    peers = compute_ramp(similarity, *PEER_SIMILARITY_RANGE) * (1 - is_concept)[indices] * is_other
    is_fine_grained = compute_ramp(peers.sum(1), *PEER_COUNT_RANGE)

    categories = (CATEGORY_SOFTMAX_SCALE * concept_similarity).softmax(1) @ load_concept_categories()
    # An ambiguous name takes its category from its peers: among breeds, "boxer" is an animal.
    peer_categories = (peers[..., None] * categories[indices]).sum(1) / (peers.sum(1, keepdim=True) + 1e-6)
    peer_weight = PEER_CATEGORY_WEIGHT * is_fine_grained * (1 - is_concept)
    categories = categories.lerp(peer_categories, peer_weight[:, None])

    is_narrower = _detect_narrower_names(concept_similarity, indices, is_concept, is_fine_grained)
    weights = _compare_categories(categories, indices) * (1 - is_narrower)
    return Competitors(indices, _apply_declared_relations(weights, indices, vocabulary) * is_other)


def compute_ramp(values: Tensor, low: float, high: float) -> Tensor:
    """Map `values` linearly from 0 at `low` to 1 at `high`, and clamp them to that range."""
    return ((values - low) / (high - low)).clamp(0, 1)


def _compare_categories(categories: Tensor, indices: Tensor) -> Tensor:
    """Return [C, K]: 0 where two classes are surely of different categories, and otherwise 1."""
    directions = unit(categories / load_concept_categories().mean(0).sqrt())  # discounts large categories
    agreement = compute_ramp((directions[:, None] * directions[indices]).sum(2), *CATEGORY_AGREEMENT_RANGE)
    confidence = compute_ramp(categories.amax(1), *CATEGORY_CONFIDENCE_RANGE)
    return 1 - (1 - agreement) * torch.maximum(confidence[:, None], confidence[indices])


def _detect_narrower_names(
    concept_similarity: Tensor, indices: Tensor, is_concept: Tensor, is_fine_grained: Tensor
) -> Tensor:
    """Return [C, K]: 1 where one class of a pair is a reference concept and the other is a kind of it.

    A class is a kind of a concept if its own nearest concept is that one, or one of its hyponyms.
    """
    match, nearest = concept_similarity.max(1)
    subtree_similarity = concept_similarity.clone()
    is_hypernym = torch.zeros(len(REFERENCE_CONCEPTS), dtype=torch.bool)
    for hypernym in HYPONYMS:
        subtree = _get_subtree_indices(hypernym)
        subtree_similarity[:, subtree[0]] = concept_similarity[:, subtree].amax(1)
        is_hypernym[subtree[0]] = True
    # Among species, "camellia" is nearest to "rose" only because no concept names it.
    can_be_broader = is_concept * (1 - is_fine_grained * ~is_hypernym[nearest])

    def detect(broader: Tensor, narrower: Tensor) -> Tensor:
        similarity = subtree_similarity[narrower, nearest[broader]]
        is_nearest = compute_ramp(similarity - match[narrower], *NARROWER_MARGIN_RANGE)
        return can_be_broader[broader] * is_nearest * compute_ramp(similarity, *NARROWER_SIMILARITY_RANGE)

    rows = torch.arange(len(indices))[:, None].expand_as(indices)
    return torch.maximum(detect(rows, indices), detect(indices, rows))


def _apply_declared_relations(weights: Tensor, indices: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Override the estimated `weights` [C, K] by what the class list itself says.

    The classes of a group compete. A class does not compete with an ancestor, or with a class whose name
    contains all of its words.
    """
    words = [_split_words(definition.phrase) for definition in vocabulary]
    ancestors = [set(vocabulary.get_ancestors(index)) for index in range(len(vocabulary))]
    group_by_class = {index: name for name, members in vocabulary.groups.items() for index in members}
    rows = weights.tolist()
    for index, (row, others) in enumerate(zip(rows, indices.tolist(), strict=True)):
        for column, other in enumerate(others):
            is_contained = words[index] <= words[other] or words[other] <= words[index]
            if index in group_by_class and group_by_class[index] == group_by_class.get(other):
                row[column] = 1
            elif is_contained or other in ancestors[index] or index in ancestors[other]:
                row[column] = 0
    return torch.tensor(rows, dtype=weights.dtype)


def _split_words(phrase: str) -> set[str]:
    """Return the words of `phrase`, ignoring letter case and a plural's final s."""
    return {word.removesuffix("s") for word in re.findall(r"\w+", phrase.casefold())}


@cache
def load_concept_categories() -> Tensor:
    """Return the one-hot category [W, categories] of each reference concept."""
    hypernyms_by_category = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    categories = torch.full([len(REFERENCE_CONCEPTS)], len(hypernyms_by_category))
    for category, hypernyms in reversed(list(enumerate(hypernyms_by_category.values()))):
        for hypernym in hypernyms:
            categories[_get_subtree_indices(hypernym)] = category
    return torch.nn.functional.one_hot(categories).float()


@cache
def _get_subtree_indices(hypernym: str) -> list[int]:
    """Return the index of the reference concept `hypernym`, followed by those of all concepts below it."""
    return [REFERENCE_CONCEPTS.index(concept) for concept in [hypernym, *get_hyponyms(hypernym)]]
