"""The answers table: image identity, crashes, concurrent writers, and tables that users made."""

import csv
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from review_helpers import read_cells

from pipeline_lib.annotations.fingerprint import Fingerprinter
from pipeline_lib.annotations.labelled_images import read_labelled_images
from pipeline_lib.annotations.table import AnswerTable, ImageFile
from pipeline_lib.datasets.read import read_image_set
from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.vocabulary import Vocabulary

PETS = Vocabulary.from_names(["cat", "dog"])
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><!-- rating 5 --></x:xmpmeta>'
WRITER = """
import sys
from pathlib import Path
from pipeline_lib.annotations.fingerprint import Fingerprint
from pipeline_lib.annotations.table import AnswerTable, ImageFile
from pipeline_lib.vocabulary.vocabulary import Vocabulary

table = AnswerTable(Path(sys.argv[1]), Vocabulary.from_names(["cat", "dog"]))
print(flush=True)
input()
for number in range(10**6):
    image = ImageFile(table.path.parent / f"{number}.jpg", Fingerprint(1, number))
    with table.lock():
        table.refresh()
        table.write_labels({(image, int(sys.argv[2])): 1})
    print(number, flush=True)
"""


def save_image(path, seed, **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def save_with_metadata(path, seed, orientation=None):
    options = {"xmp": XMP}
    if path.suffix == ".png":
        options = {"pnginfo": PngImagePlugin.PngInfo()}
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", XMP)
    if orientation:
        exif = Image.Exif()
        exif[0x0112] = orientation
        options["exif"] = exif.tobytes()
    return save_image(path, seed, **options)


def write_label(table_path, image_path, class_index, label, vocabulary=PETS):
    table = AnswerTable(table_path, vocabulary)
    with table.lock():
        table.write_labels({(ImageFile(image_path, Fingerprinter().compute(image_path)), class_index): label})


def read_labels_by_path(table_path, *names):
    images = read_image_set(table_path, None, Vocabulary.from_names(names))
    return {path.name: row for path, row in zip(images.paths, images.labels.tolist(), strict=True)}


def read_labels_by_content(table_path):
    located = AnswerTable(table_path, PETS).locate_images()
    return {file.path.name: image.labels.tolist() for image, file in located if file}


def read_user_rows(table_path, delimiter=","):
    """Return the rows without the fingerprint column."""
    with table_path.open(encoding="utf-8-sig", newline="") as file:
        return [row[:-1] for row in csv.reader(file, delimiter=delimiter)]


@pytest.fixture
def directory(tmp_path):
    for seed, name in enumerate("abc"):
        save_image(tmp_path / f"{name}.jpg", seed)
    return tmp_path


@pytest.fixture
def table_path(directory):
    """a.jpg shows a cat, and b.jpg a dog."""
    write_label(directory / "labels.csv", directory / "a.jpg", 0, 1)
    write_label(directory / "labels.csv", directory / "b.jpg", 1, 1)
    return directory / "labels.csv"


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".heic"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_fingerprint_ignores_metadata_but_not_pixels(suffix, use_cache, tmp_path):
    from pillow_heif import register_heif_opener

    register_heif_opener()
    original = save_image(tmp_path / f"original{suffix}", 0)
    edited = save_with_metadata(tmp_path / f"edited{suffix}", 0, orientation=6)
    other = save_image(tmp_path / f"other{suffix}", 1)
    expected, *actual = Fingerprinter(use_cache=use_cache).compute_all([original, edited, other])
    assert original.read_bytes() != edited.read_bytes()
    assert [expected.matches(fingerprint) for fingerprint in actual] == [True, False]
    assert Fingerprinter().compute(original.read_bytes()) == expected


def test_answers_follow_shifted_names(table_path, directory):
    (directory / "a.jpg").rename(directory / "first.jpg")
    (directory / "b.jpg").rename(directory / "a.jpg")
    (directory / "c.jpg").rename(directory / "b.jpg")
    assert read_labels_by_content(table_path) == {"first.jpg": [1, -1], "a.jpg": [-1, 1]}
    AnswerTable(table_path, PETS).update_records([])
    assert read_cells(table_path) == {("first.jpg", "cat"): 1, ("a.jpg", "dog"): 1}


@pytest.mark.parametrize("source_name", ["labels.csv", "."])
def test_image_set_from_answer_table_is_resolved_by_content(source_name, table_path, directory):
    (directory / "a.jpg").rename(directory / "temporary.jpg")
    (directory / "b.jpg").rename(directory / "a.jpg")
    (directory / "temporary.jpg").rename(directory / "b.jpg")
    images = read_labelled_images(directory / source_name, None, PETS)
    assert [path.name for path in images.paths] == ["b.jpg", "a.jpg"]
    assert images.labels.tolist() == [[1, -1], [-1, 1]]

    (directory / "ids.txt").write_text("a.jpg\n")
    subset = read_labelled_images(directory / source_name, None, PETS, ids=directory / "ids.txt")
    assert subset.labels.tolist() == [[-1, 1]]
    with pytest.raises(InputError, match="no answers"):
        read_labelled_images(table_path, None, Vocabulary.from_names(["bird"]))


def test_reused_name_gets_its_own_row(table_path, directory):
    save_image(directory / "a.jpg", 10)
    assert read_labels_by_content(table_path) == {"b.jpg": [-1, 1]}
    write_label(table_path, directory / "a.jpg", 0, 0)
    save_with_metadata(directory / "restored.jpg", 0)
    assert read_labels_by_content(table_path) == {"restored.jpg": [1, -1], "b.jpg": [-1, 1], "a.jpg": [0, -1]}


def test_sorted_and_renamed_table_keeps_its_images_and_id(table_path, directory):
    header, *rows = table_path.read_text().splitlines()
    (directory / "renamed.csv").write_text("\n".join([header, *reversed(rows)]).replace(",", ";"))
    (directory / "a.jpg").rename(directory / "z.jpg")
    assert read_labels_by_content(directory / "renamed.csv") == {"z.jpg": [1, -1], "b.jpg": [-1, 1]}
    assert AnswerTable(directory / "renamed.csv", PETS).id == AnswerTable(table_path, PETS).id


def test_row_copied_by_hand_refers_to_its_new_path(table_path):
    text = table_path.read_text()
    table_path.write_text(text + text.splitlines()[1].replace("a.jpg", "c.jpg"))
    assert read_labels_by_content(table_path) == {"a.jpg": [1, -1], "b.jpg": [-1, 1], "c.jpg": [1, -1]}


def test_table_with_checksum_file_is_migrated(directory):
    table_path = directory / "labels.csv"
    table_path.write_text("path,cat,dog\na.jpg,1,?\nb.jpg,?,1\nc.jpg,0,0\n")
    contents = {path.name: path.read_bytes() for path in directory.glob("*.jpg")}
    checksums = {
        name: [len(content), int(hashlib.sha256(content).hexdigest()[:15], 16)]
        for name, content in contents.items()
    }
    (directory / ".labels.csv.checksums").write_text(json.dumps({"format_version": 1, "photos": checksums}))
    (directory / "a.jpg").rename(directory / "first.jpg")
    (directory / "b.jpg").rename(directory / "a.jpg")
    save_with_metadata(directory / "c.jpg", 2)
    expected = {"first.jpg": [1, -1], "a.jpg": [-1, 1], "c.jpg": [0, 0]}
    assert read_labels_by_content(table_path) == expected

    AnswerTable(table_path, PETS).update_records([])
    (directory / ".labels.csv.checksums").unlink()
    save_with_metadata(directory / "first.jpg", 0)
    assert read_labels_by_content(table_path) == expected
    assert not list(directory.glob("*original*"))


def test_concurrent_writers_lose_no_answer_when_killed(directory):
    table_path = directory / "labels.csv"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, table_path, index], **pipes) for index in "01"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    confirmed = []
    for name, writer in zip(PETS.names, writers, strict=True):
        lines = [writer.stdout.readline() for _ in range(25)]
        writer.send_signal(signal.SIGKILL)
        confirmed += [(f"{int(line)}.jpg", name) for line in lines + writer.stdout.readlines()]
        writer.communicate()
    assert read_cells(table_path).keys() >= set(confirmed)
    write_label(table_path, directory / "a.jpg", 0, 0)  # no lock is left behind


