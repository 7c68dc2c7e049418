"""COCO in its official layout, or any instances file in its format.

Images without annotations are kept, with all classes negative: val2014 has 40,504 images.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from pipeline_lib.datasets.image_set import ImageSet
from pipeline_lib.datasets.locate import locate_files
from pipeline_lib.datasets.splits import choose_split
from pipeline_lib.errors import InputError
from pipeline_lib.store.text_tables import read_text
from pipeline_lib.vocabulary.labels import POSITIVE

USED_FIELDS = {"images", "annotations", "categories", "id", "file_name", "name", "image_id", "category_id"}


def list_coco_splits(root: Path) -> dict[str, Path]:
    """Return the instances file of each split, by split name."""
    files = root.glob("annotations/instances_*.json")
    return {file.stem.removeprefix("instances_"): file for file in files}


def read_coco(root: Path, split: str | None, *, training: bool) -> ImageSet:
    files = list_coco_splits(root)
    # The annotations come in one archive for all splits, and the images in one archive each.
    downloaded = [name for name in files if (root / name).is_dir() or (root / "images" / name).is_dir()]
    available = downloaded if downloaded and split not in files else list(files)
    split = choose_split(root, available, split, training=training)
    return read_coco_instances(files[split]).with_notes(f"COCO split {split}")


def read_coco_instances(file: Path) -> ImageSet:
    try:
        content = json.loads(read_text(file), object_hook=_drop_unused_fields)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}") from None
    try:
        classes = [str(category["name"]) for category in content["categories"]]
        column_by_id = {str(category["id"]): i for i, category in enumerate(content["categories"])}
        row_by_id = {str(image["id"]): i for i, image in enumerate(content["images"])}
        names = [str(image["file_name"]).replace("\\", "/") for image in content["images"]]
        pairs = [
            (str(annotation["image_id"]), str(annotation["category_id"]))
            for annotation in content["annotations"]
        ]
    except (KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "its structure differs"
        raise InputError(f"{file} is not a COCO instances file: {cause}") from None
    if len(row_by_id) < len(names) or len(column_by_id) < len(classes):
        raise InputError(f"{file} has duplicate image ids or category ids")

    labels = np.zeros((len(names), len(classes)), np.int8)
    for image, category in pairs:
        if image not in row_by_id or category not in column_by_id:
            raise InputError(f"{file} annotates image {image} as category {category}, but does not list both")
        labels[row_by_id[image], column_by_id[category]] = POSITIVE
    return ImageSet(locate_files(names, _list_image_directories(file)), list(row_by_id), classes, labels)


def _drop_unused_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Drop the masks while parsing: they are most of the file, and would take gigabytes as lists."""
    return {key: value for key, value in record.items() if key in USED_FIELDS}


def _list_image_directories(file: Path) -> list[Path]:
    """Return the candidate image directories: the official one, then those of annotation tools."""
    split, directory, root = file.stem.removeprefix("instances_"), file.parent, file.absolute().parent.parent
    return [
        root / split,
        root / "images" / split,
        directory,
        directory / split,
        directory / "images",
        directory / "data",
        root / "images",
        root,
    ]
