import contextlib
import io
import os
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from pipeline_lib.photos import PhotoError, decoding, jxl, pixel_budget
from pipeline_lib.photos.decoding import is_single_image, load_image
from tests.camera_files import create_camera_jpeg, create_exif_block, pack_uint32, write_dng

pillow_heif.register_heif_opener()  # to write test files

Y, X = np.mgrid[:48, :64]
PIXELS = np.stack([X * 4, Y * 5, 255 - X * 2 - Y * 2], axis=-1).astype(np.uint8)
RGB_IMAGE = Image.fromarray(PIXELS)
GREY = np.asarray(RGB_IMAGE.convert("L"))


def compute_mean_error(image, expected):
    assert image.mode == "RGB"
    assert image.size == expected.shape[1::-1]
    return np.abs(np.asarray(image) - np.atleast_3d(expected).astype(int)).mean()


def encode_image(image, image_format, **options):
    if image_format == "JXL":
        return bytes(imagecodecs.jpegxl_encode(np.asarray(image), **options))
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        *(
            (f"a.{suffix}", RGB_IMAGE, PIXELS)
            for suffix in ["JPG", "webp", "tif", "HEIC", "avif", "bmp", "jp2", "ppm"]
        ),
        ("名前, a b.png", RGB_IMAGE, PIXELS),
        ("cmyk.jpg", RGB_IMAGE.convert("CMYK"), PIXELS),
        ("cmyk.tif", RGB_IMAGE.convert("CMYK"), PIXELS),
        ("palette.gif", RGB_IMAGE.quantize(), np.asarray(RGB_IMAGE.quantize().convert("RGB"))),
        ("alpha.png", RGB_IMAGE.convert("RGBA"), PIXELS),
        ("grey.jpg", RGB_IMAGE.convert("L"), GREY),
        ("grey-alpha.png", RGB_IMAGE.convert("LA"), GREY),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("deep.tif", Image.fromarray((GREY.astype(np.uint16) * 256).astype(">u2")), GREY),
        ("deep.pgm", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255), GREY),
        ("lab.tif", RGB_IMAGE.convert("LAB"), PIXELS),
    ],
)
def test_every_format_and_mode_decodes_to_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name, quality=95)
    assert compute_mean_error(load_image(tmp_path / name, min_side=48), expected) < 2.5


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize(("orientation", "stored"), [(6, np.rot90(PIXELS)), (2, PIXELS[:, ::-1])])
def test_exif_orientation_is_applied_once(image_format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(Image.fromarray(stored), image_format, exif=exif.tobytes(), quality=95)
    assert compute_mean_error(load_image(io.BytesIO(data)), PIXELS) < 2.5
    assert compute_mean_error(load_image(load_image(Image.open(io.BytesIO(data)))), PIXELS) < 2.5


@pytest.mark.parametrize(("orientation", "stored"), [(6, np.rot90(PIXELS)), (3, np.rot90(PIXELS, 2))])
@pytest.mark.parametrize("has_zero_rotation_box", [False, True])
def test_heic_with_only_exif_orientation_is_upright(orientation, stored, has_zero_rotation_box):
    def create_exif(value):
        return create_exif_block([(0x0112, 3, 1, pack_uint32(value))])

    # The encoder copies the orientation into the container, so it is edited afterwards.
    initial_exif = create_exif(3 if has_zero_rotation_box else 1)
    data = encode_image(Image.fromarray(stored), "HEIF", exif=initial_exif, quality=95)
    assert initial_exif in data and (b"irot\2" in data) == has_zero_rotation_box
    data = data.replace(initial_exif, create_exif(orientation)).replace(b"irot\2", b"irot\0")
    for image in (data, Image.open(io.BytesIO(data))):
        assert compute_mean_error(load_image(image), PIXELS) < 2.5


def test_pillow_limits_still_apply_outside_wordsight(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    data = encode_image(RGB_IMAGE, "PNG")
    assert compute_mean_error(load_image(data), PIXELS) == 0
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(data))


def test_corrupt_exif_is_ignored():
    data = encode_image(RGB_IMAGE, "PNG", exif=b"Exif\0\0not a TIFF header")
    assert compute_mean_error(load_image(io.BytesIO(data)), PIXELS) == 0


def test_transparent_pixels_become_white():
    assert load_image(Image.new("RGBA", (2, 2), (255, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    data = encode_image(Image.new("P", (2, 2), 0), "PNG", transparency=0)
    assert load_image(io.BytesIO(data)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    "array", [PIXELS, PIXELS / 255, PIXELS.astype(int), PIXELS.astype(np.uint16) * 257, GREY, GREY[..., None]]
)
def test_arrays_of_supported_types_are_converted(array):
    assert compute_mean_error(load_image(array), PIXELS if array.shape == PIXELS.shape else GREY) == 0


@pytest.mark.parametrize(
    "array", [PIXELS.transpose(2, 0, 1), PIXELS * 1.0, PIXELS * np.nan, PIXELS[:0], PIXELS[None]]
)
def test_invalid_arrays_are_rejected(array):
    with pytest.raises(PhotoError, match="array of shape"):
        load_image(array)


@pytest.mark.parametrize(("size", "decoded"), [((1600, 1200), (400, 300)), ((4000, 300), (4000, 300))])
def test_jpeg_downscaling_respects_min_side(size, decoded):
    assert load_image(io.BytesIO(encode_image(RGB_IMAGE.resize(size), "JPEG")), min_side=224).size == decoded


@pytest.mark.filterwarnings("error")
def test_200_megapixels_are_read():
    data = encode_image(Image.new("L", (16320, 12240), 128), "JPEG")
    assert load_image(io.BytesIO(data), min_side=224).size == (680, 510)


def create_png_with_declared_size(side):
    data = encode_image(RGB_IMAGE, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (encode_image(RGB_IMAGE, "JPEG")[:-200], "truncated"),
        (encode_image(RGB_IMAGE, "PNG")[:-60], "truncated"),
        (encode_image(RGB_IMAGE, "HEIF")[:-60], ""),
        (b"", "not an image"),
        (encode_image(RGB_IMAGE, "EPS"), "not an image"),
        (create_png_with_declared_size(18_000), "300 megapixels"),
        (create_png_with_declared_size(100_000), "300 megapixels"),
        (None, "No such file"),
    ],
    ids=range(8),
)
def test_error_names_the_unreadable_file(tmp_path, data, reason):
    if data is not None:
        (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(PhotoError, match=rf"bad\.jpg: .*{reason}"):
        load_image(tmp_path / "bad.jpg")


SAMPLES = [
    encode_image(RGB_IMAGE, image_format)
    for image_format in ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "HEIF", "JXL"]
]


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(range(len(SAMPLES))), st.integers(0, 200), st.binary(min_size=1, max_size=2))
def test_corrupt_file_gives_an_image_or_a_photo_error(sample, offset, corruption):
    data = SAMPLES[sample]
    with contextlib.suppress(PhotoError):
        assert (
            load_image(io.BytesIO(data[:offset] + corruption + data[offset + len(corruption) :])).mode
            == "RGB"
        )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_orientation_is_applied_despite_a_mistyped_exif_field(image_format):
    exif = create_exif_block(
        [(0x010F, 5, 1, pack_uint32(1) + pack_uint32(2)), (0x0112, 3, 1, pack_uint32(6))]
    )
    data = encode_image(Image.fromarray(np.rot90(PIXELS)), image_format, exif=exif, quality=95)
    assert compute_mean_error(load_image(data), PIXELS) < 2.5


def test_bytes_and_open_files_can_be_loaded_repeatedly(tmp_path):
    path = tmp_path / "a.png"
    RGB_IMAGE.save(path)
    reader, writer = os.pipe()
    os.write(writer, path.read_bytes())
    os.close(writer)
    with path.open("rb") as file, os.fdopen(reader, "rb") as pipe:
        for source in (path.read_bytes(), bytearray(path.read_bytes()), file, file, pipe):
            assert is_single_image(source) and compute_mean_error(load_image(source), PIXELS) == 0
        assert not file.closed and not is_single_image([file])
    with path.open() as text, pytest.raises(PhotoError, match=r"a\.png: .*'rb'"):
        load_image(text)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "x.jpg")
    with pytest.raises(PhotoError, match="not a regular file"):
        load_image(tmp_path / "x.jpg")


NOISY = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}], ids=str)
def test_jpeg_without_end_marker_loads_but_truncated_jpeg_fails(options):
    data = encode_image(NOISY, "JPEG", **options)
    for complete in (data[:-2], data[:-1], data[:-2] + bytes(100)):
        assert compute_mean_error(load_image(complete), np.asarray(load_image(data))) == 0
    markers = [offset for offset in range(700, len(data) - 2) if data[offset] == 0xFF and data[offset + 1]]
    for cut in (*range(700, len(data) - 20, 97), *markers, len(data) - 12):
        for padding in (b"", bytes(5000)):
            with pytest.raises(PhotoError, match=r"truncated|broken"):
                load_image(data[:cut] + padding, min_side=4)


