"""The towers match open_clip, and backbones are located, downloaded and validated."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize
from torch.testing import assert_close

from pipeline_lib import device
from pipeline_lib.backbones import weights
from pipeline_lib.backbones.features import Features, unit, unpack_plain_rows
from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.backbones.models.text_tower import TextTower
from pipeline_lib.backbones.regions import cut_views
from pipeline_lib.backbones.runtimes import TorchRuntime
from pipeline_lib.backbones.tokenizer import load_tokenizer
from pipeline_lib.errors import InputError

all_families = pytest.mark.parametrize("family", ["resnet", "vit", "siglip"])
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 64, 64, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def use_cpu_fp32(monkeypatch):
    monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")
    monkeypatch.setenv("WORDSIGHT_DEVICE", "cpu")


def load_stock_model(directory):
    model = open_clip.create_model(f"local-dir:{directory}", require_pretrained=True)
    return model.eval().requires_grad_(False), open_clip.get_tokenizer(f"local-dir:{directory}")


def normalize_pixels(pixels):
    colours = (torch.from_numpy(pixels) / 255 - torch.tensor([0.5, 0.4, 0.3])) / torch.tensor([0.2, 0.3, 0.4])
    return colours.permute(0, 3, 1, 2)


def encode_images(directory, images, size=None, tiles=1):
    encoder = ImageEncoder.create(directory, View(size=size, tiles=tiles))
    return encoder, Features.concat(list(encoder.encode_images(images)))


@all_families
def test_image_vectors_match_open_clip_on_both_runtimes(backbones, family):
    _, features = encode_images(backbones[family], PIXELS)
    expected = load_stock_model(backbones[family])[0].encode_image(normalize_pixels(PIXELS), normalize=True)
    assert_close(features.pooled, expected, atol=1e-3, rtol=0)
    on_torch = Features.from_compressed(1, *TorchRuntime(backbones[family])(PIXELS))
    assert_close(on_torch.pooled, expected, atol=1e-3, rtol=0)
    assert_close(on_torch.regions, features.regions, atol=0.01, rtol=0)


def test_resnet_regions_equal_pool_value_path(backbones):
    model = load_stock_model(backbones["resnet"])[0].visual
    grid = model.layer4(model.layer3(model.layer2(model.layer1(model.stem(normalize_pixels(PIXELS))))))
    expected = model.attnpool.c_proj(model.attnpool.v_proj(grid.flatten(2).mT))
    assert_close(encode_images(backbones["resnet"], PIXELS)[1].regions, unit(expected), atol=0.01, rtol=0)


def test_siglip_regions_equal_single_patch_pooling_without_mlp(backbones):
    visual = load_stock_model(backbones["siglip"])[0].visual
    visual.trunk.attn_pool.mlp = None
    patches = visual.trunk.forward_features(normalize_pixels(PIXELS))
    expected = visual.head(visual.trunk.attn_pool(patches.flatten(0, 1)[:, None])).view(5, 16, -1)
    assert_close(encode_images(backbones["siglip"], PIXELS)[1].regions, unit(expected), atol=0.01, rtol=0)


@all_families
def test_region_boxes_and_row_size_match_tiled_features(backbones, family):
    encoder, features = encode_images(backbones[family], PIXELS[:2], size=104, tiles=2)
    assert len(encoder.get_region_boxes()) == features.region_count
    assert [len(row) for row in features.to_rows()] == [encoder.estimate_row_size()] * 2
    stored = Features.from_rows(features.to_rows(), encoder.dim)
    assert torch.equal(stored.pooled, features.pooled) and torch.equal(stored.regions, features.regions)


@pytest.mark.parametrize(("tiles", "side"), [(2, 128), (2, 107), (3, 192)])
def test_cut_views_matches_pillow_resize_and_crop(tiles, side):
    square = np.random.default_rng(0).integers(0, 256, (side, side, 3), dtype=np.uint8)
    whole, *parts = cut_views(torch.from_numpy(square), 64, tiles).numpy()
    difference = whole - np.asarray(Image.fromarray(square).resize((64, 64)), int)
    assert abs(difference).max() <= 1 and abs(difference).mean() < 0.02
    assert len(parts) == tiles**2
    assert np.array_equal(parts[tiles - 1], square[:64, -64:])
    assert np.array_equal(parts[-1], square[-64:, -64:])


def test_tiles_are_encoded_like_separate_images(backbones):
    image = np.block([[[PIXELS[0]], [PIXELS[1]]], [[PIXELS[2]], [PIXELS[3]]]])
    tiled, separate = (
        encode_images(backbones["vit"], [image], tiles=2)[1],
        encode_images(backbones["vit"], PIXELS[:4])[1],
    )
    assert tiled.flatten_views()[1:].to_rows() == separate.to_rows()


def test_device_lock_serializes_gpu_threads(monkeypatch):
    monkeypatch.setattr(device, "get_device", lambda: torch.device("mps"))
    lock_holders, holder_counts = [], []

    def use_device(_):
        with device.acquire_device_lock(), device.acquire_device_lock():
            lock_holders.append(1)
            time.sleep(0.005)
            holder_counts.append(len(lock_holders))
            lock_holders.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use_device, range(8)))
    assert holder_counts == [1] * 8


@pytest.mark.parametrize(
    ("variable", "value"), [("DEVICE", "gpu"), ("DEVICE", "cuda:99"), ("PRECISION", "4")]
)
def test_invalid_environment_variable_is_named_in_error(backbones, monkeypatch, variable, value):
    monkeypatch.setenv(f"WORDSIGHT_{variable}", value)
    with pytest.raises(InputError, match=f"WORDSIGHT_{variable} is '{value}'"):
        encode_images(backbones["vit"], PIXELS)


def test_siglip2_tokenizer_matches_open_clip(backbones, tmp_path):
    """The vocabulary is small, but has the format of SigLIP2's."""
    from transformers import GemmaTokenizer

    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"▁abcdefghijklmnopqrstuvwxyzé猫", "do", "dog"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [("d", "o"), ("do", "g")]
    GemmaTokenizer(vocabulary, merges, add_bos_token=False, add_eos_token=True).save_pretrained(tmp_path)
    config = weights.read_config(backbones["siglip"])
    config["model_cfg"]["text_cfg"] |= {
        "hf_tokenizer_name": "any",
        "tokenizer_kwargs": {"clean": "canonicalize"},
    }
    (tmp_path / weights.CONFIG_FILE_NAME).write_text(json.dumps(config))
    (tmp_path / weights.WEIGHTS_FILE_NAME).touch()
    texts = ["A hot_dog, &amp;amp; a  CafÃ©!", "", "猫's\tdog", "dog " * 40]
    actual_tokenizer = load_tokenizer(str(tmp_path))
    assert not isinstance(actual_tokenizer, open_clip.tokenizer.HFTokenizer)
    assert torch.equal(
        actual_tokenizer(texts, 24), open_clip.get_tokenizer(f"local-dir:{tmp_path}")(texts, 24)
    )


