"""Run an image tower: with ONNX Runtime on a CPU, and with torch on a GPU or in bf16.

On a CPU each core encodes one view at a time. That is faster than sharing a batch among cores, and makes
an image's vectors independent of its batch. An ONNX export contains the same graph that runs here.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128_digest

from pipeline_lib.backbones.device_queue import DeviceQueue, PendingTensors
from pipeline_lib.backbones.low_rank import compress_patches
from pipeline_lib.backbones.models.architecture import uses_full_rank
from pipeline_lib.backbones.models.image_towers import load_uint8_tower
from pipeline_lib.backbones.onnx.sessions import INPUT_NAME, create_graph_session, create_session
from pipeline_lib.backbones.versions import get_tower_version_hash
from pipeline_lib.backbones.weights import verify_checksum
from pipeline_lib.device import acquire_device_lock, get_device, get_dtype, get_image_precision
from pipeline_lib.device_memory import BatchSizer
from pipeline_lib.errors import InputError
from pipeline_lib.store.atomic import write_atomically
from pipeline_lib.store.cache import get_cache_directory

if TYPE_CHECKING:
    from pipeline_lib.backbones.onnx.tracer import Graph

DIGEST_SIZE = 16
GPU_BATCH_SIZE = 256  # in views
MAX_ONNX_BYTES = 2**31 - 2**24  # protobuf's limit of 2 GiB, less a margin

log = logging.getLogger(__name__)


class TorchRuntime:
    """Maps uint8 views [V, S, S, 3] to the arguments of `Features.from_compressed`, with torch on a CPU."""

    def __init__(self, backbone: str) -> None:
        device = torch.device("cpu")
        self.full_rank = uses_full_rank(backbone)
        self.tower = load_uint8_tower(backbone, device, get_dtype(device))

    @torch.no_grad()
    def __call__(self, views: np.ndarray) -> list[Tensor]:
        pooled, patches = self.tower(torch.from_numpy(views))
        # Compress each view separately, so that no summation order depends on the batch.
        compressed = [compress_patches(view.float(), full_rank=self.full_rank) for view in patches.split(1)]
        return [pooled, *concat_outputs(compressed)]


class GpuRuntime:
    """Runs the tower and the compression on a GPU. Only compressed features return to the CPU."""

    def __init__(self, backbone: str) -> None:
        self.device = get_device()
        self.full_rank = uses_full_rank(backbone)
        with acquire_device_lock():
            self.tower = load_uint8_tower(backbone, self.device, get_dtype(self.device))
        self._queue = DeviceQueue(self.device)
        self._sizer = BatchSizer(GPU_BATCH_SIZE)

    def submit(self, views: Sequence[Tensor]) -> list[PendingTensors]:
        """Start encoding the concatenation of `views`, each uint8 [n, S, S, 3], in one or more parts.

        `concat_outputs` turns the parts' tensors into the arguments of `Features.from_compressed`.
        """

        def encode_views(rows: slice) -> list[Tensor]:
            pixels = torch.cat([self._queue.upload(part) for part in _slice_concatenation(views, rows)])
            pooled, patches = self.tower(pixels)
            return [pooled, *compress_patches(patches.float(), full_rank=self.full_rank)]

        def submit_views(rows: slice) -> PendingTensors:
            return self._queue.submit(partial(encode_views, rows))

        return self._sizer.map_batches(submit_views, sum(map(len, views)))


class OnnxRuntime:
    """Maps uint8 views [V, S, S, 3] to the arguments of `Features.from_compressed`, with ONNX Runtime."""

    def __init__(self, session: Any) -> None:
        self.session = session

    def __call__(self, views: np.ndarray) -> list[Tensor]:
        runs = [self.session.run(None, {INPUT_NAME: view[None]}) for view in views]
        return [torch.from_numpy(np.concatenate([run[i] for run in runs])) for i in range(len(runs[0]))]


def load_runtime(
    backbone: str, checksum: str, size: int, *, merge_tokens: bool
) -> OnnxRuntime | TorchRuntime | GpuRuntime:
    """Load the image tower for the current device and precision.

    Args:
        backbone: The backbone's name or directory.
        checksum: The checksum that the backbone must have.
        size: The side of a view in pixels.
        merge_tokens: Whether an int8 tower may merge similar patches.
    """
    precision = get_image_precision()
    if precision == "int8":
        return OnnxRuntime(
            create_session(load_onnx_tower(backbone, checksum, size, merge_tokens=merge_tokens))
        )
    verify_checksum(backbone, checksum)
    if get_device().type != "cpu":
        return GpuRuntime(backbone)
    if precision == "fp32":
        return OnnxRuntime(create_graph_session(_build_graph(backbone, size, merge_tokens=merge_tokens)))
    return TorchRuntime(backbone)


def load_onnx_tower(backbone: str, checksum: str, size: int, *, merge_tokens: bool) -> bytes:
    """Return the tower as a serialized ONNX model. The arguments are those of `load_runtime`.

    An int8 tower is cached on disk, so later runs do not read the backbone.
    """
    precision = get_image_precision()

    def convert_tower() -> bytes:
        verify_checksum(backbone, checksum)
        graph = _build_graph(backbone, size, merge_tokens=merge_tokens)
        if sum(array.nbytes for array in graph.constants.values()) > MAX_ONNX_BYTES:
            raise InputError(f"backbone '{backbone}' in {precision} exceeds the ONNX size limit of 2 GB")
        return graph.to_model().SerializeToString()

    if precision != "int8":
        return convert_tower()
    name_hash = hashlib.sha256(backbone.encode()).hexdigest()[:8]
    key = f"{get_tower_version_hash()}-{name_hash}-{checksum}-{size}"
    if merge_tokens:
        key += "-merging"
    return _load_or_build(get_cache_directory() / "towers" / key / "tower.bin", convert_tower)


def concat_outputs(parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Concatenate each of a tower's outputs over consecutive `parts` of a batch."""
    if len(parts) == 1:
        return list(parts[0])
    return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]


def _slice_concatenation(tensors: Sequence[Tensor], rows: slice) -> list[Tensor]:
    """Return the pieces of `torch.cat(tensors)[rows]`, without copying."""
    pieces, offset = [], 0
    for tensor in tensors:
        if offset < rows.stop and offset + len(tensor) > rows.start:
            pieces.append(tensor[max(0, rows.start - offset) : rows.stop - offset])
        offset += len(tensor)
    return pieces


def _build_graph(backbone: str, size: int, *, merge_tokens: bool) -> Graph:
    # Imported lazily: a run with a cached tower does not need the onnx package.
    from pipeline_lib.backbones.onnx.conversion import build_tower_graph

    return build_tower_graph(backbone, size, int8=get_image_precision() == "int8", merge_tokens=merge_tokens)


def _load_or_build(path: Path, build: Callable[[], bytes]) -> bytes:
    """Read the content cached at `path` behind its digest, or rebuild it if it is missing or corrupt."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        digest, content = file.read(DIGEST_SIZE), file.readall()
        if digest == xxh3_128_digest(content):
            with suppress(OSError):
                os.utime(path.parent)  # eviction removes the least recently used entries
            return content
        log.warning("The converted encoder %s is corrupt and will be rebuilt.", path)
    content = build()
    try:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as output:
            output.writelines([xxh3_128_digest(content), content])
    except OSError as error:
        log.warning("The converted encoder cannot be cached, so the next run converts it again: %s", error)
    return content
