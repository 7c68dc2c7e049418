"""Format detection and dispatch for every supported source of images and labels."""

from contextlib import suppress
from pathlib import Path

from pipeline_lib.datasets.class_directories import read_class_directories
from pipeline_lib.datasets.coco import list_coco_splits, read_coco, read_coco_instances
from pipeline_lib.datasets.image_set import ImageSet, MissingLabelsError, to_absolute_path
from pipeline_lib.datasets.image_table import open_image_table
from pipeline_lib.datasets.label_studio import (
    is_label_studio_record,
    is_label_studio_table,
    read_label_studio,
    read_label_studio_table,
)
from pipeline_lib.datasets.label_table import read_label_table
from pipeline_lib.datasets.matching import (
    add_positive_classes,
    create_unlabelled_set,
    map_to_vocabulary,
    require_known_class,
)
from pipeline_lib.datasets.nuswide import list_nuswide_splits, read_nuswide
from pipeline_lib.datasets.records import load_records, read_records
from pipeline_lib.datasets.splits import (
    MissingSplitError,
    choose_split,
    is_split_name,
    list_split_directories,
)
from pipeline_lib.datasets.tag_tables import (
    is_question_table,
    is_score_table,
    is_tag_table,
    read_score_table,
    read_tag_table,
)
from pipeline_lib.datasets.voc import find_voc_root, read_voc
from pipeline_lib.datasets.yolo import CONFIG_SUFFIXES, find_yolo_config, has_yolo_labels, read_yolo
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.photos.discovery import find_images
from pipeline_lib.photos.path_columns import normalize_image_name
from pipeline_lib.settings import Settings
from pipeline_lib.store.text_tables import read_lines
from pipeline_lib.vocabulary.vocabulary import Vocabulary

# The label files of a directory or of each of its splits: wordsight's, Roboflow's and Hugging Face's.
LABEL_FILE_NAMES = (
    *("labels.csv", "_classes.csv", "_annotations.coco.json"),
    *("metadata.jsonl", "metadata.csv", "metadata.parquet"),
)
RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
TABLE_SUFFIXES = (".csv", ".tsv")


class ImageSource(Settings):
    path: Path
    split: str | None = None
    folder: Path | None = None  # the image directory, which DVC tracks for changes
    skip_eval_images: bool = False
    ids: Path | None = None  # a file that lists the subset of images to use


def read_image_set(
    path: Path,
    split: str | None,
    vocabulary: Vocabulary | None,
    *,
    training: bool = False,
    ids: Path | None = None,
) -> ImageSet:
    """Read images and their labels from any supported format.

    Args:
        path: A dataset directory or a label file. The format is detected from its content.
        split: The name of the split, or None for the default one.
        vocabulary: The classes, or None to read only the images.
        training: Whether the default split is the training split, and not the evaluation split.
        ids: A file with one id or file name per line, which limits the set to those images.

    Returns:
        The images, with one label column per class of `vocabulary`.

    Raises:
        InputError: If the labels are missing or invalid, or an image file does not exist.
    """
    label_classes = add_positive_classes(vocabulary) if vocabulary else None
    images = _read_source(path, split, label_classes, training=training)
    if ids:
        images = select_listed_images(images, ids)
    if not images.paths:
        raise InputError(f"{path} has no images")
    missing = [image_path for image_path in images.paths if not image_path.is_file()]
    if missing:
        examples = format_truncated_list(missing, 3)
        raise InputError(
            f"{len(missing)} of the {len(images.paths)} images in {path} are missing: {examples}"
        )
    if vocabulary is None:
        return ImageSet(images.paths, images.ids, [], images.labels[:, :0], images.notes)
    return map_to_vocabulary(images, vocabulary, path, infer_opposites=True)


