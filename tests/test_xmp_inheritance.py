"""A new sidecar repeats the metadata that it hides, and nothing else."""

import json
import subprocess

import pytest
from conftest import require_executable
from xmp_helpers import (
    DIGIKAM,
    LIGHTROOM,
    MICROSOFT,
    RATING,
    SUBJECT,
    create_image,
    edit_metadata,
    format_bag,
    format_regions,
    format_xmp,
    get_sidecar_path,
    read_as_immich,
    read_xmp,
    save_as_darktable,
    tag_image,
    untag_image,
)

CAPTION, RECORD = "Xmp.dc.description", "Xmp.wordsight.Record"
# The first entries of `EXIF_DATE_TAGS` in Immich's metadata service. Any in a sidecar replaces the image's.
IMMICH_DATE_TAGS = [
    "SubSecDateTimeOriginal",
    "DateTimeOriginal",
    "CreateDate",
    "DateTimeCreated",
    "GPSDateTime",
]


@pytest.fixture
def image(tmp_path):
    return create_image(tmp_path / "a.jpg")


def read_immich_dates(path):
    command = [require_executable("exiftool"), "-json", *(f"-{tag}" for tag in IMMICH_DATE_TAGS), path]
    (tags,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return [tags[tag] for tag in IMMICH_DATE_TAGS if tag in tags]


@pytest.mark.parametrize("suffix", [".jpg", ".tif", ".png"])
@pytest.mark.parametrize("has_bare_sidecar", [False, True])
def test_sidecar_repeats_descriptive_metadata_until_untag(tmp_path, suffix, has_bare_sidecar):
    image = create_image(tmp_path / f"é{suffix}")
    embedded = {
        RATING: "4",
        MICROSOFT: ["Trips/Italy"],
        LIGHTROOM: ["People|Ann"],
        SUBJECT: ["People", "Ann", "sunny"],
        "Xmp.xmp.CreatorTool": "Camera",
        "Iptc.Application2.Keywords": ["Rome", "Köln"],
        "Iptc.Application2.Caption": "At last",
        "Exif.Image.Copyright": "© Ann",
        "Exif.Image.XPKeywords": " ".join(map(str, "old;new\0".encode("utf-16-le"))),
    }
    edit_metadata(image, embedded)
    image.chmod(0o600)
    image_content, sidecar = image.read_bytes(), get_sidecar_path(image)
    if has_bare_sidecar:
        sidecar.write_text(format_xmp(format_bag("dc:subject", "sunny")), encoding="utf-8")
    properties = read_xmp(tag_image(image, "animal>dog"))
    assert properties.keys() == {RATING, CAPTION, "Xmp.dc.rights", SUBJECT, LIGHTROOM, RECORD}
    assert [properties[key] for key in (RATING, CAPTION, "Xmp.dc.rights")] == ["4", "At last", "© Ann"]
    flat_keywords = {"sunny", "Rome", "Köln", "old", "new"}
    assert properties[LIGHTROOM] == flat_keywords | {"People|Ann", "Trips|Italy", "animal|dog"}
    assert has_bare_sidecar or sidecar.stat().st_mode & 0o777 == 0o600
    untag_image(image)
    assert read_xmp(sidecar) == {SUBJECT: {"sunny"}} if has_bare_sidecar else not sidecar.exists()
    assert image.read_bytes() == image_content


def test_legacy_encodings_are_converted(image):
    embedded = {
        "Exif.Image.Artist": "J?rg",
        "Exif.Photo.UserComment": "charset=Unicode 犬",
        "Iptc.Application2.Keywords": ["K?ln"],
    }
    edit_metadata(image, embedded)
    image.write_bytes(image.read_bytes().replace(b"J?rg", b"J\xf6rg").replace(b"K?ln", b"K\xf6ln"))
    properties = read_xmp(tag_image(image, "dog"))
    assert properties["Xmp.dc.creator"] == {"Jörg"}
    assert properties["Xmp.exif.UserComment"] == "犬"
    assert properties[SUBJECT] == {"Köln", "dog"}


@pytest.mark.parametrize(
    "date",
    [
        {"Xmp.photoshop.DateCreated": "2024-03-09T21:30:00"},
        {"Xmp.exif.GPSTimeStamp": "2024-03-09T11:40:00Z"},
        {"Xmp.xmp.CreateDate": "2025-01-01T08:00:00"},
        {"Iptc.Application2.DateCreated": "2024-03-09"},
    ],
    ids=lambda date: next(iter(date)),
)
def test_sidecar_does_not_override_the_exif_capture_time_in_immich(image, date):
    exif = {"Exif.Photo.DateTimeOriginal": "2024:03:09 21:30:00", "Exif.Photo.OffsetTimeOriginal": "+09:00"}
    edit_metadata(image, exif | date)
    assert read_immich_dates(image)[0] == "2024:03:09 21:30:00+09:00"
    assert read_immich_dates(tag_image(image, "dog")) == []


def test_capture_time_and_location_are_copied_if_only_xmp_has_them(image):
    edit_metadata(
        image, {"Xmp.exif.DateTimeOriginal": "1984-03-09T21:30:00+09:00", "Xmp.exif.GPSLatitude": "35,41N"}
    )
    sidecar = tag_image(image, "dog")
    assert read_immich_dates(sidecar) == read_immich_dates(image) == ["1984:03:09 21:30:00+09:00"]
    assert read_xmp(sidecar)["Xmp.exif.GPSLatitude"] == "35,41N"


def test_face_regions_are_copied_for_digikam(tmp_path):
    properties = read_xmp(tag_image(create_image(tmp_path / "a.jpg", format_regions(9)), "dog"))
    assert properties["Xmp.mwg-rs.Regions/mwg-rs:RegionList[9]/mwg-rs:Name"] == "Guest 8"


def test_copies_follow_later_edits_of_the_image(image):
    edit_metadata(image, {RATING: "2", CAPTION: "Draft", SUBJECT: ["Rome"]})
    sidecar = tag_image(image, "dog")
    edit_metadata(sidecar, {})  # another program serializes it differently
    edit_metadata(image, {RATING: "5", CAPTION: [], "Xmp.xmp.Label": "Red", SUBJECT: ["Milan"]})
    properties = read_xmp(tag_image(image, "dog"))
    del properties[RECORD]
    keywords = {"Milan", "dog"}
    assert properties == {RATING: "5", "Xmp.xmp.Label": "Red", SUBJECT: keywords, LIGHTROOM: keywords}
    untag_image(image)
    assert not sidecar.exists()


def test_edits_of_the_sidecar_take_precedence_over_the_image(image):
    edit_metadata(
        image, {RATING: "2", "Xmp.xmp.Label": "Red", "Xmp.dc.title": "Walk", SUBJECT: ["Rome", "Milan"]}
    )
    sidecar = tag_image(image, "dog")
    edit_metadata(sidecar, {RATING: "3", "Xmp.xmp.Label": []})
    save_as_darktable(sidecar, "Milan", "dog")
    edit_metadata(image, {RATING: "5"})
    tag_image(image, "dog")
    untag_image(image)
    assert read_xmp(sidecar) == {
        RATING: "3",
        "Xmp.dc.title": "Walk",
        SUBJECT: {"Milan"},
        LIGHTROOM: {"Milan"},
    }


def test_sidecar_repeats_the_users_content_of_a_shared_sidecar(image):
    raw_image, shared = image.with_suffix(".nef"), image.with_suffix(".xmp")
    raw_image.touch()
    edit_metadata(image, {RATING: "1"})
    attributes = 'xmp:Rating="5" exif:DateTimeOriginal="2024-03-09T21:30:00+09:00" crs:Exposure="1"'
    shared.write_text(format_xmp(format_bag("dc:subject", "harbour"), attributes), encoding="utf-8")
    tag_image(raw_image, "boat")
    properties = read_xmp(tag_image(image, "dog"))
    assert properties.keys() == {RATING, "Xmp.exif.DateTimeOriginal", SUBJECT, LIGHTROOM, RECORD}
    assert (properties[RATING], properties[LIGHTROOM]) == ("5", {"harbour", "dog"})
    edit_metadata(shared, {RATING: "4"})
    assert read_xmp(tag_image(image, "dog"))[RATING] == "4"
    untag_image(image)
    assert not get_sidecar_path(image).exists()


def test_only_immich_keeps_embedded_keywords_beside_a_sidecar_without_any(image):
    edit_metadata(image, {"Iptc.Application2.Keywords": ["Rome"]})
    get_sidecar_path(image).write_text(format_xmp(attributes='xmp:Rating="5"'), encoding="utf-8")
    sidecar = tag_image(image, "dog")
    assert (read_as_immich(image), read_xmp(sidecar)[LIGHTROOM]) == ({"Rome", "dog"}, {"dog"})
    untag_image(image)
    assert read_xmp(sidecar) == {RATING: "5"}


def test_embedded_digikam_list_does_not_hide_the_tags_from_immich(image):
    edit_metadata(image, {DIGIKAM: ["Trips/Italy"]})
    tag_image(image, "dog")
    assert read_as_immich(image) == {"Trips/Italy", "dog"}
