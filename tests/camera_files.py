"""Builds JPEG and DNG files with the layout that cameras write."""

import io
import struct

import numpy as np
import tifffile
from PIL import Image

CAPTURED_AT = b"2024:05:01 10:00:00\0"


def create_exif_block(*directories, thumbnail=b""):
    """Build Exif data from the entries (tag, type, count, bytes) of IFD0, the Exif IFD and IFD1."""
    starts, data = [8, 200, 400], bytearray(600)
    data[:8] = b"II*\0" + struct.pack("<I", 8)
    for start, entries in zip(starts, directories, strict=False):
        table = struct.pack("<H", len(entries))
        for tag, field_type, count, value in entries:
            table += struct.pack(
                "<HHI4s", tag, field_type, count, value if len(value) <= 4 else pack_uint32(len(data))
            )
            if len(value) > 4:
                data += value
        table += pack_uint32(400 if start == 8 and len(directories) == 3 else 0)
        data[start : start + len(table)] = table
    return b"Exif\0\0" + bytes(data).ljust(1000, b"\0") + thumbnail


def pack_uint32(value):
    return struct.pack("<I", value)


def create_camera_jpeg(image, thumbnail, modified_at=CAPTURED_AT, size=None, **options):
    """Return a JPEG with Exif orientation 6. `modified_at` and `size` are written to its Exif."""
    small, file = io.BytesIO(), io.BytesIO()
    thumbnail.save(small, "JPEG", quality=75)
    width, height = size or image.size
    exif = create_exif_block(
        [(0x0112, 3, 1, pack_uint32(6)), (0x0132, 2, 20, modified_at), (0x8769, 4, 1, pack_uint32(200))],
        [
            (0x9003, 2, 20, CAPTURED_AT),
            (0xA002, 4, 1, pack_uint32(width)),
            (0xA003, 4, 1, pack_uint32(height)),
        ],
        [(0x0201, 4, 1, pack_uint32(1000)), (0x0202, 4, 1, pack_uint32(small.tell()))],
        thumbnail=small.getvalue(),
    )
    image.save(file, "JPEG", exif=exif, **options)
    return file.getvalue()[:2] + file.getvalue()[20:]  # a camera writes no JFIF segment


def write_dng(path, light, preview, orientation=1):
    """`light` is linear RGB from 0 to 1, and `preview` an array or the bytes of a JPEG."""
    y, x = np.indices(light.shape[:2])
    sensor = (light[y, x, y % 2 + x % 2] * 65535).astype(np.uint16)
    from_xyz = [32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570]
    camera = [
        (274, "H", 1, orientation),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50708, "s", 0, "Test camera"),
        (50721, "2i", 9, [n for value in from_xyz for n in (value, 10_000)]),
        (50728, "2I", 3, [1] * 6),
    ]
    layout = {}
    if isinstance(preview, bytes):
        width, height = Image.open(io.BytesIO(preview)).size
        layout = {"shape": (height, width, 3), "dtype": "u1", "compression": "zlib", "rowsperstrip": height}
        preview = iter([preview])
    with tifffile.TiffWriter(path) as file:
        file.write(preview, subfiletype=1, subifds=1, extratags=camera, metadata=None, **layout)
        pattern = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
        file.write(sensor, photometric="cfa", extratags=pattern, metadata=None)
    if layout:  # tifffile declares JPEG only if it has a codec for it
        with tifffile.TiffFile(path, mode="r+") as file:
            file.pages[0].tags["Compression"].overwrite(7)