def has_label_file(directory: Path, vocabulary: Vocabulary) -> bool:
    """Return whether `directory` is a dataset in a standard format, or has a table of these classes."""
    if find_voc_root(directory) or list_coco_splits(directory) or list_nuswide_splits(directory):
        return True
    if find_yolo_config(directory):
        return True
    with suppress(MissingLabelsError):
        if _read_standard_label_file(directory, None, vocabulary, training=True):
            return True
    with suppress(InputError):  # photo libraries hold all kinds of other tables and JSON files
        if images := _read_only_table(directory, None, vocabulary, training=True):
            require_known_class(images, vocabulary, directory)
            return True
    return False


def is_export(path: Path) -> bool:
    """Return whether `path` holds labels in a program's own format, and not a table that users edit."""
    if not path.exists():
        return False
    if (
        path.is_dir()
        or path.suffix.lower() in RECORD_SUFFIXES + CONFIG_SUFFIXES
        or is_label_studio_table(path)
    ):
        return True
    try:
        table = open_image_table(path)
    except MissingLabelsError:
        return False
    return is_question_table(table) or is_tag_table(table) or is_score_table(table)


def _read_source(path: Path, split: str | None, vocabulary: Vocabulary | None, *, training: bool) -> ImageSet:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return _read_file(path, split, vocabulary, training=training)
    if root := find_voc_root(path):
        return read_voc(root, split, training=training)
    if list_coco_splits(path):
        return read_coco(path, split, training=training)
    if list_nuswide_splits(path):
        return read_nuswide(path, split, training=training)
    if vocabulary:
        return _read_labelled_directory(path, split, vocabulary, training=training)
    if split:
        splits = list_split_directories(path)
        if not splits and (path / "images").is_dir():
            splits = list_split_directories(path / "images")
        path = splits[choose_split(path, splits, split, training=training)]
    return create_unlabelled_set(list(find_images([path])))


def _read_labelled_directory(
    path: Path, split: str | None, vocabulary: Vocabulary, *, training: bool
) -> ImageSet:
    """Use the first format that has labels: a `metadata.jsonl` may hold only captions, for example."""
    errors = []
    for read_format in (
        _read_standard_label_file,
        _read_yolo_directory,
        read_class_directories,
        _read_only_table,
    ):
        try:
            images = read_format(path, split, vocabulary, training=training)
            if images:
                require_known_class(images, vocabulary, path)
                return images
        except MissingLabelsError as error:
            errors.append(error)
    raise errors[0]


def _read_standard_label_file(
    path: Path, split: str | None, vocabulary: Vocabulary, *, training: bool
) -> ImageSet | None:
    """Read one of `LABEL_FILE_NAMES` in `path`, in `path/SPLIT` or in `path/data/SPLIT`."""
    if file := _find_label_file(path):
        return _read_file(file, split, vocabulary, training=training)
    for parent in filter(Path.is_dir, (path, path / "data")):
        splits = list_split_directories(parent)
        candidates = {name: _find_label_file(directory) for name, directory in splits.items()}
        files = {name: file for name, file in candidates.items() if file}
        if files:
            name = choose_split(path, files, split, training=training)
            return _read_file(files[name], None, vocabulary, training=training).with_notes(f"split {name}")
    return None


def _read_yolo_directory(path: Path, split: str | None, _: Vocabulary, *, training: bool) -> ImageSet | None:
    if config := find_yolo_config(path):
        return read_yolo(config, path, split, training=training)
    if has_yolo_labels(path):
        raise MissingLabelsError(
            f"{path} has YOLO label files, but no data.yaml or classes.txt that names their classes"
        )
    return None


def _read_only_table(
    path: Path, split: str | None, vocabulary: Vocabulary, *, training: bool
) -> ImageSet | None:
    """Read a label file of any name, such as Label Studio's, if `path` has no other."""
    suffixes = TABLE_SUFFIXES + RECORD_SUFFIXES
    files = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() in suffixes]
    files = [file for file in files if not _is_question_list(file)]
    if len(files) > 1:
        raise InputError(
            f"{path} has several files that may hold labels: give one of {format_truncated_list(files)}"
        )
    if not files:
        return None
    return _read_file(files[0], split, vocabulary, training=training).with_notes(
        f"labels from {files[0].name}"
    )


