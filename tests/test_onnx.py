"""An exported tagger matches `tag`, and needs only ONNX Runtime, NumPy and Pillow."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from released import VERSION_1_DIRECTORY, create_backbone, create_images
from skimage import data

from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.errors import InputError
from pipeline_lib.tagger.onnx_export import export_onnx
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

ROOT = Path(__file__).parents[1]
IMAGES = [
    data.astronaut()[::3, ::2],
    data.chelsea()[::2, ::2],
    data.coffee()[::4, ::4],
    data.colorwheel()[::3],
]


@pytest.fixture(autouse=True)
def use_cpu(monkeypatch):
    monkeypatch.setenv("WORDSIGHT_DEVICE", "cpu")


@pytest.fixture(scope="module")
def exported(tiny_tagger, tmp_path_factory):
    file = tmp_path_factory.mktemp("export") / "model.onnx"
    result = subprocess.run(
        [sys.executable, "-c", "from pipeline_lib.cli.main import main; main()", "export", tiny_tagger, file],
        env=os.environ | {"WORDSIGHT_DEVICE": "cpu"},
        capture_output=True,
        text=True,
    )
    unexpected_lines = [line for line in result.stderr.splitlines() if not line.startswith("Converting the")]
    assert (result.returncode, unexpected_lines) == (0, [])
    return file


def run_model(file, images):
    session = onnxruntime.InferenceSession(file)
    (pixels,) = session.get_inputs()
    squares = [Image.fromarray(image).resize(pixels.shape[1:3]) for image in images]
    return session.run(["probabilities"], {pixels.name: np.stack(squares)})[0]


def test_export_has_documented_interface_and_no_local_paths(exported):
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported)
    assert [(node_arg.type, node_arg.shape) for node_arg in session.get_inputs()] == [
        ("tensor(uint8)", ["photos", 64, 64, 3])
    ]
    assert [(node_arg.name, node_arg.shape) for node_arg in session.get_outputs()] == [
        ("probabilities", ["photos", 3]),
        ("tags", ["photos", 3]),
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["cat", "dog", "red car"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["thresholds"]) == [0.5] * 3
    assert str(ROOT).encode() not in exported.read_bytes()


def test_manual_example_matches_tagger(exported, tiny_tagger, tmp_path):
    """The image is large and has an Exif rotation, and importing wordsight or torch is blocked."""
    exif = Image.Exif()
    exif[0x0112] = 6
    tagger, tags = Tagger.load(tiny_tagger), {}
    for image in IMAGES:
        if not tags:
            Image.fromarray(image).resize((500, 400)).save(tmp_path / "photo.jpg", exif=exif)
            tags = tagger.tag(tmp_path / "photo.jpg")
    (tmp_path / "model.onnx").symlink_to(exported)
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text(), re.DOTALL)[1]
    block_imports = "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'pipeline_lib']))\n"
    result = subprocess.run(
        [sys.executable, "-c", block_imports + example], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert tags and result.stdout.splitlines() == [
        f"{name} {tags[name]:.2f}" for name in tagger.classes if name in tags
    ]


@pytest.mark.parametrize("mode", ["RGBA", "I;16"])
def test_manual_example_reads_transparent_and_16_bit_images(
    mode, exported, tiny_tagger, tmp_path, monkeypatch
):
    image = Image.fromarray(IMAGES[0])
    if mode == "RGBA":
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    else:
        image = Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257)
    monkeypatch.chdir(tmp_path)
    image.save("photo.jpg", "PNG")
    Path("model.onnx").symlink_to(exported)
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text(), re.DOTALL)[1], namespace)
    expected = Tagger.load(tiny_tagger).probabilities("photo.jpg")
    np.testing.assert_allclose(namespace["probabilities"][0], expected, atol=0.01)


def test_probabilities_are_independent_of_batch(exported):
    assert np.array_equal(run_model(exported, IMAGES)[2:3], run_model(exported, IMAGES[2:3]))


@pytest.mark.parametrize(
    ("family", "size", "tiles"), [("siglip", 144, 2), ("siglip", 224, 1), ("resnet", 64, 1)]
)
def test_export_includes_tiles_groups_and_parents(backbones, tiny_tagger, tmp_path, family, size, tiles):
    """Both SigLIP sizes have enough patches for low-rank storage, and 224 pixels for token merging."""
    tags = [
        ClassDefinition("pet", "pet"),
        ClassDefinition("猫", "cat", parent="pet", group="kind"),
        ClassDefinition("dog", "dog", group="kind"),
    ]
    encoder = ImageEncoder.create(backbones[family], View(size=size, tiles=tiles))
    tagger = replace(Tagger.load(tiny_tagger), encoder=encoder, vocabulary=Vocabulary(tags))
    export_onnx(tagger, tmp_path / "model.onnx")
    np.testing.assert_allclose(
        run_model(tmp_path / "model.onnx", IMAGES), tagger.probabilities(IMAGES), atol=0.01
    )


def test_paper_methods_export_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")
    tagger = Tagger.load(
        VERSION_1_DIRECTORY / "taggers/paper", backbone=create_backbone(tmp_path / "backbone")
    )
    images = [np.asarray(Image.open(path).convert("RGB")) for path in create_images(tmp_path / "photos")]
    export_onnx(tagger, tmp_path / "model.onnx")
    np.testing.assert_allclose(
        run_model(tmp_path / "model.onnx", images), tagger.probabilities(images), atol=1e-3
    )
    assert b"DynamicQuantizeMatMul" not in (tmp_path / "model.onnx").read_bytes()


def test_export_replaces_only_earlier_exports(exported, tiny_tagger, tmp_path):
    tagger, file = Tagger.load(tiny_tagger), tmp_path / "model.onnx"
    other = onnx.load(exported)
    other.producer_name = "someone else"
    onnx.save(other, file)
    with pytest.raises(InputError, match="--force"):
        export_onnx(tagger, file)
    assert onnx.load(file) == other
    file.write_bytes(exported.read_bytes()[:999])
    export_onnx(tagger, file)
    assert file.read_bytes() == exported.read_bytes()


def test_session_does_not_start_telemetry(tmp_path):
    script = """
import onnx.parser
from pipeline_lib.backbones.onnx.sessions import create_session

header = '<ir_version: 10, opset_import: ["": 21]>'
model = onnx.parser.parse_model(header + "identity (float[1] x) => (float[1] y) { y = Identity(x) }")
create_session(model.SerializeToString())
"""
    # conftest.py sets ORT_DISABLE_TELEMETRY, so the environment is not inherited.
    environment = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)
    assert list(tmp_path.iterdir()) == []  # telemetry would store a device id and a session file
