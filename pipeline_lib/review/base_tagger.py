"""Selects the adaptation that a review of a class list starts from.

A probe corrects the logits of the tagger that it was fitted on. So a review that continues an earlier one
keeps that review's adaptation, or its lack of one, whichever images it is given.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from pipeline_lib.library.collection_adaptation import (
    adapt_to_collection,
    copy_adaptation,
    find_collection,
    restore_adaptation,
)
from pipeline_lib.library.collection_store import CollectionStore
from pipeline_lib.library.encoding import FileEncoder
from pipeline_lib.library.image_sample import ImageSampler
from pipeline_lib.library.index import Index
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.tagger.stored_answers import read_stored_answers
from pipeline_lib.tagger.tagger import Tagger


def select_base_tagger(
    tagger: Tagger,
    class_list: Path,
    previous: Tagger | None,
    image_paths: Sequence[Path],
    progress: Callable[[int, int], object],
    *,
    adapt: bool,
    is_representative: bool = True,
) -> tuple[Tagger, str]:
    """Return the tagger to fine-tune, and a notice about its adaptation, which may be empty.

    Args:
        tagger: The tagger of `class_list`.
        class_list: A class list file, or the name of a built-in list.
        previous: The result of an earlier review of `tagger`.
        image_paths: The images of this review.
        progress: Called with the number of images encoded so far, and the total.
        adapt: Whether to adapt to `image_paths`, unless `previous` determines the adaptation.
        is_representative: Whether `image_paths` are a fair sample of their collection. If they are not, as in
            a question list, a stored adaptation is reused but no new one is fitted.
    """
    store = CollectionStore(class_list)
    with closing(FileEncoder(tagger.encoder, get_cache_directory())) as file_encoder:
        if previous and previous.probe:
            if previous.adaptation is None:
                return tagger, ""
            if adapted := _restore_previous_adaptation(tagger, previous, store, file_encoder):
                return (
                    adapted,
                    f"adapted to the same images as {previous.source}, which this review continues",
                )
        if not adapt:
            return tagger, ""
        index = Index(tagger.encoder, image_paths, progress)  # a review needs the features of every image
        sampler = ImageSampler(file_encoder, index.files)
        if is_representative:
            adaptation = adapt_to_collection(tagger, sampler, store)
        else:
            collection = find_collection(store, sampler.hashes)
            adaptation = restore_adaptation(tagger, collection, store, file_encoder) if collection else None
    return (adaptation.tagger, adaptation.format_notice()) if adaptation else (tagger, "")


def _restore_previous_adaptation(
    tagger: Tagger, previous: Tagger, store: CollectionStore, file_encoder: FileEncoder
) -> Tagger | None:
    """Copy the adaptation of `previous`, or fit an edited list to the collection of its answered images."""
    if adapted := copy_adaptation(previous, tagger):
        return adapted
    hashes = np.unique([answer.fingerprint.file_digest for answer in read_stored_answers(previous)])
    collection = find_collection(store, hashes)
    adaptation = restore_adaptation(tagger, collection, store, file_encoder) if collection else None
    return adaptation.tagger if adaptation else None
