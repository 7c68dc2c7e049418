"""Label Studio's JSON, JSON-MIN, CSV and TSV exports, and tasks that hold only predictions.

Every control that assigns labels counts: choices, taxonomies, and the labels of boxes and other regions.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from pipeline_lib.datasets.image_set import ImageSet, to_absolute_path
from pipeline_lib.datasets.locate import locate_relocated_files
from pipeline_lib.datasets.matching import create_set_from_label_lists, create_unlabelled_set
from pipeline_lib.datasets.records import Record
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.photos.discovery import is_image_name
from pipeline_lib.store.text_tables import MAX_HEADER_ROWS, normalize_heading, open_table, read_numbered_rows
from pipeline_lib.vocabulary.labels import UNKNOWN
from pipeline_lib.vocabulary.vocabulary import Vocabulary

# The flat exports (JSON-MIN, CSV and TSV) have one record per annotation, with these fields in each.
REQUIRED_FIELDS = {"annotation_id", "annotator", "lead_time"}
METADATA_FIELDS = {*REQUIRED_FIELDS, "id", "created_at", "updated_at", "agreement", "history"}
UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]*$)")  # added to the name of an uploaded file


@dataclass(frozen=True)
class LabelStudioTask:
    data: Record
    annotations: list[list[str]]  # the labels of each annotation


def is_label_studio_record(record: Record) -> bool:
    return isinstance(record.get("data"), dict) or record.keys() >= REQUIRED_FIELDS


def is_label_studio_table(file: Path) -> bool:
    first_rows = islice(read_numbered_rows(file), MAX_HEADER_ROWS)
    return any(set(map(_normalize_field, cells)) >= REQUIRED_FIELDS for _, cells in first_rows)


def read_label_studio_table(file: Path) -> list[Record]:
    """Return the rows of a CSV or TSV export, with its JSON cells parsed as in JSON-MIN."""
    header, rows = open_table(file, set(map(normalize_heading, REQUIRED_FIELDS)).__contains__)
    fields = list(map(_normalize_field, header))
    return [dict(zip(fields, map(_parse_cell, cells), strict=False)) for _, cells in rows]


def read_label_studio(file: Path, records: list[Record], vocabulary: Vocabulary | None) -> ImageSet:
    """Read the tasks that have an annotation, or all tasks' paths if `vocabulary` is None."""
    if not records:
        raise InputError(f"{file} has no tasks")
    notes = ["Label Studio export"]
    if not isinstance(records[0].get("data"), dict):
        tasks = _parse_flat_records(file, records, vocabulary)
    elif any("annotations" in record for record in records):
        tasks = _parse_tasks(file, records, "annotations")
    else:
        tasks = _parse_tasks(file, records, "predictions")
        notes = ["Label Studio tasks without annotations: their predictions are read as labels"]

    annotations: dict[Path, list[list[str]]] = defaultdict(list)
    for path, task in zip(_locate_images(file, tasks), tasks, strict=True):
        annotations[to_absolute_path(path)] += task.annotations
    if vocabulary is None:
        return create_unlabelled_set(list(annotations))
    annotated = {path: label_lists for path, label_lists in annotations.items() if label_lists}
    if not annotated:
        raise InputError(f"{file}: none of the {len(tasks)} tasks has an annotation")
    if len(annotated) < len(annotations):
        notes.append(f"tasks without an annotation, skipped: {len(annotations) - len(annotated)}")
    return _merge_annotations(annotated, vocabulary).with_notes(*notes)


def _normalize_field(heading: str) -> str:
    return heading.lower().replace(" ", "_")


def _parse_cell(cell: str) -> Any:
    if cell.startswith(("{", "[")):
        with suppress(json.JSONDecodeError, RecursionError):
            return json.loads(cell)
    return cell


def _parse_tasks(file: Path, records: list[Record], key: str) -> list[LabelStudioTask]:
    """Skipped annotations do not count, and one marked as ground truth overrides the others."""
    tasks = []
    for number, record in enumerate(records, 1):
        try:
            submitted = [entry for entry in record.get(key) or [] if not entry.get("was_cancelled")]
            accepted = [entry for entry in submitted if entry.get("ground_truth")] or submitted
            values = [[result.get("value") for result in entry["result"] or []] for entry in accepted]
            tasks.append(LabelStudioTask(dict(record["data"]), list(map(_extract_labels, values))))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{file}, task {number}: expected 'data', and '{key}' with 'result'") from error
    return tasks


