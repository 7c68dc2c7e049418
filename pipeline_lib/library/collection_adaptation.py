"""Adapts the tagger of a class list to the images that `tag` or `review` is given.

An adaptation is stored with its collection, and reused for any part of that collection until the collection
has grown substantially. So an image's tags do not depend on which other images a run includes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline_lib.library.collection_store import Collection, CollectionStore
from pipeline_lib.library.encoding import FileEncoder
from pipeline_lib.library.image_sample import ImageSample, ImageSampler
from pipeline_lib.tagger.tagger import Tagger

MIN_ADAPTATION_IMAGES = 100
MIN_SHARED_FRACTION = 0.1  # of a run's images; unrelated collections can have a few files in common
MAX_GROWTH = 0.5  # new images, as a fraction of those from which the sample was drawn
HEAD_TOLERANCE = 2e-3  # per component of a unit vector


class Adaptation(NamedTuple):
    """An adapted tagger, and the size of its sample."""

    tagger: Tagger
    sample_size: int
    is_reused: bool

    def format_notice(self) -> str:
        origin = "as in an earlier run" if self.is_reused else "without labels"
        return (
            f"adapted to {self.sample_size:,} images of this collection, {origin}; --no-adapt turns this off"
        )


def adapt_to_collection(tagger: Tagger, sampler: ImageSampler, store: CollectionStore) -> Adaptation | None:
    """Reuse the stored adaptation of a collection, or fit and store a new one.

    Args:
        tagger: The tagger of a class list.
        sampler: The images of this run.
        store: The collections of the class list.

    Returns:
        None if the images belong to no stored collection, and too few of them are readable.
    """
    hashes = sampler.hashes
    collection = find_collection(store, hashes)
    if collection and not _has_outgrown(hashes, collection):
        new_hashes = np.setdiff1d(hashes, collection.hashes)
        if adaptation := restore_adaptation(tagger, collection, store, sampler.file_encoder):
            if len(new_hashes):
                store.save(replace(collection, added_hashes=np.union1d(collection.added_hashes, new_hashes)))
            return adaptation
    if len(hashes) < MIN_ADAPTATION_IMAGES:
        return None
    sample = sampler.encode_sample()
    if len(sample.keys) < MIN_ADAPTATION_IMAGES:
        return None
    adapted = tagger.adapt_to_features(sample.iterate_features(tagger.encoder.dim))
    store.save(Collection(hashes, np.zeros(0, np.int64), sample.keys), adapted)
    return Adaptation(adapted, len(sample.keys), is_reused=False)


def find_collection(store: CollectionStore, hashes: np.ndarray) -> Collection | None:
    """Return the collection to which the images with these distinct content `hashes` belong, if any."""
    best_collection, best_count = None, 0
    for collection in store.list_collections():
        shared_count = int(np.isin(hashes, collection.hashes).sum())
        if shared_count > best_count:
            best_collection, best_count = collection, shared_count
    has_enough_new_images = len(hashes) - best_count >= MIN_ADAPTATION_IMAGES
    if has_enough_new_images and best_count < MIN_SHARED_FRACTION * len(hashes):
        return None
    return best_collection


def restore_adaptation(
    tagger: Tagger, collection: Collection, store: CollectionStore, file_encoder: FileEncoder
) -> Adaptation | None:
    """Return `tagger` with the stored adaptation of `collection`.

    If the class list or the backbone has changed, this fits the same sample again. It returns None if the
    cache of `file_encoder` then lacks any of the sample's features.
    """
    stored_tagger = store.load_tagger(collection)
    adapted = copy_adaptation(stored_tagger, tagger) if stored_tagger else None
    if adapted is None:
        sample = ImageSample(collection.sample_keys, file_encoder.read_cached_rows(collection.sample_keys))
        if not all(sample.rows):
            return None
        adapted = tagger.adapt_to_features(sample.iterate_features(tagger.encoder.dim))
        store.save(collection, adapted)
    return Adaptation(adapted, len(collection.sample_keys), is_reused=True)


def copy_adaptation(source: Tagger, target: Tagger) -> Tagger | None:
    """Return `target` with the adapted model of `source`, or None unless both come from the same list."""
    built_count = len(target.classes) - (len(target.added.classes) if target.added else 0)
    if source.vocabulary.definitions[:built_count] != target.vocabulary.definitions[:built_count]:
        return None
    if source.encoder.identity != target.encoder.identity or not _have_equal_heads(source, target):
        return None
    return replace(
        target, scorers=source.scorers, calibration=source.calibration, adaptation=source.adaptation
    )


def _have_equal_heads(first: Tagger, second: Tagger) -> bool:
    """Ignore rounding, since a sentence's embedding depends on the batch in which it was encoded."""
    first_tensors, second_tensors = (
        [tensor for scorer in tagger.scorers for _, tensor in sorted(scorer.tensors.items())]
        for tagger in (first, second)
    )
    if [tensor.shape for tensor in first_tensors] != [tensor.shape for tensor in second_tensors]:
        return False
    pairs = zip(first_tensors, second_tensors, strict=True)
    return all(left.float().allclose(right.float(), atol=HEAD_TOLERANCE) for left, right in pairs)


def _has_outgrown(hashes: np.ndarray, collection: Collection) -> bool:
    new_count = len(np.setdiff1d(hashes, collection.initial_hashes))
    return new_count >= max(MIN_ADAPTATION_IMAGES, MAX_GROWTH * len(collection.initial_hashes))
