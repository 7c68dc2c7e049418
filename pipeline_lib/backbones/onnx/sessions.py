"""Create ONNX Runtime sessions."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pipeline_lib.backbones.onnx.tracer import Graph

INPUT_NAME = "tower/view"
MAX_INLINE_CONSTANT_SIZE = 4096  # in elements


def create_session(
    model: bytes, external_constants: dict[str, np.ndarray] | None = None, *, optimize: bool = True
) -> Any:
    """Create a session whose runs use one thread each. Any number of threads may run it concurrently.

    Args:
        model: A serialized ONNX model.
        external_constants: The values of the initializers that `model` marks as external.
        optimize: Whether to optimize the graph and prepack its weights. That does not pay for a few runs.
    """
    # Without this, ONNX Runtime stores a device id and uploads an event as it initializes.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the caller has already imported it
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if external_constants:
        # `values` must stay referenced until the session has been created.
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in external_constants.values()]
        options.add_external_initializers(list(external_constants), values)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def create_graph_session(graph: Graph, *, optimize: bool = True) -> Any:
    """Create a session for `graph`. Large constants bypass serialization, which is limited to 2 GB."""
    external = {
        name: array for name, array in graph.constants.items() if array.size > MAX_INLINE_CONSTANT_SIZE
    }
    model = graph.to_model(external_names=list(external))
    return create_session(model.SerializeToString(), external, optimize=optimize)
