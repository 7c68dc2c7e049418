"""The Python API."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from pipeline_lib.errors import InputError
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.vocabulary import Vocabulary

IMAGES = np.tile(np.random.default_rng(1).integers(0, 256, (6, 1, 1, 3), dtype=np.uint8), (1, 40, 50, 1))


def test_paths_images_and_arrays_agree_singly_and_in_batches(tiny_tagger, tmp_path):
    tagger = Tagger.load(shutil.copytree(tiny_tagger, tmp_path / "moved"))
    expected = tagger.probabilities(IMAGES)
    path = tmp_path / "image.png"
    Image.fromarray(IMAGES[2]).save(path)
    for image in (path, str(path), Image.open(path), IMAGES[2]):
        np.testing.assert_allclose(tagger.probabilities(image), expected[2], atol=1e-4)
    for tags, row in zip(tagger.tag_all(IMAGES), expected, strict=True):
        assert list(tags) == [tagger.classes[i] for i in np.argsort(-row) if row[i] >= 0.5]
    assert list(tagger.tag(path, {"cat": 1, "dog": 0, "red car": 1})) == ["dog"]
    assert tagger.probabilities([]).shape == (0, 3)
    maps = tagger.heat_maps(path)
    assert maps.min() == 0 and maps.max((1, 2)) == pytest.approx(expected[2], abs=1e-4)


def test_invalid_inputs_raise_input_error(tiny_tagger, backbones, tmp_path):
    with pytest.raises(InputError, match="is not a tagger"):
        Tagger.load(tmp_path)
    with pytest.raises(InputError, match="another backbone"):
        Tagger.load(tiny_tagger, backbone=backbones["resnet"]).tag(IMAGES[0])
    with pytest.raises(InputError, match="'cow'"):
        Tagger.load(tiny_tagger).tag(IMAGES[0], {"cow": 0.1})
    with pytest.raises(InputError, match=r"gone\.jpg"):
        Tagger.load(tiny_tagger).probabilities([IMAGES[0], tmp_path / "gone.jpg"])
    file = shutil.copytree(tiny_tagger, tmp_path / "newer") / "tagger.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        Tagger.load(file.parent)


def test_parent_probability_is_at_least_child_probability(tiny_tagger):
    flat = Tagger.load(tiny_tagger)
    nested = Vocabulary(
        [replace(flat.vocabulary.definitions[0], parent="dog"), *flat.vocabulary.definitions[1:]]
    )
    before, after = flat.probabilities(IMAGES), replace(flat, vocabulary=nested).probabilities(IMAGES)
    assert (before[:, 0] > before[:, 1]).any()
    assert (after[:, 1] == before[:, :2].max(1)).all() and (after[:, [0, 2]] == before[:, [0, 2]]).all()
