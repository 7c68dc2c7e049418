"""The encoders' outputs change only together with the versions in their cache keys.

If a comparison fails after an intended change, increment the constant in pipeline_lib/backbones/versions.py
that the failure names, and run `python tests/test_reference_vectors.py` to write that version's reference.
"""

import io
import json
import os
import tempfile
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import numpy as np
import open_clip
import pytest
from PIL import Image
from safetensors.numpy import save_file
from skimage import data

from pipeline_lib.backbones import versions
from pipeline_lib.backbones.features import Features, unit, unpack_plain_rows
from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.backbones.onnx.conversion import build_tower_graph
from pipeline_lib.backbones.regions import cut_views
from pipeline_lib.backbones.text_encoder import TextEncoder
from pipeline_lib.backbones.weights import CONFIG_FILE_NAME, WEIGHTS_FILE_NAME

REFERENCE_DIRECTORY = Path(__file__).with_name("reference_vectors")
PIXEL_REFERENCE = REFERENCE_DIRECTORY / f"pixels-v{versions.IMAGE_ALGORITHM_VERSION}.npz"
TOWER_REFERENCE = (
    REFERENCE_DIRECTORY / f"towers-v{versions.TOWER_ALGORITHM_VERSION}-rows{versions.ROW_FORMAT_VERSION}.npz"
)
TEXT_REFERENCE = REFERENCE_DIRECTORY / f"texts-v{versions.TEXT_ALGORITHM_VERSION}.npz"

DIM = 64  # above the rank of the compression
TEXT_CONFIG = {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2}
# The SigLIP has enough patches and blocks for token merging and low-rank compression.
MODEL_CONFIGS = {
    "resnet": {"vision_cfg": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None}},
    "vit": {"vision_cfg": {"image_size": 64, "layers": 2, "width": 64, "head_width": 32, "patch_size": 16}},
    "siglip": {
        "custom_text": True,
        "vision_cfg": {
            "image_size": 224,
            "timm_model_name": "vit_tiny_patch16_224",
            "timm_pool": "map",
            "timm_proj": "linear",
            "timm_model_kwargs": {"depth": 3, "embed_dim": 96, "class_token": False, "global_pool": "map"},
        },
        "text_cfg": TEXT_CONFIG | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"},
    },
}
TEXTS = ["a dog", "Two cats &amp; a  CAFÉ!", "猫", "word " * 40]

# Limits on the mean distance of the global vectors and of the regions. Rounding differs between CPUs, and a
# last-bit difference can flip a quantized value. Each limit is at least twice the distance that results from
# perturbing the weights in their last bit. In int8 that is as large as the effect of a changed parameter, so
# the int8 graphs are also compared by their operators and constants.
MAX_DISTANCES = {
    ("resnet", "fp32"): (0.001, 0.002),
    ("vit", "fp32"): (0.001, 0.002),
    ("siglip", "fp32"): (0.001, 0.015),
    ("resnet", "int8"): (0.01, 0.025),
    ("vit", "int8"): (0.015, 0.03),
    ("siglip", "int8"): (0.02, 0.12),
}
MAX_MEAN_PIXEL_ERROR = 0.05  # in levels of 255


def create_backbones(root):
    """Write a backbone of each family. Unlike torch's, RandomState's stream is stable across versions."""
    directories = {}
    for family, config in MODEL_CONFIGS.items():
        directory = root / family
        directory.mkdir()
        model_config = {"embed_dim": DIM, "text_cfg": TEXT_CONFIG} | config
        (directory / CONFIG_FILE_NAME).write_text(json.dumps({"model_cfg": model_config}))
        model = open_clip.create_model(f"local-dir:{directory}", load_weights=False)
        random, weights = np.random.RandomState(0), {}
        for name, tensor in sorted(model.state_dict().items()):
            scale = np.prod(tensor.shape[1:]) ** -0.5 if tensor.ndim > 1 else 0.1
            mean = 1 if tensor.ndim == 1 and name.endswith(("weight", "running_var")) else 0
            weights[name] = np.asarray(random.normal(mean, scale, tensor.shape), np.float32)
        if family == "siglip":  # makes the last MLP sparse, as in SigLIP2
            weights["visual.trunk.blocks.2.mlp.fc1.weight"] *= 4
            weights["visual.trunk.blocks.2.mlp.fc1.bias"] -= 10
        save_file(weights, directory / WEIGHTS_FILE_NAME)
        directories[family] = str(directory)
    return directories


def encode_png(image, **options):
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()


