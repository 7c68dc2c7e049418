"""Step 3 of the default algorithm: match captions and reference concepts to the classes.

Input: the class embeddings of step 2 (class_embeddings.py), and the caption corpus.
Output: each class's mean embedding, and the hyponyms of each broad class, for step 4 (methods/ridge.py).

Matching uses the text encoder and no word list, so "bike" matches "bicycle". Every similarity here is a
cosine of whitened embeddings.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline_lib.training.class_embeddings import ClassEmbeddings
from pipeline_lib.training.corpus import Corpus
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from pipeline_lib.vocabulary.reference_concepts import HYPONYMS, REFERENCE_CONCEPTS, get_hyponyms

SENTENCE_BATCH_SIZE = 1024

# The weight of a sentence that lacks a class's label rises from 0 to 1 between these similarities.
MIN_MATCH_SIMILARITY = 0.3
FULL_MATCH_SIMILARITY = 0.5
# Below this, a labelled caption has a partial weight: it contains the word but has another topic.
ON_TOPIC_SIMILARITY = 0.2
SIBLING_SIMILARITY = 0.35
MAX_CLASSES_PER_SENTENCE = 8
# Together, a class's sentences weigh up to 8 times as much as its prompt, and half of that at 60 sentences.
MAX_SENTENCE_WEIGHT = 8
HALF_WEIGHT_SENTENCE_COUNT = 60

MIN_HYPERNYM_SIMILARITY = 0.6
FULL_CONFIDENCE_SIMILARITY = 0.75
SIMILARITY_TOLERANCE = 0.05
MAX_HYPONYMS_PER_CLASS = 24


class Hyponyms(NamedTuple):
    """K reference concepts that are each a kind of a class, as "chair" is of "furniture"."""

    class_indices: Tensor  # [K]
    concept_indices: Tensor  # [K]
    confidence: Tensor  # [K], up to 1: how well the class matches the concept's hypernym


def compute_class_means(embeddings: ClassEmbeddings, corpus: Corpus) -> Tensor:
    """Return the weighted mean [C, D] of each class's prompt, captions and matching reference concepts."""
    reference = embeddings.reference
    classes = reference.whiten(embeddings.sentences)
    sums, counts = torch.zeros_like(classes), torch.zeros(len(classes))
    for vectors, label_rows, label_columns in _iter_sentence_batches(embeddings, corpus):
        similarity = reference.whiten(vectors) @ classes.T
        weights = _compute_sentence_weights(similarity, classes, label_rows, label_columns)
        for class_index in embeddings.senses:
            weights[:, class_index] *= embeddings.has_intended_sense(class_index, vectors)
        rows, columns = weights.nonzero().T
        sums.index_add_(0, columns, weights[rows, columns, None] * vectors[rows])
        counts.index_add_(0, columns, weights[rows, columns])
    sentence_weight = MAX_SENTENCE_WEIGHT / (counts[:, None] + HALF_WEIGHT_SENTENCE_COUNT)
    return (embeddings.prompts + sentence_weight * sums) / (1 + sentence_weight * counts[:, None])


def _iter_sentence_batches(
    embeddings: ClassEmbeddings, corpus: Corpus
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the reference concepts, then the captions: vectors [B, D], and their labels' rows and columns."""
    no_labels = torch.zeros(0, dtype=torch.long)
    for vectors in embeddings.reference.vectors.split(SENTENCE_BATCH_SIZE):
        yield vectors, no_labels, no_labels
    for captions in corpus:
        vectors = embeddings.remove_language_direction(captions.pooled)
        rows, columns = captions.sparse_labels.indices()
        for start in range(0, len(vectors), SENTENCE_BATCH_SIZE):
            stop = start + SENTENCE_BATCH_SIZE
            in_batch = (start <= rows) & (rows < stop)
            yield vectors[start:stop].float(), rows[in_batch] - start, columns[in_batch]


def _compute_sentence_weights(
    similarity: Tensor, classes: Tensor, label_rows: Tensor, label_columns: Tensor
) -> Tensor:
    """Return each sentence's weight [B, C] for each class, from its `similarity` [B, C] and its labels."""
    top_similarity, top_classes = similarity.topk(min(MAX_CLASSES_PER_SENTENCE, len(classes)))
    # A sentence about one class is no example of that class's siblings, however similar they are.
    similarity_to_first = (classes[top_classes] @ classes[top_classes[:, 0], :, None])[..., 0]
    is_eligible = similarity_to_first < SIBLING_SIMILARITY
    is_eligible[:, 0] = True
    match = (top_similarity - MIN_MATCH_SIMILARITY) / (FULL_MATCH_SIMILARITY - MIN_MATCH_SIMILARITY)
    weights = torch.zeros_like(similarity).scatter_(1, top_classes, is_eligible * match.clamp(0, 1))
    labelled_similarity = similarity[label_rows, label_columns]
    weights[label_rows, label_columns] = (labelled_similarity / ON_TOPIC_SIMILARITY).clamp(0, 1)
    return weights


def find_hyponyms(reference: ReferenceEmbeddings, sentences: Tensor) -> Hyponyms:
    """Find the hyponyms of the broad classes among the classes with embeddings `sentences` [C, D].

    A class is broad if its nearest reference concept is a hypernym. It takes those of the hypernym's
    hyponyms that are as similar to the class as to the hypernym, so "livestock" gets those of "farm animal".
    """
    index_by_concept = {concept: index for index, concept in enumerate(REFERENCE_CONCEPTS)}
    hypernyms = torch.tensor([index_by_concept[hypernym] for hypernym in HYPONYMS])
    similarity = reference.whiten(sentences) @ reference.whitened.T
    match, nearest = similarity[:, hypernyms].max(1)
    is_broad = (match >= MIN_HYPERNYM_SIMILARITY) & (match >= similarity.amax(1) - SIMILARITY_TOLERANCE)
    pairs = []
    for class_index in is_broad.nonzero()[:, 0].tolist():
        hypernym = int(hypernyms[nearest[class_index]])
        names = get_hyponyms(REFERENCE_CONCEPTS[hypernym])
        candidates = torch.tensor([index_by_concept[name] for name in names])
        to_class = similarity[class_index, candidates]
        to_hypernym = reference.whitened[candidates] @ reference.whitened[hypernym]
        is_match = to_class >= to_hypernym - SIMILARITY_TOLERANCE
        ranked = candidates[is_match][to_class[is_match].argsort(descending=True)]
        pairs += [(class_index, hyponym) for hyponym in ranked[:MAX_HYPONYMS_PER_CLASS].tolist()]
    class_indices, concept_indices = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
    confidence = (match[class_indices] / FULL_CONFIDENCE_SIMILARITY).clamp_max(1)
    return Hyponyms(class_indices, concept_indices, confidence)
