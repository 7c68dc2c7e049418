"""Detects the title or header above a list with one class on each line."""

import logging
import re

from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.class_lines import LIST_MARK, NO_CLASS, Lines

log = logging.getLogger(__name__)

# Nouns for a whole list, and for one of its entries.
LIST_NOUNS = {
    *("classes", "labels", "tags", "names", "categories", "keywords", "species", "breeds", "objects"),
    *("list", "classnames", "classlist", "labelnames", "labellist", "tagnames", "taglist", "vocabulary"),
    *("klassen", "kategorien", "arten", "clases", "etiquetas", "categorías", "especies", "catégories"),
    *("étiquettes", "espèces", "классы", "метки", "теги", "категории", "クラス", "ラベル", "类别", "标签"),
}
ENTRY_NOUNS = {
    *("class", "label", "tag", "name", "category", "keyword", "breed", "taxon"),
    *("classname", "labelname", "tagname", "categoryname", "displayname"),
}
OBJECT_NOUNS = {"class", "label", "labels", "list", "objects", "tag", "tags"}  # an image may show these
QUALIFIERS = {
    *("my", "our", "the", "all", "of", "photo", "image", "picture", "object", "dataset", "project"),
    *("common", "scientific", "display"),
}
# "Name tag" is an object, although "tag name" is a header.
HEADER_ENDINGS = LIST_NOUNS | {"name"}
TITLE_START = re.compile(r"(?:my|our|list of|(?:class|categori)es|labels|tags|keywords|species) ")
UNDERLINE = re.compile(r"\s*(?:={3,}|-{3,})\s*")


def remove_titles(lines: Lines) -> Lines:
    """Return the non-blank `lines` without a title, a header, or a title and the header below it.

    Each removed line is logged. Raises InputError for a first line that may be either a title or a class.
    """
    text_by_number = dict(lines)
    entries = [(number, line.strip()) for number, line in lines if not NO_CLASS.match(line)]
    if len(entries) < 2:
        return entries
    (number, first), rest = entries[0], entries[1:]
    if _is_header(first):
        return _remove_header(entries)
    # "Holiday" above "species" is a title, but "dog" above "tag" is a class.
    second = rest[0][1]
    above_header = len(rest) > 1 and _is_header(second) and second.casefold() not in OBJECT_NOUNS
    if above_header or UNDERLINE.fullmatch(text_by_number.get(number + 1, "")) or _is_title(first, rest):
        log.warning("line %d of the class list, '%s', is read as a title and not as a class", number, first)
        return _remove_header(rest) if len(rest) > 1 and _is_header(second) else rest
    if _may_be_title(number, first, rest):
        raise InputError(
            f"line {number}: is '{first}' a title or a class? Put '# ' before a title, "
            "or add the header 'name' above a class"
        )
    return entries


def _split_words(line: str) -> list[str]:
    """Return the lower-case words outside parentheses, or none if the line is clearly a class's entry."""
    if LIST_MARK.match(line) or re.search(r"""^["'“‘`]|[,;|]|[:：] ?[^\s*]""", line):
        return []
    return re.findall(r"[^\W_]+", re.sub(r"(?<=.)\([^()]*\)", "", line).casefold())


def _is_header(line: str) -> bool:
    """Return whether `line` only says that classes follow, as `Labels` and `species_name` do."""
    words = _split_words(line)
    if len(words) == 1:
        return words[0] in LIST_NOUNS | ENTRY_NOUNS
    return bool(words) and words[-1] in HEADER_ENDINGS and set(words) <= LIST_NOUNS | ENTRY_NOUNS | QUALIFIERS


def _remove_header(entries: Lines) -> Lines:
    """Remove the first line and its repetitions, which concatenated lists contain."""
    header = entries[0][1]
    numbers = ", ".join(str(number) for number, line in entries if line == header)
    log.warning(
        "line %s of the class list, '%s', is read as a header. If it is a class, move it down the list",
        numbers,
        header,
    )
    return [(number, line) for number, line in entries if line != header]


def _is_title(line: str, rest: Lines) -> bool:
    words = _split_words(line)
    if not words:
        return False
    if line.strip("*").endswith((":", "：")) and words[-1] in LIST_NOUNS:
        return True
    if line[0].isupper() and len(rest) > 1 and all(LIST_MARK.match(other) for _, other in rest):
        return True
    return bool(TITLE_START.match(" ".join(words)) and LIST_NOUNS.intersection(words))


def _may_be_title(number: int, line: str, rest: Lines) -> bool:
    """Return whether `line` is ambiguous: the title `Bird species` has the form of the class `price tags`."""
    words = _split_words(line)
    other_words = [re.findall(r"[^\W_]+", other.casefold()) for _, other in rest]
    if words and words[-1] in LIST_NOUNS and not any(words[-1] in other for other in other_words):
        return True
    is_set_apart = len(rest) > 1 and rest[0][0] > number + 1 and rest[-1][0] - rest[0][0] == len(rest) - 1
    is_only_capitalized = line[0].isupper() and not any(other[0].isupper() for _, other in rest)
    is_longest = len(words) > max(2, *map(len, other_words))
    return bool(words) and is_set_apart and (is_only_capitalized or is_longest)