def test_png_with_megabytes_of_text_loads():
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "x" * 5_000_000, zip=True)
    assert compute_mean_error(load_image(encode_image(RGB_IMAGE, "PNG", pnginfo=text)), PIXELS) == 0


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
def test_white_is_zero_tiff_is_inverted(tmp_path, order, dtype, white):
    stored = ((255 - GREY) * (white / 255)).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite", byteorder=order)
    assert compute_mean_error(load_image(tmp_path / "a.tif"), GREY) < 0.1


LIGHT = np.where(PIXELS <= 10, PIXELS / 255 / 12.92, ((PIXELS / 255 + 0.055) / 1.055) ** 2.4)
SENSOR = LIGHT.repeat(8, 0).repeat(8, 1)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF", "AVIF"])
def test_colour_profiles_are_applied_once(image_format):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    data = encode_image(Image.fromarray(PIXELS[..., ::-1]), image_format, icc_profile=swapped, quality=95)
    for source in (data, Image.open(io.BytesIO(data)), load_image(data)):
        assert compute_mean_error(load_image(source), PIXELS) < 2.5
    for ignored_profile in (profile, profile[:200]):
        assert (
            compute_mean_error(
                load_image(encode_image(RGB_IMAGE, image_format, icc_profile=ignored_profile, quality=95)),
                PIXELS,
            )
            < 2.5
        )


