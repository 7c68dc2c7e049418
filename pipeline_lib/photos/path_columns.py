"""Finds the table columns that name images. The readers of labels, scores and captions share it."""

import re
import unicodedata
from collections.abc import Sequence

from pipeline_lib.photos.discovery import is_image_name
from pipeline_lib.store.text_tables import normalize_heading

# In the form of `normalize_heading`: "path", "filename", "imageid", "photourl" and so on.
PATH_HEADINGS = frozenset(
    prefix + suffix
    for prefix in ("", "image", "img", "photo", "picture", "pic", "file", "sourcefile")
    for suffix in ("", "id", "name", "file", "filename", "path", "filepath", "url", "key", "number")
) - {"", "id", "name", "key", "number"}


def find_image_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    """Return the columns that contain image names or have such a heading, the most likely first."""
    keys = dict(enumerate(map(normalize_heading, header)))
    with_names = {
        column
        for cells in rows
        for column, cell in enumerate(cells)
        if is_image_name(strip_name_suffix(cell))
    }
    with_heading = {column for column, key in keys.items() if key in PATH_HEADINGS}
    # A table may give both the full path and the file name, or a URL as well.
    return sorted(
        with_names | with_heading,
        key=lambda column: (
            column not in with_names,
            column not in with_heading,
            "url" in keys.get(column, ""),
            "path" not in keys.get(column, ""),
            column,
        ),
    )


def normalize_image_name(name: str) -> str:
    """Return a key that is the same for 139, 000000000139.jpg and val2014/COCO_val2014_000000000139.jpg."""
    name = re.split(r"[/\\]", unicodedata.normalize("NFC", strip_name_suffix(name).casefold()))[-1]
    stem = name.rpartition(".")[0] if is_image_name(name) else name
    number = re.fullmatch(r"(?:coco_[a-z]+\d{4}_)?(\d+)(?:\.0)?", stem)
    if number is None:
        return stem
    return number[1].lstrip("0") or "0"


def strip_name_suffix(cell: str) -> str:
    """Remove a URL's query, or a Flickr30k caption index such as `#0`, from the end of an image name."""
    return re.sub(r"(?<=\w)(?:#\d+|\?[\w%=&.-]+=[\w%=&.-]*)$", "", cell)