@pytest.mark.parametrize(
    ("text", "encoding", "expected"),
    [
        (
            "path;cat;bird;notes\r\na.jpg;x;;café, très réussi\r\nb.jpg;;x;\r\n",
            "cp1252",
            "a.jpg;x;0;café, très réussi;x;",
        ),
        (
            "My labels\n\nnotes\tfile\tbird\tCat\ncafé, nice\ta.jpg\tno\tyes\n\tb.jpg\tyes\tno\n",
            "utf-16",
            "My labels\n\nnotes\tfile\tbird\tCat\tdog\t",
        ),
        ('image,cat,bird,notes\na.jpg,1,-1,"café, nice"\nb.jpg,-1,1,\n', "utf-8-sig", "\nc.jpg,-1,?,,?,"),
    ],
)
def test_wide_table_keeps_its_labels_and_dialect(text, encoding, expected, directory):
    table_path, original = directory / "labels.csv", text.encode(encoding)
    table_path.write_bytes(original)
    (directory / "labels.original.csv").write_text("an older copy")
    AnswerTable(table_path, PETS).update_records([])
    assert table_path.read_bytes() == original
    write_label(table_path, directory / "c.jpg", 0, 0)
    write_label(table_path, directory / "a.jpg", 1, 1)
    assert read_labels_by_path(table_path, "cat", "dog", "bird") == {
        "a.jpg": [1, 1, 0],
        "b.jpg": [0, -1, 1],
        "c.jpg": [0, -1, -1],
    }
    assert expected in table_path.read_text("utf-8")
    assert (b"\r\n" in table_path.read_bytes()) == ("\r\n" in text)
    copies = {path.name: path.read_bytes() for path in directory.glob("labels.original*")}
    assert copies == {"labels.original.csv": b"an older copy", "labels.original-2.csv": original}


