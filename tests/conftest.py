"""Tiny backbones of each family with random weights, and a tagger on one of them."""

import json
import os
import shutil
from importlib.util import find_spec

import pillow_heif
import pytest
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already use all cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # for tests that import onnxruntime directly

pillow_heif.register_heif_opener()  # to write test files
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

TEXT_CONFIG = {"context_length": 32, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2}
FAMILIES = {
    "resnet": {"vision_cfg": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None}},
    "vit": {"vision_cfg": {"image_size": 64, "layers": 2, "width": 64, "head_width": 32, "patch_size": 16}},
    "siglip": {
        "custom_text": True,
        "vision_cfg": {
            "image_size": 64,
            "timm_model_name": "vit_tiny_patch16_224",
            "timm_pool": "map",
            "timm_proj": "linear",
            "timm_model_kwargs": {"depth": 1, "img_size": 64, "class_token": False, "global_pool": "map"},
        },
        "text_cfg": TEXT_CONFIG | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"},
    },
}
CLASSES = ["cat", "dog", "red car"]
BROWSER_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def skip_missing_dependency(description):
    """Skip the current test or module, or fail it if CI=true, where `.ci/run` installs everything."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"requires {description}", pytrace=False)
    pytest.skip(f"requires {description}", allow_module_level=True)


def require_executable(*names):
    """Return the path of the first of `names` on PATH."""
    for name in names:
        if path := shutil.which(name):
            return path
    skip_missing_dependency(f"{' or '.join(names)} on PATH")


def require_browser():
    """Return the path of Chromium or Chrome."""
    return require_executable("chromium", "chromium-browser", "google-chrome")


def require_package(name):
    if find_spec(name) is None:
        skip_missing_dependency(f"the Python package {name}")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["WORDSIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    os.environ["DVC_NO_ANALYTICS"] = "1"


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, with its background network traffic disabled."""
    from playwright.sync_api import sync_playwright

    executable = require_browser()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_ARGUMENTS)


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    """The directory of a backbone of each family."""
    import open_clip
    import torch
    from safetensors.torch import save_file

    directories = {}
    for family, config in FAMILIES.items():
        directory = directories[family] = tmp_path_factory.mktemp(family)
        model_cfg = {"embed_dim": 32, "text_cfg": TEXT_CONFIG} | config
        normalization = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}
        (directory / "open_clip_config.json").write_text(
            json.dumps({"model_cfg": model_cfg, "preprocess_cfg": normalization})
        )
        torch.manual_seed(0)
        weights = open_clip.create_model(f"local-dir:{directory}", load_weights=False).state_dict()
        for tensor in weights.values():
            if tensor.ndim == 1:  # biases and norms start at 0 or 1, which would hide errors
                tensor += 0.1 * torch.rand_like(tensor)
        save_file(
            {key: tensor.contiguous() for key, tensor in weights.items()},
            directory / "open_clip_model.safetensors",
        )
    return {family: str(directory) for family, directory in directories.items()}


@pytest.fixture(scope="session")
def tiny_tagger(backbones, tmp_path_factory):
    """The directory of a tagger for CLASSES, whose probabilities vary across solid-colour images."""
    import numpy as np
    import torch

    from pipeline_lib.backbones.features import Features, unit
    from pipeline_lib.backbones.image_encoder import ImageEncoder, View
    from pipeline_lib.calibration.linear import LinearCalibrator
    from pipeline_lib.methods import zeroshot
    from pipeline_lib.methods.scorer import Scorer
    from pipeline_lib.tagger.tagger import Tagger
    from pipeline_lib.vocabulary.vocabulary import Vocabulary

    encoder = ImageEncoder.create(backbones["vit"], View(size=None, tiles=1))
    prompts = unit(torch.randn(len(CLASSES), encoder.dim, generator=torch.Generator().manual_seed(0)))
    scorer = Scorer("zeroshot", zeroshot.Params(spatial_scale=40), {"prompts": prompts}, encoder.checksum)
    colors = np.random.default_rng(0).integers(0, 256, (16, 1, 1, 3), dtype=np.uint8)
    scores = scorer(Features.concat(list(encoder.encode_images(np.tile(colors, (1, 8, 8, 1)))))).total.cpu()
    weights = 1 / scores.std(0, keepdim=True)
    directory = tmp_path_factory.mktemp("tagger")
    calibrator = LinearCalibrator({"weights": weights, "bias": -(weights * scores).mean(0)})
    Tagger(Vocabulary.from_names(CLASSES), encoder, [scorer], calibrator).save(directory)
    return directory