def _parse_flat_records(
    file: Path, records: list[Record], vocabulary: Vocabulary | None
) -> list[LabelStudioTask]:
    fields = _find_control_fields(file, records, vocabulary) if vocabulary else []
    return [
        LabelStudioTask(
            record,
            [_extract_labels([record.get(field) for field in fields])] if _is_annotated(record) else [],
        )
        for record in records
    ]


def _is_annotated(record: Record) -> bool:
    return record.get("annotation_id") not in (None, "")


def _find_control_fields(file: Path, records: list[Record], vocabulary: Vocabulary) -> list[str]:
    """Return the fields that hold annotations, which a flat export mixes with the tasks' own data."""
    data_fields = {
        field for record in records if not _is_annotated(record) for field in record if record[field]
    }
    classes: dict[str, set[int]] = defaultdict(set)
    control_fields = set()  # those with a control's structured value, which task data does not have
    for record in records:
        for field in record.keys() - METADATA_FIELDS - data_fields:
            labels = _extract_labels(record[field])
            classes[field].update(index for index in map(vocabulary.find_label, labels) if index is not None)
            values = record[field] if isinstance(record[field], list) else [record[field]]
            if labels and any(isinstance(value, dict) for value in values):
                control_fields.add(field)
    fields = sorted(field for field in classes if classes[field] or field in control_fields)
    for field in fields:
        overlapping = [other for other in fields if other != field and classes[other] & classes[field]]
        if overlapping and field not in control_fields:
            raise InputError(
                f"{file}: {field!r} and {overlapping[0]!r} both name classes, and {field!r} may be the "
                "tasks' own data: remove that column, or export as JSON"
            )
    return fields


def _extract_labels(value: Any) -> list[str]:
    """Return the labels in a result's value. Flat exports reduce a single choice to a string."""
    if isinstance(value, dict):
        value = [value[key] for key in value if key in ("choices", "taxonomy") or key.endswith("labels")]
    if isinstance(value, list):
        return [label for item in value for label in _extract_labels(item)]
    return [value] if isinstance(value, str) and value else []


def _locate_images(file: Path, tasks: list[LabelStudioTask]) -> list[Path]:
    """The export does not say where the server's document root or upload directory is."""
    fields = [field for field, value in tasks[0].data.items() if is_image_name(_parse_url(value))]
    if "image" in fields:
        fields = [field for field in ("image", "path") if field in fields]
    elif len(fields) != 1:
        found = format_truncated_list(fields) or "none"
        raise InputError(f"{file}: expected one field with each task's image, found {found}")
    name_variants = [[_parse_url(task.data.get(field)) for task in tasks] for field in fields]
    name_variants.append([UPLOAD_PREFIX.sub("", name) for name in name_variants[0]])
    if "" in name_variants[0]:
        raise InputError(f"{file}, task {name_variants[0].index('') + 1}: {fields[0]!r} is empty")
    return locate_relocated_files(
        name_variants, [file.parent, file.parent / "images", Path(), *to_absolute_path(file).parents]
    )


def _parse_url(url: Any) -> str:
    """Return the file path in a URL, such as `images/a b.jpg` in `/data/local-files/?d=images/a%20b.jpg`."""
    if not isinstance(url, str):
        return ""
    if not re.match(r"/data/|\w+://", url):
        return url
    with suppress(ValueError):
        parts = urlsplit(url)
        local_files = parse_qs(parts.query, errors="surrogateescape").get("d")
        return local_files[0] if local_files else unquote(parts.path)
    return url


def _merge_annotations(annotations: dict[Path, list[list[str]]], vocabulary: Vocabulary) -> ImageSet:
    """A label on which an image's annotations disagree is unknown."""
    label_lists = [labels for image in annotations.values() for labels in image]
    paths = [path for path, image in annotations.items() for _ in image]
    votes = create_set_from_label_lists(paths, label_lists, vocabulary)
    starts = np.cumsum([0, *map(len, annotations.values())])[:-1]
    images = votes.take(starts.tolist())
    is_disputed = np.minimum.reduceat(votes.labels, starts) != np.maximum.reduceat(votes.labels, starts)
    images.labels[is_disputed] = UNKNOWN
    disputed_count = int(is_disputed.sum())
    if disputed_count:
        return images.with_notes(f"labels on which annotations disagree, read as unknown: {disputed_count}")
    return images
