"""The stages `list_eval`, `list_train` and `list_unlabelled`."""

from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from pipeline_lib.annotations.labelled_images import read_labelled_images
from pipeline_lib.datasets.image_set import write_labels
from pipeline_lib.datasets.manifest import build_manifest, find_shared_images
from pipeline_lib.datasets.read import ImageSource
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.projects.image_roles import Role
from pipeline_lib.projects.steps.context import read_param
from pipeline_lib.store.records import read_frame, write_frame, write_json
from pipeline_lib.vocabulary.vocabulary import Vocabulary

ImageSetSection = dict[Literal["images"], ImageSource]


def write_image_manifest(
    role: Role,
    output_file: Path,
    *,
    labels_file: Path | None,
    classes_file: Path,
    eval_manifest_file: Path,
    metrics_directory: Path,
) -> None:
    """Write the manifest of the readable images of a set, and its labels if `labels_file` is given.

    Raises:
        InputError: If a training image, or every image, is also an evaluation image.
    """
    source = read_param(role, ImageSetSection)["images"]
    vocabulary = Vocabulary.load(classes_file) if labels_file else None
    listed = read_labelled_images(
        source.path, source.split, vocabulary, training=role != Role.EVAL, ids=source.ids
    )
    manifest, images = build_manifest(listed)
    unreadable_count = len(listed.paths) - len(manifest)
    if unreadable_count:
        images = images.with_notes(f"unreadable images left out: {unreadable_count}")

    is_shared = np.zeros(len(manifest), bool)
    if role != Role.EVAL and read_param("eval", ImageSetSection):
        is_shared = find_shared_images(manifest, read_frame(eval_manifest_file))
    is_included = ~(is_shared & source.skip_eval_images)
    if not is_included.any() or (role == Role.TRAIN and is_shared[is_included].any()):
        raise _create_leakage_error(role, manifest, is_shared)
    if not is_included.all():
        images = images.with_notes(f"evaluation images left out: {is_shared.sum()}")
    elif is_shared.any():
        images = images.with_notes(
            f"{is_shared.sum()} of them are also evaluation images. The tagger adapts to them without their "
            "labels, so its metrics are transductive: they hold for images that it was built with"
        )

    write_frame(output_file, manifest.filter(is_included))
    if labels_file:
        write_labels(labels_file, images.classes, images.labels[is_included])
    counts = {"images": int(is_included.sum()), "unreadable": unreadable_count}
    if role == Role.UNLABELLED:
        counts["also_evaluated"] = int(is_shared[is_included].sum())
    write_json(metrics_directory / f"{role}_images.json", {f"{role}_images": counts})
    print(f"{is_included.sum()} {role} images from {source.path}", *images.notes, sep="\n  ")


def _create_leakage_error(role: Role, manifest: pl.DataFrame, is_shared: np.ndarray) -> InputError:
    examples = format_truncated_list(manifest["path"].filter(is_shared).to_list(), 3)
    advice = "Give other images"
    if not is_shared.all():
        advice = f"Remove them, or set {role}.images.skip_eval_images: true"
    return InputError(
        f"{is_shared.sum()} of the {len(is_shared)} {role} images are also evaluation images, or copies of "
        f"them: {examples}. {advice}"
    )
