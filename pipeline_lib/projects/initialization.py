"""Validates the inputs of a new project, and converts them to its files and parameters.

Each input is read as the stages will read it, so that an error appears now and not minutes into a run.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pipeline_lib.annotations.labelled_images import read_labelled_images
from pipeline_lib.captions.templates import get_language
from pipeline_lib.captions.user_captions import read_captions
from pipeline_lib.datasets.image_set import to_absolute_path
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.projects.create import create_project
from pipeline_lib.projects.image_tracking import enable_stamp_stage, find_trackable_directory
from pipeline_lib.vocabulary.class_list import read_class_list, resolve_class_list
from pipeline_lib.vocabulary.vocabulary import Vocabulary


class ImageSetSource(NamedTuple):
    """The location of an image set. `path` is None if the project has no such set."""

    path: Path | None
    split: str | None = None


def initialize_project(
    directory: Path,
    classes: Path,
    recipe: str,
    sources: Mapping[str, ImageSetSource],
    *,
    captions: Path | None,
    one_of: bool,
    exactly_one: bool,
    language: str | None,
    report: Callable[[str], None],
) -> Vocabulary:
    """Create a project, and return its classes.

    Args:
        directory: The directory of the project.
        classes: A class list file, or the name of a built-in list.
        recipe: The name of the recipe.
        sources: The image sets of the roles "eval", "train" and "unlabelled".
        captions: A file of captions that replace the generated ones.
        one_of: Whether an image shows at most one of the classes.
        exactly_one: Whether every image shows exactly one of the classes.
        language: The language code of the class names.
        report: Called with each line of the image sets' summaries.

    Raises:
        InputError: If an input is invalid. Nothing is written then.
    """
    classes = resolve_class_list(classes)
    vocabulary = read_class_list(classes, language).with_options(one_of=one_of, exactly_one=exactly_one)
    get_language(language)  # raises for an unknown code
    if captions and not len(read_captions(captions, [])):
        raise InputError(f"{captions} contains no captions")
    # Only the suffix, which selects the format, is kept: no other part of a file name reaches dvc.yaml.
    classes_copy = f"data/classes{_get_safe_suffix(classes)}"
    captions_copy = f"data/captions{_get_safe_suffix(captions)}"
    overrides: dict[str, Any] = {
        "classes": classes_copy,
        "captions": {"path": captions_copy},
        "one_of": one_of,
        "exactly_one": exactly_one,
        "language": language,
    }
    if captions:
        overrides["generate"] = {"per_class": 0}
    overrides |= _build_image_sections(sources, vocabulary, directory.resolve(), report)
    input_files = {classes_copy: classes, captions_copy: captions, "data/outside/.gitkeep": None}
    create_project(directory, recipe, input_files, overrides)
    return vocabulary


def _get_safe_suffix(path: Path | None) -> str:
    return path.suffix.lower() if path and path.suffix[1:].isalnum() else ".txt"


def _build_image_sections(
    sources: Mapping[str, ImageSetSource], vocabulary: Vocabulary, root: Path, report: Callable[[str], None]
) -> dict[str, Any]:
    """Read the image sets, and return their sections of params.yaml by role."""
    sections: dict[str, Any] = {role: {} for role in sources}
    image_paths: dict[str, set[Path]] = {role: set() for role in sources}
    for role, (path, split) in sources.items():
        if path is None:
            if split:
                raise InputError(f"--{role}-split needs --{role}")
            continue
        if root.is_relative_to(path.resolve()):
            raise InputError(f"the project cannot lie inside --{role} {path}: choose a directory outside it")
        images = read_labelled_images(
            path, split, None if role == "unlabelled" else vocabulary, training=role != "eval"
        )
        image_paths[role] = set(map(to_absolute_path, images.paths))
        report(f"--{role}: {len(images.paths)} images")
        for note in images.notes:
            report(f"  {note}")
        tracked_directory = find_trackable_directory(image_paths[role], root)
        sections[role] = {
            "images": {"path": str(to_absolute_path(path)), "split": split, "folder": str(tracked_directory)}
        }
        if tracked_directory is None:
            enable_stamp_stage(sections, role)
    # Copies under other names are detected by content, when the pipeline lists the images.
    leaked = sorted(image_paths["train"] & image_paths["eval"])
    if leaked:
        examples = format_truncated_list(leaked, 3)
        raise InputError(f"{len(leaked)} images of --train are also evaluation images: {examples}")
    return sections
