"""Exports tags as Label Studio tasks with predictions, and the labelling interface for them.

Label Studio addresses a local image by its path relative to the document root, and serves it only from a
storage directory, which must lie strictly below that root.
"""

import json
import logging
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from lxml import etree

from pipeline_lib.errors import InputError
from pipeline_lib.exporters.tables import MAX_SAMPLE_BYTES, TagWriter, open_text_output, round_probability
from pipeline_lib.store.s3 import is_remote

if TYPE_CHECKING:
    from pipeline_lib.library.predictor import TaggedImage

MODEL_VERSION = "wordsight"
SIGNATURE = "<!-- The classes of a wordsight tagger -->"
MAX_INLINE_CHOICES = 12  # more choices are shown as a searchable list
DOCUMENT_ROOT_VARIABLE = "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT"

log = logging.getLogger(__name__)


def get_interface_location(tasks_location: str) -> str:
    return tasks_location[: -len(".json")] + ".xml"


@contextmanager
def open_task_writer(location: str, classes: Sequence[str]) -> Iterator[TagWriter]:
    """TagWriter the tasks to `location`, which ends in .json, and the interface beside them."""
    configured_root = _read_document_root()
    image_directories: set[Path] = set()
    # The document root depends on all image paths, so the tasks are buffered on disk until it is known.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as buffer:

        def write_task(image: TaggedImage) -> None:
            source = image.path
            if not is_remote(source):
                path = Path(source).resolve()  # Label Studio follows no link out of the document root
                if configured_root and configured_root not in path.parent.parents:
                    raise InputError(
                        f"--label-studio: {path} is not in a subdirectory of "
                        f"{DOCUMENT_ROOT_VARIABLE}={configured_root}"
                    )
                image_directories.add(path.parent)
                source = str(path)
            print(json.dumps(_build_task(image, source)), file=buffer)

        yield write_task

        storage_directory = Path(os.path.commonpath(image_directories or [Path.cwd()]))
        document_root = configured_root or storage_directory.parent
        buffer.seek(0)
        with (
            open_text_output(get_interface_location(location)) as interface,
            open_text_output(location) as tasks,
        ):
            interface.write(_build_interface(classes))
            tasks.write("[")
            for line_index, line in enumerate(buffer):
                task = json.loads(line)
                task["data"]["image"] = _build_image_url(task["data"]["image"], document_root)
                tasks.write(",\n" if line_index else "\n")
                tasks.write(json.dumps(task, ensure_ascii=False))
            tasks.write("\n]\n")
    if image_directories:
        root_setting = f"{DOCUMENT_ROOT_VARIABLE}={shlex.quote(str(document_root))}"
        log.info("%s needs %s, and local storage that covers %s", location, root_setting, storage_directory)


def is_task_file(path: Path) -> bool:
    """Return whether wordsight wrote the file. Label Studio's own export has annotations."""
    with path.open("rb") as file:
        start, task = file.readline(4), json.loads(file.readline(MAX_SAMPLE_BYTES).rstrip(b",\n"))
    return (
        start == b"[\n"
        and list(task) == ["data", "predictions"]
        and task["predictions"][0]["model_version"] == MODEL_VERSION
    )


def is_interface_file(path: Path) -> bool:
    """Return whether the file is an unedited interface that wordsight wrote."""
    text = path.read_text(encoding="utf-8")
    return SIGNATURE in text and text == _build_interface(etree.fromstring(text).xpath("//Choice/@value"))


def _read_document_root() -> Path | None:
    """Label Studio reads the variable with and without its prefix."""
    value = os.environ.get(DOCUMENT_ROOT_VARIABLE) or os.environ.get("LOCAL_FILES_DOCUMENT_ROOT")
    return Path(value).resolve() if value else None


def _build_image_url(source: str, document_root: Path) -> str:
    if is_remote(source):
        return source
    relative_path = Path(source).relative_to(document_root).as_posix()
    return "/data/local-files/?d=" + quote(os.fsencode(relative_path))


def _build_task(image: TaggedImage, source: str) -> dict[str, Any]:
    choices = {
        "from_name": "tags",
        "to_name": "image",
        "type": "choices",
        "value": {"choices": list(image.tags)},
    }
    # The confidence of the most uncertain class, so that sorting by score puts the hard images first.
    score = round_probability(0.5 + float(abs(image.probabilities - 0.5).min()))
    prediction = {"model_version": MODEL_VERSION, "score": score, "result": [choices] if image.tags else []}
    return {"data": {"image": source, "path": image.printable_path}, "predictions": [prediction]}


def _build_interface(classes: Sequence[str]) -> str:
    view = etree.fromstring(f'<View>{SIGNATURE}<Image name="image" value="$image"/></View>')
    layout = "inline" if len(classes) <= MAX_INLINE_CHOICES else "select"
    choices = etree.SubElement(view, "Choices", name="tags", toName="image", choice="multiple", layout=layout)
    for name in classes:
        etree.SubElement(choices, "Choice", value=name)
    return etree.tostring(view, encoding="unicode", pretty_print=True)