@pytest.fixture
def weights_only_cache(backbones, tmp_path, monkeypatch):
    """A model cache with only the weights, as open_clip leaves it, and the list of requested downloads."""
    repository, downloads = tmp_path / "models--timm--ViT-B-16-SigLIP2", []
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    shutil.copy(f"{backbones['siglip']}/{weights.WEIGHTS_FILE_NAME}", snapshot)
    config = weights.read_config(backbones["siglip"])
    config["model_cfg"]["text_cfg"]["hf_tokenizer_name"] = "timm/ViT-B-16-SigLIP2"

    def download(_, revision, allow_patterns):
        downloads.append((revision, allow_patterns))
        for name in (weights.CONFIG_FILE_NAME, "tokenizer.json", "tokenizer_config.json"):
            (snapshot / name).write_text(json.dumps(config))
        return snapshot

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    weights.locate_backbone.cache_clear()
    yield snapshot, downloads
    weights.locate_backbone.cache_clear()


def test_model_cache_downloads_only_missing_files(weights_only_cache):
    snapshot, downloads = weights_only_cache
    assert weights.locate_tokenizer("ViT-B-16-SigLIP2") == snapshot
    assert downloads == [(snapshot.name, weights.METADATA_FILE_PATTERNS)]
    weights.locate_backbone.cache_clear()
    assert weights.locate_tokenizer("ViT-B-16-SigLIP2") == snapshot and len(downloads) == 1
    (snapshot / "tokenizer.json").unlink()
    assert weights.locate_tokenizer("ViT-B-16-SigLIP2") == snapshot and len(downloads) == 2


