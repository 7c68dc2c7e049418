"""The XMP properties that hold keywords.

A program reads only the first of its lists that exists:

| Program   | Lists, in order of priority                                                       |
|-----------|-----------------------------------------------------------------------------------|
| darktable | LIGHTROOM, SUBJECT                                                                |
| digiKam   | DIGIKAM, MICROSOFT, LIGHTROOM, MEDIA_PRO, ACDSEE, SUBJECT                         |
| Immich    | DIGIKAM, LIGHTROOM, IPTC keywords; each from the sidecar, or else from the image  |
"""

import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import override

from lxml import etree

from pipeline_lib.xmp.document import XmpDocument, parse_xml

type Keyword = tuple[str, ...]  # the path from the root of the hierarchy to the keyword's own name


def create_keyword(names: Iterable[str]) -> Keyword:
    """Normalize a path. Lists swap "|" and "/" inside a name, as Immich does, so the two are equivalent."""
    return tuple(unicodedata.normalize("NFC", name).strip().replace("|", "/") for name in names)


def fold_case(keyword: Keyword) -> Keyword:
    return tuple(name.casefold() for name in keyword)


def collect_names(keywords: Iterable[Keyword]) -> set[str]:
    """Return the case-folded names on all levels of `keywords`."""
    return {name for keyword in keywords for name in fold_case(keyword)}


@dataclass(frozen=True)
class KeywordList:
    """An array property with one keyword per item. Without a `separator`, it holds only leaf names."""

    name: str
    separator: str = ""
    array_type: str = "Bag"

    def read_keywords(self, document: XmpDocument) -> list[Keyword]:
        return [self.parse_item(text) for text in document.get_items(self.name)]

    def add_keywords(self, document: XmpDocument, keywords: Iterable[Keyword]) -> None:
        """Append those `keywords` that the list does not have in any letter case."""
        existing = set(map(fold_case, self.read_keywords(document)))
        for keyword in keywords:
            text = self.format_item(keyword)
            folded = fold_case(self.parse_item(text))
            if folded not in existing:
                document.append_item(self.name, text, self.array_type)
                existing.add(folded)

    def remove_keywords(self, document: XmpDocument, keywords: Collection[Keyword]) -> None:
        document.remove_items(self.name, lambda text: self.parse_item(text) in keywords)

    def parse_item(self, text: str) -> Keyword:
        return create_keyword(text.split(self.separator) if self.separator else [text])

    def format_item(self, keyword: Keyword) -> str:
        if not self.separator:
            return keyword[-1]
        return self.separator.join(name.replace(self.separator, "|") for name in keyword)


class CategoryTree(KeywordList):
    """ACDSee's categories: a text property that contains a tree in XML. Keywords are never added to it."""

    @override
    def read_keywords(self, document: XmpDocument) -> list[Keyword]:
        nodes = self._parse_tree(document).iterfind(".//Category[@Assigned='1']")
        return [self._get_path(node) for node in nodes]

    @override
    def remove_keywords(self, document: XmpDocument, keywords: Collection[Keyword]) -> None:
        if not any(keyword in keywords for keyword in self.read_keywords(document)):
            return
        root = self._parse_tree(document)
        for node in reversed(root.findall(".//Category")):  # children before their parents
            if self._get_path(node) in keywords:
                node.set("Assigned", "0")
            if node.get("Assigned") == "0" and len(node) == 0:
                node.getparent().remove(node)
        if len(root):
            document.set_text(self.name, etree.tostring(root, encoding="unicode"))
        else:
            document.delete_property(self.name)

    def _parse_tree(self, document: XmpDocument) -> etree._Element:
        try:
            return parse_xml(document.get_text(self.name))
        except ValueError:  # absent, or written by digiKam, which does not escape "&"
            return etree.Element("Categories")

    @staticmethod
    def _get_path(node: etree._Element) -> Keyword:
        nodes = [node, *node.iterancestors("Category")]
        return create_keyword(category.text or "" for category in reversed(nodes))


SUBJECT = KeywordList("dc:subject")
LIGHTROOM = KeywordList("lr:hierarchicalSubject", "|")
DIGIKAM = KeywordList("digiKam:TagsList", "/", "Seq")
MICROSOFT = KeywordList("MicrosoftPhoto:LastKeywordXMP", "/")
MEDIA_PRO = KeywordList("mediapro:CatalogSets", "|")
ACDSEE = CategoryTree("acdsee:categories")

WRITABLE_LISTS = (DIGIKAM, LIGHTROOM, SUBJECT)
HIERARCHICAL_LISTS = (DIGIKAM, LIGHTROOM, MICROSOFT, MEDIA_PRO, ACDSEE)


def read_hierarchical_keywords(document: XmpDocument) -> list[Keyword]:
    return [keyword for source in HIERARCHICAL_LISTS for keyword in source.read_keywords(document)]


def merge_keywords(hierarchical: list[Keyword], flat: Iterable[Keyword]) -> list[Keyword]:
    """Return the distinct keywords. A flat item that repeats a level of a hierarchy is not one."""
    names = collect_names(hierarchical)
    standalone = [keyword for keyword in flat if keyword[0].casefold() not in names]
    return list(dict.fromkeys(hierarchical + standalone))


def read_all_keywords(document: XmpDocument) -> list[Keyword]:
    return merge_keywords(read_hierarchical_keywords(document), SUBJECT.read_keywords(document))
