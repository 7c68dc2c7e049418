import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from pipeline_lib.datasets.image_set import read_labels, read_paths
from pipeline_lib.datasets.read import read_image_set
from pipeline_lib.datasets.toy import TOY_CONFIG, ToyParams, create_toy_dataset
from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary
from stages import list_images, stamp_images

CLASSES = Vocabulary.from_names(["Dog", "airplane", "unicorn"])


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, text=None):
    """Write a text file or an image. An image's content is determined by `text`, or otherwise by `name`."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.lower().endswith(".jpg"):
        info = PngInfo()
        info.add_text("name", text or name)
        Image.new("RGB", (4, 4)).save(name, "PNG", pnginfo=info)
    else:
        Path(name).write_text(name if text is None else text)


def create_voc_dataset(root):
    def format_object(name, difficult=0):
        part = "<part><name>dog</name></part>"
        return f"<object>{part}<name>{name}</name><difficult>{difficult}</difficult></object>"

    for image_id, objects in {
        "000001": format_object("dog") + format_object("aeroplane", 1),
        "000002": format_object("aeroplane"),
    }.items():
        write_file(f"{root}/Annotations/{image_id}.xml", f"<annotation>{objects}</annotation>")
        write_file(f"{root}/JPEGImages/{image_id}.jpg")
    for name, text in {
        "test": "000001\n000002\n",
        "trainval": "000002\n",
        "dog_test": "",
        "dog_trainval": "",
    }.items():
        write_file(f"{root}/ImageSets/Main/{name}.txt", text)


def create_coco_split(split, ids, directory=None):
    names = [f"COCO_{split}_{i:012}.jpg" if "2014" in split else f"{i:012}.jpg" for i in ids]
    content = {
        "images": [{"id": i, "file_name": name} for i, name in zip(ids, names, strict=True)],
        "categories": [{"id": 18, "name": "dog"}, {"id": 5, "name": "airplane"}, {"id": 1, "name": "person"}],
        "annotations": [{"image_id": ids[0], "category_id": c, "segmentation": [[1.5]]} for c in (18, 18, 1)],
    }
    write_file(f"coco/annotations/instances_{split}.json", json.dumps(content))
    for name in names:
        write_file(f"{directory or 'coco/' + split}/{name}")


@pytest.mark.parametrize("path", [".", "VOCdevkit", "VOCdevkit/VOC2007"])
def test_voc_labels_and_splits(path):
    create_voc_dataset("VOCdevkit/VOC2007")
    images = read_image_set(Path(path), None, CLASSES)
    assert images.labels.tolist() == [[1, 0, -1], [0, 1, -1]]
    assert "'unicorn'" in images.notes[1]
    assert read_image_set(Path(path), None, CLASSES, training=True).ids == ["000002"]
    with pytest.raises(InputError, match=r"name one of 'test', 'trainval'$"):
        read_image_set(Path(path), "val", CLASSES)


def test_several_voc_years_are_rejected():
    create_voc_dataset("VOC2007")
    create_voc_dataset("VOC2012")
    with pytest.raises(InputError, match="several VOC years"):
        read_image_set(Path(), None, CLASSES)


def test_coco_keeps_images_without_annotations_and_chooses_a_split():
    create_coco_split("val2014", [42, 7])
    create_coco_split("train2014", [9])
    create_coco_split("val2017", [3], directory="not-downloaded")
    for path, split in [("coco", None), ("coco", "val"), ("coco/annotations/instances_val2014.json", None)]:
        images = read_image_set(Path(path), split, CLASSES)
        assert (images.ids, images.labels.tolist()) == (["42", "7"], [[1, 0, -1], [0, 0, -1]])
    assert read_image_set(Path("coco"), None, CLASSES, training=True).ids == ["9"]
    with pytest.raises(InputError, match=r"1 of the 1 images .* are missing"):
        read_image_set(Path("coco"), "val2017", CLASSES)
    create_coco_split("val2017", [3], directory="coco/images/val2017")
    assert read_image_set(Path("coco"), "val2017", CLASSES).ids == ["3"]
    with pytest.raises(InputError, match="'val2014', 'val2017'"):
        read_image_set(Path("coco"), None, CLASSES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not valid JSON"), ("[]", "structure"), ('{"images": []}', "lacks 'categories'")],
)
def test_invalid_coco_json_is_rejected(text, cause):
    write_file("a.json", text)
    with pytest.raises(InputError, match=cause):
        read_image_set(Path("a.json"), None, CLASSES)


@pytest.mark.parametrize(("concepts", "truth"), [("", ""), ("ConceptsList/", "Groundtruth/")])
def test_nuswide_nested_and_flat_layouts(concepts, truth):
    write_file(f"{concepts}Concepts81.txt", "dog\r\nplane\r\n")
    write_file("ImageList/TestImagelist.txt", "actor\\0001_11.jpg\r\nzoo\\0002_22.jpg\r\n")
    write_file("ImageList/TrainImagelist.txt", "")
    write_file("Flickr/actor/0001_11.jpg")
    write_file("Flickr/zoo/0002_22.jpg")
    write_file(f"{truth}TrainTestLabels/Labels_dog_Test.txt", "0\r\n1\r\n")
    write_file(f"{truth}TrainTestLabels/Labels_plane_Test.txt", "1\n1\n")
    classes = Vocabulary([ClassDefinition("dog", "dog"), ClassDefinition("airplane", "airplane", ("plane",))])
    assert read_image_set(Path(), None, classes).labels.tolist() == [[0, 1], [1, 1]]
    write_file(f"{truth}TrainTestLabels/Labels_plane_Test.txt", "1\n")
    with pytest.raises(InputError, match="1 labels for 2 images"):
        read_image_set(Path(), "test", classes)


def test_name_takes_precedence_over_synonym_and_child_implies_parent():
    create_coco_split("val2014", [1, 2])
    classes = Vocabulary(
        [
            ClassDefinition("airplane", "airplane", ("person",)),
            ClassDefinition("dog", "dog", parent="animal"),
            ClassDefinition("animal", "animal"),
        ]
    )
    assert read_image_set(Path("coco"), None, classes).labels.tolist() == [[0, 1, 1], [0, 0, -1]]
    with pytest.raises(InputError, match=r"none of the classes.*'dog'"):
        read_image_set(Path("coco"), None, Vocabulary.from_names(["unicorn"]))


def test_plain_directory_has_images_and_no_labels():
    write_file("images/2024/a.JPG")
    write_file("images/notes.txt")
    assert read_image_set(Path("images"), None, None).paths == [Path("images/2024/a.JPG")]
    with pytest.raises(InputError, match="has no labels"):
        read_image_set(Path("images"), None, CLASSES)


def run_list_images(role, **sources):
    write_file(
        "params.yaml",
        yaml.safe_dump({"eval": {}} | {key: {"images": value} for key, value in sources.items()}),
    )
    CLASSES.save(Path("data/inputs/classes.json"))
    out = Path(f"data/inputs/{role}_images.parquet")
    list_images.main(list_images.Role(role), out, None if role == "unlabelled" else Path("labels.parquet"))
    return [path.name for path in read_paths(out)]


def test_training_images_in_evaluation_set_are_rejected(capsys):
    create_coco_split("val2014", [42, 7])
    create_coco_split("train2017", [42, 8])  # the same image under another name, with other bytes
    evaluation, train = {"path": "coco"}, {"path": "coco"}
    assert len(run_list_images("train", train=train)) == 2
    run_list_images("eval", eval=evaluation)
    assert not read_paths(Path("data/inputs/eval_images.parquet"))[0].is_absolute()
    with pytest.raises(InputError, match=r"1 of the 2 train images .*000042\.jpg"):
        run_list_images("train", eval=evaluation, train=train)
    assert run_list_images("train", eval=evaluation, train=train | {"skip_eval_images": True}) == [
        "000000000008.jpg"
    ]
    assert read_labels(Path("labels.parquet")).tolist() == [[0, 0, -1]]

    write_file("mine/42.jpg")  # only the stem is the same
    assert run_list_images("unlabelled", eval=evaluation, unlabelled={"path": "mine"}) == ["42.jpg"]
    write_file("mine/copy.jpg", "coco/val2014/COCO_val2014_000000000007.jpg")
    assert run_list_images("unlabelled", eval=evaluation, unlabelled={"path": "mine"}) == [
        "42.jpg",
        "copy.jpg",
    ]
    assert "1 of them are also evaluation images" in capsys.readouterr().out
    assert read_counts("unlabelled") == {"images": 2, "unreadable": 0, "also_evaluated": 1}
    skipping_source = {"path": "mine", "skip_eval_images": True}
    assert run_list_images("unlabelled", eval=evaluation, unlabelled=skipping_source) == ["42.jpg"]
    with pytest.raises(InputError, match="Give other images"):
        run_list_images("unlabelled", eval=evaluation, unlabelled=skipping_source | {"path": "coco/val2014"})


def read_counts(role):
    return json.loads(Path(f"metrics/{role}_images.json").read_text())[f"{role}_images"]


def test_unreadable_images_are_logged_counted_and_skipped(monkeypatch):
    warnings = []
    monkeypatch.setattr("pipeline_lib.datasets.manifest.log.warning", lambda _, text: warnings.append(text))
    write_file("labels.csv", "path,dog,airplane\na.jpg,1,0\ncut.jpg,0,0\nempty.jpg,1,1\nz.jpg,0,1\n")
    write_file("a.jpg")
    write_file("z.jpg")
    Path("empty.jpg").touch()
    Image.effect_noise((400, 400), 60).save("cut.jpg")
    os.truncate("cut.jpg", 20_000)
    for _ in ("decoded", "cached"):
        warnings.clear()
        assert run_list_images("eval", eval={"path": "labels.csv"}) == ["a.jpg", "z.jpg"]
        assert read_labels(Path("labels.parquet")).tolist() == [[1, 0, -1], [0, 1, -1]]
        assert sorted(Path(text.split(": ")[0]).name for text in warnings) == ["cut.jpg", "empty.jpg"]
        assert read_counts("eval") == {"images": 2, "unreadable": 2}


def test_ids_file_selects_subset_and_other_images_may_be_missing():
    create_coco_split("val2014", [42, 7, 9])
    Path("coco/val2014/COCO_val2014_000000000007.jpg").unlink()
    write_file("ids.txt", "# a subset\n9\n\n000000000042.jpg\n")
    assert len(run_list_images("eval", eval={"path": "coco", "ids": "ids.txt"})) == 2
    assert read_labels(Path("labels.parquet")).tolist() == [[1, 0, -1], [0, 0, -1]]
    write_file("ids.txt", "9\n10\n")
    with pytest.raises(InputError, match=r"lacks: '10'$"):
        run_list_images("eval", eval={"path": "coco", "ids": "ids.txt"})


def test_stamp_depends_only_on_listed_images():
    def compute_stamp():
        stamp_images.main("eval", Path("stamp"))
        return Path("stamp").read_text()

    write_file("params.yaml", "classes: classes.txt\neval: {images: {path: labels.csv}}")
    write_file("classes.txt", "dog")
    write_file("labels.csv", "path,dog\nlibrary/a.jpg,1\n")
    write_file("library/a.jpg")
    before = compute_stamp()
    write_file("library/b.jpg")
    assert compute_stamp() == before
    write_file("library/a.jpg", "edited")
    assert compute_stamp() != before


def test_class_directories():
    classes = Vocabulary(
        [
            ClassDefinition("dog", "dog", ("puppy",)),
            ClassDefinition("train", "train"),
            ClassDefinition("cow", "cow"),
        ]
    )
    for name in ("Dog/a.jpg", "Dog/2023/b.jpg", "puppy/c.jpg", "train/d.jpg", "zoo/e.jpg", "loose.jpg"):
        write_file(f"set/{name}")
    write_file("set/train/copy.jpg", "set/Dog/a.jpg")
    images = read_image_set(Path("set"), None, classes)
    assert dict(zip(images.ids, images.labels[:, :2].tolist(), strict=True)) == (
        {"a": [1, 1], "b": [1, 0], "c": [1, 0], "d": [0, 1], "e": [0, 0]}
    )
    assert (images.labels[:, 2] == -1).all()
    assert all(word in str(images.notes) for word in ("loose.jpg", "'zoo'", "'cow'"))

    for name in ("train/dog/a.jpg", "train/train/b.jpg", "valid/dog/c.jpg"):
        write_file(f"splits/{name}")
    images = read_image_set(Path("splits"), None, classes, training=True)
    assert images.labels[:, :2].tolist() == [[1, 0], [0, 1]]
    assert read_image_set(Path("splits"), None, classes).ids == ["c"]
    assert read_image_set(Path("splits"), "valid", None).ids == ["c"]


def test_nuswide_with_flat_images_and_corrupt_line():
    write_file("Concepts81.txt", "dog\n")
    write_file("ImageList/TrainImagelist.txt", "actor\\0001_1.jpg\nzoo\\0002_2.jpg\nzoo\\0003_3.jpg\n")
    for number in (1, 2, 3):
        write_file(f"flat/000{number}_{number}.jpg")
    write_file("TrainTestLabels/Labels_dog_Train.txt", "1\n-1130179\n0\n")
    images = read_image_set(Path(), None, CLASSES, training=True)
    assert images.labels[:, 0].tolist() == [1, -1, 0]
    assert "'-1130179'" in images.notes[1]
    write_file("TrainTestLabels/Labels_dog_Train.txt", "0.9\n0.1\n0\n")
    with pytest.raises(InputError, match="is not 0 or 1"):
        read_image_set(Path(), None, CLASSES, training=True)


def test_toy_dataset_is_seeded_and_covers_its_classes():
    names = (Path(__file__).parents[1] / "data/classes.txt").read_text().splitlines()
    assert names == TOY_CONFIG["classes"]
    contents = []
    for directory, seed in [("a", 0), ("b", 0), ("c", 1)]:
        create_toy_dataset(Path(directory), ToyParams(count=8, seed=seed))
        images = read_image_set(Path(directory), None, Vocabulary.from_names(names))
        contents.append([path.read_bytes() for path in images.paths])
    assert contents[0] == contents[1] != contents[2]
    # The same under Pillow 11.0 and 13.1. If this changes, so does the baseline in metrics/.
    files = sorted(Path("a").rglob("*.*"))
    assert hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest().startswith("8d0dbc9d623bc273")
    assert images.labels.dtype == np.int8
    assert images.labels.any(axis=0).all()
    assert not images.labels.any(axis=1).all()