def test_failed_download_raises_one_line_error(weights_only_cache, monkeypatch):
    def raise_error(*_, **__):
        raise ConnectionError("no\nnetwork")

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_error)
    with pytest.raises(InputError, match=r"timm/ViT-B-16-SigLIP2 cannot be downloaded: no network$"):
        weights.locate_backbone("ViT-B-16-SigLIP2")


@all_families
def test_text_vectors_match_open_clip(backbones, family):
    texts = ["a dog", "two cats on a red sofa", "a cow", "word " * 100, "猫"]
    model, tokenizer = load_stock_model(backbones[family])
    pooled, tokens, counts = unpack_plain_rows(TextTower(backbones[family]).encode(texts, tokens=True), 32)
    assert_close(pooled.float(), model.encode_text(tokenizer(texts), normalize=True), atol=1e-3, rtol=0)
    if family == "siglip":
        assert not len(tokens)
    else:
        assert counts[:3].tolist() == [3, 7, 3]
        assert_close(unit(tokens[counts.cumsum(0) - 1]), pooled.float(), atol=0.01, rtol=0)


@pytest.mark.parametrize("family", ["vit", "siglip"])
@pytest.mark.parametrize("per_class", [False, True])
def test_context_of_word_embeddings_matches_sentence(backbones, family, per_class):
    tower, names = TextTower(backbones[family]), ["dog", "very big hot dog", "teddy bear"]
    model, tokenizer = load_stock_model(backbones[family])
    context_ids = tokenizer(["a image of"])[0, 1:4]
    ids = tokenizer([f"{name}." for name in names])[:, :-3]
    offset = 1 if tower.causal else 0  # SigLIP has no start token
    expected = model.encode_text(torch.cat([ids[:, :offset], context_ids.expand(3, 3), ids[:, offset:]], 1))
    context = tower.token_embeddings[context_ids].expand(1, 3 if per_class else 1, 3, -1)
    assert_close(tower.encode_prompts(context, names)[0], normalize(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("corruption", ["missing", "truncated", "incomplete"])
def test_unloadable_weights_raise_error(backbones, tmp_path, corruption):
    directory = shutil.copytree(backbones["vit"], tmp_path / "copy")
    file = directory / weights.WEIGHTS_FILE_NAME
    tensors = {name: t.clone() for name, t in load_file(file).items() if name != "visual.proj"}
    start = file.read_bytes()[:9999]
    file.unlink()
    if corruption == "truncated":
        file.write_bytes(start)
    elif corruption == "incomplete":
        save_file(tensors, file)
    with pytest.raises(InputError, match="backbone"):
        encode_images(str(directory), PIXELS)


def test_backbone_names_resolve_as_in_open_clip():
    for name, repository in weights.REPOSITORIES.items():
        assert weights.find_repository(name) == repository
    with pytest.raises(InputError, match="neither a directory nor"):
        weights.locate_backbone("RN5O")
    with pytest.raises(InputError, match="choose from openai"):
        weights.locate_backbone("RN50:mine")
