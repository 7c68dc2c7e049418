"""Scores how probably each label is wrong, from out-of-fold probabilities and from the other labels.

A logistic regression predicts each label from its probability, the labels of similar images, and the number
of the image's other labels. It learns, for example, that every image has one label. Changing a label
multiplies the likelihood of the image's labels by the odds against that label, so Bayes' rule can compare
three errors: a missing label, a false label, and a label that was swapped for another class.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pipeline_lib.tagger.fine_tuning import fit_logistic_regression
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN
from pipeline_lib.vocabulary.vocabulary import Vocabulary

# The prior odds of each error, per positive label.
MISSING_ODDS = 0.05
FALSE_ODDS = 0.05
SWAP_ODDS = 0.005
# A model that confuses two classes is wrong about both, so their logits are not independent evidence.
SWAP_LOGIT_SCALE = 0.6
WEIGHT_STD = 3.0  # of the prior on the regression's weights
PROBABILITY_EPSILON = 1e-5

MAX_NEIGHBOUR_COUNT = 2048  # a larger set is sampled, which keeps the time linear
NEIGHBOUR_SIMILARITY_SCALE = 10  # of the cosines, in the softmax over the neighbours
NEIGHBOUR_SMOOTHING = 0.1  # the weight of the image's own probability in the neighbours' vote
BATCH_SIZE = 1024


def compute_error_scores(
    vocabulary: Vocabulary, embeddings: Tensor, probabilities: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return a score [N, C] from 0 to 1 that each label is wrong. An unknown label has the score 0.

    Args:
        vocabulary: The classes.
        embeddings: [N, D], the images' global vectors.
        probabilities: [N, C], from a model that was not trained on the labels of the same row.
        labels: [N, C] of POSITIVE, NEGATIVE or UNKNOWN.
    """
    is_known, is_positive = torch.from_numpy(labels != UNKNOWN), torch.from_numpy(labels == POSITIVE)
    model = _ContextModel(
        vocabulary, embeddings, torch.from_numpy(probabilities).float(), is_positive, is_known
    )

    # The explanations of one image compete: of two labels where one is usual, only one is false.
    flip_odds = _compute_flip_odds(model.compute_logits(is_positive), is_positive, is_known)
    swap_odds = _compute_swap_odds(model.image_logits, is_positive, is_known)
    total_odds = 1 + (flip_odds + swap_odds / 2).sum(1, keepdim=True)  # a swap involves two labels
    scores = (flip_odds + swap_odds) / total_odds

    # An image can have several errors, so score its other labels again with the most probable one flipped.
    top_odds, top_indices = flip_odds.max(1, keepdim=True)
    is_top = torch.arange(len(vocabulary)) == top_indices
    remaining_odds = _compute_flip_odds(model.compute_logits(is_positive ^ is_top), is_positive, is_known)
    remaining_scores = top_odds / total_odds * remaining_odds / (1 + remaining_odds)
    return (scores + remaining_scores.masked_fill(is_top, 0)).float().numpy()


class _ContextModel:
    """Predicts a label from its probability and from other labels. All classes share its weights.

    The constructor fits it to the known labels. Every tensor but `embeddings` is [N, C].

    Attributes:
        image_logits: The log odds of `probabilities`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        embeddings: Tensor,
        probabilities: Tensor,
        is_positive: Tensor,
        is_known: Tensor,
    ) -> None:
        self.image_logits = probabilities.logit(PROBABILITY_EPSILON)
        self._probabilities, self._is_known = probabilities, is_known
        self._is_context = _find_context_classes(vocabulary)
        votes = _average_neighbour_labels(embeddings, self._fill_labels(is_positive))
        self._neighbour_logits = votes.lerp(probabilities, NEIGHBOUR_SMOOTHING).logit(PROBABILITY_EPSILON)
        design_matrix = WEIGHT_STD * self._build_inputs(is_positive)[is_known]
        offsets, targets = self.image_logits[is_known], is_positive[is_known].float()
        coefficients = fit_logistic_regression(design_matrix.numpy(), offsets.numpy(), targets.numpy())
        self._weights = WEIGHT_STD * torch.from_numpy(coefficients)

    def compute_logits(self, is_positive: Tensor) -> Tensor:
        """Return the log odds of each class, given the labels `is_positive` of the other classes."""
        return self.image_logits + self._build_inputs(is_positive) @ self._weights

    def _fill_labels(self, is_positive: Tensor) -> Tensor:
        """Return the labels as numbers, with its probability in place of each unknown one."""
        return torch.where(self._is_known, is_positive.float(), self._probabilities)

    def _build_inputs(self, is_positive: Tensor) -> Tensor:
        """Return the regression's inputs [N, C, 6]."""
        label_count = self._fill_labels(is_positive) @ self._is_context
        expected_count = self._probabilities @ self._is_context
        has_no_label = (1 - label_count).clamp_min(0)
        constant = torch.ones_like(label_count)
        return torch.stack(
            [self.image_logits, self._neighbour_logits, label_count, expected_count, has_no_label, constant],
            -1,
        )


def _average_neighbour_labels(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return the mean [N, C] of the other images' `labels`, weighted by a softmax of their similarity."""
    if len(labels) < 2:
        return torch.zeros_like(labels)
    vectors = embeddings.float()
    vectors = normalize(vectors - vectors.mean(0))
    generator = torch.Generator().manual_seed(0)
    neighbour_rows = torch.randperm(len(labels), generator=generator)[:MAX_NEIGHBOUR_COUNT]
    neighbour_vectors, neighbour_labels = vectors[neighbour_rows], labels[neighbour_rows]
    means = []
    for rows in torch.arange(len(labels)).split(BATCH_SIZE):
        similarities = vectors[rows] @ neighbour_vectors.T
        similarities[rows[:, None] == neighbour_rows] = -torch.inf
        means.append((NEIGHBOUR_SIMILARITY_SCALE * similarities).softmax(1) @ neighbour_labels)
    return torch.cat(means)


def _find_context_classes(vocabulary: Vocabulary) -> Tensor:
    """Return [C, C]: 1 where the label of one class may predict another, and otherwise 0.

    An error propagates to the ancestors and the negation of its class, whose labels would then confirm it.
    """
    is_context = 1 - torch.eye(len(vocabulary))
    for index in range(len(vocabulary)):
        related = list(vocabulary.get_ancestors(index))
        opposite = vocabulary.get_opposite(index)
        if opposite is not None:
            related.append(opposite)
        is_context[index, related] = is_context[related, index] = 0
    return is_context


def _compute_flip_odds(logits: Tensor, is_positive: Tensor, is_known: Tensor) -> Tensor:
    """Return the odds [N, C] that a label is missing or false, against its being right."""
    negative_count = (is_known & ~is_positive).sum().clamp_min(1)
    false_odds = FALSE_ODDS * is_positive.sum() / negative_count  # per negative label
    odds = logits.double().exp()
    return torch.where(is_positive, false_odds / odds, MISSING_ODDS * odds) * is_known


def _compute_swap_odds(logits: Tensor, is_positive: Tensor, is_known: Tensor) -> Tensor:
    """Return the odds [N, C] that a label is part of a swap with any other class of its image."""
    odds = (SWAP_LOGIT_SCALE * logits).double().exp()
    gains, losses = odds * (is_known & ~is_positive), is_positive / odds
    pair_odds = gains * losses.sum(1, keepdim=True) + losses * gains.sum(1, keepdim=True)
    return SWAP_ODDS / max(1, logits.shape[1] - 1) * pair_odds
