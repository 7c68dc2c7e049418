"""Token merging in a graph matches a reference implementation with loops."""

import numpy as np
import pytest
import torch
from skimage import data
from torch.nn.functional import cosine_similarity, linear
from torch.testing import assert_close

from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.backbones.models.architecture import LayerConfig
from pipeline_lib.backbones.models.transformer import Block, apply_layer_norm
from pipeline_lib.backbones.onnx.sessions import INPUT_NAME, create_graph_session
from pipeline_lib.backbones.onnx.token_merging import apply_blocks_with_merging
from pipeline_lib.backbones.onnx.tracer import Graph
from pipeline_lib.backbones.weights import Affine

WIDTH = 16


def make_random_block():
    def make_layer(output_width, input_width):
        return Affine(
            torch.randn(output_width, input_width) * input_width**-0.5, 0.1 * torch.randn(output_width)
        )

    norms = [Affine(torch.rand(WIDTH) + 0.5, 0.1 * torch.randn(WIDTH)) for _ in range(2)]
    attention, mlp = (
        [make_layer(3 * WIDTH, WIDTH), make_layer(WIDTH, WIDTH)],
        [make_layer(32, WIDTH), make_layer(WIDTH, 32)],
    )
    return Block(norms[0], *attention, norms[1], *mlp, LayerConfig(heads=2, gelu="none", eps=1e-6))


def merge_with_loops(x, blocks, side):
    """Replace each patch by the mean of its group, which is equivalent to merging the group."""
    x = blocks[0](x)
    q, k, v = blocks[1].project_qkv(x)
    x = x + blocks[1].attend(q, k, v)
    descriptors = [k[0], v[0], apply_layer_norm(x, blocks[1].norm2, 1e-6)[0]]
    sources = [i for i in range(side**2) if (i // side + i % side) % 2 == 0]
    destinations = [i for i in range(side**2) if i not in sources]

    def match_source(source):
        similarities = [
            sum(cosine_similarity(rows[source], rows[i], 0) for rows in descriptors) for i in destinations
        ]
        similarity, destination = max(zip(similarities, destinations, strict=True))
        return similarity, source, destination

    pairs = [match_source(source) for source in sources]
    merged_pairs = sorted(pairs, reverse=True)[: round(side**2 / 4)]
    for destination in destinations:
        group = [destination] + [source for _, source, target in merged_pairs if target == destination]
        x[0, group] = x[0, group].mean(0)
    return blocks[2](blocks[1].feed_forward(x))


@pytest.mark.parametrize("side", [4, 7])
def test_merging_equals_replacing_patches_by_group_mean(side):
    torch.manual_seed(side)
    blocks, embedding = (
        [make_random_block() for _ in range(3)],
        (torch.randn(WIDTH, 3) / 100, torch.randn(WIDTH)),
    )
    pixels = np.random.default_rng(side).integers(0, 256, (1, side, side, 3), dtype=np.uint8)

    def embed_pixels(pixels):
        return linear(pixels.float().reshape(1, -1, 3), *embedding)

    graph = Graph(lambda view: (None, apply_blocks_with_merging(embed_pixels(view), blocks, side**2)), side)
    graph.add_output(graph.patches)
    (merged,) = map(torch.from_numpy, create_graph_session(graph).run(None, {INPUT_NAME: pixels}))
    assert_close(
        merged, merge_with_loops(embed_pixels(torch.from_numpy(pixels)), blocks, side), atol=1e-4, rtol=0
    )
    assert len(merged[0].unique(dim=0)) == side**2 - round(side**2 / 4)


@pytest.mark.parametrize(
    ("size", "tiles", "precision", "merges"),
    [(224, 1, "int8", True), (224, 2, "int8", False), (208, 1, "int8", False), (224, 1, "fp32", False)],
)
def test_merging_requires_int8_one_view_and_enough_patches(
    backbones, monkeypatch, size, tiles, precision, merges
):
    monkeypatch.setenv("WORDSIGHT_PRECISION", precision)
    encoder = ImageEncoder.create(backbones["siglip"], View(size=size, tiles=tiles))
    (features,) = encoder.encode_images([data.astronaut()])
    distinct_count = len(features.codes[0, 0].unique(dim=0))
    assert (distinct_count <= 0.75 * encoder.patch_count) == merges
