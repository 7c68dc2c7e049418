"""A sidecar's round trip through darktable, which imports it into a new library and saves it again."""

import sqlite3
import subprocess
from contextlib import closing

import pytest
from conftest import require_executable
from xmp_helpers import (
    LIGHTROOM,
    RATING,
    SUBJECT,
    create_image,
    format_bag,
    format_regions,
    get_sidecar_path,
    read_xmp,
    tag_image,
    untag_image,
)

EMBEDDED_XMP = (
    "<xmp:Rating>4</xmp:Rating>"
    '<dc:title><rdf:Alt><rdf:li xml:lang="x-default">Walk</rdf:li></rdf:Alt></dc:title>'
    '<xmpMM:DerivedFrom stRef:documentID="a1" stRef:originalDocumentID="a0"/>'
    + format_bag("lr:hierarchicalSubject", "trips|hills")
)


def import_into_darktable(image_path, directory):
    """Import and export the image, which saves its sidecar. Return its tags in darktable's library."""
    directory.mkdir()
    options = ["--configdir", directory, "--cachedir", directory, "--library", directory / "library.db"]
    options += ["--conf", "write_sidecar_files=on import", "--disable-opencl"]
    command = [require_executable("darktable-cli"), image_path, directory / "export.jpg", "--core", *options]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    with closing(sqlite3.connect(directory / "library.db")) as database:
        database.execute("ATTACH ? AS data", [str(directory / "data.db")])
        rows = database.execute("SELECT name FROM tagged_images JOIN data.tags ON tagid = id").fetchall()
    return {name for (name,) in rows if not name.startswith("darktable|")}


@pytest.mark.parametrize("face_count", [9, 10])
def test_round_trip_keeps_the_users_metadata_and_keyword_ownership(tmp_path, face_count):
    image = create_image(tmp_path / "a.jpg", EMBEDDED_XMP + format_regions(face_count))
    sidecar = tag_image(image, "animal>dog", "café")
    assert import_into_darktable(image, tmp_path / "first") == {"trips|hills", "animal|dog", "café"}
    assert "Xmp.darktable.xmp_version" in read_xmp(sidecar)

    tag_image(image, "animal>cat", "café")
    assert import_into_darktable(image, tmp_path / "second") == {"trips|hills", "animal|cat", "café"}
    history = {key: value for key, value in read_xmp(sidecar).items() if key.startswith("Xmp.darktable.")}

    assert untag_image(image) == 2
    properties = read_xmp(get_sidecar_path(image))
    assert (properties[RATING], properties["Xmp.dc.title"]) == ("4", "Walk")
    assert (properties[LIGHTROOM], properties[SUBJECT]) == ({"trips|hills"}, {"trips", "hills"})
    assert properties.items() >= history.items()
    assert b"wordsight:Record" not in sidecar.read_bytes()
