"""Keep constants on a GPU, and fit batches into its memory."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline_lib.errors import InputError

# By the id of the original, because dataclasses that hold dictionaries are not hashable.
_device_copies: dict[int, dict[torch.device, Any]] = {}


class BatchSizer:
    """Splits work into batches, and halves their size for good whenever the device runs out of memory."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = max(1, batch_size)

    def map_batches[T](self, function: Callable[[slice], T], item_count: int) -> list[T]:
        """Call `function` on consecutive slices of `item_count` items, and return its results.

        Raises:
            InputError: Not even one item fits in the device's memory.
        """
        results, start = [], 0
        while start < item_count:
            size = min(self.batch_size, item_count - start)
            try:
                results.append(function(slice(start, start + size)))
                start += size
            except torch.OutOfMemoryError:
                if size == 1:
                    raise InputError(
                        "the GPU is out of memory at batch size 1: free some, or set WORDSIGHT_DEVICE=cpu"
                    ) from None
                self.batch_size = size // 2
        return results


def get_device_copy[T](original: T, device: torch.device) -> T:
    """Return a copy of an immutable object or tensor, with all of its tensors on `device`.

    The copy is made once and lives as long as `original`. Tensors are found in attributes, and from there in
    dataclasses, dictionaries, lists and tuples.
    """
    if isinstance(original, Tensor) and original.device == device:
        return original
    if id(original) not in _device_copies:
        _device_copies[id(original)] = {}
        weakref.finalize(original, _device_copies.pop, id(original), None)
    copies = _device_copies[id(original)]
    if device not in copies:
        copies[device] = _copy_to_device(original, device)
    return copies[device]


def _copy_to_device(original: Any, device: torch.device) -> Any:
    if isinstance(original, Tensor):
        return original.to(device, copy=True)  # a cache entry that is `original` would keep it alive
    duplicate = copy.copy(original)
    vars(duplicate).update(_replace_tensors(dict(vars(original)), device))
    return duplicate


def _replace_tensors(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor) or is_dataclass(value):
        return get_device_copy(value, device)
    if isinstance(value, dict):
        return {key: _replace_tensors(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_tensors(item, device) for item in value]
    if isinstance(value, tuple):
        items = [_replace_tensors(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value
