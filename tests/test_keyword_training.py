"""`wordsight build --train` on a photo library with keywords."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import require_executable
from PIL import Image
from typer.testing import CliRunner
from xmp_helpers import create_image, get_sidecar_path, save_as_darktable, tag_image

from pipeline_lib.cli.main import app
from pipeline_lib.datasets.keywords import read_keyword_library
from pipeline_lib.library.building import build
from pipeline_lib.library.index import Index
from pipeline_lib.tagger.example_record import remove_examples
from pipeline_lib.tagger.keyword_tuning import _sample_rows, estimate_label_frequencies
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary
from pipeline_lib.xmp.files import SidecarLocator
from pipeline_lib.xmp.sidecars import read_user_keywords
from wordsight import InputError, Tagger

VOCABULARY = Vocabulary(
    [
        ClassDefinition("animal", "animal"),
        ClassDefinition("dog", "dog", synonyms=("puppy",), parent="animal"),
        ClassDefinition("red car", "red car"),
        ClassDefinition("Straße", "Straße"),
    ]
)


def run_exiftool(*arguments):
    command = [require_executable("exiftool"), "-quiet", "-overwrite_original", *arguments]
    subprocess.run(command, check=True, capture_output=True)


def read_positives(directory):
    images = read_keyword_library(directory, VOCABULARY).labelled
    assert 0 not in images.labels
    return {
        path.name: {name for name, label in zip(images.classes, labels, strict=True) if label == 1}
        for path, labels in zip(images.paths, images.labels, strict=True)
    }


def read_names(image_path):
    return {name for keyword in read_user_keywords(image_path, SidecarLocator()) for name in keyword}


def test_keywords_of_every_source_match_classes(tmp_path):
    arguments = {
        "xmp.jpg": "-XMP-dc:Subject=DOG",
        "iptc.jpg": "-IPTC:Keywords=Straße",
        "windows.jpg": "-EXIF:XPKeywords=holiday;Red_Car",
        "hierarchy.png": "-XMP-lr:HierarchicalSubject=Pets|Puppy|Rex",
        "unrelated.jpg": "-XMP-dc:Subject=holiday",
    }
    for name in [*arguments, "sidecar.jpg", "adobe.jpg", "none.jpg"]:
        create_image(tmp_path / name)
    arguments |= {"sidecar.jpg.xmp": "-XMP-digiKam:TagsList=Animal/Fox", "adobe.xmp": "-Subject=red car"}
    run_exiftool(*(item for name, tag in arguments.items() for item in (tag, tmp_path / name, "-execute")))
    assert read_positives(tmp_path) == {
        "xmp.jpg": {"animal", "dog"},
        "iptc.jpg": {"Straße"},
        "windows.jpg": {"red car"},
        "hierarchy.png": {"animal", "dog"},
        "sidecar.jpg": {"animal"},
        "adobe.jpg": {"red car"},
    }


def test_own_keywords_are_never_read(tmp_path):
    image = create_image(tmp_path / "a.jpg")
    run_exiftool("-XMP-dc:Subject=beach", image)
    sidecar = tag_image(image, "animal>dog", "beach")
    assert read_names(image) == {"beach"}

    # A photo manager copies the sidecar's keywords into the image, and the user adds one.
    run_exiftool("-tagsFromFile", sidecar, "-Subject", "-HierarchicalSubject", image)
    run_exiftool("-XMP-dc:Subject+=red car", sidecar)
    content = sidecar.read_bytes()
    assert read_names(image) == {"beach", "red car"}
    assert sidecar.read_bytes() == content


def test_embedded_keyword_that_the_user_deleted_in_the_sidecar_is_not_read(tmp_path):
    image = create_image(tmp_path / "a.jpg")
    run_exiftool("-XMP-dc:Subject=beach", image)
    save_as_darktable(tag_image(image, "animal>dog"), "animal|dog", "places|park")
    assert read_names(image) == {"places", "park"}


def test_own_keywords_of_a_version_1_sidecar_are_never_read(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("xmp_version_1"), tmp_path / "images")
    for image in directory.glob("*.jpg"):
        assert b"rain" in get_sidecar_path(image).read_bytes()
        assert read_names(image).isdisjoint({"animal", "dog", "rain"})


def test_corrupt_sidecar_is_reported_and_skipped(tmp_path, caplog):
    run_exiftool("-Subject=dog", create_image(tmp_path / "a.jpg"), create_image(tmp_path / "b.jpg"))
    (tmp_path / "b.jpg.xmp").write_text("<x:xmpmeta")
    assert list(read_positives(tmp_path)) == ["a.jpg"]
    assert "b.jpg.xmp" in caplog.text


def test_keywords_that_match_no_class_are_named(tmp_path):
    run_exiftool("-Subject=holiday", create_image(tmp_path / "a.jpg"))
    with pytest.raises(InputError, match=r"labels none of the classes .* 'holiday'"):
        read_keyword_library(tmp_path, VOCABULARY)


def test_other_label_sources_take_precedence(tmp_path):
    run_exiftool("-Subject=dog", create_image(tmp_path / "a.jpg"), create_image(tmp_path / "b.jpg"))
    (tmp_path / "export.json").write_text('{"albums": []}')
    (tmp_path / "red car").mkdir()
    create_image(tmp_path / "red car/c.jpg")
    assert list(read_positives(tmp_path)) == ["a.jpg", "b.jpg"]

    table = tmp_path / "labels.csv"
    table.write_text("path,dog\na.jpg,0\n")
    assert read_keyword_library(tmp_path, VOCABULARY) is None
    table.unlink()
    create_image(tmp_path / "red car/d.jpg")
    assert read_keyword_library(tmp_path, VOCABULARY) is None


def test_build_learns_a_class_from_a_third_of_its_positives(backbones, tmp_path):
    generator = np.random.default_rng(0)
    library = tmp_path / "library"
    library.mkdir()
    colours = np.tile([[220, 30, 30], [30, 30, 220]], (40, 1))
    images = (colours[:, None, None] + generator.integers(-30, 30, (80, 8, 8, 3))).astype(np.uint8)
    paths = [library / f"{index:02}.png" for index in range(60)]
    for path, pixels in zip(paths, images, strict=False):
        Image.fromarray(pixels).save(path)
    run_exiftool(
        "-Subject=Cat", *paths[0::6], "-execute", "-overwrite_original", "-Subject=Dog", *paths[1::6]
    )
    classes = tmp_path / "classes.txt"
    classes.write_text("cat\ndog\nred car\n")

    arguments = ["build", classes, "--train", library, "-o", tmp_path / "out", "--backbone", backbones["vit"]]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    probabilities = Tagger.load(tmp_path / "out").probabilities(images[60:])
    initial_probabilities = Tagger.from_classes(classes, backbone=backbones["vit"]).probabilities(images[60:])
    assert probabilities[0::2, 0].min() > probabilities[1::2, 0].max()
    assert probabilities[1::2, 1].min() > probabilities[0::2, 1].max()
    np.testing.assert_allclose(probabilities[:, 2], initial_probabilities[:, 2], atol=1e-6)

    tagger = build(["cat", "dog", "red car"], train=library, backbone=backbones["vit"])
    np.testing.assert_allclose(tagger.probabilities(images[60:]), probabilities, atol=1e-5)
    # Later labels for the same images replace all that the keywords taught.
    features = Index(tagger.encoder, paths)[:]
    assert tagger.probe.tensors["bias"].abs().max() > 0.1
    assert remove_examples(tagger.probe, features, torch.ones(60, 3)).tensors["bias"].abs().max() < 0.01


def test_label_frequencies_of_a_calibrated_tagger_are_recovered():
    generator = torch.Generator().manual_seed(0)
    probabilities, expected = torch.rand(20_000, 3, generator=generator), torch.tensor([0.05, 0.3, 0.9])
    labels = torch.where(torch.bernoulli(probabilities * expected, generator=generator) == 1, 1, -1)
    torch.testing.assert_close(estimate_label_frequencies(probabilities, labels), expected, atol=0.02, rtol=0)


def test_sample_of_a_large_library_is_bounded_and_keeps_the_class_balance():
    offsets = torch.randn(50_000, generator=torch.Generator().manual_seed(0))
    labels = torch.where(torch.arange(50_000) < 5000, 1, -1)
    rows, weights = _sample_rows(offsets, labels)
    assert len(rows) == 4000
    assert [weights[labels[rows] == label].sum() for label in (1, -1)] == [5000, 45_000]


def test_library_with_only_own_keywords_is_explained(tmp_path, caplog):
    tag_image(create_image(tmp_path / "a.jpg"), "beach")
    with caplog.at_level("INFO"):
        assert read_keyword_library(tmp_path, VOCABULARY) is None
    assert "those that wordsight wrote do not count" in caplog.text
