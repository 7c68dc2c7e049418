"""Step 4 of the default algorithm: a linear head, fitted to text by ridge regression and applied to images.

Input: the class means and hyponyms of step 3 (training/class_matching.py). The reference concepts and all
captions give the covariance, so each class is contrasted with all other text.
Output: each class's scores for an image and its regions, for step 5 (calibration/calibration_features.py).

One vector cannot represent a broad class, since a chair does not look like a bed. Such a class gets an
additional vector for each of its hyponyms, and takes the maximum of their scores.

Captions change the direction of a class's vector, but not its prompt margin: the score of the class's prompts
less that of the mean reference concept. The calibration is fitted on heads from class names alone, so it
would interpret a lower margin as weaker evidence.

Stored tensors: `head` [C + K, D] has the classes' vectors, then the hyponyms'. `owners` [K] has the class
index of each hyponym.
"""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from pipeline_lib.backbones.features import Features, unit
from pipeline_lib.captions.templates import build_template_captions
from pipeline_lib.methods.scorer import PROMPT_MARGIN_EXPONENT, Scores, Tensors
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings
from pipeline_lib.training.class_embeddings import ClassEmbeddings
from pipeline_lib.training.class_matching import SENTENCE_BATCH_SIZE, compute_class_means, find_hyponyms
from pipeline_lib.training.corpus import Corpus, encode_template_corpus

HYPONYM_SCALE = 0.85  # the maximum over many hyponyms is high by chance more often than one class's score
MAX_MARGIN_CORRECTION = 1.5  # as a factor in either direction; typical captions need 1.0 to 1.1


class Params(Settings):
    penalty: PositiveFloat  # as a multiple of the mean eigenvalue of the sentences' covariance
    local_weight: NonNegativeFloat
    top_regions: PositiveInt
    tile_weight: NonNegativeFloat = 0  # of the best tile's own score; at 0, tiles only add regions


class RidgeRegression(NamedTuple):
    """The statistics of a set of sentence embeddings that ridge regression needs."""

    mean: Tensor  # [D]
    covariance: Tensor  # [D, D] float64, not divided by the number of sentences

    @staticmethod
    def from_batches(batches: Iterable[Tensor]) -> RidgeRegression:
        """Accumulate the statistics in one pass over batches of embeddings [N, D]."""
        gram = torch.zeros((), dtype=torch.float64)
        for batch in batches:
            for vectors in batch.split(SENTENCE_BATCH_SIZE):
                # With a column of ones, the Gram matrix also holds the sums and the count.
                augmented = torch.cat([vectors.double(), torch.ones(len(vectors), 1)], 1)
                gram = gram + augmented.T @ augmented
        mean = gram[:-1, -1:] / gram[-1, -1]
        return RidgeRegression(mean[:, 0].float(), gram[:-1, :-1] - mean * gram[-1, :-1])

    def with_penalty(self, penalty: float) -> RidgeRegression:
        """Return the statistics with `penalty` times the mean eigenvalue added to the diagonal."""
        ridge = penalty * self.covariance.diag().mean() * torch.eye(len(self.mean))
        return RidgeRegression(self.mean, self.covariance + ridge)

    def solve_heads(self, class_means: Tensor) -> Tensor:
        """Return the unit weight vectors [N, D] of classes whose sentences have `class_means` [N, D]."""
        factor = torch.linalg.cholesky(self.covariance)
        return unit(torch.cholesky_solve((class_means - self.mean).T.double(), factor).T)


def fit_caption_head(corpus: Corpus, regression: RidgeRegression) -> Tensor:
    """Regress the captions' labels on their embeddings, without reference concepts or hyponyms: [C, D]."""
    sums = torch.zeros(corpus.class_count, corpus.shards.dim)
    counts = torch.zeros(corpus.class_count)
    for captions in corpus:
        sums += captions.sparse_labels.T.float() @ captions.pooled.float()
        counts += captions.sparse_labels.indices()[1].bincount(minlength=corpus.class_count)
    return regression.solve_heads(sums / counts[:, None])


