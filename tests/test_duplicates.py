import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from skimage import data

from pipeline_lib.datasets.duplicates import find_duplicates
from pipeline_lib.datasets.manifest import build_manifest, find_shared_images
from pipeline_lib.datasets.matching import create_unlabelled_set
from pipeline_lib.store.cache import use_temporary_cache

TRANSFORMS = {
    "low_quality.jpg": lambda image: image,
    "half.jpg": lambda image: image.reduce(2),
    "quarter.webp": lambda image: image.reduce(4),
    "nearest.png": lambda image: image.resize((200, 150), Image.Resampling.NEAREST),
    "square.png": lambda image: image.resize((224, 224)),
    "enlarged.jpg": lambda image: image.resize((901, 677)),
    "rotated.jpg": lambda image: image.transpose(Image.Transpose.ROTATE_270),
}


@pytest.fixture(scope="module")
def originals():
    names = ("astronaut", "chelsea", "coffee", "rocket", "camera", "brick")
    return [Image.fromarray(getattr(data, name)()).convert("RGB") for name in names]


def save_images(directory, images, name="image.jpg", quality=90):
    paths = [directory / f"{index}_{name}" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path, quality=quality, compress_level=1)
    return paths


def find_pairs(paths):
    return [(duplicate.original_row, duplicate.row) for duplicate in find_duplicates(paths)]


def create_manifest(paths):
    return build_manifest(create_unlabelled_set(paths))[0]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_copy_is_paired_with_its_original(name, originals, tmp_path):
    copies = save_images(tmp_path, list(map(TRANSFORMS[name], originals)), name, quality=40)
    paths = save_images(tmp_path, originals) + copies
    assert find_pairs(paths) == [(row, row + len(originals)) for row in range(len(originals))]


def test_group_of_copies_has_one_original(originals, tmp_path):
    paths = save_images(tmp_path, [originals[0].resize((side, side)) for side in range(100, 200, 5)])
    paths.append(shutil.copy(paths[0], tmp_path / "identical.jpg"))
    duplicates = find_duplicates(paths)
    assert find_pairs(paths) == [(0, row) for row in range(1, len(paths))]
    assert [duplicate.is_identical for duplicate in duplicates] == [False] * 19 + [True]
    assert all(0 <= duplicate.distance <= 1 for duplicate in duplicates)


def test_frames_with_a_small_moving_object_are_distinct(originals, tmp_path):
    frames = [originals[1].copy() for _ in range(5)]
    for index, frame in enumerate(frames):
        ImageDraw.Draw(frame).rectangle((100 + 10 * index, 200, 115 + 10 * index, 230), "white")
    assert find_pairs(save_images(tmp_path, frames)) == []


def test_colours_of_equal_brightness_on_a_plain_background_are_distinct(tmp_path):
    images = [Image.new("RGB", (200, 200), "white") for _ in range(3)]
    for image, colour in zip(images, [(200, 34, 0), (0, 136, 0), (0, 87, 255)], strict=True):
        ImageDraw.Draw(image).ellipse((70, 80, 130, 120), colour)
    assert find_pairs(save_images(tmp_path, images)) == []


def test_pages_with_one_layout_and_different_text_are_distinct(tmp_path):
    generator = np.random.default_rng(0)
    pages = [Image.new("L", (600, 800), "white") for _ in range(5)]
    for page in pages:
        for top in range(60, 740, 20):
            line = "".join(generator.choice(list("abcdefghijklmnopqrstuvwxyz     "), 70))
            ImageDraw.Draw(page).text((60, top), line, font_size=14)
    assert find_pairs(save_images(tmp_path, pages)) == []


def test_blank_images_match_only_identical_files(tmp_path):
    images = [Image.new("L", (64, 64), level) for level in (0, 1, 128, 255, 255)]
    assert find_pairs(save_images(tmp_path, images, "blank.png")) == [(3, 4)]


def test_unreadable_files_are_ignored(originals, tmp_path):
    corrupt_paths = [tmp_path / "a.jpg", tmp_path / "b.jpg"]
    for path in corrupt_paths:
        path.write_text("not an image")
    paths = [*corrupt_paths, tmp_path / "missing.jpg", *save_images(tmp_path, [originals[0]] * 2)]
    assert find_pairs(paths) == [(3, 4)]
    assert find_pairs(corrupt_paths) == find_pairs([]) == []


def test_replaced_file_is_compared_by_its_new_content(originals, tmp_path):
    paths = save_images(tmp_path, originals[:2])
    assert find_pairs(paths) == []
    originals[0].reduce(2).save(paths[1])
    assert find_pairs(paths) == [(0, 1)]


def test_leakage_check_finds_resized_copy(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    evaluation = create_manifest(save_images(tmp_path, originals[:3]))
    training_paths = save_images(tmp_path, [originals[3], originals[1].reduce(3)], "training.png")
    training = create_manifest(training_paths)
    monkeypatch.chdir(tmp_path.parent)
    with use_temporary_cache():
        assert find_shared_images(training, evaluation, tmp_path).tolist() == [False, True]
        training_paths[1].unlink()  # a review also trains on images whose disk is offline
        assert find_shared_images(training, evaluation, tmp_path).tolist() == [False, True]