def compute_pixels(backbones):
    """Return the views of files that each take another path through decoding."""
    exif = Image.Exif()
    exif[0x0112] = 6  # rotated by 90 degrees
    transparent = Image.fromarray(data.chelsea())
    transparent.putalpha(Image.linear_gradient("L").resize(transparent.size))
    contents = {
        "large_jpeg": (files("skimage") / "data/retina.jpg").read_bytes(),
        "jpeg_with_profile": (files("skimage") / "data/rocket.jpg").read_bytes(),
        "small_png": encode_png(Image.fromarray(data.coffee()[::8, ::8])),
        "rotated_png": encode_png(Image.fromarray(data.astronaut()), exif=exif),
        "transparent_png": encode_png(transparent),
        "16_bit_png": encode_png(Image.fromarray(data.camera().astype(np.uint16) * 250)),
    }
    pixels = {}
    for name, content in contents.items():
        for tiles in (1, 2):
            encoder = ImageEncoder.create(backbones["vit"], View(size=32, tiles=tiles))
            pixels[f"{name}-{tiles}"] = cut_views(encoder._load_square(content), encoder.size, tiles).numpy()
    return pixels


def select_precision(precision, cache_directory):
    """Use an empty cache, since a tower that was converted earlier would hide a change."""
    return patch.dict(
        os.environ,
        WORDSIGHT_DEVICE="cpu",
        WORDSIGHT_PRECISION=precision,
        WORDSIGHT_CACHE=str(cache_directory),
    )


def compute_image_rows(backbone, precision):
    """Return stored rows as bytes [images, row size]. The inputs have the view's size, so none is resized."""
    with tempfile.TemporaryDirectory() as cache_directory, select_precision(precision, cache_directory):
        encoder = ImageEncoder.create(backbone, View(size=None, tiles=1))
        sources = (data.astronaut(), data.coffee(), data.immunohistochemistry(), data.chelsea())
        images = [source[70 : 70 + encoder.size, 150 : 150 + encoder.size] for source in sources]
        return np.array([list(row) for rows in encoder.encode_rows(images) for row in rows], np.uint8)


def summarize_int8_graph(backbone):
    """Return the int8 graph's operators and the norms of its constants, both sorted to ignore order."""
    size = ImageEncoder.create(backbone, View(size=None, tiles=1)).size
    graph = build_tower_graph(backbone, size, int8=True, merge_tokens=True)
    operators = np.sort([node.op_type for node in graph.nodes])
    return operators, np.sort(
        [np.linalg.norm(constant.astype(float)) for constant in graph.constants.values()]
    )


def compute_text_vectors(backbone):
    """Return the unit vectors of the texts, followed by those of their tokens."""
    with tempfile.TemporaryDirectory() as cache_directory, select_precision("fp32", cache_directory):
        (rows,) = TextEncoder(backbone, tokens=True).encode_rows(TEXTS)
    pooled, tokens, _ = unpack_plain_rows(rows, DIM)
    return np.concatenate([unit(pooled).numpy(), unit(tokens).numpy()])


def measure_distances(actual_rows, expected_rows):
    """Return each image's distance between the global vectors, and its mean distance between the regions."""
    actual = Features.from_rows([row.tobytes() for row in actual_rows], DIM)
    expected = Features.from_rows([row.tobytes() for row in expected_rows], DIM)
    return (actual.pooled - expected.pooled).norm(dim=-1), (actual.regions - expected.regions).norm(
        dim=-1
    ).mean(1)


def load_reference(path):
    assert path.is_file(), f"{path.name} is missing: run `python tests/{Path(__file__).name}`"
    with np.load(path) as arrays:
        return dict(arrays)


@pytest.fixture(scope="module")
def reference_backbones(tmp_path_factory):
    return create_backbones(tmp_path_factory.mktemp("backbones"))


def test_pixels_match_reference(reference_backbones):
    actual, expected = compute_pixels(reference_backbones), load_reference(PIXEL_REFERENCE)
    assert actual.keys() == expected.keys()
    for name, pixels in actual.items():
        error = np.abs(pixels.astype(int) - expected[name]).mean()
        assert error < MAX_MEAN_PIXEL_ERROR, f"{name} changed: increment IMAGE_ALGORITHM_VERSION"


@pytest.mark.parametrize(("family", "precision"), MAX_DISTANCES)
def test_image_features_match_reference(reference_backbones, family, precision):
    actual = compute_image_rows(reference_backbones[family], precision)
    expected = load_reference(TOWER_REFERENCE)[f"{family}-{precision}"]
    message = "the features changed: increment TOWER_ALGORITHM_VERSION"
    assert actual.shape == expected.shape, message
    pooled_distances, region_distances = measure_distances(actual, expected)
    max_pooled_distance, max_region_distance = MAX_DISTANCES[family, precision]
    assert pooled_distances.mean() < max_pooled_distance, message
    assert region_distances.mean() < max_region_distance, message


