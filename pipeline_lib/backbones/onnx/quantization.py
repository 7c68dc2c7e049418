"""Weight quantization and activation statistics, shared by the int8 graphs."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline_lib.backbones.onnx.sessions import INPUT_NAME, create_graph_session
from pipeline_lib.backbones.onnx.tracer import Graph
from pipeline_lib.device import get_cpu_count

# Freely licensed, and included in the scikit-image wheel.
CALIBRATION_IMAGES = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "motorcycle_left.png",
    "rocket.jpg",
    "grass.png",
)


def quantize_weights(weight: Tensor, min_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return `weight` [out, in] rounded to integers, and each row's scale, which is at least `min_scale`.

    A CPU without VNNI adds the products of two adjacent weights in 16 bits, which can saturate. The scale
    keeps the sum of each such pair within 128, so that every CPU computes the exact result.
    """
    paired_width = weight.shape[1] // 2 * 2
    pair_sums = weight[:, 0:paired_width:2] + weight[:, 1:paired_width:2]
    scale = torch.maximum(weight.abs().amax(1), pair_sums.abs().amax(1)).clamp_min(1e-20) / 127
    if min_scale is not None:
        scale = scale.maximum(min_scale)
    return (weight / scale[:, None]).round(), scale


def multiply_deterministically(matrix: Tensor, vector: Tensor) -> Tensor:
    """Return `matrix @ vector`. One thread sums each row, so the result does not depend on the CPU count."""
    return (matrix * vector).sum(1)


def collect_statistics(graph: Graph, *, include_crops: bool = False) -> list[Tensor]:
    """Run a calibration graph, and return each output's minimum, maximum and mean as [views, 3, channels].

    Each view runs on one thread, so the result does not depend on the CPU count.
    """
    session = create_graph_session(graph, optimize=False)
    views = _load_calibration_views(graph.size, include_crops=include_crops)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        runs = list(pool.map(lambda view: session.run(None, {INPUT_NAME: view}), views))
    return [torch.from_numpy(np.stack([run[i] for run in runs])) for i in range(len(graph.outputs))]


def _load_calibration_views(size: int, *, include_crops: bool) -> Iterator[np.ndarray]:
    for name in CALIBRATION_IMAGES:
        with (files("skimage") / "data" / name).open("rb") as file:
            image = Image.open(file).convert("RGB")
        yield np.asarray(image.resize((size, size)))[None]
        if include_crops:
            x, y = image.width / 2, image.height / 2
            for quadrant in ((0, y, x, 2 * y), (x, 0, 2 * x, y)):
                yield np.asarray(image.resize((size, size), box=quadrant))[None]
