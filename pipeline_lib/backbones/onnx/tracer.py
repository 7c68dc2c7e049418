"""Trace an image tower to an ONNX graph for one view, by running its code on symbolic tensors.

torch's exporter takes over twenty seconds for a ViT, too long for the first `wordsight tag`. This tracer
supports only the operations of models/image_towers.py and low_rank.py, and takes milliseconds.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from inspect import unwrap
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from pipeline_lib.backbones.models import image_towers, transformer
from pipeline_lib.backbones.onnx.sessions import INPUT_NAME
from pipeline_lib.backbones.weights import Affine

OPSET = 23  # the first with an Attention operator
IR_VERSION = 11
MICROSOFT_DOMAIN = "com.microsoft"
INTEGER_TYPES = {torch.int8: TensorProto.INT8, torch.int32: TensorProto.INT32}


@dataclass(eq=False)
class SymbolicTensor:
    """A value in a graph. Each operation mirrors the Tensor method of the same name and adds a node."""

    graph: Graph
    name: str
    node_index: int = -1  # of the node that produces it; -1 if that is not tracked
    shape: tuple[int, ...] = ()  # tracked only for the pixels and the patch vectors
    device = torch.device("cpu")  # of the constants that it can be combined with

    @property
    def operator(self) -> str:
        """The ONNX operator that produces this tensor."""
        return self.graph.nodes[self.node_index].op_type

    @classmethod
    def __torch_function__(cls, function: Callable, _: Any, args: tuple, kwargs: dict | None = None) -> Any:
        tensor = args[0][0] if isinstance(args[0], list) else args[0]
        return tensor.graph.get_handler(function)(*args, **(kwargs or {}))

    def __add__(self, other: Any) -> SymbolicTensor:
        return self.graph.add_node("Add", self, other)

    def __sub__(self, other: Any) -> SymbolicTensor:
        return self.graph.add_node("Sub", self, other, shape=self.shape)

    def __mul__(self, other: Any) -> SymbolicTensor:
        return self.graph.add_node("Mul", self, other)

    def __truediv__(self, other: Any) -> SymbolicTensor:
        return self.graph.add_node("Div", self, other, shape=self.shape)

    def __matmul__(self, other: Any) -> SymbolicTensor:
        return self.graph.add_node("MatMul", self, other)

    def __getitem__(self, index: tuple[slice, slice]) -> SymbolicTensor:
        return self.graph.add_node("Slice", self, [index[1].start or 0], [index[1].stop or 2**31], [1])

    @property
    def mT(self) -> SymbolicTensor:
        """Transpose the last two of three axes."""
        return self.permute(0, 2, 1)

    def abs(self) -> SymbolicTensor:
        return self.graph.add_node("Abs", self)

    def amax(self, dim: int, keepdim: bool) -> SymbolicTensor:
        return self.graph.add_node("ReduceMax", self, [dim], keepdims=keepdim)

    def clamp(self, *bounds: Any) -> SymbolicTensor:
        return self.graph.add_node("Clip", self, *bounds)

    def chunk(self, count: int, dim: int) -> list[SymbolicTensor]:
        return self.graph.chunk(self, count, dim)

    def flatten(self, start: int) -> SymbolicTensor:
        return self.reshape(*[0] * start, -1)

    def float(self) -> SymbolicTensor:
        return self.graph.add_node("Cast", self, to=TensorProto.FLOAT, shape=self.shape)

    def floor(self) -> SymbolicTensor:
        return self.graph.add_node("Floor", self)

    def mean(self, dim: int, keepdim: bool) -> SymbolicTensor:
        return self.graph.add_node("ReduceMean", self, [dim], keepdims=keepdim)

    def permute(self, *order: int) -> SymbolicTensor:
        shape = tuple(self.shape[axis] for axis in order) if self.shape else ()
        return self.graph.add_node("Transpose", self, perm=order, shape=shape)

    def relu(self) -> SymbolicTensor:
        return self.graph.add_node("Relu", self)

    def reshape(self, *shape: int) -> SymbolicTensor:
        return self.graph.add_node("Reshape", self, shape)

    def round(self) -> SymbolicTensor:
        return self.graph.add_node("Round", self)

    def sigmoid(self) -> SymbolicTensor:
        return self.graph.add_node("Sigmoid", self)

    def softmax(self, dim: int) -> SymbolicTensor:
        return self.graph.add_node("Softmax", self, axis=dim)

    def sqrt(self) -> SymbolicTensor:
        return self.graph.add_node("Sqrt", self)

    def sum(self, dim: int, keepdim: bool) -> SymbolicTensor:
        return self.graph.add_node("ReduceSum", self, [dim], keepdims=keepdim)

    def take(self, indices: Any, axis: int = 0) -> SymbolicTensor:
        return self.graph.add_node("Gather", self, indices, axis=axis)

    def to(self, dtype: torch.dtype) -> SymbolicTensor:
        return self.graph.add_node("Cast", self, to=INTEGER_TYPES[dtype]) if dtype in INTEGER_TYPES else self


class Graph:
    """The float32 graph of `tower`, whose input is one uint8 view [1, size, size, 3].

    A subclass changes how a function is traced by overriding its handler.

    Attributes:
        pooled: The global vector [1, D].
        patches: The patch vectors [1, P, D].
    """

    def __init__(self, tower: Callable[[Any], Sequence[Any]], size: int) -> None:
        self.size = size
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.outputs: list[ValueInfoProto] = []
        self._constant_ids = itertools.count()
        self.input = SymbolicTensor(self, INPUT_NAME, shape=(1, size, size, 3))
        self.pooled, self.patches = tower(self.input)

    def add_node(
        self, operator: str, *inputs: Any, shape: tuple[int, ...] = (), **attributes: Any
    ) -> SymbolicTensor:
        """Add a node and return its output. An input is a symbolic tensor, a constant, or None if omitted."""
        (output,) = self.add_multi_output_node(operator, 1, *inputs, **attributes)
        return replace(output, shape=shape)

    def add_multi_output_node(
        self, operator: str, output_count: int, *inputs: Any, **attributes: Any
    ) -> list[SymbolicTensor]:
        node_index = len(self.nodes)
        input_names = [self._register_input(value) for value in inputs]
        output_names = [f"tower/{operator}_{node_index}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, input_names, output_names, **attributes))
        return [SymbolicTensor(self, name, node_index) for name in output_names]

    def add_output(self, x: SymbolicTensor) -> None:
        data_type = self.nodes[x.node_index].attribute[0].i if x.operator == "Cast" else TensorProto.FLOAT
        self.outputs.append(helper.make_tensor_value_info(x.name, data_type, None))

    def add_statistics_output(self, x: SymbolicTensor, axes: list[int]) -> None:
        """Add an output [3, channels]: the minimum, maximum and mean of `x` over `axes`."""
        operators = ("ReduceMin", "ReduceMax", "ReduceMean")
        self.add_output(self.cat([self.add_node(operator, x, axes, keepdims=0) for operator in operators], 0))

    def to_model(self, external_names: Sequence[str] = ()) -> ModelProto:
        """Build the ONNX model. The caller passes the constants in `external_names` to the runtime itself."""
        view = helper.make_tensor_value_info(INPUT_NAME, TensorProto.UINT8, self.input.shape)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(MICROSOFT_DOMAIN, 1)]
        graph = helper.make_graph(self.nodes, "tower", [view], self.outputs)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        for name, array in self.constants.items():
            if name in external_names:
                data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = model.graph.initializer.add(name=name, data_type=data_type, dims=array.shape)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="memory")
            else:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def _register_input(self, value: Any) -> str:
        """Return the name of a node's input, after storing it if it is a constant."""
        if value is None:
            return ""
        if isinstance(value, SymbolicTensor):
            return value.name
        if isinstance(value, Tensor):
            value = value.contiguous().numpy()
        name = f"tower/constant_{next(self._constant_ids)}"
        self.constants[name] = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return name

    def get_handler(self, function: Callable) -> Callable:
        """Return the method that traces `function`.

        Raises:
            NotImplementedError: The tracer does not support `function`.
        """
        handlers: dict[Callable, Callable] = {
            torch.cat: self.cat,
            functional.avg_pool2d: self.avg_pool2d,
            functional.conv2d: self.conv2d,
            functional.gelu: self.gelu,
            functional.layer_norm: self.layer_norm,
            functional.linear: self.linear,
            functional.pad: self.pad,
            image_towers.embed_patches: self.embed_patches,
            image_towers.normalize_pixels: self.normalize_pixels,
            transformer.apply_attention: self.apply_attention,
            transformer.apply_blocks: self.apply_blocks,
            transformer.apply_mlp: self.apply_mlp,
        }
        if function not in handlers:
            raise NotImplementedError(f"the ONNX tracer has no handler for {function.__name__}")
        return handlers[function]

    # Handlers of torch's functions.

    def avg_pool2d(self, x: SymbolicTensor, kernel_size: int) -> SymbolicTensor:
        return self.add_node("AveragePool", x, kernel_shape=[kernel_size] * 2, strides=[kernel_size] * 2)

    def cat(self, tensors: list[SymbolicTensor], dim: int) -> SymbolicTensor:
        return self.add_node("Concat", *tensors, axis=dim)

    def chunk(self, x: SymbolicTensor, count: int, dim: int) -> list[SymbolicTensor]:
        return self.add_multi_output_node("Split", count, x, axis=dim, num_outputs=count)

    def conv2d(
        self, x: SymbolicTensor, weight: Any, bias: Any, *, stride: int = 1, padding: int = 0
    ) -> SymbolicTensor:
        return self.add_node("Conv", x, weight, bias, strides=[stride] * 2, pads=[padding] * 4)

    def gelu(self, x: SymbolicTensor, approximate: str) -> SymbolicTensor:
        return self.add_node("Gelu", x, approximate=approximate)

    def layer_norm(
        self, x: SymbolicTensor, _: Any, weight: Tensor, bias: Tensor, eps: float
    ) -> SymbolicTensor:
        return self.add_node("LayerNormalization", x, weight, bias, epsilon=eps)

    def linear(self, x: SymbolicTensor, weight: Tensor, bias: Tensor) -> SymbolicTensor:
        rows = self.add_node("Gemm", x.reshape(-1, weight.shape[1]), weight, bias, transB=1)
        return rows.reshape(1, -1, len(weight))

    def pad(self, x: SymbolicTensor, padding: tuple[int, int, int, int], **_: Any) -> SymbolicTensor:
        left, right, top, bottom = padding
        return self.add_node("Pad", x, [0, top, left, 0, bottom, right])

    # Handlers of the towers' functions. `unwrap` traces a function's own body.

    def apply_attention(
        self, q: SymbolicTensor, k: SymbolicTensor, v: SymbolicTensor, heads: int, mask: SymbolicTensor | None
    ) -> SymbolicTensor:
        return self.add_node("Attention", q, k, v, mask, q_num_heads=heads, kv_num_heads=heads)

    def apply_blocks(
        self, x: SymbolicTensor, blocks: Sequence[transformer.Block], patch_count: int
    ) -> SymbolicTensor:
        return unwrap(transformer.apply_blocks)(x, blocks, patch_count)

    def apply_mlp(self, x: SymbolicTensor, fc1: Affine, fc2: Affine, gelu_variant: str) -> SymbolicTensor:
        return unwrap(transformer.apply_mlp)(x, fc1, fc2, gelu_variant)

    def embed_patches(self, pixels: SymbolicTensor, kernel: Tensor, bias: Tensor | None) -> SymbolicTensor:
        return unwrap(image_towers.embed_patches)(pixels, kernel, bias)

    def normalize_pixels(self, pixels: SymbolicTensor, mean: Tensor, std: Tensor) -> SymbolicTensor:
        return unwrap(image_towers.normalize_pixels)(pixels, mean, std)
