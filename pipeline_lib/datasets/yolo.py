"""YOLO datasets: one text file per image, with a class index and a box or polygon on each line.

The class names and splits come from Ultralytics' `data.yaml` or Darknet's `obj.data`. Without either, as in
Label Studio's and labelImg's exports, the names come from `classes.txt` and the splits from the directories.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from pipeline_lib.datasets.image_set import ImageSet, MissingLabelsError, to_absolute_path
from pipeline_lib.datasets.locate import list_path_suffixes, locate_relocated_files
from pipeline_lib.datasets.matching import create_image_set
from pipeline_lib.datasets.splits import choose_split, is_split_name, list_split_directories
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.photos.discovery import find_images
from pipeline_lib.store.text_tables import read_lines, read_text

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
NAMES_PATTERNS = ("classes.txt", "*.names", "labels/classes.txt", "labels/*/classes.txt")
OBJECT_LINE = re.compile(r"(\d{1,9})(?:\.0*)?(?:\s+[-+.\deE]+){4,}")


def find_yolo_config(directory: Path) -> Path | None:
    """Return the file in `directory` that names the classes of a YOLO dataset, if there is one."""
    configs = [file for file in sorted(directory.iterdir()) if _is_config(file)]
    configs = [file for file in configs if file.stem == "data"] or configs
    if len(configs) > 1:
        raise InputError(
            f"{directory} has several YOLO configuration files: give one of {format_truncated_list(configs)}"
        )
    if configs:
        return configs[0]
    names_files = [file for pattern in NAMES_PATTERNS for file in sorted(directory.glob(pattern))]
    return names_files[0] if names_files and has_yolo_labels(directory) else None


def has_yolo_labels(directory: Path) -> bool:
    """Return whether `directory` or one of its splits holds text files with YOLO object lines."""
    for parent in [directory, *list_split_directories(directory).values()]:
        for pattern in ("*.txt", "labels/**/*.txt"):
            for file in filter(Path.is_file, parent.glob(pattern)):
                with file.open(encoding="utf-8-sig", errors="replace") as stream:
                    if OBJECT_LINE.fullmatch(stream.readline().strip()):
                        return True
    return False


def read_yolo(config_file: Path, root: Path, split: str | None, *, training: bool) -> ImageSet:
    """Read one split. As in YOLO's own loader, an image without a label file has no objects.

    Args:
        config_file: A `data.yaml`, an `obj.data`, or a file with one class name on each line.
        root: The dataset's directory.
        split: The name of the split, or None for the default one.
        training: Whether the default split is the training split.
    """
    config = _read_config(config_file)
    class_names = _read_class_names(config_file, config)
    roots = [root / config["path"], root] if isinstance(config.get("path"), str) else [root]
    sources = _find_configured_splits(config_file, config, roots) or _find_directory_splits(root)
    notes = ["YOLO labels"]
    if sources or split:
        split = choose_split(config_file, sources, split, training=training)
        notes = [f"YOLO split {split}"]
    image_sources = sources[split] if split else [_get_image_directory(root)]
    paths = list(dict.fromkeys(path for source in image_sources for path in _list_images(source, roots)))

    label_files = [_find_label_file(path) for path in paths]
    background = [path for path, file in zip(paths, label_files, strict=True) if file is None]
    if paths and len(background) == len(paths):
        raise MissingLabelsError(
            f"no image in {format_truncated_list(image_sources)} has a YOLO label file: name another split"
        )
    if background:
        notes.append(
            f"images without a label file, read as background: {format_truncated_list(background, 3)}"
        )
    labels = [_read_objects(file, class_names) if file else [] for file in label_files]
    return create_image_set(paths, labels, list(class_names.values())).with_notes(*notes)


def _is_config(file: Path) -> bool:
    if file.suffix.lower() not in CONFIG_SUFFIXES or file.name.startswith(".") or not file.is_file():
        return False
    try:
        text = read_text(file)
    except InputError:  # another program's binary `.data` file
        return False
    if not re.search(r"""(?m)^\s*["']?names["']?\s*[:=]""", text):
        return False
    # A class list may have the key `names` too, and lie beside images that are labelled in another way.
    return any(map(is_split_name, _read_config(file))) or has_yolo_labels(file.parent)


def _read_config(file: Path) -> dict[str, Any]:
    """Return the settings by lower-case key. Values stay strings, since a class may be called `no`."""
    if file.suffix.lower() not in CONFIG_SUFFIXES:
        return {"names": to_absolute_path(file).as_posix()}
    if file.suffix.lower() == ".data":
        pairs = (line.partition("#")[0].partition("=") for line in read_lines(file))
        return {key.strip().lower(): value.strip() for key, _, value in pairs}
    try:
        content = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    return {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def _read_class_names(file: Path, config: dict[str, Any]) -> dict[int, str]:
    names = config.get("names")
    if isinstance(names, str) and names:
        names_file = _resolve_path(names, [file.parent])
        if names_file is None:
            raise InputError(f"{file}: 'names' points to {names!r}, which does not exist")
        names = [line.strip() for line in read_text(names_file).rstrip().split("\n")]
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        index.isdecimal() and isinstance(name, str) for index, name in names.items()
    ):
        raise InputError(f"{file} needs 'names': a list of class names, or a mapping from index to name")
    return {int(index): name for index, name in names.items() if name}


def _resolve_path(name: str, roots: list[Path]) -> Path | None:
    """Return the existing path that `name` refers to, although the dataset may have been moved."""
    suffixes = list_path_suffixes(name)
    # Without its split's name, `../valid/images` could be found as the `images` of all splits.
    suffixes = [suffix for suffix in suffixes if any(map(is_split_name, suffix.split("/")))] or suffixes
    # Roboflow writes `../train/images` for a directory inside the dataset.
    if name.startswith("../") and len(suffixes) > 1:
        suffixes[:2] = suffixes[1], suffixes[0]
    return next((root / suffix for suffix in suffixes for root in roots if (root / suffix).exists()), None)


def _find_configured_splits(file: Path, config: dict[str, Any], roots: list[Path]) -> dict[str, list[Path]]:
    """Return the image directories and image lists of each split that is on disk."""
    splits = {}
    for split in filter(is_split_name, config):
        entries = config[split] if isinstance(config[split], list) else [config[split]]
        resolved = {str(entry): _resolve_path(str(entry), roots) for entry in entries if entry}
        missing = [entry for entry, path in resolved.items() if path is None]
        if len(missing) < len(resolved):
            if missing:
                raise InputError(
                    f"{file}: '{split}' lists {format_truncated_list(missing)}, which does not exist"
                )
            splits[split] = [path for path in resolved.values() if path]
    return splits


def _find_directory_splits(root: Path) -> dict[str, list[Path]]:
    """Return the splits of the layouts `images/SPLIT/` and `SPLIT/images/`."""
    directories = list_split_directories(_get_image_directory(root))
    return {split: [_get_image_directory(directory)] for split, directory in directories.items()}


def _get_image_directory(parent: Path) -> Path:
    return parent / "images" if (parent / "images").is_dir() else parent


def _list_images(source: Path, roots: list[Path]) -> list[Path]:
    if source.is_dir():
        return list(find_images([source]))
    return locate_relocated_files([read_lines(source)], [source.parent, *roots])


def _find_label_file(image: Path) -> Path | None:
    """Replace the last `images` in the path with `labels`, or else look beside the image."""
    adjacent = to_absolute_path(image).with_suffix(".txt")
    prefix, separator, relative_name = adjacent.as_posix().rpartition("/images/")
    candidates = [Path(f"{prefix}/labels/{relative_name}"), adjacent] if separator else [adjacent]
    return next((file for file in candidates if file.is_file()), None)


def _read_objects(file: Path, class_names: dict[int, str]) -> list[str]:
    names = []
    for line in read_lines(file):
        match = OBJECT_LINE.fullmatch(line)
        if match is None:
            raise InputError(f"{file}: {line[:60]!r} is not a class index followed by a box or polygon")
        if int(match[1]) not in class_names:
            raise InputError(f"{file}: class index {match[1]} is not among the {len(class_names)} names")
        names.append(class_names[int(match[1])])
    return names
