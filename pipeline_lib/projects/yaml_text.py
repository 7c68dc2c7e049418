"""Changes the values in a YAML text, and preserves its formatting and comments.

ruamel.yaml preserves order, quotes and brackets. But it attaches a comment to the preceding key, and drops
the comment with that key. So comments are extracted first, each with the key that it describes, and
reinserted last.
"""

import copy
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import yaml
from ruamel.yaml import YAML, CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from pipeline_lib.errors import InputError

type KeyPath = tuple[Any, ...]  # the keys and list indices that lead to a value, such as ("llm", "model")

COMMENT_OR_BLANK_LINE = re.compile(r"(?m)#.*|^ *(?=\n)")


class Comment(NamedTuple):
    key_path: KeyPath  # () is the end of the file
    text: str  # "" is a blank line
    is_inline: bool = False  # on the line of its key, instead of above it


def parse_yaml(text: str) -> Any:
    """Return the values without comments, in containers that preserve their formatting."""
    lines = dict(enumerate(text.split("\n")))
    for row, column, _ in _locate_comments(text):
        content = lines.get(row, "")[:column].rstrip()
        if content:
            lines[row] = content
        else:
            lines.pop(row, None)
    return _create_engine().load("\n".join(lines.values()))


def extract_comments(text: str) -> list[Comment]:
    """Return the comments and blank lines, each with the key on its own line, or else with the next key."""
    lines = text.split("\n")
    first_key_by_row: dict[int, KeyPath] = {}
    for key_path, row in find_key_rows(text).items():
        first_key_by_row.setdefault(row, key_path)
    comments = []
    for row, column, comment_text in _locate_comments(text):
        is_inline = bool(lines[row][:column].strip())
        if is_inline:
            key_row = max((other for other in first_key_by_row if other <= row), default=-1)
        else:
            key_row = min((other for other in first_key_by_row if other > row), default=-1)
        comments.append(Comment(first_key_by_row.get(key_row, ()), comment_text, is_inline))
    return comments


def rewrite_yaml(text: str, values: Mapping[str, Any], extra_comments: Iterable[Comment] = ()) -> str:
    """Serialize `values` in the formatting of `text`.

    Args:
        text: A YAML document. Its comments are preserved on the keys that remain.
        values: The new content.
        extra_comments: Comments to add. One whose key does not exist moves to the nearest ancestor.

    Raises:
        InputError: If the result would not parse to `values`.
    """
    stream = io.StringIO()
    _create_engine().dump(_update_values(parse_yaml(text), values), stream)
    key_rows = find_key_rows(stream.getvalue())
    comments = [
        comment for comment in extract_comments(text) if not comment.key_path or comment.key_path in key_rows
    ]
    result = _insert_comments(stream.getvalue(), [*comments, *extra_comments])
    if parse_yaml(result) != values:
        raise InputError("this YAML cannot be rewritten without changing a value, so it was not modified")
    return result


def quote_strings(value: Any) -> Any:
    """Mark all strings for quoting: DVC reads YAML 1.2 and the stages 1.1, which disagree on a bare `no`."""
    if isinstance(value, dict):
        return {key: quote_strings(item) for key, item in value.items()}
    return DoubleQuotedScalarString(value) if isinstance(value, str) else value


@lru_cache
def find_key_rows(text: str) -> dict[KeyPath, int]:
    """Return the row on which each key and each list item starts."""
    return dict(_iterate_key_rows(yaml.compose(text), ()))


def _iterate_key_rows(node: Any, parent_path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    if isinstance(node, yaml.MappingNode):
        for key_node, value_node in node.value:
            yield (*parent_path, key_node.value), key_node.start_mark.line
            yield from _iterate_key_rows(value_node, (*parent_path, key_node.value))
    elif isinstance(node, yaml.SequenceNode):
        for index, item_node in enumerate(node.value):
            yield (*parent_path, index), item_node.start_mark.line
            yield from _iterate_key_rows(item_node, (*parent_path, index))


def _insert_comments(text: str, comments: Iterable[Comment]) -> str:
    lines = text.split("\n")
    key_rows = find_key_rows(text) | {(): len(lines) - 1}
    comments_above: dict[int, list[str]] = defaultdict(list)
    inline_comments: dict[int, list[str]] = defaultdict(list)
    for key_path, comment_text, is_inline in comments:
        while key_path not in key_rows:
            key_path = key_path[:-1]
        destination = inline_comments if is_inline and key_path else comments_above
        destination[key_rows[key_path]].append(comment_text)
    output_lines = []
    for row, line in enumerate(lines):
        indent = line.removesuffix(line.lstrip())
        output_lines += [indent + comment if comment else "" for comment in comments_above[row]]
        output_lines.append("  ".join([line, *inline_comments[row]]))
    return "\n".join(output_lines)


def _update_values(old: Any, new: Any) -> Any:
    """Return `new`, reusing the formatting and key order of `old` wherever they agree."""
    if old == new and isinstance(old, bool) == isinstance(new, bool):
        return old
    if not (isinstance(old, CommentedMap) and isinstance(new, Mapping) and old and new):
        return new
    result = CommentedMap((key, _update_values(old[key], new[key])) for key in old if key in new)
    result.update({key: copy.deepcopy(value) for key, value in new.items() if key not in old})
    if old.fa.flow_style():
        result.fa.set_flow_style()
    else:
        result.fa.set_block_style()
    return result


@lru_cache
def _locate_comments(text: str) -> list[tuple[int, int, str]]:
    """Return the row, column and text of each comment and blank line, which lie between YAML tokens."""
    locations: list[tuple[int, int, str]] = []
    tokens: Iterator[Any] = yaml.scan(text)
    for token, next_token in pairwise(tokens):
        if getattr(token, "style", None) in ("|", ">"):  # a block scalar includes its header's comment
            header_start = token.start_mark.index
            locations += _locate_comments_in_range(text, header_start, text.index("\n", header_start))
        locations += _locate_comments_in_range(text, token.end_mark.index, next_token.start_mark.index)
    return locations


def _locate_comments_in_range(text: str, start: int, end: int) -> Iterator[tuple[int, int, str]]:
    for match in COMMENT_OR_BLANK_LINE.finditer(text, start, max(start, end)):
        line_start = text.rfind("\n", 0, match.start()) + 1
        yield text.count("\n", 0, line_start), match.start() - line_start, match[0].strip()


def _create_engine() -> YAML:
    engine = YAML()
    engine.preserve_quotes = True
    engine.width = 4096
    engine.default_flow_style = None
    engine.indent(mapping=2, sequence=4, offset=2)
    engine.representer.add_representer(
        type(None), lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    engine.representer.add_representer(str, _represent_string)
    return engine


def _represent_string(representer: Any, value: str) -> Any:
    """Quote strings that are plain in YAML 1.2, but that PyYAML cannot parse inside brackets."""
    style = "'" if value.startswith(":") or "?" in value else None
    return representer.represent_scalar("tag:yaml.org,2002:str", value, style=style)
