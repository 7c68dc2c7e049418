"""Every open_clip architecture either matches open_clip's vectors or is rejected with a one-line error."""

import json
import shutil

import numpy as np
import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pipeline_lib.backbones.features import Features, unpack_plain_rows
from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.backbones.models import architecture
from pipeline_lib.backbones.text_encoder import TextEncoder
from pipeline_lib.backbones.weights import CONFIG_FILE_NAME, WEIGHTS_FILE_NAME
from pipeline_lib.errors import InputError

REPRESENTATIVE_TOWERS = {}  # a timm model name for each activation and patch size
TEXTS = ["a dog", "two cats on a red sofa"]


def write_config(directory, config):
    directory.mkdir()
    (directory / CONFIG_FILE_NAME).write_text(json.dumps({"model_cfg": config}))
    (directory / WEIGHTS_FILE_NAME).touch()
    return str(directory)


def shrink_config(config):
    """Return the same options at a tiny size, with CLIP's tokenizer, which needs no download."""
    vision, text = dict(config["vision_cfg"]), dict(config["text_cfg"])
    for key in ("hf_tokenizer_name", "tokenizer_kwargs", "mlp_ratio", "pad_id"):
        text.pop(key, None)
    text |= {"width": 16, "heads": 2, "layers": 2, "vocab_size": 49408, "context_length": 16}
    vision.pop("mlp_ratio", None)
    name = vision.get("timm_model_name")
    if name:
        model_kwargs = {"depth": 1, "embed_dim": 16, "num_heads": 2, "img_size": 64}
        # Towers with the same activation and patch size differ only in size.
        representative = REPRESENTATIVE_TOWERS.setdefault(
            (architecture.inspect_timm_model(name, vision).gelu, name.split("_")[2]), name
        )
        vision |= {"timm_model_name": representative, "timm_model_kwargs": model_kwargs}
    elif isinstance(vision["layers"], list):
        vision |= {"layers": [2, 1, 1, 1], "width": 4, "head_width": 64}
    else:
        vision |= {"layers": 2, "width": 32, "head_width": 16, "patch_size": 14}
    return config | {"embed_dim": 16, "vision_cfg": vision | {"image_size": 64}, "text_cfg": text}


@pytest.fixture(scope="module")
def checked_models(tmp_path_factory):
    """The configurations of the supported models, and the error messages of the others."""
    root, accepted, rejected = tmp_path_factory.mktemp("models"), {}, {}
    for name in open_clip.list_models():
        config = open_clip.get_model_config(name)
        try:
            ImageEncoder.create(write_config(root / name, config), View(size=None, tiles=1))
            accepted[name] = config
        except InputError as error:
            rejected[name] = str(error)
    return accepted, rejected


def test_supported_families_are_accepted_and_others_rejected(checked_models):
    accepted, rejected = checked_models
    assert {"RN50x64", "ViT-bigG-14", "ViT-SO400M-14-SigLIP", "ViT-gopt-16-SigLIP2-384"} <= set(accepted)
    unsupported = (
        "worldwide",
        "CLIPA",
        "coca",
        "convnext",
        "EVA",
        "PE-Core",
        "MobileCLIP",
        "naflex",
        "roberta",
    )
    assert not [name for name in accepted for keyword in unsupported if keyword in name]
    assert all("is not a CLIP ResNet" in text and "\n" not in text for text in rejected.values())


def test_supported_architectures_match_open_clip(checked_models, tmp_path, monkeypatch):
    monkeypatch.setenv("WORDSIGHT_DEVICE", "cpu")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), dtype=np.uint8)
    mean, std = torch.tensor([open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD])
    tokenizer = open_clip.SimpleTokenizer(context_length=16)
    monkeypatch.setattr(open_clip, "get_tokenizer", lambda _: tokenizer)  # it takes a while to build
    distinct = {
        json.dumps(shrink_config(config), sort_keys=True): name for name, config in checked_models[0].items()
    }
    for config, name in distinct.items():
        directory = write_config(tmp_path / name, json.loads(config))
        torch.manual_seed(0)
        model = (
            open_clip.create_model(f"local-dir:{directory}", load_weights=False).eval().requires_grad_(False)
        )
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:  # biases and norms start at 0 or 1, which would hide mistakes
                tensor += 0.3 * torch.rand_like(tensor)
        save_file(
            {key: value.contiguous() for key, value in model.state_dict().items()},
            f"{directory}/{WEIGHTS_FILE_NAME}",
        )
        images = model.encode_image(((torch.from_numpy(pixels) / 255 - mean) / std).permute(0, 3, 1, 2), True)
        for precision, tolerance in (("int8", 0.04), ("fp32", 6e-4)):
            monkeypatch.setenv("WORDSIGHT_PRECISION", precision)
            actual = Features.concat(
                list(ImageEncoder.create(directory, View(size=None, tiles=1)).encode_images(pixels))
            )
            assert_close(actual.pooled, images, atol=tolerance, rtol=0, msg=f"{name} in {precision}")
        (rows,) = TextEncoder(directory, tokens=False).encode_rows(TEXTS)
        texts = model.encode_text(tokenizer(TEXTS), True)
        assert_close(unpack_plain_rows(rows, 16)[0].float(), texts, atol=6e-4, rtol=0, msg=name)


@pytest.mark.parametrize("name", ["ViT-B-16-SigLIP2", "ViT-B-16-SigLIP2-256"])
def test_recipe_tower_layer_config_matches_timm(name, tmp_path):
    config = open_clip.get_model_config(name)
    directory = write_config(tmp_path / name, config)
    assert config["vision_cfg"]["timm_model_name"] in architecture.RECIPE_TOWERS
    assert architecture.get_image_layer_config(directory) == architecture.inspect_timm_model(
        directory, config["vision_cfg"]
    )


def test_unused_weights_are_rejected(backbones, tmp_path):
    directory = tmp_path / "normed"
    directory.mkdir()
    shutil.copy(f"{backbones['siglip']}/{CONFIG_FILE_NAME}", directory)
    extra = {"visual.trunk.blocks.0.attn.q_norm.weight": torch.ones(64)}
    save_file(load_file(f"{backbones['siglip']}/{WEIGHTS_FILE_NAME}") | extra, directory / WEIGHTS_FILE_NAME)
    with pytest.raises(InputError, match=r"it has the weights visual\.trunk\.blocks\.0\.attn\.q_norm"):
        list(
            ImageEncoder.create(str(directory), View(size=None, tiles=1)).encode_images(
                [np.zeros((8, 8), np.uint8)]
            )
        )
