"""The feature cache encodes and hashes each image once, and never returns stale features."""

import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from pipeline_lib.backbones.features import Features
from pipeline_lib.calibration.linear import LinearCalibrator
from pipeline_lib.library import encoding
from pipeline_lib.library.index import Index
from pipeline_lib.library.predictor import Predictor
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.photos.files import find_files
from pipeline_lib.store import digests, eviction
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.store.records import write_frame, write_json
from pipeline_lib.store.shards import Shards
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.training.image_shards import iter_feature_batches
from stages import encode_images, score

IMAGE_COUNT = 6


def save_image(path, seed):
    """Save a random image. All BMP files of these dimensions have the same size."""
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(pixels).resize((64, 48)).save(path)


@pytest.fixture(scope="module")
def tagger(tiny_tagger):
    loaded = Tagger.load(tiny_tagger)
    loaded.probabilities(np.zeros((8, 8, 3), np.uint8))  # loads the encoder from the shared test cache
    return loaded


@pytest.fixture(autouse=True)
def image_directory(tagger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    towers = get_cache_directory() / "towers"
    monkeypatch.setenv("WORDSIGHT_CACHE", "cache")
    (get_cache_directory() / "towers").symlink_to(towers)
    Path("photos").mkdir()
    for seed in range(IMAGE_COUNT):
        save_image(f"photos/{seed}.bmp", seed)


def count_encoded_images(tagger, location, **options):
    """Predict, compare with the Python API, and return the number of images that were encoded."""
    with Predictor(tagger, **options) as predictor:
        predictions = list(predictor.predict_files(find_files([location])))
    expected = tagger.probabilities([prediction.path for prediction in predictions])
    np.testing.assert_allclose([prediction.probabilities for prediction in predictions], expected, atol=1e-5)
    return predictor.encoded_count


def test_taggers_index_and_pipeline_share_cached_features(tagger):
    assert count_encoded_images(tagger, "photos") == IMAGE_COUNT
    tensors = tagger.calibration.tensors
    assert (
        count_encoded_images(
            replace(tagger, calibration=LinearCalibrator(tensors | {"bias": tensors["bias"] + 1})), "photos"
        )
        == 0
    )
    index = Index(tagger.encoder, "photos")
    assert (len(index), index.encoded_count) == (IMAGE_COUNT, 0)
    np.testing.assert_allclose(tagger.score(index[:]), tagger.probabilities(index.paths), atol=1e-5)

    save_image("new.bmp", 100)
    paths = [*index.paths, "new.bmp"]
    view = {"size": None, "tiles": 1}
    Path("params.yaml").write_text(json.dumps({"backbone": tagger.encoder.backbone, "view": view}))
    write_frame(Path("images.parquet"), pl.DataFrame({"path": paths, "id": paths}))
    encode_images.main(Path("images.parquet"), Path("shards"))
    stored = Features.concat(iter_feature_batches(Shards(Path("shards"), tagger.encoder.checksum)))
    assert torch.equal(stored.regions[:IMAGE_COUNT], index[:].regions)
    assert count_encoded_images(tagger, "new.bmp") == 0


def test_moved_renamed_or_copied_images_are_not_encoded_again(tagger):
    shutil.copy("photos/0.bmp", "photos/0 copy.bmp")
    assert count_encoded_images(tagger, "photos") == IMAGE_COUNT
    Path("photos").rename("moved")
    assert count_encoded_images(tagger, "moved") == 0
    shutil.copytree("moved", "copied", copy_function=shutil.copyfile)
    for old, new in (("1", "x"), ("2", "1"), ("x", "2")):
        Path(f"copied/{old}.bmp").rename(f"copied/{new}.bmp")
        assert count_encoded_images(tagger, "copied") == 0


def test_only_edited_images_are_hashed_again(tagger, monkeypatch):
    # Stat signatures are trusted only for files that are not new.
    monkeypatch.setattr(time, "time_ns", lambda: int((time.time() + 3) * 1e9))
    count_encoded_images(tagger, "photos")
    before = Path("photos/3.bmp").stat()
    save_image("photos/3.bmp", 100)
    os.utime("photos/3.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    hashed_names, compute_digest = [], digests._compute_file_digest

    def record_name(path):
        hashed_names.append(Path(path).name)
        return compute_digest(path)

    monkeypatch.setattr(digests, "_compute_file_digest", record_name)
    assert count_encoded_images(tagger, "photos") == 1 and hashed_names == ["3.bmp"]


def test_edit_within_timestamp_resolution_is_detected(tagger, monkeypatch):
    second = int(time.time()) * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: second + 10**9)
    for module in (digests, encoding):
        monkeypatch.setattr(module, "get_stat_signature", lambda _: f"100 1 {second} {second}")
    count_encoded_images(tagger, "photos")
    save_image("photos/3.bmp", 100)
    assert count_encoded_images(tagger, "photos") == 1


def test_image_edited_during_run_is_not_cached(tagger, monkeypatch):
    def hash_then_edit(paths, cache):
        file_digests = digests.compute_file_digests(paths, cache)
        save_image("photos/3.bmp", 100)
        return file_digests

    with monkeypatch.context() as patch:
        patch.setattr(encoding, "compute_file_digests", hash_then_edit)
        assert "changed during the run" in dict(Index(tagger.encoder, "photos").failures)["photos/3.bmp"]
    save_image("photos/3.bmp", 3)
    assert count_encoded_images(tagger, "photos") == 1


def test_file_renamed_to_raw_suffix_is_a_cache_miss(tagger):
    with Image.open("photos/0.bmp") as image:
        image.save("a.tif")
    assert len(Index(tagger.encoder, "a.tif")) == 1
    Path("a.tif").rename("a.nef")
    renamed = Index(tagger.encoder, "a.nef")
    assert renamed.encoded_count or renamed.failures


def test_corrupt_features_are_encoded_again(tagger):
    index = Index(tagger.encoder, "photos")
    expected = index[:].regions
    (file,) = Path("cache").glob("images-*")
    (row,) = index.read_stored_rows([2])
    file.write_bytes(file.read_bytes().replace(row[100:200], bytes(100)))
    for encoded in (1, 0):
        index = Index(tagger.encoder, "photos")
        assert torch.equal(index[:].regions, expected) and index.encoded_count == encoded


def test_full_disk_allows_tagging_but_fails_indexing(tagger, monkeypatch):
    disk = shutil.disk_usage(".")._replace(total=10**12, free=10**6)
    monkeypatch.setattr(eviction.shutil, "disk_usage", lambda _: disk)
    assert [count_encoded_images(tagger, "photos") for _ in range(2)] == [IMAGE_COUNT, IMAGE_COUNT]
    with pytest.raises(OSError, match="nearly full"):
        Index(tagger.encoder, "photos")


def test_use_cache_false_writes_no_cache_file(tagger):
    assert [count_encoded_images(tagger, "photos", use_cache=False) for _ in range(2)] == [
        IMAGE_COUNT,
        IMAGE_COUNT,
    ]
    assert not list(Path("cache").glob("*.sqlite"))


def test_predictions_start_before_all_files_are_read(tagger, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_CONSECUTIVE_HITS", 20)
    count_encoded_images(tagger, "photos")
    files = iter(list(find_files(["photos"])) * 100)
    with Predictor(tagger) as predictor:
        next(predictor.predict_files(files))
    assert len(list(files)) > 90 * IMAGE_COUNT


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(0, IMAGE_COUNT), min_size=1, max_size=20), st.sets(st.integers(0, IMAGE_COUNT)))
def test_cached_new_duplicate_and_unreadable_files_keep_their_order(tagger, monkeypatch, order, cached):
    monkeypatch.setattr(encoding, "MAX_CONSECUTIVE_HITS", 2)
    monkeypatch.setattr(encoding, "WINDOW_SIZE", 7)
    Path(f"photos/{IMAGE_COUNT}.bmp").write_text("not an image")
    files, cache_directory, steps = list(find_files(["photos"])), Path(os.urandom(8).hex()), []
    Index(tagger.encoder, [files[number] for number in cached], cache_directory=cache_directory)
    index = Index(
        tagger.encoder, [files[number] for number in order], lambda *step: steps.append(step), cache_directory
    )
    assert index.paths == [f"photos/{number}.bmp" for number in order if number < IMAGE_COUNT]
    assert len(index.failures) == order.count(IMAGE_COUNT) and steps[-1] == (len(order), len(order))
    assert index.encoded_count == len(set(order) - cached - {IMAGE_COUNT})
    if index.paths:
        np.testing.assert_allclose(tagger.score(index[:]), tagger.probabilities(index.paths), atol=1e-5)


