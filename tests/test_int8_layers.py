"""The int8 graph's sparse MLPs and patch embedding match the same layers in torch."""

import numpy as np
import pytest
import torch
from skimage import data
from torch.nn.functional import linear
from torch.testing import assert_close

from pipeline_lib.backbones.models.image_towers import embed_patches, normalize_pixels
from pipeline_lib.backbones.models.transformer import apply_mlp
from pipeline_lib.backbones.onnx.int8_vit import build_int8_vit
from pipeline_lib.backbones.onnx.sessions import INPUT_NAME, create_graph_session
from pipeline_lib.backbones.onnx.tracer import SymbolicTensor
from pipeline_lib.backbones.weights import Affine

WIDTH, NEURON_COUNT = 24, 256
MEAN, STD = torch.tensor([[120.0, 110, 100], [60, 70, 80]])[..., None, None]
IDENTITY = torch.eye(WIDTH), torch.zeros(WIDTH)
IMAGE = np.ascontiguousarray(data.immunohistochemistry()[None, ::16, ::16])


def make_embedding(patch_size):
    kernel, bias = torch.randn(WIDTH, 3, patch_size, patch_size) / (2 * patch_size), torch.randn(WIDTH) / 10
    return lambda view: embed_patches(normalize_pixels(view, MEAN, STD), kernel, bias)


def make_mlp(gain, shift, gelu_variant="tanh"):
    """Return an embedding and an MLP whose pre-activations have mean `shift` and a spread of about `gain`."""
    torch.manual_seed(0)
    embed = make_embedding(4)
    fc1 = Affine(
        torch.randn(NEURON_COUNT, WIDTH) * gain / WIDTH**0.5, torch.full([NEURON_COUNT], float(shift))
    )
    fc2 = Affine(torch.randn(WIDTH, NEURON_COUNT), torch.randn(WIDTH))
    return lambda view: apply_mlp(embed(view), fc1, fc2, gelu_variant)


def run_int8(layers, image=IMAGE, operator=None):
    """Return the graph and its output or, given `operator`, the first input of its last such node."""

    def tower(view):
        tokens = layers(view)
        return linear(tokens, *IDENTITY), tokens

    graph = build_int8_vit(tower, image.shape[1], merge_tokens=False)
    value = graph.patches
    if operator:
        node = next(node for node in reversed(graph.nodes) if node.op_type == operator)
        value = SymbolicTensor(graph, node.input[0]).float()
    graph.add_output(value)
    return graph, torch.from_numpy(create_graph_session(graph).run(None, {INPUT_NAME: image})[0])


def measure_error(layers, image=IMAGE):
    expected = layers(torch.from_numpy(image))
    return (run_int8(layers, image)[1] - expected).norm() / expected.norm()


def skips_neurons(layers):
    return any(node.op_type == "NonZero" for node in run_int8(layers)[0].nodes)


@pytest.mark.parametrize("gelu_variant", ["tanh", "quick"])
def test_sparse_layer_skips_inactive_neurons(gelu_variant):
    layers = make_mlp(gain=20, shift=-40, gelu_variant=gelu_variant)
    assert skips_neurons(layers) and measure_error(layers) < 0.05
    assert 0 < run_int8(layers, operator="MatMulIntegerToFloat")[1].shape[2] < NEURON_COUNT / 2


@pytest.mark.parametrize(("gain", "shift"), [(20, 0), (0.7, -1.4)], ids=["many active", "few weakly active"])
def test_dense_layer_keeps_all_neurons(gain, shift):
    layers = make_mlp(gain, shift)
    assert not skips_neurons(layers) and measure_error(layers) < 0.05


def test_sparse_layer_handles_image_without_active_neurons():
    layers, grey = make_mlp(gain=20, shift=-40), np.full_like(IMAGE, 110)
    assert measure_error(layers, grey) < 0.05


def test_sparse_layer_activations_fit_in_7_bits():
    assert run_int8(make_mlp(gain=20, shift=-40), operator="MatMulIntegerToFloat")[1].max() == 127


@pytest.mark.parametrize("patch_size", [4, 14, 16])
def test_patch_embedding_on_uint8_pixels_matches_torch(patch_size):
    torch.manual_seed(patch_size)
    layers = make_embedding(patch_size)
    graph, patches = run_int8(layers)
    assert_close(patches, layers(torch.from_numpy(IMAGE)), atol=0.04, rtol=0)
    quantized = next(constant for constant in graph.constants.values() if constant.dtype == np.int8)
    assert np.abs(quantized.astype(int).reshape(-1, 2, WIDTH).sum(1)).max() <= 128
