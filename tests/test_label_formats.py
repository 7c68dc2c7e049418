"""Each annotation tool's export, laid out as the tool writes it, gives the same labels."""

import csv
import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image
from typer.testing import CliRunner

from pipeline_lib.cli.main import app
from pipeline_lib.datasets.read import is_export, read_image_set
from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.vocabulary import Vocabulary

CLASSES = Vocabulary.from_names(["dog", "hot dog", "train"])
LABELS = {"a": ["dog"], "b": ["dog", "hot dog"], "c": []}
YOLO_LINES = {"dog": "0 0.5 0.5 0.4 0.4", "hot dog": "1 0.1 0.1 0.9 0.1 0.5 9e-1"}  # a box and a polygon


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, text=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(name if text is None else text, encoding="utf-8")


def write_images(directory, suffix=".jpg"):
    for stem in LABELS:
        write_file(f"{directory}/{stem}{suffix}")


def write_json_lines(name, records):
    write_file(name, "".join(json.dumps(record) + "\n" for record in records))


def read_positives(path, split=None, *, training=True):
    images = read_image_set(Path(path), split, CLASSES, training=training)
    return {
        image.stem: [name for name, label in zip(images.classes, row, strict=True) if label == 1]
        for image, row in zip(images.paths, images.labels, strict=True)
    }


def write_yolo_split(image_directory, label_directory):
    write_images(image_directory)
    for stem in "ab":
        write_file(f"{label_directory}/{stem}.txt", "\n".join(YOLO_LINES[name] for name in LABELS[stem]))


@pytest.mark.parametrize(
    ("image_directory", "config"),
    [
        ("images/train", "train: images/train\nval: images/val\ntest:\nnames: [dog, hot dog, train]"),
        ("images/train", "path: ../datasets/set\ntrain: images/train\nnames: {1: hot dog, 0: dog}"),
        ("images/train", "train: /content/set/images/train/\nnc: 2\nnames: [dog, hot dog]"),
        ("images/train", "path: .\nTrain: Train.txt\nnames: {0: dog, 1: hot dog}"),
        ("images/train", "names: [dog, hot dog]"),
        ("images/train", "train: ../train/images\nnames: [dog, hot dog]"),
        ("images/2026", "train: [images/2026]\nnames: [dog, hot dog]"),
        ("data/images/first", "path: data\ntrain: images/first\nnames: [dog, hot dog]"),
        ("train/images", "train: ../train/images\nval: ../valid/images\nnames: ['dog', 'hot dog']"),
    ],
)
def test_yolo_configurations(image_directory, config):
    write_yolo_split(f"set/{image_directory}", f"set/{image_directory.replace('images', 'labels')}")
    write_file(f"{image_directory}/of_another_dataset.jpg")
    write_file("set/Train.txt", "".join(f"data/images/train/{stem}.jpg\n" for stem in LABELS))
    write_file("set/data.yaml", config)
    assert read_positives("set") == read_positives("set/data.yaml") == LABELS


@pytest.mark.parametrize(
    ("image_directory", "label_directory"),
    [("images", "labels"), (".", "."), ("train/images", "train/labels")],
)
def test_yolo_with_classes_txt(image_directory, label_directory):
    write_yolo_split(f"set/{image_directory}", f"set/{label_directory}")
    with pytest.raises(InputError, match=r"no data\.yaml or classes\.txt"):
        read_positives("set")
    write_file("set/classes.txt", "dog\nhot dog\n")
    assert read_positives("set") == LABELS


def test_darknet_export():
    write_yolo_split("set/obj_train_data", "set/obj_train_data")
    write_file(
        "set/obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/"
    )
    write_file("set/obj.names", "dog\nhot dog\n")
    write_file("set/train.txt", "".join(f"data/obj_train_data/{stem}.jpg\n" for stem in LABELS))
    assert read_positives("set") == LABELS


def test_yolo_splits_and_errors():
    write_yolo_split("images/train", "labels/train")
    write_file("images/val/d.jpg")
    write_file("data.yaml", "train: images/train\nval: images/val\nnames: [dog, hot dog, train]")
    assert read_image_set(Path(), None, CLASSES, training=True).labels[:, 2].tolist() == [0, 0, 0]
    assert read_image_set(Path(), "val", None).ids == ["d"]
    with pytest.raises(InputError, match="has a YOLO label file"):
        read_positives(".", training=False)
    write_file("labels/val/d.txt", "2 .5 .5 .1 .1")
    assert read_positives(".", training=False) == read_positives(".", "valid") == {"d": ["train"]}
    for line, cause in [("3 .5 .5 .1 .1", "class index 3"), ("dog .5 .5 .1 .1", "not a class index")]:
        write_file("labels/val/d.txt", line)
        with pytest.raises(InputError, match=rf"d\.txt.*{cause}"):
            read_positives(".", "val")


def test_roboflow_multilabel_export():
    write_images("set/train")
    write_file("set/train/_classes.csv", "filename, dog, hot dog\na.jpg, 1, 0\nb.jpg, 1, 1\nc.jpg, 0, 0\n")
    write_file("set/valid/d.jpg")
    write_file("set/valid/_classes.csv", "filename, dog, hot dog\nd.jpg, 0, 1\n")
    assert read_positives("set") == read_positives("set/train") == LABELS
    assert read_positives("set", training=False) == {"d": ["hot dog"]}


