"""Scores evaluation images with the tagger and with each method, in one pass over their features."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from pipeline_lib.backbones.features import Features
from pipeline_lib.evaluation import TAGGER
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.store.cache import Cache
from pipeline_lib.tagger.tagger import Tagger


def compute_score_matrices(
    tagger: Tagger,
    scorers: Mapping[str, Scorer],
    batches: Iterable[Features],
    image_count: int,
    cache_directory: Path,
    cache_key: str,
) -> dict[str, np.ndarray]:
    """Score all images. Methods' scores are cached, so changing one method does not rescore the others.

    Args:
        tagger: The tagger. It reuses the scores of those `scorers` that it contains.
        scorers: The scorers by method name.
        batches: The features of the images, in order.
        image_count: The total number of images in `batches`.
        cache_directory: The directory of the cache.
        cache_key: A key that identifies the images and their encoder.

    Returns:
        The scores of each method, and the probabilities under `TAGGER`, as float32 [images, classes].
    """
    vocabulary = tagger.vocabulary
    signs = np.array(vocabulary.score_signs, np.float32)
    matrices = {name: np.empty((image_count, len(vocabulary)), np.float32) for name in [*scorers, TAGGER]}
    with ExitStack() as stack, tqdm(total=image_count, desc="scoring", disable=None) as progress_bar:
        caches = {
            name: stack.enter_context(Cache(cache_directory, f"scores-{scorer.identity}-{cache_key}"))
            for name, scorer in scorers.items()
        }
        rows = slice(0, 0)
        for batch in batches:
            rows = slice(rows.stop, rows.stop + len(batch))
            method_scores = {}
            for name, scorer in scorers.items():
                scores = _load_or_score(scorer, batch, caches[name], f"{rows.start}:{rows.stop}")
                matrices[name][rows] = scores[:, vocabulary.score_columns] * signs
                method_scores[name] = torch.tensor(scores)
            matrices[TAGGER][rows] = tagger.score(batch, method_scores)
            progress_bar.update(len(batch))
    return matrices


def _load_or_score(scorer: Scorer, batch: Features, cache: Cache, key: str) -> np.ndarray:
    data = cache.get(key)
    if data is None:
        data = scorer.compute_totals(batch).numpy().tobytes()
        cache.put([(key, data)])
    return np.frombuffer(data, np.float32).reshape(len(batch), -1)
