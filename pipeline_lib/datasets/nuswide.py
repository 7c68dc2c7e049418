"""NUS-WIDE in its official layout: Concepts81.txt, ImageList/, TrainTestLabels/ and Flickr/."""

from pathlib import Path

import numpy as np

from pipeline_lib.datasets.image_set import ImageSet
from pipeline_lib.datasets.locate import locate_files
from pipeline_lib.datasets.splits import choose_split
from pipeline_lib.errors import InputError
from pipeline_lib.store.text_tables import read_lines
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN

LABEL_VALUES = {"0": NEGATIVE, "1": POSITIVE}


def list_nuswide_splits(root: Path) -> list[str]:
    return [name for name in ("Train", "Test") if (root / "ImageList" / f"{name}Imagelist.txt").is_file()]


def read_nuswide(root: Path, split: str | None, *, training: bool) -> ImageSet:
    split = choose_split(root, list_nuswide_splits(root), split, training=training)
    names = [line.replace("\\", "/") for line in read_lines(root / "ImageList" / f"{split}Imagelist.txt")]
    # The archives extract into their own directories, which users may keep or flatten.
    classes = read_lines(_find_nested_or_flat(root, "ConceptsList", "Concepts81.txt"))
    label_directory = _find_nested_or_flat(root, "Groundtruth", "TrainTestLabels")

    labels = np.zeros((len(names), len(classes)), np.int8)
    notes = [f"NUS-WIDE split {split}"]
    for column, name in enumerate(classes):
        file = label_directory / f"Labels_{name}_{split}.txt"
        values = read_lines(file)
        if len(values) != len(names):
            raise InputError(f"{file} has {len(values)} labels for {len(names)} images")
        labels[:, column] = [LABEL_VALUES.get(value, UNKNOWN) for value in values]
        # The official Labels_lake_Train.txt has one corrupt line. Many such lines indicate another format.
        invalid_rows = np.flatnonzero(labels[:, column] == UNKNOWN).tolist()
        if invalid_rows:
            problem = f"{file}, label {invalid_rows[0] + 1}: {values[invalid_rows[0]]!r} is not 0 or 1"
            if len(invalid_rows) > 1 + len(values) // 1000:
                raise InputError(f"{problem}, nor are {len(invalid_rows) - 1} more")
            notes.append(f"{problem}; labels of this file read as unknown: {len(invalid_rows)}")
    directories = [root / "Flickr", root / "images", root, *sorted(filter(Path.is_dir, root.iterdir()))]
    paths = locate_files(names, directories, flat=True)
    return ImageSet(paths, [path.stem for path in paths], classes, labels, tuple(notes))


def _find_nested_or_flat(root: Path, directory: str, name: str) -> Path:
    return root / directory / name if (root / directory / name).exists() else root / name