def learn(data: TrainingData, params: Params) -> Tensors:
    reference, classes = data.reference_embeddings, data.class_embeddings
    regression, class_heads = _fit_class_heads(classes, data.corpus, params.penalty)

    hyponyms = find_hyponyms(reference, classes.sentences)
    hyponym_vectors = reference.vectors[hyponyms.concept_indices]
    hyponym_heads = regression.solve_heads(hyponym_vectors)
    # A specific word has a larger prompt margin than a broad one. Scale each hyponym down to its class.
    class_margins = ((classes.sentences - regression.mean) * class_heads).sum(1)[hyponyms.class_indices]
    hyponym_margins = ((hyponym_vectors - regression.mean) * hyponym_heads).sum(1)
    margin_ratios = (class_margins / hyponym_margins).clamp(0.25, 1)
    scales = HYPONYM_SCALE * hyponyms.confidence * margin_ratios**PROMPT_MARGIN_EXPONENT

    if len(data.corpus) > len(build_template_captions(data.vocabulary)):
        templates = encode_template_corpus(data.vocabulary, data.text, data.cache)
        _, template_heads = _fit_class_heads(classes, templates, params.penalty)
        class_heads = _match_prompt_margins(class_heads, template_heads, classes)
    return {
        "head": torch.cat([class_heads, hyponym_heads * scales[:, None]]),
        "owners": hyponyms.class_indices,
    }


def _fit_class_heads(
    classes: ClassEmbeddings, corpus: Corpus, penalty: float
) -> tuple[RidgeRegression, Tensor]:
    """Return the regression on the reference concepts and `corpus`, and the classes' unit vectors [C, D]."""
    caption_vectors = (classes.remove_language_direction(captions.pooled) for captions in corpus)
    regression = RidgeRegression.from_batches(chain([classes.reference.vectors], caption_vectors))
    regression = regression.with_penalty(penalty)
    return regression, regression.solve_heads(compute_class_means(classes, corpus))


def _match_prompt_margins(heads: Tensor, template_heads: Tensor, classes: ClassEmbeddings) -> Tensor:
    """Scale `heads` [C, D] so that each has the prompt margin of its row in `template_heads` [C, D]."""
    centred_prompts = classes.prompts - classes.reference.mean
    scales = (centred_prompts * template_heads).sum(1) / (centred_prompts * heads).sum(1)
    return heads * scales.clamp(1 / MAX_MARGIN_CORRECTION, MAX_MARGIN_CORRECTION)[:, None]


def score(tensors: Tensors, params: Params, features: Features) -> Scores:
    head, hyponym_classes = tensors["head"], tensors["owners"]
    regions = features.against(head)
    if params.tile_weight and features.views > 1:
        view_scores = score(tensors, params, features.flatten_views()).total
        total = combine_view_scores(view_scores, features.views, params.tile_weight)
    else:
        local = params.local_weight * compute_top_k_mean(regions, params.top_regions)
        total = reduce_hyponym_scores(features.pooled @ head.T + local, hyponym_classes)
    return Scores(total, reduce_hyponym_scores(regions, hyponym_classes))


def compute_top_k_mean(regions: Tensor, k: int) -> Tensor:
    """Reduce [B, R, C] to the mean [B, C] of each class's `k` best regions. The maximum alone is noisy."""
    return regions.topk(min(k, regions.shape[1]), dim=1).values.mean(1)


def reduce_hyponym_scores(scores: Tensor, class_indices: Tensor) -> Tensor:
    """Reduce [..., C + K] to [..., C]: the maximum of each class and its hyponyms in `class_indices` [K]."""
    hyponym_count = len(class_indices)
    if not hyponym_count:
        return scores
    classes, hyponyms = scores.split([scores.shape[-1] - hyponym_count, hyponym_count], -1)
    return classes.scatter_reduce(-1, class_indices.expand_as(hyponyms), hyponyms, "amax")


def combine_view_scores(scores: Tensor, view_count: int, tile_weight: float) -> Tensor:
    """Reduce [B * views, C] to [B, C]: a weighted mean of the whole image's score and its best tile's."""
    scores = scores.unflatten(0, (-1, view_count))
    if view_count == 1:
        return scores[:, 0]
    return (scores[:, 0] + tile_weight * scores[:, 1:].amax(1)) / (1 + tile_weight)
