"""Files that released versions wrote, and the tiny backbone and images that they were written with.

version_1 is from commit d79c709, and version_2 from 33f9f64. Never regenerate them. version_2 is a user's
working directory: the adapted tagger `pets` and the class list `list.txt` were each reviewed, "red bus" was
added to `pets-taught`, and that tagger then wrote two sidecars. Its project is zipped to hide it from DVC.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

BACKBONE_DIRECTORY = Path(__file__).with_name("backbone")
VERSION_1_DIRECTORY = Path(__file__).with_name("version_1")
VERSION_2_DIRECTORY = Path(__file__).with_name("version_2")


def create_backbone(directory):
    """Regenerate the weights, which are too large to commit. RandomState's stream is stable."""
    generator, weights = np.random.RandomState(0), {}
    for name, shape in json.loads((BACKBONE_DIRECTORY / "shapes.json").read_bytes()).items():
        scale = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        is_gain = len(shape) == 1 and name.endswith("weight")
        weights[name] = np.asarray(generator.standard_normal(shape) * scale + is_gain, np.float32)
    directory.mkdir()
    shutil.copy(BACKBONE_DIRECTORY / "open_clip_config.json", directory)
    save_file(weights, directory / "open_clip_model.safetensors")
    return directory


def create_images(directory):
    generator = np.random.RandomState(0)
    directory.mkdir()
    for index in range(12):
        colours = generator.randint(0, 256, (2, 2, 3)).astype(np.uint8)
        Image.fromarray(colours.repeat(32, 0).repeat(32, 1)).save(directory / f"{index:02}.png")
    return sorted(directory.iterdir())
