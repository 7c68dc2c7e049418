"""Builds a tagger for reference concepts from their stored embeddings, without running the text encoder.

A class list's tagger encodes seven prompts per class, which would take many minutes for all concepts. Here
each concept's one stored embedding replaces its prompts. The rest of the algorithm is the same.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline_lib.backbones.features import pack_plain_row
from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.store.shards import MemoryShards
from pipeline_lib.tagger.builder import build_ridge_tagger
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.training.class_embeddings import ClassEmbeddings
from pipeline_lib.training.corpus import Corpus
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from pipeline_lib.vocabulary.reference_concepts import REFERENCE_CONCEPTS
from pipeline_lib.vocabulary.vocabulary import Vocabulary


def build_concept_tagger(vocabulary: Vocabulary, encoder: ImageEncoder) -> Tagger:
    """Return a tagger for `vocabulary`, whose class names must all be reference concepts."""
    reference = ReferenceEmbeddings.load(encoder.backbone)
    vectors = reference.vectors[[REFERENCE_CONCEPTS.index(name) for name in vocabulary.names]]
    no_tokens = torch.zeros(0, encoder.dim, dtype=torch.int8)
    records = (
        {"labels": [index, *vocabulary.get_ancestors(index)], "vectors": pack_plain_row(vector, no_tokens)}
        for index, vector in enumerate(vectors)
    )
    corpus = Corpus(MemoryShards(records, encoder.dim), len(vocabulary))
    data = TrainingData(encoder.backbone, vocabulary, corpus, seed=0, cache=get_cache_directory())

    # `ClassEmbeddings` embeds one prompt per class at a time, in the order of the vocabulary.
    def embed_prompts(prompts: Sequence[str]) -> Tensor:
        assert len(prompts) == len(vectors)
        return vectors

    data.class_embeddings = ClassEmbeddings(vocabulary, reference, embed_prompts)
    return build_ridge_tagger(vocabulary, encoder, data)
