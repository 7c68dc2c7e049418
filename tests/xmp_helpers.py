"""Reads and edits sidecars with Exiv2, as photo managers do."""

from pathlib import Path

import exiv2
from PIL import Image

from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary
from pipeline_lib.xmp.files import SidecarLocator
from pipeline_lib.xmp.sidecars import SidecarWriter, remove_keywords

SUBJECT, LIGHTROOM, DIGIKAM = "Xmp.dc.subject", "Xmp.lr.hierarchicalSubject", "Xmp.digiKam.TagsList"
MICROSOFT, RATING = "Xmp.MicrosoftPhoto.LastKeywordXMP", "Xmp.xmp.Rating"
NAMESPACES = {
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "stRef": "http://ns.adobe.com/xap/1.0/sType/ResourceRef#",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpMM": "http://ns.adobe.com/xap/1.0/mm/",
}


def format_xmp(body="", attributes=""):
    namespaces = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())
    return f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" {namespaces} {attributes}>{body}</rdf:Description></rdf:RDF></x:xmpmeta>
<?xpacket end="w"?>"""


def format_bag(name, *items):
    return f"<{name}><rdf:Bag>{''.join(f'<rdf:li>{item}</rdf:li>' for item in items)}</rdf:Bag></{name}>"


def format_regions(face_count):
    faces = "".join(f'<rdf:li mwg-rs:Name="Guest {n}" mwg-rs:Type="Face"/>' for n in range(face_count))
    region_list = f"<mwg-rs:RegionList><rdf:Bag>{faces}</rdf:Bag></mwg-rs:RegionList>"
    return f'<mwg-rs:Regions rdf:parseType="Resource">{region_list}</mwg-rs:Regions>'


def create_image(path, xmp_body=None):
    options = {"xmp": format_xmp(xmp_body).encode()} if xmp_body else {}
    Image.new("RGB", (32, 32)).save(path, **options)
    return path


def get_sidecar_path(image_path):
    return Path(f"{image_path}.xmp")


def create_writer(classes, tagger_id="pets", source="pets.txt"):
    """`classes` are paths such as "animal>dog"."""
    parents = {}
    for path in classes:
        names = path.split(">")
        parents = dict(zip(names, [None, *names], strict=False)) | parents
    tags = [
        ClassDefinition(name, f"class {n}", parent=parent) for n, (name, parent) in enumerate(parents.items())
    ]
    return SidecarWriter(Vocabulary(tags), tagger_id, Path(source))


def tag_image(image_path, *classes, tagger_id="pets"):
    writer = create_writer(classes or ["unused"], tagger_id)
    writer.write_tags(image_path, [path.split(">")[-1] for path in classes])
    return get_sidecar_path(image_path)


def untag_image(image_path):
    return remove_keywords(image_path, SidecarLocator())


def open_with_exiv2(path):
    image = exiv2.ImageFactory.open(str(path))
    image.readMetadata()
    return image


def read_xmp(path):
    """Return the properties, with each array as a set."""
    image = open_with_exiv2(path)
    values = {datum.key(): datum.getValue() for datum in image.xmpData()}
    return {
        key: set(value) if isinstance(value, exiv2.XmpArrayValue) else value.toString(0)
        for key, value in values.items()
    }


def edit_metadata(path, fields):
    """Replace each field and serialize the file again. An empty list deletes the field."""
    image = open_with_exiv2(path)
    for key, value in fields.items():
        data = {"Xmp": image.xmpData, "Exif": image.exifData, "Iptc": image.iptcData}[key.split(".")[0]]()
        while key in data:
            del data[key]
        for item in value if isinstance(value, list) else [value]:
            if key.startswith("Iptc"):
                data.add(exiv2.IptcKey(key), exiv2.StringValue(item))
            else:
                data[key] = item
    image.writeMetadata()


def save_as_darktable(sidecar_path, *keywords):
    levels = {name for keyword in keywords for name in keyword.split("|")}
    edit_metadata(sidecar_path, {LIGHTROOM: list(keywords), SUBJECT: sorted(levels)})


def read_as_immich(image_path):
    """Return the keywords by the rules of `getTagList` in Immich's metadata service."""
    properties = read_xmp(image_path) | read_xmp(get_sidecar_path(image_path))
    return properties.get(DIGIKAM) or {keyword.replace("|", "/") for keyword in properties.get(LIGHTROOM, ())}