@pytest.mark.parametrize("family", MODEL_CONFIGS)
def test_int8_graph_matches_reference(reference_backbones, family):
    operators, norms = summarize_int8_graph(reference_backbones[family])
    reference = load_reference(TOWER_REFERENCE)
    message = "the graph changed: increment TOWER_ALGORITHM_VERSION"
    np.testing.assert_array_equal(operators, reference[f"{family}-operators"], message)
    np.testing.assert_allclose(norms, reference[f"{family}-norms"], rtol=5e-3, err_msg=message)


@pytest.mark.parametrize("family", ["vit", "siglip"])
def test_text_vectors_match_reference(reference_backbones, family):
    actual, expected = (
        compute_text_vectors(reference_backbones[family]),
        load_reference(TEXT_REFERENCE)[family],
    )
    message = "the vectors changed: increment TEXT_ALGORITHM_VERSION"
    assert actual.shape == expected.shape, message
    distances = np.linalg.norm(actual - expected, axis=1)
    assert distances.mean() < 1e-3 and distances.max() < 0.02, message  # one int8 step moves a token by 0.003


def get_cache_keys(backbone):
    return {
        "images": ImageEncoder.create(backbone, View(size=None, tiles=1)).identity,
        "towers": versions.get_tower_version_hash(),
        "texts": TextEncoder(backbone, tokens=True).identity,
    }


def get_changed_keys(backbone, previous_keys):
    return {name for name, key in get_cache_keys(backbone).items() if key != previous_keys[name]}


@pytest.mark.parametrize(
    ("constant", "expected"),
    [
        ("IMAGE_ALGORITHM_VERSION", {"images"}),
        ("TOWER_ALGORITHM_VERSION", {"images", "towers"}),
        ("TEXT_ALGORITHM_VERSION", {"texts"}),
    ],
)
def test_algorithm_version_changes_only_dependent_keys(reference_backbones, monkeypatch, constant, expected):
    keys = get_cache_keys(reference_backbones["vit"])
    monkeypatch.setattr(versions, constant, getattr(versions, constant) + 1)
    assert get_changed_keys(reference_backbones["vit"], keys) == expected


@pytest.mark.parametrize(
    ("library", "new_version", "expected"),
    [
        ("pillow", "1.3.0", {"images"}),
        ("onnxruntime", "1.3.0", {"images", "towers"}),
        ("torch", "1.3.0", {"texts"}),
        ("torch", "1.2.4+cpu", set()),
        ("pillow", "1.2.4", set()),
    ],
)
def test_library_version_changes_only_dependent_keys(
    reference_backbones, monkeypatch, library, new_version, expected
):
    installed = {}
    monkeypatch.setenv("WORDSIGHT_PRECISION", "int8")
    monkeypatch.setattr(versions, "version", lambda name: installed.get(name, "1.2.3"))
    monkeypatch.setattr(versions, "_get_minor_version", versions._get_minor_version.__wrapped__)
    keys = get_cache_keys(reference_backbones["vit"])
    installed[library] = new_version
    assert get_changed_keys(reference_backbones["vit"], keys) == expected


def compute_tower_reference(backbones):
    arrays = {}
    for family, backbone in backbones.items():
        arrays[f"{family}-operators"], arrays[f"{family}-norms"] = summarize_int8_graph(backbone)
        for precision in ("fp32", "int8"):
            arrays[f"{family}-{precision}"] = compute_image_rows(backbone, precision)
    return arrays


def write_missing_references():
    """Write the references of new versions and delete those of old ones. Existing ones are never changed."""
    with tempfile.TemporaryDirectory() as root:
        backbones = create_backbones(Path(root))
        references = {
            PIXEL_REFERENCE: compute_pixels(backbones),
            TOWER_REFERENCE: compute_tower_reference(backbones),
            TEXT_REFERENCE: {family: compute_text_vectors(backbones[family]) for family in ("vit", "siglip")},
        }
    REFERENCE_DIRECTORY.mkdir(exist_ok=True)
    for path in set(REFERENCE_DIRECTORY.glob("*.npz")) - set(references):
        path.unlink()
    for path, arrays in references.items():
        if not path.exists():
            np.savez_compressed(path, **arrays)
            print(f"wrote {path}")


if __name__ == "__main__":
    write_missing_references()