@pytest.mark.parametrize("curve", ["PQ", "HLG"])
def test_hdr_is_tone_mapped_to_srgb(curve):
    light = LIGHT @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]).T
    if curve == "PQ":
        power = (light * 203 / 10_000) ** (2610 / 16384)
        signal = ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    else:
        shown = light * 0.203  # on a display of 1,000 nits
        scene = shown * (shown @ [0.2627, 0.678, 0.0593])[..., None] ** (-0.2 / 1.2)
        bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    code = {"PQ": 16, "HLG": 18}[curve]
    heif, file = (
        pillow_heif.from_bytes("RGB;16", (64, 48), (signal * 65535).astype("<u2").tobytes()),
        io.BytesIO(),
    )
    heif.save(
        file, quality=95, chroma=444, color_primaries=9, transfer_characteristics=code, matrix_coefficients=9
    )
    chunk = PngImagePlugin.PngInfo()
    chunk.add(b"cICP", bytes([9, code, 0, 1]))
    png = encode_image(Image.fromarray((signal * 255).round().astype(np.uint8)), "PNG", pnginfo=chunk)
    assert (
        compute_mean_error(load_image(file), PIXELS) < 4 and compute_mean_error(load_image(png), PIXELS) < 3
    )


@pytest.mark.parametrize(("orientation", "packed"), [(1, True), (6, True), (8, False), (3, False)])
@pytest.mark.parametrize(
    ("preview", "expected"), [((160, 120), PIXELS), ((400, 300), GREY)], ids=["sensor", "preview"]
)
def test_raw_is_read_from_a_large_preview_or_else_developed(tmp_path, orientation, packed, preview, expected):
    grey = RGB_IMAGE.convert("L").convert("RGB").resize(preview)  # to tell which of the two was read
    write_dng(
        tmp_path / "a.dng", SENSOR, encode_image(grey, "JPEG") if packed else np.asarray(grey), orientation
    )
    expected = np.rot90(expected, {1: 0, 8: 1, 3: 2, 6: 3}[orientation])
    for source in (tmp_path / "a.dng", (tmp_path / "a.dng").read_bytes()):
        image = load_image(source, min_side=100)
        assert (
            min(image.size) >= 100 and compute_mean_error(image.resize(expected.shape[1::-1]), expected) < 4
        )


def test_raw_file_is_never_read_from_its_thumbnail(tmp_path):
    thumbnail = RGB_IMAGE.resize((160, 120))
    thumbnail.save(tmp_path / "a.nef", "TIFF", save_all=True, append_images=[RGB_IMAGE.resize((640, 480))])
    assert load_image(tmp_path / "a.nef").size == (640, 480)
    thumbnail.save(tmp_path / "b.nef", "TIFF")
    with pytest.raises(PhotoError, match="only its thumbnail"):
        load_image(tmp_path / "b.nef")
    write_dng(tmp_path / "c.dng", SENSOR, np.asarray(thumbnail))
    os.truncate(tmp_path / "c.dng", 100_000)
    with pytest.raises(PhotoError, match=r"c\.dng: a raw file"):
        load_image(tmp_path / "c.dng", min_side=64)


@pytest.mark.parametrize("size", [(64, 48), (24, 24), (33, 700), (1000, 9)])
@pytest.mark.parametrize("container", [False, True])
def test_jpeg_xl_size_is_read_from_the_header(size, container):
    data = encode_image(RGB_IMAGE.resize(size), "JXL", usecontainer=container, effort=1)
    assert jxl.read_size(io.BytesIO(data)) == size


