"""Run an encoder on a GPU while the calling thread prepares the next batch and consumes the previous one.

CUDA is asynchronous, so this needs no thread of its own, which would wait for the GIL after every operation.
Other devices, including the CPU, finish each batch before `submit` returns.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline_lib.device import acquire_device_lock, disable_tf32_convolutions

MAX_BATCHES_IN_FLIGHT = 2


@dataclass(frozen=True)
class PendingTensors:
    """CPU tensors that a device may still be writing."""

    buffers: list[Tensor]
    event: torch.cuda.Event | None = None

    def is_ready(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> list[Tensor]:
        """Return the tensors. They are copied out of pinned memory, because a caller may keep them."""
        if self.event is None:
            return self.buffers
        self.event.synchronize()
        return [buffer.clone() for buffer in self.buffers]


class DeviceQueue:
    """Submits computations to a CUDA stream of their own, so that scoring does not wait behind them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a CPU tensor to the device without waiting. Call it inside the function given to `submit`."""
        if self._stream is None:
            return tensor.to(self._device)
        return tensor.pin_memory().to(self._device, non_blocking=True)

    @torch.no_grad()
    def submit(self, compute: Callable[[], Sequence[Tensor]]) -> PendingTensors:
        """Start `compute`, followed by the transfer of its results to the CPU."""
        with acquire_device_lock():
            if self._stream is None:
                return PendingTensors([tensor.cpu() for tensor in compute()])
            self._stream.wait_stream(torch.cuda.current_stream(self._device))  # which loaded the weights
            with torch.cuda.stream(self._stream), disable_tf32_convolutions():
                buffers = [tensor.to("cpu", non_blocking=True) for tensor in compute()]
            return PendingTensors(buffers, self._stream.record_event())


def overlap_batches[T](
    submissions: Iterable[tuple[T, list[PendingTensors]]],
) -> Iterator[tuple[T, list[list[Tensor]]]]:
    """Yield each batch's description with its tensors, in order, while later batches run on the device.

    Args:
        submissions: An iterator that submits a batch when it is advanced.
    """
    in_flight: deque[tuple[T, list[PendingTensors]]] = deque()

    def collect_oldest() -> tuple[T, list[list[Tensor]]]:
        description, parts = in_flight.popleft()
        return description, [part.wait() for part in parts]

    for submission in submissions:
        in_flight.append(submission)
        _, oldest_parts = in_flight[0]
        if len(in_flight) > MAX_BATCHES_IN_FLIGHT or all(part.is_ready() for part in oldest_parts):
            yield collect_oldest()
    while in_flight:
        yield collect_oldest()
