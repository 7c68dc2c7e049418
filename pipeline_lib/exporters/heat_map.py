"""Draws an image beside one heat map panel per class."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from pipeline_lib.errors import InputError
from pipeline_lib.photos.decoding import ImageSource, load_image
from pipeline_lib.store.atomic import check_output
from pipeline_lib.store.output_file import replace_output

PANEL_SIDE = 400  # pixels along the longer side
MAX_COLUMNS = 4
MAX_MAPS = 99
TITLE_HEIGHT, GAP, DPI = 34, 8, 100
CREATOR = "Heat maps drawn by wordsight"  # stored in each figure's metadata, to recognize it later
SIGNATURE_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"metadata": {"Software": CREATOR}},
    **{suffix: {"metadata": {"Creator": CREATOR}} for suffix in (".svg", ".pdf")},
    **{suffix: {"pil_kwargs": {"comment": CREATOR}} for suffix in (".jpg", ".jpeg")},
    ".webp": {"pil_kwargs": {"xmp": f'<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="{CREATOR}"/>'.encode()}},
}


def check_figure_output(output_path: Path, image_path: Path, *, force: bool) -> None:
    """Raise an InputError unless `image_path` exists and `output_path` may be written."""
    if output_path.suffix.lower() not in SIGNATURE_OPTIONS:
        raise InputError(f"{output_path}: the name must end in .png, .jpg, .webp, .svg or .pdf")
    if not image_path.exists():
        raise InputError(f"{image_path}: no such file")
    if output_path.exists() and output_path.samefile(image_path):
        raise InputError(f"--output {output_path} would overwrite the input image")
    check_output(
        output_path, "a figure of heat maps", lambda path: CREATOR.encode() in path.read_bytes(), force=force
    )


def overlay_heat_map(image: Image.Image, heat_map: np.ndarray) -> np.ndarray:
    """Return RGB values in [0, 1]: dark grey where `heat_map` is 0, and coloured as it approaches 1.

    The map is not normalized to its own range, so that the panel of an absent class stays dark.
    """
    resized = Image.fromarray(heat_map.astype(np.float32)).resize(image.size, Image.Resampling.BICUBIC)
    intensity = np.asarray(resized).clip(0, 1)
    weight = intensity[..., None]
    colour, grey = np.asarray(image) / 255, np.asarray(image.convert("L"))[..., None] / 255
    highlighted = 0.6 * colour + 0.4 * colormaps["inferno"](0.15 + 0.75 * intensity)[..., :3]
    return (1 - weight) * 0.45 * grey + weight * highlighted


def draw_heat_maps(source: ImageSource, maps: np.ndarray, titles: Sequence[str], output_path: Path) -> None:
    """Save a figure of an image and its heat maps.

    Args:
        source: The image.
        maps: Values [classes, height, width] in [0, 1]. Each map covers the whole image.
        titles: The title of each map.
        output_path: The file to write. Its suffix selects the format.
    """
    if len(maps) > MAX_MAPS:
        raise InputError(f"one figure holds at most {MAX_MAPS} heat maps, not {len(maps)}")
    image = load_image(source, min_side=PANEL_SIDE)
    scale = PANEL_SIDE / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    panels = [("", np.asarray(image))]
    panels += [
        (title, overlay_heat_map(image, heat_map)) for title, heat_map in zip(titles, maps, strict=True)
    ]

    row_count = math.ceil(len(panels) / MAX_COLUMNS)
    column_count = math.ceil(len(panels) / row_count)
    cell_width, cell_height = max(image.width, PANEL_SIDE // 2) + GAP, image.height + TITLE_HEIGHT
    width, height = column_count * cell_width + GAP, row_count * cell_height + GAP
    figure = Figure((width / DPI, height / DPI), DPI)
    for index, (title, pixels) in enumerate(panels):
        row, column = divmod(index, column_count)
        left, bottom = GAP + column * cell_width, height - (row + 1) * cell_height
        axes = figure.add_axes(
            (left / width, bottom / height, (cell_width - GAP) / width, image.height / height)
        )
        axes.imshow(pixels)
        axes.set_axis_off()
        axes.set_title(_truncate_title(title, cell_width // 10), fontsize=12, parse_math=False)
    with replace_output(str(output_path)) as temporary_path:
        figure.savefig(
            temporary_path,
            format=output_path.suffix.lower()[1:],
            **SIGNATURE_OPTIONS[output_path.suffix.lower()],
        )


def _truncate_title(title: str, max_length: int) -> str:
    """Truncate the middle of `title`, since its end holds the probability."""
    return title if len(title) <= max_length else f"{title[: max_length - 7]}…{title[-6:]}"
