"""The GPU code paths, on a simulated device that rejects mixed devices. test_gpu.py needs a real one."""

import gc
import time
import weakref
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from released import VERSION_1_DIRECTORY, VERSION_2_DIRECTORY, create_backbone
from simulated_device import DEVICE, SimulatedDevice
from skimage import data
from test_methods import CLOSED_FORM, TRAINED, create_data, learn_scorer  # noqa: F401
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

from pipeline_lib import device as device_module
from pipeline_lib.backbones import view_loading
from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.backbones.models.text_tower import TextTower
from pipeline_lib.backbones.tokenizer import load_tokenizer
from pipeline_lib.backbones.view_loading import ViewGeometry, ViewLoader, load_views
from pipeline_lib.device_memory import get_device_copy
from pipeline_lib.errors import InputError
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.training.corpus import get_text_encoder

IMAGES = [image[::2, ::2] for image in (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())]
TEXTS = ["a cat", "a red car in the rain", "a dog", "two cats", "a dog"]


@pytest.fixture(autouse=True)
def select_cpu_fp32(monkeypatch):
    monkeypatch.setenv("WORDSIGHT_DEVICE", "cpu")
    monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")


@contextmanager
def simulate_gpu():
    with pytest.MonkeyPatch.context() as patch, SimulatedDevice() as device:
        patch.setenv("WORDSIGHT_DEVICE", DEVICE.type)
        patch.setattr(device_module, "_is_available", lambda _: True)
        get_text_encoder.cache_clear()  # an encoder stays on the device of its first use
        try:
            yield device
        finally:
            get_text_encoder.cache_clear()


def test_simulated_device_rejects_what_cuda_rejects():
    with simulate_gpu():
        tensor = torch.ones(2, 2).to(DEVICE)
        for operation in (lambda: tensor[0] + torch.ones(2), lambda: torch.ones(2)[tensor.long()]):
            with pytest.raises(RuntimeError, match="both"):
                operation()
        with pytest.raises(TypeError):
            tensor.numpy()
        assert (tensor * torch.tensor(2.0)).cpu().numpy().sum() == 8


@pytest.mark.parametrize(
    ("family", "view"),
    [
        ("resnet", View(size=None, tiles=1)),
        ("vit", View(size=64, tiles=2)),
        ("siglip", View(size=160, tiles=1)),
    ],
)
def test_image_features_match_cpu_and_only_they_are_downloaded(backbones, family, view):
    expected = Features.concat(ImageEncoder.create(backbones[family], view).encode_images(IMAGES))
    with simulate_gpu() as device:
        encoder = ImageEncoder.create(backbones[family], view)
        list(encoder.encode_images(IMAGES[:1]))  # loads the weights
        device.downloaded_bytes = 0
        (batch,) = encoder.stream([IMAGES[0], b"not an image", *IMAGES[1:]])
    assert [image for image, _ in batch.failures] == [b"not an image"] and len(batch.photos) == len(IMAGES)
    assert cosine_similarity(batch.features.vectors, expected.vectors, dim=-1).min() > 0.9999
    assert cosine_similarity(batch.features.regions, expected.regions, dim=-1).mean() > 0.99
    assert device.downloaded_bytes < 1.1 * expected.nbytes


def test_batch_without_readable_images_has_no_features(backbones):
    with simulate_gpu():
        (batch,) = ImageEncoder.create(backbones["vit"], View(size=None, tiles=1)).stream(
            [b"", "missing.jpg"]
        )
    assert batch.features is None and len(batch.failures) == 2


@pytest.mark.parametrize("family", ["vit", "siglip"])
def test_text_rows_match_cpu(backbones, family):
    expected = TextTower(backbones[family]).encode(TEXTS, tokens=True)
    with simulate_gpu():
        assert TextTower(backbones[family]).encode(TEXTS, tokens=True) == expected


@pytest.mark.parametrize("name", TRAINED + CLOSED_FORM)
def test_training_and_scoring_stay_on_one_device(create_data, name):  # noqa: F811
    with simulate_gpu() as device:
        training_data = create_data("vit")
        totals = learn_scorer(name, training_data, steps=2).compute_totals(training_data.labelled()[0])
        assert np.isfinite(totals.numpy()).all()
    assert ("backward" in device.device_calls) == (name in TRAINED)