@pytest.mark.parametrize(
    ("array", "options", "expected"),
    [
        (PIXELS, {"level": 95}, PIXELS),
        (GREY, {}, GREY),
        (np.asarray(RGB_IMAGE.convert("RGBA")), {}, PIXELS),
        (np.dstack([GREY, np.zeros_like(GREY)]), {}, np.full_like(GREY, 255)),
        (PIXELS.astype(np.uint16) * 257, {}, PIXELS),
        (PIXELS.astype(np.uint16) * 16, {"bitspersample": 12}, PIXELS),
        (PIXELS.astype(np.float32) / 255, {"transfer": 13}, PIXELS),
        (np.stack([PIXELS, 255 - PIXELS]), {}, PIXELS),
    ],
    ids=["lossy", "grey", "alpha", "transparent", "16 bits", "12 bits", "float", "animation"],
)
def test_jpeg_xl_decodes_to_rgb(array, options, expected):
    data = imagecodecs.jpegxl_encode(array, **options)
    assert jxl.read_size(io.BytesIO(data)) == (64, 48)
    assert compute_mean_error(load_image(data), expected) < 2.5


def test_jpeg_recompressed_as_jpeg_xl_is_upright(tmp_path):
    Image.fromarray(np.rot90(PIXELS)).save(
        tmp_path / "a.jpg", exif=create_exif_block([(0x0112, 3, 1, pack_uint32(6))])
    )
    (tmp_path / "a.jxl").write_bytes(imagecodecs.jpegxl_encode_jpeg((tmp_path / "a.jpg").read_bytes()))
    assert compute_mean_error(load_image(tmp_path / "a.jxl"), PIXELS) < 2.5


def test_jpeg_preview_is_used_only_if_it_matches_the_image():
    large, small, upright = RGB_IMAGE.resize((2048, 1536)), RGB_IMAGE.resize((320, 240)), np.rot90(PIXELS, 3)
    data = create_camera_jpeg(large, small)
    image = load_image(data, min_side=224)
    assert image.size == (240, 320) and compute_mean_error(image.resize((48, 64)), upright) < 2.5
    edited = Image.open(io.BytesIO(data))
    for rejected in (
        create_camera_jpeg(large, small.rotate(180)),
        create_camera_jpeg(large, RGB_IMAGE.resize((160, 120))),
        create_camera_jpeg(large, RGB_IMAGE.resize((320, 300))),
        create_camera_jpeg(large, small, modified_at=b"2024:06:01 10:00:00\0"),
        create_camera_jpeg(large, small, size=(4096, 3072)),
        encode_image(edited, "JPEG", exif=edited.info["exif"]),
    ):
        image = load_image(rejected, min_side=224)
        assert image.size == (384, 512) and compute_mean_error(image.resize((48, 64)), upright) < 2.5
    with pytest.raises(PhotoError, match="truncated"):
        load_image(data[:-5000], min_side=224)


def test_heic_thumbnail_is_used_if_large_enough():
    file = io.BytesIO()
    pillow_heif.from_pillow(RGB_IMAGE.resize((512, 384))).save(
        file, thumbnails=[160], enc_params={"preset": "ultrafast"}
    )
    assert [load_image(file, min_side=side).size for side in (100, 150)] == [(160, 120), (512, 384)]
    assert load_image(file, min_side=150, min_preview_side=100).size == (160, 120)
    data = file.getvalue()
    offset = data.index(b"mdat") - 4
    longer = data[:offset] + (int.from_bytes(data[offset : offset + 4]) + 9).to_bytes(4) + data[offset + 4 :]
    assert load_image(longer, min_side=100).size == (512, 384)  # a truncated file is fully decoded


@settings(max_examples=20)
@given(st.integers(1, 900), st.integers(1, 900), st.integers(1, 100), st.sampled_from(["JPEG", "BMP"]))
def test_shorter_side_is_between_one_and_four_times_min_side(width, height, side, image_format):
    shorter = min(load_image(encode_image(Image.new("L", (width, height)), image_format), min_side=side).size)
    assert min(side, width, height) <= shorter <= 4 * side


@pytest.mark.parametrize(("budget_in_images", "max_concurrent"), [(2.5, 2), (0.5, 1)])
def test_threads_share_one_pixel_budget(monkeypatch, budget_in_images, max_concurrent):
    monkeypatch.setattr(pixel_budget, "MAX_CONCURRENT_PIXELS", int(budget_in_images * 64 * 48))
    normalize_image, active, counts = decoding._normalize_image, [], []

    def count_concurrent_calls(*arguments):
        active.append(None)
        time.sleep(0.01)
        counts.append(len(active))
        active.pop()
        return normalize_image(*arguments)

    def try_load_image(data):
        with contextlib.suppress(PhotoError):
            load_image(data)

    monkeypatch.setattr(decoding, "_normalize_image", count_concurrent_calls)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(try_load_image, [*(data[:-40] for data in SAMPLES), *SAMPLES, *SAMPLES]))
    assert len(counts) >= 2 * len(SAMPLES) and max(counts) <= max_concurrent
