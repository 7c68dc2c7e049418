"""Parses lists with one class per line, and removes list markers, quotes and ids."""

import logging
import re
from typing import Any

from pipeline_lib.errors import InputError

log = logging.getLogger(__name__)

type Lines = list[tuple[int, str]]  # line number and text
type Records = list[tuple[str, Any]]  # a location in the file for error messages, and a class's fields

# A blank line, a comment, or a Markdown heading or rule.
NO_CLASS = re.compile(r"\s*(?:$|#+\s|#+$|[-=_*~]{3,}\s*$)")
LIST_MARK = re.compile(r"^(?:(?:[-*+–—]|\(?\d+[.)]|\[[ xX]\]) +|[•◦▪·・] *|\d+[、．] *)+")
QUOTED = re.compile(r"""(?:"([^"]*)"|'(.*)'|“([^”]*)”|‘(.*)’|\*\*(.*)\*\*|`(.*)`)""")
# A separator between classes, but not the comma in "1,000" or one within parentheses.
SEPARATOR = re.compile(r"(?:[;|，、；،]|(?<!\d),|,(?!\d{3}))(?![^(]*\))")
# Counters, WordNet's and Open Images' ids.
ID = re.compile(r"(?i)(?:(?:id|class|cls|label)[_ ]?)?(\d{1,9})|n\d{8}|/[mg]/\w+")
ID_FIRST = re.compile(rf"({ID.pattern[4:]})(?: *[,;|=–-] +| *[,;|=]|[.)]| )(?P<name>\D.*|\d+[^\d,.].*)", re.I)


def parse_class_lines(lines: Lines, *, allow_commas: bool = False) -> Records:
    """Parse lines of the form `name` or `name: description`.

    Unless `allow_commas` is set, an unquoted name that contains a separator is an error. A name in double
    quotes is not a negation, unless all lines of a list are quoted, as some programs export them.
    """
    lines = [(number, " ".join(line.split())) for number, line in lines if not NO_CLASS.match(line)]
    lines = _remove_leading_ids(
        [(number, LIST_MARK.sub("", line).rstrip(",;，、；، ")) for number, line in lines]
    )
    has_line_without_colon = any(not re.search(": |:$|：", line) for _, line in lines)
    are_all_quoted = len(lines) > 1 and all(line.startswith('"') for _, line in lines)
    records: Records = []
    for number, line in lines:
        name, description = _split_description(line)
        if not allow_commas and not re.fullmatch('"[^"]*"', name) and SEPARATOR.search(name[:200]):
            if re.match(r"(?i)(name|class|label|tag|id)\s*[,;|]", name):
                raise InputError("this looks like a table: give the file the extension .csv")
            raise InputError(
                f"line {number}: '{name[:60]}' may be several classes. Write one class on each line, "
                "and put double quotes around a name that contains a comma"
            )
        if has_line_without_colon and not description and line.rstrip("*").endswith((":", "：")):
            raise InputError(
                f"line {number}: is '{line}' a heading or a class? Remove the line, or its colon"
            )
        fields = {"name": _unquote(name), "description": description}
        if name.startswith('"') and not are_all_quoted:
            fields["negates"] = "false"
        records.append((f"line {number}", fields))
    return remove_ids(records)


def _split_description(line: str) -> tuple[str, str]:
    match = re.fullmatch(r'("[^"]*"|.*?) ?(?:(?:: |:$|：) ?(.*))?', line)
    assert match
    return match[1], match[2] or ""


def _unquote(name: str) -> str:
    match = QUOTED.fullmatch(name)
    return match[match.lastindex or 0] if match else name


def _remove_leading_ids(lines: Lines) -> Lines:
    """Remove the 0 of "0 person" if all lines have ascending ids, but not the 4 of "4 wheel drive"."""
    candidates = (ID_FIRST.fullmatch(line) for _, line in lines)
    matches = [match for match in candidates if match]
    names = [match["name"].strip() for match in matches]
    if len(matches) < max(2, len(lines)) or len(set(names)) < len(names):  # as in "1 euro", "2 euro"
        return lines
    numbers = [int(match[2]) for match in matches if match[2]]
    is_counting = numbers == sorted(set(numbers)) and (
        numbers[:1] in ([], [0]) or (numbers[0] == 1 and len(lines) > 3)
    )
    if not is_counting:
        raise InputError(
            f"every line starts with a number, as in '{lines[0][1]}': remove the numbers, "
            "or put double quotes around the names if the numbers belong to them"
        )
    if numbers and all(match.string[match.end(1) : match.start("name")] == " " for match in matches):
        log.warning(
            "the numbers that start the class list's lines are read as ids, so '%s' is the class '%s'. "
            "If they belong to the names, put double quotes around each name",
            lines[0][1],
            names[0],
        )
    return [(number, name) for (number, _), name in zip(lines, names, strict=True)]


def remove_ids(records: Records) -> Records:
    """If `records` map ids to names or names to ids, return the names in the order of their ids."""
    pairs = [(fields.get("name"), fields.get("description")) for _, fields in records]
    if not pairs or not all(isinstance(text, str) and text for pair in pairs for text in pair):
        return records
    for id_position in (0, 1):
        candidates = (ID.fullmatch(pair[id_position]) for pair in pairs)
        ids = [match for match in candidates if match]
        if len(ids) == len(pairs):
            numbers = [int(match[1] or 0) for match in ids]
            if id_position == 0 and min(numbers) > 1:
                raise InputError(
                    "every name is a number: remove the numbers if they are ids, "
                    "or use a table with the heading 'name' if they are the names"
                )
            names = [_unquote(pair[1 - id_position]) for pair in pairs]
            order = sorted(range(len(ids)), key=numbers.__getitem__)
            return [(records[i][0], records[i][1] | {"name": names[i], "description": ""}) for i in order]
    return records
