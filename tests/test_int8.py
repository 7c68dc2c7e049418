"""The int8 towers are close to float32, deterministic, and rebuilt if their cache file is corrupt."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from skimage import data

from pipeline_lib.backbones import runtimes
from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.backbones.onnx.quantization import quantize_weights
from pipeline_lib.backbones.weights import WEIGHTS_FILE_NAME

IMAGES = [data.immunohistochemistry(), data.colorwheel(), data.page(), np.zeros((9, 9), np.uint8)]
all_families = pytest.mark.parametrize("family", ["resnet", "vit", "siglip"])


@pytest.fixture(autouse=True)
def default_settings(monkeypatch, tmp_path):
    monkeypatch.delenv("WORDSIGHT_PRECISION", raising=False)
    monkeypatch.setenv("WORDSIGHT_DEVICE", "cpu")
    monkeypatch.setenv("WORDSIGHT_CACHE", str(tmp_path / "cache"))


def encode_images(directory, images=IMAGES):
    return Features.concat(
        list(ImageEncoder.create(str(directory), View(size=None, tiles=1)).encode_images(images))
    )


def measure_error(directory, monkeypatch):
    """Return the mean distance from float32 of the global vectors and of the regions."""
    quantized = encode_images(directory)
    monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")
    reference = encode_images(directory)
    return [
        (getattr(quantized, part) - getattr(reference, part)).norm(dim=-1).mean()
        for part in ("pooled", "regions")
    ]


@all_families
def test_int8_is_default_and_close_to_fp32(backbones, family, monkeypatch):
    pooled, regions = measure_error(backbones[family], monkeypatch)
    assert 0 < pooled < 0.02 and 0 < regions < 0.04


def test_outlier_channel_does_not_degrade_others(backbones, tmp_path, monkeypatch):
    """Trained ViTs have such channels after their norms."""
    directory = shutil.copytree(backbones["siglip"], tmp_path / "outlier")
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / WEIGHTS_FILE_NAME).items()}
    for norm, layer in (("norm1", "attn.qkv"), ("norm2", "mlp.fc1")):
        tensors[f"visual.trunk.blocks.0.{norm}.weight"][5] *= 300
        tensors[f"visual.trunk.blocks.0.{norm}.bias"][5] *= 300
        tensors[f"visual.trunk.blocks.0.{layer}.weight"][:, 5] /= 300
    save_file(tensors, directory / WEIGHTS_FILE_NAME)
    assert max(measure_error(directory, monkeypatch)) < 0.04


@given(st.integers(0, 2**31), st.integers(2, 65), st.floats(-3, 3))
def test_weight_pairs_do_not_saturate_without_vnni(seed, width, shift):
    weight = torch.randn(8, width, generator=torch.Generator().manual_seed(seed)) + shift
    quantized, scale = quantize_weights(weight)
    pairs = quantized[:, : width // 2 * 2].unflatten(1, (-1, 2))
    assert 255 * pairs.clamp_min(0).sum(2).max() <= 32767 and 255 * pairs.clamp_max(0).sum(2).min() >= -32768
    assert ((quantized * scale[:, None] - weight).abs() <= 0.501 * scale[:, None]).all()


@all_families
def test_rows_are_independent_of_batch_and_thread_count(backbones, family, tmp_path):
    batch_rows, thread_count = encode_images(backbones[family]).to_rows(), torch.get_num_threads()
    shutil.rmtree(tmp_path / "cache")
    torch.set_num_threads(thread_count + 2)
    try:
        assert encode_images(backbones[family], IMAGES[2:3]).to_rows() == batch_rows[2:3]
    finally:
        torch.set_num_threads(thread_count)


@pytest.mark.parametrize("corruption", ["zeros", "truncated", "empty", "missing"])
def test_corrupt_cached_tower_is_rebuilt(backbones, tmp_path, corruption):
    expected = encode_images(backbones["vit"]).to_rows()
    (file,) = (tmp_path / "cache/towers").glob("*/*")
    content, half = file.read_bytes(), file.stat().st_size // 2
    file.unlink()
    if corruption != "missing":
        zeros = content[:half] + bytes(64) + content[half + 64 :]
        file.write_bytes({"zeros": zeros, "truncated": content[:half], "empty": b""}[corruption])
    assert encode_images(backbones["vit"]).to_rows() == expected
    assert file.read_bytes() == content


def test_cached_tower_is_not_converted_again(backbones, monkeypatch):
    expected = encode_images(backbones["resnet"]).to_rows()
    monkeypatch.setattr(runtimes, "_build_graph", None)
    assert encode_images(backbones["resnet"]).to_rows() == expected


def test_encoding_succeeds_with_unwritable_cache(backbones, tmp_path, caplog):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/towers").touch()
    assert len(encode_images(backbones["vit"])) == len(IMAGES)
    assert "cannot be cached" in caplog.text