@pytest.mark.parametrize(
    "directories",
    [["train"], ["train", "val"], ["images/train", "images/val"], ["train/images"], ["train/train"]],
)
def test_split_directories_are_not_classes(directories):
    for directory in directories:
        write_images(f"set/{directory}")
    with pytest.raises(InputError, match="has no labels"):
        read_positives("set")


def test_splits_inside_and_beside_class_directories():
    for name in ("dog/train/a", "dog/val/b", "hot dog/train/c", "test/d"):
        write_file(f"set/{name}.jpg")
    assert read_positives("set") == {"a": ["dog"], "b": ["dog"], "c": ["hot dog"]}
    for name in ("dog/train/a", "dog/val/b"):
        write_file(f"nested/{name}.jpg")
    assert read_positives("nested", "val") == {"b": ["dog"]}


def test_cvat_voc_export_has_tags_boxes_and_png_files():
    write_images("set/JPEGImages/day 1", ".png")
    write_file("set/labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\n")
    write_file("set/ImageSets/Main/job_1.txt", "day 1/a\nday 1/b\nday 1/c\n")
    write_file("set/ImageSets/Main/dog_job_1.txt", "day 1/a  1\nday 1/b -1\n")
    write_file("set/ImageSets/Main/hot_dog_job_1.txt", "day 1/a -1\nday 1/b  1\n")
    write_file("set/Annotations/day 1/b.xml", "<annotation><object><name>dog</name></object></annotation>")
    assert read_positives("set") == LABELS


def create_annotation(labels, **fields):
    result = {"from_name": "choice", "to_name": "image", "type": "choices", "value": {"choices": labels}}
    return {"id": 1, "was_cancelled": False, "result": [result] if labels else [], **fields}


@pytest.mark.parametrize(
    "url",
    [
        "/data/local-files/?d=my%20photos/{}.jpg",
        "/data/local-files/?d=home/ann/my%20photos/{}.jpg",
        "https://example.com/bucket/my%20photos/{}.jpg?signature=1",
        "/data/upload/3/8a1b2c3d-{}.jpg",
    ],
)
def test_label_studio_json_export(url):
    write_images("set/images" if "upload" in url else "set/my photos")
    tasks = [
        {"data": {"image": url.format(stem)}, "annotations": [create_annotation(labels)]}
        for stem, labels in LABELS.items()
    ]
    tasks[0]["annotations"].append(create_annotation(["train"], was_cancelled=True))
    tasks.append(
        {"data": {"image": url.format("d")}, "annotations": [], "predictions": [create_annotation(["dog"])]}
    )
    write_file("set/export.json", json.dumps(tasks))
    assert read_positives("set") == read_positives("set/export.json") == LABELS


def test_label_studio_regions_and_disagreement():
    write_images(".")
    box = {"result": [{"type": "rectanglelabels", "value": {"x": 1, "rectanglelabels": ["dog"]}}]}
    both = create_annotation(["dog", "hot dog"])
    tasks = [
        {"data": {"image": "a.jpg"}, "annotations": [box, both]},
        {"data": {"image": "b.jpg"}, "annotations": [box | {"ground_truth": True}, both]},
    ]
    write_file("export.json", json.dumps(tasks))
    assert read_image_set(Path("export.json"), None, CLASSES).labels[:, :2].tolist() == [[1, -1], [1, 0]]


def test_label_studio_does_not_merge_images_with_one_name():
    write_file("a.jpg")
    tasks = [{"data": {"image": f"{day}/a.jpg"}, "annotations": [create_annotation(["dog"])]} for day in "12"]
    write_file("export.json", json.dumps(tasks))
    with pytest.raises(InputError, match=r"2 of the 2 images .* are missing"):
        read_positives("export.json")


@pytest.mark.parametrize("name", ["export.csv", "export.tsv", "export.json"])
def test_label_studio_flat_exports(name):
    def write_export(records):
        if name.endswith(".json"):
            return write_file(name, json.dumps(records))
        with Path(name).open("w", newline="") as file:
            delimiter = "," if name.endswith(".csv") else "\t"
            writer = csv.DictWriter(
                file, sorted(records[0]), quoting=csv.QUOTE_NONNUMERIC, delimiter=delimiter
            )
            writer.writeheader()
            for record in records:
                writer.writerow({k: json.dumps(v) if isinstance(v, dict) else v for k, v in record.items()})

    write_images("photos")
    fields = [{"animal": "dog"}, {"animal": {"choices": LABELS["b"]}}, {}, {"annotation_id": None}]
    records = [
        {
            "annotation_id": 1,
            "annotator": 1,
            "lead_time": 2.5,
            "image": f"/data/local-files/?d=photos/{stem}.jpg",
        }
        | values
        for stem, values in zip("abcd", fields, strict=True)
    ]
    write_export(records)
    assert read_positives(name) == LABELS
    assert is_export(Path(name))
    write_export([record | {"guess": "dog"} for record in records[:3]])
    with pytest.raises(InputError, match="'guess' may be the tasks' own data"):
        read_positives(name)


