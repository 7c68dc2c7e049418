"""Suggests classes for a collection: scores the candidates on a sample, ranks them, and estimates counts."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import torch

from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.calibration.mlp import MlpCalibrator
from pipeline_lib.calibration.thresholds import DEFAULT_THRESHOLD
from pipeline_lib.errors import InputError
from pipeline_lib.library.collection_adaptation import MIN_ADAPTATION_IMAGES
from pipeline_lib.library.encoding import FileEncoder
from pipeline_lib.library.image_sample import ImageSample, ImageSampler, ProgressTracker
from pipeline_lib.library.index import collect_files
from pipeline_lib.photos.files import ImageFile
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.suggestion import DEFAULT_TOP
from pipeline_lib.suggestion.candidates import CANDIDATES, assign_parents
from pipeline_lib.suggestion.class_file import Suggestion, Suggestions
from pipeline_lib.suggestion.concept_tagger import build_concept_tagger
from pipeline_lib.suggestion.ranking import SYNONYM_SIMILARITY, ScoredClasses, rank_candidates
from pipeline_lib.tagger.builder import build_tagger
from pipeline_lib.tagger.instant import encoder_of
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from pipeline_lib.vocabulary.class_list import load_vocabulary
from pipeline_lib.vocabulary.reference_concepts import REFERENCE_CONCEPTS
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

MAX_RANKING_IMAGES = 1000  # scoring all candidates takes most of the time


def suggest(
    photos: str | Path | Iterable[str | Path | ImageFile],
    classes: Iterable[str] | str | os.PathLike | None = None,
    *,
    top: int = DEFAULT_TOP,
    language: str | None = None,
    backbone: str | Path | None = None,
    track_progress: ProgressTracker = lambda entries, _: entries,
) -> Suggestions:
    """Suggest a class list for a collection of images, or the classes that a list leaves out.

    It encodes a sample of at most 2,000 images, the one that `wordsight tag` adapts to, and caches them.

    Args:
        photos: A file, directory, glob pattern or s3:// URL, or several of those.
        classes: The classes not to suggest again: names, or the path of a class list.
        top: The maximum number of suggestions, not counting the parents that only group them.
        language: The language code of `classes`, such as "de". Suggestions are always in English.
        backbone: An open_clip name or a model directory that replaces the default backbone.
        track_progress: Takes the files of a step and its description, and yields them, as `tqdm` does.

    Raises:
        InputError: If `top` is less than 1, the class list is invalid, or no image is readable.

    Example:
        >>> suggestions = suggest("photos/")
        >>> suggestions.classes[0]
        Suggestion(name='dog', count=212, parent='animal')
        >>> suggestions.save("classes.yaml")
    """
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    vocabulary = _read_vocabulary(classes, language)
    files = collect_files(photos)
    if not files:
        raise InputError(f"no images in {photos}")
    encoder = encoder_of(backbone=backbone)
    listed_tagger = build_tagger(vocabulary, encoder) if vocabulary else None
    with closing(FileEncoder(encoder, get_cache_directory())) as file_encoder:
        sampler = ImageSampler(file_encoder, files, track_progress)
        sample = sampler.encode_sample()
    if not sample.keys:
        raise InputError(f"no image is readable: {sampler.errors[0]}")

    reference = ReferenceEmbeddings.load(encoder.backbone)
    listed = score_classes(listed_tagger, sample) if listed_tagger else None
    listed_concepts = _find_listed_concepts(vocabulary, listed, reference) if vocabulary and listed else set()
    candidate_tagger = build_concept_tagger(Vocabulary.from_names(CANDIDATES), encoder)
    candidates = score_classes(candidate_tagger, sample)
    names = rank_candidates(candidates, listed, listed_concepts, reference, top)

    image_count = len(files) - len(sampler.errors)
    entries = _estimate_counts(assign_parents(names, listed_concepts), encoder, sample, image_count)
    return Suggestions(
        classes=[entry for entry in entries if entry.name in names],
        parents=[entry for entry in entries if entry.name not in names],
        image_count=image_count,
        sample_size=len(sample.keys),
        failures=sampler.errors,
    )


def score_classes(tagger: Tagger, sample: ImageSample) -> ScoredClasses:
    """Score the first `MAX_RANKING_IMAGES` of `sample` with a tagger that was built from names."""
    assert isinstance(tagger.calibration, MlpCalibrator)
    subsample = ImageSample(sample.keys[:MAX_RANKING_IMAGES], sample.rows[:MAX_RANKING_IMAGES])
    logits = torch.cat([tagger.logits(batch) for batch in subsample.iterate_features(tagger.encoder.dim)])
    return ScoredClasses(tagger.classes, tagger.calibration.class_statistics.whitened, logits)


def _read_vocabulary(
    classes: Iterable[str] | str | os.PathLike | None, language: str | None
) -> Vocabulary | None:
    """Return the positive classes of `classes`, since a list with "no people" does not leave out people."""
    if classes is None:
        if language:
            raise InputError(f"language '{language}' needs a class list: suggestions are always in English")
        return None
    return load_vocabulary(classes, language).positive


def _find_listed_concepts(
    vocabulary: Vocabulary, listed: ScoredClasses, reference: ReferenceEmbeddings
) -> set[str]:
    """Return the reference concepts that match a class by its name, a synonym or its text embedding."""
    similarity = (reference.whitened @ listed.whitened.T).amax(1)
    return {
        concept
        for concept, concept_similarity in zip(REFERENCE_CONCEPTS, similarity.tolist(), strict=True)
        if concept_similarity >= SYNONYM_SIMILARITY or vocabulary.find_label(concept) is not None
    }


def _estimate_counts(
    parents: dict[str, str | None], encoder: ImageEncoder, sample: ImageSample, image_count: int
) -> list[Suggestion]:
    """Tag `sample` with the keys of `parents` as `wordsight tag` would, and scale up to `image_count`.

    A class without a tag is dropped. No child loses its parent, because it implies the parent's tag.
    """
    if not parents:
        return []
    vocabulary = Vocabulary(ClassDefinition(name, name, parent=parent) for name, parent in parents.items())
    tagger = build_concept_tagger(vocabulary, encoder)
    if len(sample.keys) >= MIN_ADAPTATION_IMAGES:
        tagger = tagger.adapt_to_features(sample.iterate_features(encoder.dim))
    fractions = (tagger.score_batches(sample.iterate_features(encoder.dim)) >= DEFAULT_THRESHOLD).mean(0)
    return [
        Suggestion(name, round(fraction * image_count), parent)
        for (name, parent), fraction in zip(parents.items(), fractions.tolist(), strict=True)
        if fraction
    ]
