"""wordsight inside another program changes no global settings, and does not hang after a fork."""

import os
import subprocess
import sys

import pillow_heif
import pytest
from PIL import Image

CHECK_PILLOW_SETTINGS = """
import sys
from PIL import Image, PngImagePlugin

def get_settings():
    Image.init()
    return Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, Image.core.get_block_size(), set(Image.OPEN)

expected = get_settings()
from pipeline_lib.photos.decoding import load_image
assert load_image(sys.argv[1]).size == (64, 48)
assert get_settings() == expected
"""

CHECK_FORKED_CHILD = """
import multiprocessing, sys
import numpy as np, torch
from wordsight import Tagger

def compute_probabilities():
    torch.ones(10**6).exp()  # large enough for OpenMP's threads, unlike a tiny tagger
    return tagger.probabilities(np.zeros((4, 8, 8, 3), np.uint8))

torch.set_num_threads(2)
tagger = Tagger.load(sys.argv[1])
expected = compute_probabilities()
with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_array_equal(pool.apply_async(compute_probabilities).get(timeout=120), expected)
np.testing.assert_array_equal(compute_probabilities(), expected)
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True)


def test_import_and_decoding_leave_pillow_settings_unchanged(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 48))).save(tmp_path / "a.heic")
    result = run_python(CHECK_PILLOW_SETTINGS, tmp_path / "a.heic")
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_forked_child_gives_the_same_probabilities(tiny_tagger):
    result = run_python(CHECK_FORKED_CHILD, tiny_tagger)
    assert result.returncode == 0, result.stderr