def _is_question_list(file: Path) -> bool:
    with suppress(InputError):
        return file.suffix.lower() in TABLE_SUFFIXES and is_question_table(open_image_table(file))
    return False


def _find_label_file(directory: Path) -> Path | None:
    return next((directory / name for name in LABEL_FILE_NAMES if (directory / name).is_file()), None)


def _read_file(file: Path, split: str | None, vocabulary: Vocabulary | None, *, training: bool) -> ImageSet:
    if file.suffix.lower() in CONFIG_SUFFIXES:
        return read_yolo(file, file.parent, split, training=training)
    if split and file.stem != "metadata":
        raise MissingSplitError(f"{file} has no split '{split}': a table or an instances file has no splits")
    if file.suffix.lower() in RECORD_SUFFIXES:
        images = _read_record_file(file, vocabulary)
    else:
        images = _read_table_file(file, vocabulary)
    if file.stem == "metadata":
        return _select_metadata_split(file, images, split, training=training)
    return images


def _read_record_file(file: Path, vocabulary: Vocabulary | None) -> ImageSet:
    if file.suffix.lower() == ".json" and _is_json_object(file):
        return read_coco_instances(file)
    records = load_records(file)
    if is_label_studio_record(records[0]):
        return read_label_studio(file, records, vocabulary)
    return read_records(file, records, vocabulary)


def _is_json_object(file: Path) -> bool:
    """Look only at the first bracket, since a COCO file has hundreds of megabytes."""
    with file.open("rb") as stream:
        return b"{" in stream.read(4096).partition(b"[")[0]


def _read_table_file(file: Path, vocabulary: Vocabulary | None) -> ImageSet:
    if is_label_studio_table(file):
        return read_label_studio(file, read_label_studio_table(file), vocabulary)
    table = open_image_table(file)
    if vocabulary and is_question_table(table):
        raise InputError(f"{file} lists questions, not labels: open it with `wordsight review --questions`")
    if vocabulary and is_tag_table(table):
        return read_tag_table(file, vocabulary)
    if is_score_table(table):
        return read_score_table(file)
    return read_label_table(file, vocabulary)


def _select_metadata_split(file: Path, images: ImageSet, split: str | None, *, training: bool) -> ImageSet:
    """One Hugging Face metadata file may cover the directories of several splits."""
    root = to_absolute_path(file.parent)
    rows: dict[str, list[int]] = {}
    for row, path in enumerate(map(to_absolute_path, images.paths)):
        directories = path.parent.relative_to(root).parts if path.is_relative_to(root) else ()
        rows.setdefault(next(filter(is_split_name, directories), ""), []).append(row)
    if not split and "" in rows:
        return images
    split = choose_split(file, rows.keys() - {""}, split, training=training)
    return images.take(rows[split]).with_notes(f"split {split}")


def select_listed_images(images: ImageSet, ids_path: Path) -> ImageSet:
    """Return the images whose id or file name is a line of `ids_path`."""
    requested = {
        normalize_image_name(line): line for line in read_lines(ids_path) if not line.startswith("#")
    }
    # A dataset's own ids take precedence: in a COCO file, image 7 may be named 3.jpg.
    for names in (images.ids, map(str, images.paths)):
        keys = list(map(normalize_image_name, names))
        missing_keys = requested.keys() - set(keys)
        if not missing_keys:
            rows = [row for row, key in enumerate(keys) if key in requested]
            return images.take(rows).with_notes(f"{len(rows)} of {len(keys)} images, as listed in {ids_path}")
    missing = [line for key, line in requested.items() if key in missing_keys]
    raise InputError(f"{ids_path} lists ids that the set lacks: {format_truncated_list(missing)}")
