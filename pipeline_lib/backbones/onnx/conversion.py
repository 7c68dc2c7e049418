"""Convert a backbone's image tower to an ONNX graph."""

import logging
from dataclasses import replace
from typing import Any

import torch

from pipeline_lib.backbones.low_rank import compress_patches
from pipeline_lib.backbones.models.architecture import get_image_family, uses_full_rank
from pipeline_lib.backbones.models.image_towers import load_uint8_tower
from pipeline_lib.backbones.onnx.int8_resnet import build_int8_resnet
from pipeline_lib.backbones.onnx.int8_vit import build_int8_vit
from pipeline_lib.backbones.onnx.tracer import Graph
from pipeline_lib.backbones.regions import get_patch_boxes
from pipeline_lib.backbones.weights import read_config

log = logging.getLogger(__name__)


def build_tower_graph(backbone: str, size: int, *, int8: bool, merge_tokens: bool) -> Graph:
    """Build a graph from one view to the arguments of `Features.from_compressed`.

    Args:
        backbone: The backbone's name or directory.
        size: The side of a view in pixels.
        int8: Whether to quantize the tower. Otherwise it runs in float32.
        merge_tokens: Whether an int8 SigLIP tower may merge similar patches.
    """
    if int8:
        log.info("Converting the image encoder of %s to int8.", backbone)
    tower = load_uint8_tower(backbone, torch.device("cpu"), torch.float32)
    if not int8:
        graph = Graph(tower, size)
    elif get_image_family(backbone) == "resnet":
        graph = build_int8_resnet(tower, size)
    else:
        graph = build_int8_vit(tower, size, merge_tokens=merge_tokens)
    config = read_config(backbone)["model_cfg"]
    patch_count = len(get_patch_boxes(config["vision_cfg"], size))
    patches = replace(graph.patches, shape=(1, patch_count, config["embed_dim"]))
    compressed: Any = compress_patches(patches, full_rank=uses_full_rank(backbone))
    for output in (graph.pooled, *compressed):
        graph.add_output(output)
    return graph
