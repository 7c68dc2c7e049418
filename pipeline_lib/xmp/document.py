"""An XMP document, edited in place so that unknown content is preserved."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable

from lxml import etree

NAMESPACES = {
    "acdsee": "http://ns.acdsee.com/iptc/1.0/",
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "mediapro": "http://ns.iview-multimedia.com/mediapro/1.0/",
    "MicrosoftPhoto": "http://ns.microsoft.com/photo/1.0/",
    "MP": "http://ns.microsoft.com/photo/1.2/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "wordsight": "urn:wordsight:xmp:1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpDM": "http://ns.adobe.com/xmp/1.0/DynamicMedia/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
}
PREFIXES = {uri: prefix for prefix, uri in NAMESPACES.items()}
RDF = f"{{{NAMESPACES['rdf']}}}"
SYNTAX_NAMESPACES = (RDF, "{http://www.w3.org/XML/1998/namespace}")  # their names are not properties
EMPTY_PACKET = f"""<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{NAMESPACES["rdf"]}"/></x:xmpmeta>
<?xpacket end="w"?>"""


def parse_xml(content: bytes | str) -> etree._Element:
    """Parse XML without resolving entities, which could read other files.

    Raises:
        ValueError: `content` is not well-formed.
    """
    parser = etree.XMLParser(resolve_entities=False, huge_tree=True)  # masks and previews are long texts
    try:
        return etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        raise ValueError(error) from None


class XmpDocument:
    """The top-level properties of an XMP packet.

    A property is named as in "dc:subject", or as "{uri}name" if its namespace is not in `NAMESPACES`.
    It may be serialized as an element or as an attribute.
    """

    def __init__(self, content: bytes = b"") -> None:
        self._tree = parse_xml(content if content.strip() else EMPTY_PACKET).getroottree()
        rdf = next(self._tree.iter(f"{RDF}RDF"), None)
        if rdf is None or self._tree.docinfo.doctype:
            raise ValueError("it is not XMP")
        self.rdf = rdf

    def __bytes__(self) -> bytes:
        return etree.tostring(self._tree, encoding="utf-8") + b"\n"

    def __contains__(self, name: str) -> bool:
        return bool(self.find_elements(name) or self._find_attribute_values(name))

    def list_properties(self) -> list[str]:
        tags = []
        for description in self.rdf.iterfind("*"):
            tags += [tag for tag in description.attrib if tag.startswith("{")]
            tags += [element.tag for element in description.iterfind("*")]
        return [_abbreviate_name(tag) for tag in dict.fromkeys(tags) if not tag.startswith(SYNTAX_NAMESPACES)]

    def find_elements(self, name: str) -> list[etree._Element]:
        return self.rdf.findall(f"*/{_expand_name(name)}")

    def get_items(self, name: str) -> list[str]:
        """Return the items of an array. Some programs write a single item as a simple value."""
        texts = self._find_attribute_values(name)
        for element in self.find_elements(name):
            texts += [node.text or "" for node in (element, *element.iterfind(f"*/{RDF}li"))]
        return [text.strip() for text in texts if text.strip()]

    def get_text(self, name: str) -> str:
        return next(iter(self.get_items(name)), "")

    def set_text(self, name: str, text: str) -> None:
        self.delete_property(name)
        self._create_element(name).text = text

    def delete_property(self, name: str) -> None:
        for element in self.find_elements(name):
            element.getparent().remove(element)
        for description in self.rdf.iterfind("*"):
            description.attrib.pop(_expand_name(name), None)

    def copy_property(self, name: str, source: XmpDocument) -> None:
        """Give the property the value that it has in `source`, or delete it if `source` has none."""
        self.delete_property(name)
        if elements := source.find_elements(name):
            self._get_description().append(copy.deepcopy(elements[0]))
        elif name in source:
            self.set_text(name, source.get_text(name))

    def append_item(self, name: str, text: str, array_type: str) -> None:
        """Append to an array, which is created as an rdf:`array_type` if necessary."""
        children = [child for element in self.find_elements(name) for child in element.iterfind("*")]
        texts = [text]
        if not children:
            texts = [*self.get_items(name), text]
            self.delete_property(name)
            array = etree.SubElement(self._create_element(name), f"{RDF}{array_type}")
        elif children[0].tag in (f"{RDF}Bag", f"{RDF}Seq"):
            array = children[0]
        else:
            raise ValueError(f"its {name} is not a list of keywords")
        for item_text in texts:
            item = etree.SubElement(array, f"{RDF}li")
            item.text, item.tail = item_text, "\n"

    def remove_items(self, name: str, predicate: Callable[[str], bool]) -> None:
        """Remove matching items. An emptied array is deleted, as it would hide lower-priority lists."""
        texts = self.get_items(name)
        if texts and all(map(predicate, texts)):
            self.delete_property(name)
        for element in self.find_elements(name):
            for item in element.findall(f"*/{RDF}li"):
                if predicate((item.text or "").strip()):
                    item.getparent().remove(item)

    def compute_digest(self, name: str) -> str | None:
        """Return a hash of the property's value that is the same in every serialization, or None."""
        if name not in self:
            return None
        fields = [(_expand_name(name), text.strip()) for text in self._find_attribute_values(name)]
        for element in self.find_elements(name):
            fields += _flatten_fields(element, element.tag)
        return hashlib.sha256(json.dumps(sorted(fields)).encode()).hexdigest()[:16]

    def _find_attribute_values(self, name: str) -> list[str]:
        tag = _expand_name(name)
        return [description.get(tag) for description in self.rdf.iterfind("*") if tag in description.attrib]

    def _get_description(self) -> etree._Element:
        description = self.rdf.find(f"{RDF}Description")
        if description is None:
            description = etree.SubElement(self.rdf, f"{RDF}Description", {f"{RDF}about": ""})
        return description

    def _create_element(self, name: str) -> etree._Element:
        prefix = name.partition(":")[0]
        namespaces = {prefix: NAMESPACES[prefix]}
        element = etree.SubElement(self._get_description(), _expand_name(name), nsmap=namespaces)
        element.tail = "\n"
        return element


def _flatten_fields(element: etree._Element, field_name: str) -> Iterable[tuple[str, str]]:
    """Yield the name and text of each simple value in `element`."""
    if not element.tag.startswith(RDF):
        field_name = element.tag
    if text := (element.text or "").strip():
        yield field_name, text
    for tag, value in element.items():
        if not tag.startswith(SYNTAX_NAMESPACES) and value.strip():
            yield tag, value.strip()
    for child in element.iterfind("*"):
        yield from _flatten_fields(child, field_name)


def _expand_name(name: str) -> str:
    prefix, _, local_name = name.partition(":")
    return f"{{{NAMESPACES[prefix]}}}{local_name}" if prefix in NAMESPACES else name


def _abbreviate_name(tag: str) -> str:
    name = etree.QName(tag)
    return f"{PREFIXES[name.namespace]}:{name.localname}" if name.namespace in PREFIXES else tag