@pytest.mark.parametrize(
    "create_fields",
    [
        lambda labels: {"labels": labels, "text": "a train"},
        lambda labels: {"label": ";".join(labels)},
        lambda labels: {"objects": {"bbox": [[0, 0, 1, 1]] * len(labels), "category": labels}},
        lambda labels: {name: name in labels for name in CLASSES.names},
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_hugging_face_metadata(create_fields, suffix):
    write_images("set/train")
    records = [{"file_name": f"{stem}.jpg"} | create_fields(labels) for stem, labels in LABELS.items()]
    if suffix == "parquet":
        pl.DataFrame(records).write_parquet("set/train/metadata.parquet")
    else:
        write_json_lines("set/train/metadata.jsonl", records)
    assert read_positives("set") == read_positives(f"set/train/metadata.{suffix}") == LABELS


def test_one_metadata_file_for_several_splits():
    write_file("train/a.jpg")
    write_file("test/b.jpg")
    write_file("metadata.csv", "file_name,label\ntrain/a.jpg,dog\ntest/b.jpg,hot dog\n")
    assert read_positives(".") == {"a": ["dog"]}
    assert read_positives(".", training=False) == {"b": ["hot dog"]}


def test_metadata_with_only_captions_leaves_class_directories_in_use():
    write_file("dog/a.jpg")
    write_json_lines("metadata.jsonl", [{"file_name": "dog/a.jpg", "text": "a puppy"}])
    assert read_positives(".") == {"a": ["dog"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"file_name": "a.jpg", "labels": ["dog"]}\n{', "line 2 is not valid JSON"),
        ('{"file_name": "a.jpg", "labels": [0, 2]}', "Its labels are: '0', '2'"),
        ('{"file_name": "a.jpg", "labels": [["dog"]]}', "record 1: expected a list"),
        ('{"text": "dog"}', "names no images"),
    ],
)
def test_invalid_records_are_rejected(text, cause):
    write_file("a.jpg")
    write_file("labels.jsonl", text)
    with pytest.raises(InputError, match=cause):
        read_positives("labels.jsonl")


def test_corrected_tag_table():
    write_images("photos")
    rows = ["a.jpg,dog,0.03", "a.jpg,train,0", "b.jpg,dog,0.9", "b.jpg,hot dog,", "c.jpg,,"]
    write_file("tags.csv", "path,tag,probability\n" + "".join(f"photos/{row}\n" for row in rows))
    assert read_image_set(Path("tags.csv"), None, CLASSES).labels.tolist() == [
        [1, 0, 0],
        [1, 1, 0],
        [0, 0, 0],
    ]


def test_every_output_of_tag_is_read_as_labels(tiny_tagger):
    def run_tag(*options):
        result = CliRunner().invoke(
            app, ["tag", str(tiny_tagger), "photos", *options], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output

    Path("photos").mkdir()
    Path("out").mkdir()
    for name, color in {"=a, b.png": "red", "犬.png": "blue"}.items():
        Image.new("RGB", (64, 48), color).save(f"photos/{name}")
    top_two = ("--threshold", "0", "--top", "2")
    run_tag(*top_two, "-o", "out/tags.jsonl", "--scores", "out/scores.csv", "--imagefolder", "out/set")
    run_tag(*top_two, "-o", "out/tags.csv", "--label-studio", "out/tasks.json", "--links", "out/links")
    run_tag(*top_two, "-o", "out/tags.parquet")
    records = [json.loads(line) for line in Path("out/tags.jsonl").read_text("utf-8").splitlines()]
    expected = {Path(record["path"]).resolve(): set(record["tags"]) for record in records}
    scores = pl.read_csv("out/scores.csv")
    classes = Vocabulary.from_names(scores.columns[1:])

    with chdir("out"):  # the paths in the tables are relative to another directory, as in a project
        for name in ("tags.csv", "tags.jsonl", "tags.parquet", "tasks.json", "set", "links"):
            images = read_image_set(Path(name), None, classes)
            actual = {
                path.resolve(): {images.classes[index] for index in np.flatnonzero(row == 1)}
                for path, row in zip(images.paths, images.labels, strict=True)
            }
            assert actual == expected, name
            assert is_export(Path(name))
        labels = read_image_set(Path("scores.csv"), None, classes).labels
    assert labels.tolist() == (scores.drop("path").to_numpy() >= 0.5).tolist()


def test_score_table_is_read_at_one_half():
    write_images(".")
    write_file(
        "scores.csv", "path,dog,hot dog\na.jpg,0.500000000,1.23456789e-05\nb.jpg,1.00000000,0.712345678"
    )
    assert read_positives("scores.csv") == {"a": LABELS["a"], "b": LABELS["b"]}


def test_typed_tables_are_not_exports():
    for text in ("", "path\n", "path,dog\na.jpg,1", "path,dog,sharpness\na.jpg,1,0.12345678"):
        write_file("labels.csv", text)
        assert not is_export(Path("labels.csv"))
    assert not is_export(Path("missing.csv"))