def test_score_stage_matches_tagger_and_caches_method_scores(tagger, monkeypatch):
    paths = [f"photos/{number}.bmp" for number in range(IMAGE_COUNT)]
    params = yaml.safe_load((Path(__file__).parents[1] / "params.yaml").read_bytes())
    params["methods"] = {stage: ["zeroshot"] if stage == "learn" else [] for stage in params["methods"]}
    params |= {"backbone": tagger.encoder.backbone, "outside_scores": "outside"}
    Path("params.yaml").write_text(json.dumps(params | {"ensembles": {"both": ["zeroshot", "outside_ties"]}}))
    Path("outside").mkdir()
    ties = dict.fromkeys(tagger.classes, (1, 0, 0, 0, 0, 0))
    pl.DataFrame({"path": paths, **ties}).write_csv("outside/ties.csv")
    images = Path("images.parquet")
    write_frame(images, pl.DataFrame({"path": paths, "id": paths}))
    tagger.save("models/tagger")
    tagger.scorers[0].save(Path("models/methods/zeroshot"))
    write_json(Path("models/weights.json"), {"zeroshot": 1})
    encode_images.main(images, Path("shards"))

    for output_directory in map(Path, ("first", "second")):
        score.main(
            output_directory, Path("models"), Path("models/tagger/classes.json"), images, Path("shards")
        )
        if output_directory.name == "first":
            expected = tagger.probabilities(paths)
            monkeypatch.setattr(Scorer, "__call__", lambda *_: pytest.fail("a method scored again"))
        np.testing.assert_allclose(np.load(output_directory / "tagger.npy"), expected, atol=1e-5)
        both = np.load(output_directory / "both.npy")
        assert (both.argmax(0) == 0).all() and np.abs(both).max() < 100
