"""Writes labelled images as a label table with one column per class."""

import csv
from pathlib import Path

from pipeline_lib.annotations.layouts import DEFAULT_MARKS
from pipeline_lib.datasets.image_set import ImageSet, to_absolute_path
from pipeline_lib.exporters.tables import create_csv_writer, open_text_output
from pipeline_lib.photos import escape_undecodable_bytes
from pipeline_lib.store.output_file import is_recorded_output
from pipeline_lib.store.text_tables import escape_formula


def write_label_table(path: Path, images: ImageSet) -> None:
    """Write `images` to the CSV file `path`. The images below its directory get relative paths."""
    directory = to_absolute_path(path).parent
    with open_text_output(str(path)) as stream:
        writer = create_csv_writer(stream)
        writer.writerow(["path", *map(escape_formula, images.classes)])
        for image_path, labels in zip(map(to_absolute_path, images.paths), images.labels, strict=True):
            name = image_path.relative_to(directory) if image_path.is_relative_to(directory) else image_path
            marks = [DEFAULT_MARKS[label] for label in labels.tolist()]
            writer.writerow([escape_formula(escape_undecodable_bytes(name.as_posix())), *marks])


def is_written_label_table(path: Path) -> bool:
    """Return whether `write_label_table` wrote the file. A user's own table can have the same form."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        _header, first_row = next(rows), next(rows)
    return set(first_row[1:]) <= set(DEFAULT_MARKS.values()) and is_recorded_output(path)
