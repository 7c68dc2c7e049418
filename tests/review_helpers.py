"""Helpers for the review tests. Their images have one colour, and show a "cat" if red exceeds blue."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary


def create_images(directory, count, seed=0):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index:02}.png" for index in range(count)]
    for path, colour in zip(paths, np.random.default_rng(seed).integers(0, 256, (count, 3)), strict=True):
        Image.new("RGB", (40, 30), tuple(colour)).save(path)
    return paths


def is_cat(path):
    red, _, blue = Image.open(path).getpixel((0, 0))
    return red > blue


def replace_classes(tagger, *classes):
    """Return `tagger` with another vocabulary, given as names or definitions."""
    definitions = [ClassDefinition(item, item) if isinstance(item, str) else item for item in classes]
    return replace(tagger, vocabulary=Vocabulary(definitions))


def read_cells(table_path):
    """Return the table's answers by file name and class, as the csv module reads them."""
    with Path(table_path).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return {
        (Path(row["path"]).name, name): int(cell)
        for row in rows
        for name, cell in row.items()
        if cell in ("0", "1")
    }