@pytest.fixture(scope="module")
def tagger_and_features(backbones):
    """A tagger with a group, an adaptation and an added class."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORDSIGHT_DEVICE", "cpu")
        patch.setenv("WORDSIGHT_PRECISION", "fp32")
        tagger = Tagger.from_classes(["cat", "dog", "bus"], one_of=True, backbone=backbones["vit"])
        features = Features.concat(tagger.encoder.encode_images(IMAGES))
        return tagger.adapt_to_features([features]).with_class("rocket"), features


def test_calibration_runs_on_device_and_downloads_only_logits(tagger_and_features):
    tagger, features = tagger_and_features
    expected = tagger.score(features)
    with simulate_gpu() as device:
        tagger.score(features)  # copies the constants
        device.downloaded_bytes = 0
        device.host_calls.clear()
        np.testing.assert_allclose(tagger.score(features), expected, atol=1e-5)
    assert device.downloaded_bytes == expected.nbytes
    assert "matmul" in device.device_calls - device.host_calls


def test_released_taggers_score_on_device(tmp_path):
    """They cover the linear calibrator, a hierarchy, a probe and the adaptation of format 2."""
    backbone = create_backbone(tmp_path / "backbone")
    generator = torch.Generator().manual_seed(0)
    directories = [VERSION_1_DIRECTORY / "taggers" / name for name in ("paper", "parents", "trained")]
    for directory in (*directories, VERSION_2_DIRECTORY / "pets-taught"):
        tagger = Tagger.load(directory, backbone=backbone)
        vectors = torch.randn(3, 17, tagger.encoder.dim, generator=generator)
        features = Features.from_vectors(vectors[:, 0], vectors[:, 1:])
        with simulate_gpu():
            actual = tagger.score(features)
        np.testing.assert_allclose(actual, tagger.score(features), atol=1e-5)


def test_out_of_memory_reduces_batch_size(tagger_and_features, backbones):
    tagger, features = tagger_and_features
    with simulate_gpu() as device:
        encoder = ImageEncoder.create(backbones["vit"], View(size=None, tiles=1))
        tower = TextTower(backbones["vit"])
        for compute in (
            lambda: Features.concat(encoder.encode_images(IMAGES)).pooled,
            lambda: tagger.logits(features),
            lambda: torch.tensor(list(map(len, tower.encode(TEXTS, tokens=True)))),
        ):
            device.max_tensor_bytes = float("inf")
            compute()  # loads the constants
            device.largest_tensor_bytes = 0
            expected = compute()
            device.max_tensor_bytes = device.largest_tensor_bytes - 1
            assert_close(compute(), expected, atol=1e-3, rtol=0)
            device.max_tensor_bytes = 0
            with pytest.raises(InputError, match="out of memory"):
                compute()


def test_device_copy_is_reused_and_freed_with_its_original():
    original = torch.ones(3)
    copy = weakref.ref(get_device_copy(original, torch.device("meta")))
    assert get_device_copy(original, torch.device("meta")) is copy()
    del original
    gc.collect()
    assert copy() is None


def test_views_match_pillow_up_to_rounding():
    views, _ = load_views(IMAGES, ViewGeometry(side=224, size=224, tiles=1))
    expected = np.stack([Image.fromarray(image).resize((224, 224), Image.BICUBIC) for image in IMAGES])
    differences = np.abs(views[:, 0].numpy().astype(int) - expected)
    assert differences.max() <= 2 and differences.mean() < 0.01


def test_worker_matches_thread_and_its_death_loses_no_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(view_loading, "MIN_FILES_FOR_WORKERS", 0)
    paths = ["caf\udce9.jpg", Path("missing.jpg"), tmp_path / "b.png"]
    Image.fromarray(IMAGES[0]).save(paths[0])
    Image.fromarray(IMAGES[1]).save(paths[2])
    geometry = ViewGeometry(side=64, size=32, tiles=2)
    loader = ViewLoader(geometry, pin_memory=False)
    expected = loader.load(paths)  # in this thread, while the worker starts
    (worker,) = loader._workers
    while not worker.is_ready():
        time.sleep(0.05)
    with monkeypatch.context() as patch:
        patch.setattr(view_loading, "load_views", lambda *_: pytest.fail("decoded in this process"))
        results = [loader.load(paths)]
        assert len(loader.load(paths[1:2]).views) == 0
    worker.process.kill()
    results += [loader.load(paths), loader.load(paths)]
    (replacement,) = loader._workers
    del loader
    assert replacement is not worker and replacement.process.returncode is not None
    assert expected.errors == ["", "missing.jpg: No such file or directory", ""]
    for views, errors in results:
        assert errors == expected.errors and torch.equal(views, expected.views)


@pytest.fixture(scope="module")
def clip_tokenizer(backbones):
    return load_tokenizer(backbones["vit"])


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126)) | st.text(), st.integers(8, 32))
@example("It's  a dog's 12 <end_of_text> toys &amp; caf\xc3\xa9!", 32)
@example("It's  a DOG'S 12 <end_of_text> toys... 's", 32)
def test_cached_clip_tokenizer_matches_open_clip(clip_tokenizer, text, length):
    assert torch.equal(clip_tokenizer([text], length), open_clip.tokenize([text], length))
