"""Sidecars with a version 1 record.

Commit 33f9f64 wrote the files in xmp_version_1; never regenerate them. On each image, /taggers/pets.txt
(`PET_CLASSES`) wrote animal > dog, and /taggers/weather.txt (rain, fog) wrote rain.
"""

import shutil
from pathlib import Path

import pytest
from xmp_helpers import (
    LIGHTROOM,
    RATING,
    SUBJECT,
    create_writer,
    edit_metadata,
    get_sidecar_path,
    read_as_immich,
    read_xmp,
    save_as_darktable,
    untag_image,
)

PET_CLASSES = ["animal>dog", "animal>cat", *(f"thing {index}" for index in range(77))]
PETS_PATH = "/taggers/pets.txt"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(Path(__file__).with_name("xmp_version_1"), tmp_path / "images")


@pytest.mark.parametrize(
    ("source", "classes", "is_owner"),
    [
        pytest.param(PETS_PATH, PET_CLASSES, True, id="unchanged"),
        pytest.param(PETS_PATH, ["animal>cat"], True, id="trimmed"),
        pytest.param("/taggers/pets-taught", [*PET_CLASSES, "fox"], True, id="taught"),
        pytest.param("/moved/pets.txt", PET_CLASSES, True, id="moved"),
        pytest.param("/taggers/similar.txt", PET_CLASSES[:-1], False, id="similar"),
        pytest.param("/taggers/weather.txt", ["animal>cat"], False, id="unrelated at a reused path"),
    ],
)
def test_only_the_same_tagger_corrects_its_keywords(directory, source, classes, is_owner):
    image = directory / "existing.jpg"
    create_writer(["snow"], "other", "other.txt").write_tags(image, ["snow"])  # migrates the record
    create_writer(classes, "new id", source).write_tags(image, ["cat"])
    expected = {"trips/hills", "rain", "snow", "animal/cat"} | (set() if is_owner else {"animal/dog"})
    assert read_as_immich(image) == expected


def test_untag_deletes_a_created_sidecar(directory):
    assert untag_image(directory / "created.jpg") == 2
    assert not (directory / "created.jpg.xmp").exists()


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_harmful_copies_are_removed(directory, is_saved_again):
    image, sidecar = directory / "created.jpg", directory / "created.jpg.xmp"
    if is_saved_again:
        edit_metadata(sidecar, {RATING: "5"})
    else:
        edit_metadata(image, {RATING: "5"})
    create_writer(PET_CLASSES, source=PETS_PATH).write_tags(image, ["dog"])
    properties = read_xmp(sidecar)
    assert not [key for key in properties if "Regions" in key or "Date" in key]
    assert (properties[RATING], read_as_immich(image)) == ("5", {"Rome", "animal/dog", "rain"})


def test_untag_removes_the_list_that_version_1_created(directory):
    untag_image(directory / "existing.jpg")
    assert read_xmp(directory / "existing.jpg.xmp") == {
        SUBJECT: {"hills", "trips"},
        LIGHTROOM: {"trips|hills"},
    }


def test_edits_made_before_the_migration_are_kept(directory):
    image = directory / "existing.jpg"
    save_as_darktable(get_sidecar_path(image), "trips|hills", "trips|coast", "rain")
    create_writer(PET_CLASSES, source=PETS_PATH).write_tags(image, ["dog"])
    assert read_as_immich(image) == {"trips/hills", "trips/coast", "rain"}
    untag_image(image)
    expected = {SUBJECT: {"trips", "hills", "coast"}, LIGHTROOM: {"trips|hills", "trips|coast"}}
    assert read_xmp(get_sidecar_path(image)) == expected
