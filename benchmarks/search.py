"""Search and the index: `python -m benchmarks.search PHOTOS CLASSES [--split NAME]`.

PHOTOS is a labelled image set, and each of its class names is a query. The baseline is the usual image
search: the cosine of the query's embedding and each image's global vector, with the same backbone.
"""

import os
import statistics
import tempfile
from collections import defaultdict
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import average_precision_score

from benchmarks.harness import Row, print_table, run_isolated, time_call
from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.models.image_towers import load_uint8_tower
from pipeline_lib.datasets.read import read_image_set
from pipeline_lib.device import get_dtype
from pipeline_lib.library import search as search_module
from pipeline_lib.library.index import Index
from pipeline_lib.photos.decoding import load_image
from pipeline_lib.photos.files import ImageFile
from pipeline_lib.store.cache import Cache, get_cache_directory
from pipeline_lib.tagger.builder import build_tagger
from pipeline_lib.tagger.instant import encoder_of
from pipeline_lib.training.corpus import embed_texts, get_text_encoder
from pipeline_lib.vocabulary.class_list import read_class_list
from pipeline_lib.vocabulary.vocabulary import Vocabulary
from stages.common import run_script

TIMED_QUERY_COUNT = 11
# Queries that everyday images are unlikely to match. No constant was tuned on them.
ABSENT_QUERIES = (
    *("walrus", "stonehenge", "hot lava", "armadillo", "medieval catapult", "jellyfish", "saturn", "sloth"),
    *("oil rig", "mri scan", "harpsichord", "chameleon", "iceberg", "scorpion", "totem pole", "tornado"),
    *("sewing machine", "gorilla", "zzxqv", "lorem ipsum"),
)


def compute_mean_ap(scores: np.ndarray, labels: np.ndarray) -> float:
    present = (labels == 1).any(0)
    return 100 * average_precision_score(labels[:, present] == 1, scores[:, present])


def measure_accuracy(index: Index, names: list[str], labels: np.ndarray) -> list[Row]:
    text = get_text_encoder(index.encoder.backbone)
    rows: list[Row] = []
    for template in ("{}", "a photo of a {}."):
        vectors = embed_texts(text, [*map(template.format, names)], get_cache_directory())
        scores = (index.pooled.float() @ vectors.T).numpy()
        rows.append({"search": f"global vectors, `{template}`", "mAP": compute_mean_ap(scores, labels)})

    ranks = np.zeros(labels.shape)
    has_true_match, match_count, exhaustive_match_count = [], 0, 0
    for column, name in enumerate(names):
        tagger, is_positive = search_module.build_query_tagger(name, index.encoder), labels[:, column] == 1
        exhaustive = search_module.search_class(index, tagger, len(index))
        ranks[exhaustive.rows, column] = -np.arange(len(index))
        result = search_module.search_class(index, tagger, 20)
        if is_positive.any():
            has_true_match.append(is_positive[result.rows[: result.matches]].any())
        match_count += result.matches
        exhaustive_match_count += exhaustive.matches
    summary = {
        "search": "wordsight",
        "mAP": compute_mean_ap(ranks, labels),
        "% of classes with a true match": 100 * float(np.mean(has_true_match)),
        "% of absent queries with no match": 100
        * float(np.mean([not search_module.search(index, text).matches for text in ABSENT_QUERIES])),
        "% of an exhaustive search's matches": 100 * match_count / exhaustive_match_count,
    }
    return [summary, *rows]


def measure_compression(index: Index, vocabulary: Vocabulary, labels: np.ndarray) -> list[Row]:
    """Compare low-rank and full-rank patch features. This encodes the images again, with torch."""
    encoder, cpu = index.encoder, torch.device("cpu")
    tagger = build_tagger(vocabulary, encoder)
    tower = load_uint8_tower(encoder.backbone, cpu, get_dtype(cpu))
    full_rank_by_name, logits, sizes = {"low rank": False, "full rank": True}, defaultdict(list), {}
    for paths in batched(index.paths, 8, strict=False):
        with torch.no_grad():
            pixels = np.stack([load_image(path).resize((encoder.side,) * 2) for path in paths])
            pooled, patches = tower(torch.from_numpy(pixels))
        for name, full_rank in full_rank_by_name.items():
            features = Features.from_views(pooled[:, None], patches[:, None], full_rank=full_rank)
            logits[name].append(tagger.logits(features))
            sizes[name] = len(features[:1].to_rows()[0]) / 1000
    return [
        {"patches": n, "KB": sizes[n], "mAP": compute_mean_ap(np.concatenate(logits[n]), labels)}
        for n in full_rank_by_name
    ]


def create_synthetic_files(count: int) -> list[ImageFile]:
    """Return S3 objects, which need not exist because their cache key is their URL."""
    return [ImageFile(url, url, "") for url in map("s3://synthetic/{}.jpg".format, range(count))]


def fill_cache(index: Index, cache_directory: Path, count: int) -> None:
    """Fill a cache with `count` rows that repeat the features of up to 1,000 real images."""
    rows = index.read_stored_rows(range(min(len(index), 1000)))
    with Cache(cache_directory, index.encoder.identity) as cache:
        for files in batched(create_synthetic_files(count), len(rows), strict=False):
            if not cache.put((f"{file.location} ", row) for file, row in zip(files, rows, strict=False)):
                raise cache.create_disk_full_error()


def measure_speed(cache_directory: str, count: str) -> Row:
    encoder = encoder_of()
    index, opening_seconds = time_call(
        lambda: Index(encoder, create_synthetic_files(int(count)), cache_directory=Path(cache_directory))
    )
    # Each text is new, so that the cache of text embeddings misses.
    queries = [f"red bus {os.urandom(2).hex()}" for _ in range(1 + TIMED_QUERY_COUNT)]
    first, *new_text_seconds = (
        time_call(lambda text=text: search_module.search(index, text))[1] for text in queries
    )
    known_text_seconds = [
        time_call(lambda text=text: search_module.search(index, text))[1] for text in queries
    ]
    image_seconds = [
        time_call(lambda row=row: search_module.search(index, row))[1] for row in range(TIMED_QUERY_COUNT)
    ]
    return {
        "images": len(index),
        "KB per image": sum(file.stat().st_size for file in Path(cache_directory).iterdir())
        / len(index)
        / 1000,
        "opening and first query, s": opening_seconds + first,
        "new text, s": statistics.median(new_text_seconds),
        "known text, s": statistics.median(known_text_seconds),
        "image, s": statistics.median(image_seconds),
    }


def main(photos: Path, classes: Path, split: str | None = None, synthetic: int = 100_000) -> None:
    vocabulary = read_class_list(classes)
    images = read_image_set(photos, split, vocabulary)
    index = Index(encoder_of(), images.paths)
    assert index.paths == list(map(str, images.paths)), "some images could not be read"
    print_table("accuracy", measure_accuracy(index, vocabulary.names, images.labels))
    print_table("compression", measure_compression(index, vocabulary, images.labels))
    if synthetic:
        with tempfile.TemporaryDirectory() as cache_directory:
            fill_cache(index, Path(cache_directory), synthetic)
            print_table("speed", [run_isolated(measure_speed, cache_directory, synthetic)])


if __name__ == "__main__":
    from benchmarks import search  # so that `run_isolated` finds `measure_speed` by the module's name

    run_script(search.main)
