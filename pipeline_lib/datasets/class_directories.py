"""Labelled images in one directory per class, such as `dog/1.jpg`, or `train/dog/1.jpg` with splits."""

from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

from pipeline_lib.datasets.image_set import ImageSet, MissingLabelsError
from pipeline_lib.datasets.matching import create_set_from_label_lists
from pipeline_lib.datasets.splits import choose_split, is_split_name, list_split_directories
from pipeline_lib.errors import format_truncated_list
from pipeline_lib.photos.discovery import find_images
from pipeline_lib.store.digests import hash_file
from pipeline_lib.vocabulary.vocabulary import Vocabulary


def read_class_directories(
    root: Path, split: str | None, vocabulary: Vocabulary, *, training: bool
) -> ImageSet:
    """Label each image with the directories that contain it or a duplicate. Other classes are negative."""
    notes = []

    @cache
    def is_class(directory: Path) -> bool:
        """`train` is a class only beside another class, and otherwise a split."""
        if vocabulary.find_label(directory.name) is None:
            return False
        if not is_split_name(directory.name):
            return True
        siblings = (entry for entry in directory.parent.iterdir() if entry.is_dir())
        return any(
            vocabulary.find_label(entry.name) is not None and not is_split_name(entry.name)
            for entry in siblings
        )

    splits = list_split_directories(root)
    has_class_directories = any(is_class(entry) for entry in root.iterdir() if entry.is_dir())
    if splits and (split or not has_class_directories):
        root /= choose_split(root, splits, split, training=training)
        notes.append(f"split {root.name}")
        split = None

    labels: dict[Path, list[str]] = {}
    unlabelled_paths, nested_splits = [], {}
    for path in find_images([root]):
        directories = [root / parent for parent in reversed(path.relative_to(root).parents[:-1])]
        classes = [directory.name for directory in directories if is_class(directory)]
        others = [directory.name for directory in directories if not is_class(directory)]
        # Only a directory such as `other/` means that no class is present. A split directory does not.
        names = classes or [name for name in others[-1:] if not is_split_name(name)]
        if names:
            labels[path] = names
            nested_splits[path] = next(filter(is_split_name, others), None)
        else:
            unlabelled_paths.append(path)
    if not any(vocabulary.find_label(name) is not None for names in labels.values() for name in names):
        raise MissingLabelsError(
            f"{root} has no labels: it has no subdirectory of images that is named after a class, and no "
            "label table or VOC, COCO, NUS-WIDE, YOLO, Roboflow or Hugging Face labels"
        )
    if unlabelled_paths:
        notes.append(
            f"images outside the class directories, skipped: {format_truncated_list(unlabelled_paths, 3)}"
        )
    if split:  # as in `dog/train/1.jpg`
        split = choose_split(
            root, {name for name in nested_splits.values() if name}, split, training=training
        )
        labels = {path: names for path, names in labels.items() if nested_splits[path] == split}

    originals = _find_identical_files(list(labels))
    for copy, original in originals.items():
        labels[original] = labels[original] + labels.pop(copy)
    if originals:
        notes.append(f"duplicate images, merged with all their classes: {len(originals)}")
    images = create_set_from_label_lists(list(labels), list(labels.values()), vocabulary)
    return replace(images, merged_copies=tuple(originals.items())).with_notes(*notes)


def _find_identical_files(paths: list[Path]) -> dict[Path, Path]:
    """Map each repeated file to the first with its content. Only files of equal size are hashed."""
    sizes = Counter(path.stat().st_size for path in paths)
    first_paths: dict[str, Path] = {}
    originals = {}
    for path in paths:
        size = path.stat().st_size
        if size and sizes[size] > 1:
            original = first_paths.setdefault(hash_file(path), path)
            if original != path:
                originals[path] = original
    return originals
