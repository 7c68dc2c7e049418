"""Writes a question list: the CSV file of images for a person to decide, which `wordsight review` opens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from pipeline_lib.exporters.tables import create_csv_writer, open_text_output
from pipeline_lib.photos import escape_undecodable_bytes
from pipeline_lib.store.text_tables import escape_formula

COLUMNS = [
    *("path", "issue", "class", "label", "probability", "error_score"),
    *("duplicate_of", "explanation", "fingerprint"),
]


class ListedIssue(NamedTuple):
    """One row of a question list.

    Attributes:
        path: The image.
        issue: "label" for a probable label error, "duplicate" for a copy of another image, or "uncertain".
        class_name: The class in question. It is empty for a duplicate.
        label: The image's label for that class: 1 for present and 0 for absent.
        probability: The model's probability that the image shows the class.
        error_score: From 0 to 1; the higher, the more probably `label` is wrong.
        duplicate_of: The image of which `path` is a copy.
        explanation: The reason for the row, in words.
    """

    path: str | Path
    issue: Literal["label", "duplicate", "uncertain"]
    class_name: str = ""
    label: int | None = None
    probability: float | None = None
    error_score: float | None = None
    duplicate_of: str | Path = ""
    explanation: str = ""


@contextmanager
def open_issue_writer(location: str) -> Iterator[Callable[[ListedIssue], None]]:
    """Yield a writer of rows, which replace `location`, a path or an s3:// URL, if the block succeeds."""
    from pipeline_lib.annotations.document import ImageRecord, format_fingerprint  # slow to import
    from pipeline_lib.annotations.fingerprint import Fingerprinter

    fingerprinter = Fingerprinter()

    def write_row(row: ListedIssue) -> None:
        name, path = escape_undecodable_bytes(str(row.path)), Path(row.path)
        writer.writerow(
            [
                escape_formula(name),
                row.issue,
                escape_formula(row.class_name),
                row.label,
                _format_number(row.probability),
                _format_number(row.error_score),
                escape_formula(escape_undecodable_bytes(str(row.duplicate_of))),
                escape_formula(row.explanation),
                format_fingerprint(ImageRecord(name, path, fingerprinter.compute(path))),
            ]
        )

    with open_text_output(location) as stream:
        writer = create_csv_writer(stream)
        writer.writerow(COLUMNS)
        yield write_row


def is_issue_file(path: Path) -> bool:
    """Return whether the file has the header that `open_issue_writer` writes."""
    header = f"{','.join(COLUMNS)}\n".encode()
    with path.open("rb") as file:
        return file.read(len(header)) == header


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}"