def test_long_table_keeps_its_rows_and_columns(directory):
    rows = [
        "path,label,value,annotator",
        "a.jpg,cat,1,x1",
        "a.jpg,cat,1,x2",
        "a.jpg,tree,1,x2",
        "b.jpg,dog,0,x1",
    ]
    table_path = directory / "labels.csv"
    table_path.write_text("\n".join(rows))
    write_label(table_path, directory / "a.jpg", 1, 0)
    write_label(table_path, directory / "c.jpg", 0, 1)
    write_label(table_path, directory / "c.jpg", 0, -1)
    assert list(map(",".join, read_user_rows(table_path))) == [*rows, "a.jpg,dog,0,"]


USER_TABLES = [
    "path,labels,notes\na.jpg,cat;bird,first\nb.jpg,dog,\n",
    "path,labels\na.jpg,\"['bird', 'cat']\"\nb.jpg,\n",
    "path,labels\na.jpg,cat,bird\nb.jpg,dog?\n",
    "a.jpg,cat,bird\nb.jpg,dog\n",
    "path,label,value,annotator\na.jpg,cat,1,x1\nb.jpg,bird,1,x2\n",
    "path,label,present\na.jpg,cat,no\nb.jpg,bird,yes\n",
    "path,bird\na.jpg,x\nb.jpg,\n",
    "path,cat,bird\na.jpg,0,\nb.jpg,,1\n",
]


@pytest.mark.parametrize("text", USER_TABLES)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 1), st.integers(-1, 1)), min_size=1, max_size=4)
)
def test_answer_changes_no_other_label(text, answers):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for seed, stem in enumerate("abc"):
            save_image(directory / f"{stem}.jpg", seed)
        table_path = directory / "labels.csv"
        table_path.write_text(text)
        unknown = {f"{stem}.jpg": [-1, -1, -1] for stem in "abc"}
        expected = unknown | read_labels_by_path(table_path, "cat", "dog", "bird")
        expected = {name: labels.copy() for name, labels in expected.items()}
        for stem, class_index, label in answers:
            write_label(table_path, directory / f"{stem}.jpg", class_index, label)
            expected[f"{stem}.jpg"][class_index] = label
            assert unknown | read_labels_by_path(table_path, "cat", "dog", "bird") == expected


def test_taggers_with_other_classes_share_a_table(directory):
    table_path = directory / "labels.csv"
    write_label(table_path, directory / "a.jpg", 0, 1)
    write_label(table_path, directory / "b.jpg", 0, 1, Vocabulary.from_names(["bird"]))
    write_label(table_path, directory / "c.jpg", 1, 1)
    expected = ["path,cat,dog,bird", "a.jpg,1,?,?", "b.jpg,?,?,1", "c.jpg,?,1,?"]
    assert list(map(",".join, read_user_rows(table_path))) == expected
    assert not list(directory.glob("*original*"))


@pytest.mark.parametrize(
    "text", ["path,cat,dog\na.jpg,0.93,0.2\n", "path,cat\na.jpg,maybe\n", "shopping\nmilk\n", "PK\0\3"]
)
def test_file_that_is_no_label_table_is_refused(text, directory):
    (directory / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=r"labels\.csv"):
        AnswerTable(directory / "labels.csv", PETS)


@pytest.mark.parametrize(
    "name", ["=1+1.jpg", " a b.jpg", 'x,"y";z.jpg', "two\nlines.jpg", "a\\b.jpg", "猫.jpg"]
)
def test_unusual_names_round_trip_and_stay_text(name, tmp_path):
    vocabulary = Vocabulary.from_names(["=SUM(A1)", "path", "labels", 'a, "b"; c', "1", "fingerprint"])
    table_path, image_path = tmp_path / "labels.csv", save_image(tmp_path / name, 0)
    write_label(table_path, image_path, 0, 1, vocabulary)
    write_label(table_path, image_path, 2, 0, vocabulary)
    (image,) = AnswerTable(table_path, vocabulary).get_images()
    assert image.path == image_path and image.labels.tolist() == [1, -1, 0, -1, -1, -1]
    assert ",=" not in table_path.read_text("utf-8") and "\n=" not in table_path.read_text("utf-8")
    assert not list(tmp_path.glob("*original*"))


def test_failed_write_changes_nothing(table_path, directory, monkeypatch):
    table, before = AnswerTable(table_path, PETS), table_path.read_bytes()
    image = ImageFile(directory / "c.jpg", Fingerprinter().compute(directory / "c.jpg"))

    def fail_fsync(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"):
        table.write_labels({(image, 0): 1})
    table.refresh()
    assert table_path.read_bytes() == before
    assert [image.labels.tolist() for image in table.get_images()] == [[1, -1], [-1, 1]]
