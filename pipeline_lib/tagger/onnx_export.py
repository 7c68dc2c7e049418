"""Export a tagger as one ONNX file.

The image tower is the graph that `tag` runs, and the rest is traced from the code that `tag` runs. The
model loops over images and views, so its memory does not grow with the batch, and an image's
probabilities do not depend on its batch.
"""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
import torch
from onnx import GraphProto, ModelProto, TensorProto, helper
from torch import Tensor, nn

from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.low_rank import compress_patches
from pipeline_lib.backbones.onnx.tracer import IR_VERSION, OPSET
from pipeline_lib.backbones.regions import cut_views
from pipeline_lib.backbones.runtimes import MAX_ONNX_BYTES, load_onnx_tower
from pipeline_lib.calibration.thresholds import DEFAULT_THRESHOLD, TagRule
from pipeline_lib.device import force_cpu_fp32
from pipeline_lib.errors import InputError
from pipeline_lib.store.atomic import check_output, write_atomically

if TYPE_CHECKING:
    from pipeline_lib.tagger.tagger import Tagger

PRODUCER_NAME = "wordsight"
FORMAT_VERSION = 1
PLACEHOLDER_DOMAIN = "wordsight"  # of the node that replaces the tower while the rest is traced


def export_onnx(tagger: Tagger, path: Path, *, force: bool = False) -> None:
    """Write an ONNX model from uint8 `pixels` [N, side, side, 3] to `probabilities` and `tags` [N, classes].

    Args:
        tagger: The tagger to export. Its tower is exported in the current image precision.
        path: The output file. An earlier export there is replaced.
        force: Whether to replace a file that is not an earlier export.

    Raises:
        InputError: `path` holds another file, or the model exceeds the ONNX size limit.
    """
    check_output(path, "an ONNX tagger", _is_export, force=force)
    encoder = tagger.encoder
    tower = onnx.load_from_string(
        load_onnx_tower(encoder.backbone, encoder.checksum, encoder.size, merge_tokens=encoder.merges_tokens)
    )
    body = _trace_tagger(tagger)
    model_size = tower.ByteSize() + body.ByteSize()
    if model_size > MAX_ONNX_BYTES:
        raise InputError(f"this tagger takes {model_size / 2**30:.2f} GB; the ONNX size limit is 2 GB")
    _insert_tower(body, tower.graph)
    shape = ("photos", encoder.side, encoder.side, 3)
    output_types = {"probabilities": TensorProto.FLOAT, "tags": TensorProto.BOOL}
    output_shape = ("photos", len(tagger.classes))
    graph = helper.make_graph(
        [helper.make_node("Scan", ["pixels"], list(output_types), body=body, num_scan_inputs=1)],
        "tagger",
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, shape)],
        [helper.make_tensor_value_info(name, dtype, output_shape) for name, dtype in output_types.items()],
    )
    model = helper.make_model(
        graph, opset_imports=tower.opset_import, ir_version=IR_VERSION, producer_name=PRODUCER_NAME
    )
    metadata = {
        "classes": json.dumps(list(tagger.classes), ensure_ascii=False),
        "thresholds": json.dumps(tagger.tag_rule.thresholds.tolist()),
        "format_version": str(FORMAT_VERSION),
    }
    helper.set_model_props(model, metadata)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def _is_export(path: Path) -> bool:
    """Compare the producer name, which follows the two bytes of the IR version at the start of the file."""
    header = ModelProto(ir_version=IR_VERSION, producer_name=PRODUCER_NAME).SerializeToString()
    with path.open("rb") as file:
        return file.read(len(header))[2:] == header[2:]


class TagSelector(nn.Module):
    """`TagRule.select_tag_mask` for one image's probabilities [classes], in traceable operations."""

    def __init__(self, rule: TagRule) -> None:
        super().__init__()
        vocabulary = rule.vocabulary
        self.thresholds = torch.tensor(rule.thresholds)
        self.exactly_one_groups = [torch.tensor(members) for members in vocabulary.exactly_one_groups]
        pairs = [
            (index, implied)
            for index in range(len(vocabulary))
            for implied in [index, *vocabulary.get_ancestors(index)]
        ]
        self.class_indices, self.implied_indices = torch.tensor(pairs).T.contiguous()

    def forward(self, probabilities: Tensor) -> Tensor:
        is_selected = probabilities >= self.thresholds
        for members in self.exactly_one_groups:
            thresholds = self.thresholds[members]
            is_above = is_selected[members] & (thresholds != DEFAULT_THRESHOLD)
            is_best = torch.arange(len(members)) == probabilities[members].argmax()
            is_fallback = is_best & ~is_above.any() & (thresholds <= DEFAULT_THRESHOLD)
            is_selected = is_selected.scatter(0, members, is_above | is_fallback)
        counts = is_selected.float()
        return counts.scatter_add(0, self.implied_indices, counts[self.class_indices]) > 0


class _SingleImageModule(nn.Module):
    """Maps a uint8 square [side, side, 3] to probabilities and tags, with a placeholder for the tower."""

    def __init__(self, tagger: Tagger) -> None:
        super().__init__()
        self.tagger = tagger
        self.select_tags = TagSelector(tagger.tag_rule)
        encoder = tagger.encoder
        patches = torch.ones(encoder.views, encoder.patch_count, encoder.dim)
        compressed = compress_patches(patches, full_rank=encoder.full_rank)
        outputs = [output[:, None] for output in (patches[:, 0], *compressed)]
        self.shapes = [output.shape for output in outputs]
        self.dtypes = [output.dtype for output in outputs]
        self._compute_probabilities(*outputs)  # fills lazy caches with real tensors before tracing

    def forward(self, square: Tensor) -> tuple[Tensor, Tensor]:
        views = cut_views(square, self.tagger.encoder.size, self.tagger.encoder.tiles)[:, None]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{PLACEHOLDER_DOMAIN}::Tower", [views], dtypes=self.dtypes, shapes=self.shapes, version=1
        )
        probabilities = self._compute_probabilities(*outputs)
        return probabilities, self.select_tags(probabilities)

    def _compute_probabilities(self, *outputs: Tensor) -> Tensor:
        features = Features.from_compressed(self.tagger.encoder.views, *(output[:, 0] for output in outputs))
        return self.tagger.constraints.compute_probabilities(self.tagger.logits(features))[0]


def _trace_tagger(tagger: Tagger) -> GraphProto:
    square = torch.zeros(tagger.encoder.side, tagger.encoder.side, 3, dtype=torch.uint8)
    with force_cpu_fp32(), _suppress_warnings():
        program = torch.onnx.export(
            _SingleImageModule(tagger).eval(), (square,), dynamo=True, opset_version=OPSET, verbose=False
        )
    assert program is not None
    graph = program.model_proto.graph
    # The exporter's metadata holds stack traces, which would leak local paths.
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        proto.ClearField("metadata_props")
    return graph


def _insert_tower(body: GraphProto, tower: GraphProto) -> None:
    """Replace the placeholder in `body` by a loop that runs `tower` on each view."""
    (placeholder,) = (node for node in body.node if node.domain == PLACEHOLDER_DOMAIN)
    scan = helper.make_node("Scan", placeholder.input, placeholder.output, body=tower, num_scan_inputs=1)
    placeholder.CopyFrom(scan)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Hide the exporter's warnings about its own internals, on which a user cannot act."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
