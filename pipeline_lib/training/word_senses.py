"""Restricts generated captions to the intended sense of each ambiguous class name.

The language model sees a class name without the other classes. For the list `mouse, keyboard, laptop`, it
therefore also writes captions about the animal.
"""

import polars as pl

from pipeline_lib.captions.corpus import CORPUS_SCHEMA
from pipeline_lib.captions.templates import get_language
from pipeline_lib.training.class_embeddings import ClassEmbeddings, EmbedFunction
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from pipeline_lib.vocabulary.reference_concepts import REFERENCE_CONCEPTS
from pipeline_lib.vocabulary.vocabulary import Vocabulary


def filter_captions_by_sense(
    captions: pl.DataFrame, vocabulary: Vocabulary, reference: ReferenceEmbeddings, embed: EmbedFunction
) -> pl.DataFrame:
    """Remove an ambiguous class's label from the captions that do not clearly use its intended sense.

    Those captions become negatives of the class. The user's own captions keep their labels. Because no
    positive may remain, templates that name the sense explicitly are added.

    Args:
        captions: The corpus, with the columns of `CORPUS_SCHEMA`.
        vocabulary: The classes.
        reference: The backbone's reference embeddings.
        embed: A function from sentences to unit vectors [N, D].
    """
    embeddings = ClassEmbeddings(vocabulary, reference, embed)
    templates = get_language(vocabulary.language).templates
    for class_index, senses in embeddings.senses.items():
        is_candidate = (pl.col("source") != "user") & pl.col("labels").list.contains(class_index)
        texts = captions.filter(is_candidate)["text"].to_list()
        is_intended = embeddings.has_intended_sense(class_index, embed(texts)).numpy()
        unclear_texts = pl.Series(texts).filter(~is_intended)
        is_unclear = is_candidate & pl.col("text").is_in(unclear_texts.implode())
        other_labels = pl.col("labels").list.eval(pl.element().filter(pl.element() != class_index))
        captions = captions.with_columns(labels=pl.when(is_unclear).then(other_labels).otherwise("labels"))

        concept = REFERENCE_CONCEPTS[senses.intended]
        labels = sorted([class_index, *vocabulary.get_ancestors(class_index)])
        rows = [(template.format(concept), labels, "template") for template in templates]
        captions = pl.concat([captions, pl.DataFrame(rows, CORPUS_SCHEMA, orient="row")])
    return captions
