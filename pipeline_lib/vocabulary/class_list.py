"""Reads class lists: plain text with one class per line, tables with a header, YAML and JSON."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, field_validator

from pipeline_lib.errors import InputError
from pipeline_lib.settings import Settings, validate_value
from pipeline_lib.store.text_tables import normalize_heading, open_table, read_numbered_rows, read_text
from pipeline_lib.vocabulary.class_lines import ID, Records, parse_class_lines, remove_ids
from pipeline_lib.vocabulary.negation import get_negated_phrase, is_english, resolve_negations
from pipeline_lib.vocabulary.titles import remove_titles
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary, create_phrase

log = logging.getLogger(__name__)

MAX_CLASSES = 25_000
MAX_BYTES = 2**24
BUILT_IN_DIRECTORY = Path(__file__).with_name("class_lists")
# Keys under which other tools store their classes. The other keys of such a file are ignored.
LIST_KEYS = ("names", "classes", "classnames", "categories", "idlabel")
SOLE_LIST_KEYS = (*LIST_KEYS, "labels", "tags")  # accepted if the file has no other key
HEADINGS = {  # by field, in order of preference
    "name": (
        *("name", "classname", "labelname", "tagname", "categoryname", "displayname"),
        *("class", "label", "tag", "category", "keyword", "keywords", *SOLE_LIST_KEYS),
        *("commonname", "speciesname", "species", "breed", "object"),
    ),
    "synonyms": ("synonyms", "synonym", "aliases", "alias", "aka", "othernames", "alternativenames"),
    "description": ("description", "descriptions", "definition", "desc", "meaning"),
    "parent": ("parent", "parents", "parentclass", "parentname", "parentcategory", "parenttag"),
    "group": ("group", "groupname"),
    "exactly_one": ("exactlyone",),
    "negates": ("negates", "negationof", "complementof"),
}
FIELD_BY_HEADING = {heading: field for field, headings in HEADINGS.items() for heading in headings}
BOOLEANS = {"true": True, "yes": True, "1": True, "x": True, "false": False, "no": False, "0": False}
IGNORED_FIELDS = ("id", "index", "supercategory", "color")  # written by annotation tools
# A tab that separates two cells, as opposed to one after a list marker.
TAB_BETWEEN_CELLS = re.compile(r"(?m)^(?! *(?:[•*-]|\d+[.)])\t)[^#:\n]*[^\s#:] *\t+ *\S")
# A line such as `puppy: {parent: dog}`, which a text list would misread as a name and its description.
YAML_RECORD_LINE = re.compile(rf"(?m)^[^#:\n]+: +\{{ *(?:\}} *(?:#|$)|(?:{'|'.join(HEADINGS)}):)")


class ClassRecord(Settings):
    """The fields of one class as they appear in a file."""

    name: str = Field(max_length=200)
    synonyms: list[str] = Field([], max_length=1000)
    description: str = Field("", max_length=1000)
    parent: str = ""
    group: str = Field("", max_length=200)
    exactly_one: bool = False
    negates: str = Field("", max_length=200)  # a phrase, or a boolean that overrides the detection

    @field_validator("exactly_one", mode="before")
    @classmethod
    def _parse_boolean(cls, value: Any) -> Any:
        return BOOLEANS.get(value.strip().lower() or "false", value) if isinstance(value, str) else value

    @field_validator("synonyms", mode="before")
    @classmethod
    def _split_synonyms(cls, value: Any) -> Any:
        return re.split(r"[,;|\t\r\n，、；،]", value) if isinstance(value, str) else value

    def to_definition(self) -> ClassDefinition:
        texts = (self.name, self.description, self.parent, self.group, self.negates, *self.synonyms)
        name, description, parent, group, negates, *synonyms = (
            " ".join(_remove_invisible_characters(text).split()) for text in texts
        )
        if not name:
            raise InputError("a class has no name")
        is_negated = BOOLEANS.get(negates.lower())
        if is_negated is not None:
            negates = (get_negated_phrase(name) or "") if is_negated else ""
            if is_negated and not negates:
                raise InputError(f"'negates' of '{name}' must name what is absent, as in 'negates: people'")
        unique_synonyms = tuple(dict.fromkeys(synonym for synonym in synonyms if synonym))
        return ClassDefinition(
            name,
            create_phrase(name),
            unique_synonyms,
            description or None,
            parent or None,
            group.rstrip(".") or None,
            self.exactly_one,
            negates or None,
        )


def resolve_class_list(path: Path) -> Path:
    """Return `path` if it is a file, or else the built-in list that it names, such as `starter` or `voc`."""
    built_in = {file.stem: file for file in BUILT_IN_DIRECTORY.iterdir()}
    return path if path.is_file() else built_in.get(str(path).lower(), path)


def read_class_list(path: Path, language: str | None = None) -> Vocabulary:
    """Read a class list.

    Args:
        path: A text, CSV, TSV, YAML or JSON file, or the name of a built-in list.
        language: The language code of the names. Negation words are detected only in English, the default.

    Raises:
        InputError: If the file is missing, ambiguous or invalid. The message names the file.
    """
    path = resolve_class_list(path)
    if not path.exists() or path.is_dir():
        names = ", ".join(sorted(file.stem for file in BUILT_IN_DIRECTORY.iterdir()))
        raise InputError(f"{path} is not a file, and not one of the built-in class lists ({names})")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB for a class list")
    try:
        return _create_vocabulary(_read_records(path), language)
    except InputError as error:
        raise InputError(str(error) if str(error).startswith(str(path)) else f"{path}: {error}") from None


def parse_class_strings(
    lines: Iterable[str], language: str | None = None, *, existing: Iterable[ClassDefinition] = ()
) -> Vocabulary:
    """Parse a list such as `["dog", "mouse: the device"]`.

    Args:
        lines: Strings with the syntax of a line in a class list, except that a name may contain commas.
        language: As in `read_class_list`.
        existing: The classes that precede the new ones in the result.
    """
    if isinstance(lines, str | bytes):
        raise InputError(f"give a list of class names, such as [{lines!r}], and not one string")
    lines = list(lines)
    invalid = [line for line in lines if not isinstance(line, str)]
    if invalid:
        raise InputError(f"a class name must be a string, not {invalid[0]!r}")
    records = parse_class_lines(list(enumerate(lines, 1)), allow_commas=True)
    return _create_vocabulary(records, language, existing)


def load_vocabulary(classes: Iterable[str] | str | os.PathLike, language: str | None = None) -> Vocabulary:
    """Return the vocabulary of `classes`, which is the path of a class list or the names themselves."""
    if isinstance(classes, str | os.PathLike):
        return read_class_list(Path(classes), language)
    return parse_class_strings(classes, language)


def _create_vocabulary(
    records: Records, language: str | None, existing: Iterable[ClassDefinition] = ()
) -> Vocabulary:
    if len(records) > MAX_CLASSES:
        raise InputError(f"{len(records):,} classes are more than the limit of {MAX_CLASSES:,}")
    definitions, detected_indices = list(existing), []
    for location, fields in records:
        record = validate_value(ClassRecord, fields, location)
        if is_english(language) and not record.negates.strip():
            detected_indices.append(len(definitions))
        definitions.append(record.to_definition())
    return Vocabulary(resolve_negations(definitions, detected_indices), language)


def _remove_invisible_characters(text: str) -> str:
    """Remove copy-and-paste artifacts. Zero-width joiners stay, because Persian spelling uses them."""
    return re.sub(r"\x1b\[[\d;]*m|[\u00ad\u200b\u200e\u200f\u2060\ufeff]", "", text).replace("\xa0", " ")


def _read_records(path: Path) -> Records:
    text, suffix = _remove_invisible_characters(read_text(path)), path.suffix.lower()
    literal = re.fullmatch(
        r"""(?s)\s*(?:\w+ *= *)?(\{[^:]*:.*\}|\[\s*["'{].*\])\s*""", text
    )  # JSON or Python
    if suffix in (".yaml", ".yml", ".json") or literal or YAML_RECORD_LINE.search(text):
        return _parse_yaml(literal[1] if literal else text)
    is_table = suffix in (".csv", ".tsv")
    rows = list(read_numbered_rows(path)) if is_table or TAB_BETWEEN_CELLS.search(text) else []
    non_empty_rows = [(number, [cell for cell in row if cell]) for number, row in rows]
    if any(len(cells) > 1 for _, cells in non_empty_rows):
        if all(len(cells) == 2 and ID.fullmatch(cells[0]) for _, cells in non_empty_rows):
            return remove_ids(
                [(f"line {n}", {"name": id_, "description": name}) for n, (id_, name) in non_empty_rows]
            )
        return _read_table(path)
    if not is_table:
        return parse_class_lines(remove_titles(list(enumerate(text.split("\n"), 1))))
    lines = [(number, cell) for number, (cell,) in non_empty_rows]
    return parse_class_lines(remove_titles(lines), allow_commas=True)


def _read_table(path: Path) -> Records:
    header, rows = open_table(path, FIELD_BY_HEADING.__contains__)
    columns = _find_columns(header)
    (name_column,) = columns["name"]
    records: Records = []
    for number, row in rows:
        if len(row) > len(header):
            raise InputError(f"line {number} has more cells than the header: put quotes around a list")
        if not row[name_column]:
            raise InputError(f"line {number} has no class name")
        fields = {
            field: "\n".join(row[i] for i in field_columns).strip()
            for field, field_columns in columns.items()
        }
        records.append((f"line {number}", fields))
    if normalize_heading(header[name_column]) == "name":
        return records
    records = remove_ids(records)
    if records and all(fields["name"].isdecimal() for _, fields in records):
        raise InputError(
            f"the column '{header[name_column]}' contains only numbers: "
            "give the column of class names the heading 'name'"
        )
    return records


def _find_columns(header: list[str]) -> dict[str, list[int]]:
    """Return the column indices of each field that `header` has."""
    keys = list(map(normalize_heading, header))
    columns: dict[str, list[int]] = {}
    for column, key in enumerate(keys):
        field = "synonyms" if "synonym" in key else FIELD_BY_HEADING.get(key)
        if field:
            columns.setdefault(field, []).append(column)
    if "name" not in columns:
        raise InputError("some lines have several cells: add a header such as name,synonyms,description")
    for field, field_columns in columns.items():
        if field != "synonyms":
            preferred = next(heading for heading in HEADINGS[field] if heading in keys)
            field_columns[:] = [column for column in field_columns if keys[column] == preferred]
            if len(field_columns) > 1:
                raise InputError(
                    f"'{header[field_columns[0]]}' and '{header[field_columns[1]]}' "
                    f"both give the {field}: keep one"
                )
    used = {column for field_columns in columns.values() for column in field_columns}
    ignored = [f"'{heading}'" for column, heading in enumerate(header) if heading and column not in used]
    if ignored:
        log.warning(
            "ignored columns of the class list: %s (known: %s)", ", ".join(ignored), ", ".join(HEADINGS)
        )
    return columns


class _StringLoader(yaml.BaseLoader):
    """Loads every scalar as a string, since a class may be called "no" or "007". Rejects duplicate keys."""

    def construct_scalar(self, node: Any) -> str:
        """Combine surrogate pairs, which JSON uses for emoji and YAML does not decode."""
        return (
            str(super().construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise InputError(f"line {key.start_mark.line + 1}: '{key.value}' appears twice: keep one")
            seen.add(str(key.value))
        mapping = super().construct_mapping(node, deep)
        return {key: "" if value in ("null", "~") else value for key, value in mapping.items()}


def _parse_yaml(text: str) -> Records:
    try:
        content = yaml.load(text.expandtabs(2), _StringLoader) or []  # JSON may be indented with tabs
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"not valid YAML: {' '.join(str(error).split())}") from None
    if isinstance(content, dict):
        content = _find_nested_list(content)
    if isinstance(content, dict):
        return remove_ids([_parse_pair(name, value) for name, value in content.items()])
    if not isinstance(content, list):
        raise InputError("expected a list of classes, or a mapping from each name to its details")
    records: Records = []
    for number, item in enumerate(content, 1):
        if isinstance(item, dict) and len(item) == 1 and "name" not in _normalize_fields(item):
            records.append(_parse_pair(*next(iter(item.items()))))
        else:
            records.append(
                (f"class {number}", _normalize_fields(item) if isinstance(item, dict) else {"name": item})
            )
    return remove_ids(records)


def _find_nested_list(content: dict[str, Any]) -> Any:
    """Return the value of a key such as YOLO's `names`, or `content` itself if its keys are classes."""
    for key, value in content.items():
        is_list = isinstance(value, list) or (
            isinstance(value, dict) and not _normalize_fields(value).keys() <= HEADINGS.keys()
        )
        if is_list and normalize_heading(key) in (LIST_KEYS if len(content) > 1 else SOLE_LIST_KEYS):
            return value
        if key == "names" and "nc" in content:
            raise InputError(f"'names' points to {value!r}: give that file")
    return content


def _parse_pair(name: str, value: Any) -> tuple[str, Any]:
    if isinstance(value, list):
        raise InputError(f"is the list under '{name}' synonyms or classes? Write 'synonyms:' or 'parent:'")
    fields = _normalize_fields(value) if isinstance(value, dict) else {"description": value}
    if ID.fullmatch(name):  # an explicit `name` field takes precedence over an id
        return name, {"name": name} | fields
    return name, fields | {"name": name}


def _normalize_fields(record: dict[str, Any]) -> dict[str, Any]:
    return {
        re.sub("[ -]", "_", key.lower()): value
        for key, value in record.items()
        if key.lower() not in IGNORED_FIELDS
    }
