"""PASCAL VOC's layout, as published and as CVAT exports it: Annotations/, ImageSets/Main/ and JPEGImages/.

A class present only as `difficult` is a negative, as in the multi-label papers. The official
protocol ignores such images, which gives slightly different figures.
"""

import re
from pathlib import Path
from xml.etree import ElementTree

from pipeline_lib.datasets.image_set import ImageSet
from pipeline_lib.datasets.matching import create_image_set
from pipeline_lib.datasets.splits import choose_split
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.photos.discovery import find_images
from pipeline_lib.store.text_tables import read_lines

CLASS_LINE = re.compile(r"(.*\S)\s+(1|0|-1)")  # an image's id, then present, difficult or absent


def find_voc_root(directory: Path) -> Path | None:
    """Return the directory of one VOC year: `directory` itself, or one extracted below it."""
    candidates = [directory, *sorted(directory.glob("VOC*")), *sorted(directory.glob("VOCdevkit/VOC*"))]
    roots = [candidate for candidate in candidates if any(candidate.glob("ImageSets/Main/*.txt"))]
    if len(roots) > 1 and roots[0] != directory:
        raise InputError(
            f"{directory} contains several VOC years: give one of {format_truncated_list(roots)}"
        )
    return roots[0] if roots else None


def read_voc(root: Path, split: str | None, *, training: bool) -> ImageSet:
    """An image has the classes of its objects, and those whose `CLASS_SPLIT.txt` marks it with 1.

    CVAT writes image tags only to the latter, and older versions write no XML for an image without boxes.
    """
    files = {file.stem: file for file in sorted(root.glob("ImageSets/Main/[!.]*.txt"))}
    class_files = {name: file for name, file in files.items() if _is_class_file(file, list(files))}
    splits = sorted(files.keys() - class_files.keys(), key=len, reverse=True)
    split = choose_split(root, splits, split, training=training)
    ids = read_lines(files[split])

    labels: dict[str, list[str]] = {image_id: [] for image_id in ids}
    classes, tagged_ids = set(), set()
    for name, file in class_files.items():
        file_split = next((other for other in splits if name.endswith(f"_{other}")), None)
        class_name = name.removesuffix(f"_{file_split}")
        classes.add(class_name)
        for image_id, flag in _read_flags(file) if file_split == split else []:
            if flag != "0":
                tagged_ids.add(image_id)
            if flag == "1" and image_id in labels:
                labels[image_id].append(class_name)

    is_cvat_export = (root / "labelmap.txt").is_file()
    for image_id, image_labels in labels.items():
        annotation = root / "Annotations" / f"{image_id}.xml"
        if annotation.exists() or not (is_cvat_export or image_id in tagged_ids):
            objects = _read_objects(annotation)
            classes.update(name for name, _ in objects)
            image_labels.extend(name for name, difficult in objects if not difficult)

    paths = _locate_images(root / "JPEGImages", ids)
    images = create_image_set(paths, [labels[image_id] for image_id in ids], sorted(classes))
    return ImageSet(paths, ids, images.classes, images.labels, (f"VOC split {split}",))


def _is_class_file(file: Path, names: list[str]) -> bool:
    """`train_val.txt` may be a split, or the class `train` of the split `val`: its lines tell which."""
    if not any(file.stem.endswith(f"_{name}") for name in names):
        return False
    return all(CLASS_LINE.fullmatch(line) for line in read_lines(file)[:1])


def _read_flags(file: Path) -> list[tuple[str, str]]:
    flags = []
    for line in read_lines(file):
        match = CLASS_LINE.fullmatch(line)
        if match is None:
            raise InputError(f"{file}: {line[:60]!r} is not an image id followed by 1, 0 or -1")
        flags.append((match[1], match[2]))
    return flags


def _locate_images(directory: Path, ids: list[str]) -> list[Path]:
    """Despite the directory's name, CVAT keeps each image's own format."""
    paths = [directory / f"{image_id}.jpg" for image_id in ids]
    if not directory.is_dir() or all(path.exists() for path in paths):
        return paths
    by_stem = {path.with_suffix(""): path for path in find_images([directory])}
    return [path if path.exists() else by_stem.get(path.with_suffix(""), path) for path in paths]


def _read_objects(file: Path) -> list[tuple[str, bool]]:
    """Return each object's class and `difficult` flag. Parts, such as a person's hands, are ignored."""
    try:
        objects = ElementTree.parse(file).findall("object")
    except ElementTree.ParseError as error:
        raise InputError(f"{file} is not valid XML: {error}") from None
    return [
        (element.findtext("name", "").strip(), element.findtext("difficult", "").strip() == "1")
        for element in objects
    ]
