"""Signatures of the stage inputs that dvc.yaml cannot name as dependencies.

These are the precision, the project id, local model directories, the answered images, and the files that an
image set's reader opens. On every run, the stage `fingerprint` writes each signature to a file, on which
other stages depend.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pipeline_lib.annotations.labelled_images import read_labelled_images
from pipeline_lib.annotations.table import AnswerTable
from pipeline_lib.datasets.read import ImageSource
from pipeline_lib.device import get_image_precision, get_text_precision
from pipeline_lib.errors import InputError
from pipeline_lib.projects.image_roles import Role
from pipeline_lib.projects.record import read_project_id
from pipeline_lib.projects.template import iterate_stage_outputs
from pipeline_lib.settings import read_section
from pipeline_lib.store.digests import compute_model_digest
from pipeline_lib.store.file_identity import get_stat_signature
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.vocabulary.class_list import read_class_list
from pipeline_lib.vocabulary.vocabulary import Vocabulary


def compute_signatures() -> dict[str, str]:
    """Return each signature by its file name, for the project in the working directory."""
    backbone = read_section(ProjectLayout.params_file, "backbone", str)
    backbone_signature = compute_model_digest(backbone) or backbone
    judge = read_section(ProjectLayout.params_file, "plausibility", dict)
    signatures = {
        "project_id": read_project_id(Path()),
        "image_encoder": f"{backbone_signature} {get_image_precision()}",
        "text_encoder": f"{backbone_signature} {get_text_precision()}",
        "llm": _compute_llm_signature(read_section(ProjectLayout.params_file, "llm", dict)),
        "judge": _compute_llm_signature(judge.get("llm") if judge.get("enabled") else None),
        "answered_images": _compute_if_readable(_compute_answered_images_signature),
    }
    for role in Role:
        signatures[f"{role}_images"] = _compute_if_readable(partial(_compute_role_signature, role))
    return signatures


def read_image_source(role: str) -> ImageSource | None:
    """Return the image set that params.yaml configures for `role`, if there is one."""
    return read_section(ProjectLayout.params_file, role, dict[Literal["images"], ImageSource]).get("images")


def compute_image_set_signature(role: str, source: ImageSource, tracked_paths: Sequence[Path] = ()) -> str:
    """Hash the paths, ids and labels that the reader returns, and each image's stat signature.

    Hashing the reader's result covers every file that it opens, in any label format.

    Args:
        role: A value of `Role`.
        source: The image set.
        tracked_paths: Paths whose content DVC hashes. Images under them need no stat signature.
    """
    vocabulary = None if role == Role.UNLABELLED else _read_vocabulary()
    images = read_labelled_images(
        source.path, source.split, vocabulary, training=role != Role.EVAL, ids=source.ids
    )
    tracked_paths = [path.resolve() for path in tracked_paths]
    # Directories are resolved because DVC does not follow a symbolic link to a directory.
    tracked_directories = {
        directory
        for directory in {path.parent for path in images.paths}
        if _is_under_any(directory.resolve(), tracked_paths)
    }
    digest = hashlib.sha256(images.labels.tobytes())
    for path, image_id in zip(images.paths, images.ids, strict=True):
        stat_signature = "" if path.parent in tracked_directories else get_stat_signature(path)
        digest.update(os.fsencode(f"{path}\0{image_id}\0{stat_signature}\n"))
    return digest.hexdigest()


def _compute_if_readable(compute_signature: Callable[[], str]) -> str:
    """The stage that reads a bad input reports the error. Other stages can run without that input."""
    try:
        return compute_signature()
    except InputError, OSError:
        return "unreadable"


def _read_vocabulary() -> Vocabulary:
    return read_class_list(read_section(ProjectLayout.params_file, "classes", Path))


def _compute_answered_images_signature() -> str:
    """Hash which answered images can be found. The table itself identifies their content."""
    located_images = AnswerTable(ProjectLayout.answers_table, _read_vocabulary()).locate_images()
    return hashlib.sha256(bytes(file is not None for _, file in located_images)).hexdigest()


def _compute_role_signature(role: str) -> str:
    source = read_image_source(role)
    if source is None:
        return "none"
    if source.folder == ProjectLayout.stamps_directory / role:
        return "computed by stamp_images"
    pipeline_text = ProjectLayout.pipeline_file.read_text("utf-8-sig")
    stage_outputs = [Path(path) for path in iterate_stage_outputs(pipeline_text)]
    if _is_under_any(source.path, stage_outputs):
        # A later stage writes the set, so only `ids` can be read yet.
        return hashlib.sha256(source.ids.read_bytes()).hexdigest() if source.ids else "generated"
    return compute_image_set_signature(role, source, [source.path, source.folder or source.path])


def _compute_llm_signature(section: Any) -> str:
    if isinstance(section, dict) and section.get("backend") == "local" and section.get("model"):
        return compute_model_digest(str(section["model"])) or "none"
    return "none"


def _is_under_any(path: Path, ancestors: Sequence[Path]) -> bool:
    return any(path.is_relative_to(ancestor) for ancestor in ancestors)
