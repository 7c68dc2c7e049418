"""A stand-in for a GPU that is as strict about devices as CUDA, but computes real values on the CPU.

torch's `meta` device has no values, so it cannot run code that reads a loss or compare results. Here a tensor
is on the device if its storage is marked, and every torch call checks that its tensors are on one device.
"""

from types import FunctionType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("mps")  # a name that torch's optimizers accept
CROSS_DEVICE_CALLS = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}
INDEXING_CALLS = {"__getitem__", "__setitem__"}


class SimulatedDevice(TorchFunctionMode):
    """Use it as a context manager.

    Attributes:
        downloaded_bytes: The bytes that were copied to the CPU.
        device_calls: The names of the functions that ran on the device.
        host_calls: The names of those that ran on the CPU.
        max_tensor_bytes: A call that produces a larger tensor on the device runs out of memory.
        largest_tensor_bytes: The size of the largest tensor that a call has produced on the device.
    """

    def __init__(self):
        super().__init__()
        self.downloaded_bytes = 0
        self.device_calls, self.host_calls = set(), set()
        self.max_tensor_bytes, self.largest_tensor_bytes = float("inf"), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if function == Tensor.device.__get__:
            return DEVICE if is_on_device(args[0]) else function(*args)
        if function in (Tensor.to, Tensor.cpu):
            return self._transfer(function, *args, **kwargs)
        if isinstance(function, FunctionType) and function.__module__.startswith("pipeline_lib"):
            with self:  # a function of `wrap_torch_function`, whose body must be checked too
                return function.__wrapped__(*args, **kwargs)
        tensors = get_tensors((args, kwargs))
        on_device = any(map(is_on_device, tensors))
        if on_device:
            check_devices(name, args, tensors)
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]).type == DEVICE.type
            kwargs["device"] = "cpu" if on_device else kwargs["device"]
        result = function(*args, **kwargs)
        if name not in CROSS_DEVICE_CALLS:
            self._record_result(name, result, on_device)
        return result

    def _record_result(self, name, result, on_device):
        (self.device_calls if on_device else self.host_calls).add(name)
        for tensor in get_tensors(result) if on_device else ():
            if not is_on_device(tensor):
                if tensor.nbytes > self.max_tensor_bytes:
                    raise torch.OutOfMemoryError(f"{name} needs {tensor.nbytes} bytes")
                self.largest_tensor_bytes = max(self.largest_tensor_bytes, tensor.nbytes)
                tensor.untyped_storage().is_on_device = True

    def _transfer(self, function, tensor, *args, copy=False, **kwargs):
        device, dtype = torch.device("cpu"), None
        if function == Tensor.to:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], Tensor) and is_on_device(args[0]):
                device = DEVICE
        to_device = is_on_device(tensor) if device is None else device.type == DEVICE.type
        result = tensor.to(dtype or tensor.dtype, copy=copy or to_device != is_on_device(tensor))
        if to_device:
            result.untyped_storage().is_on_device = True
        elif is_on_device(tensor):
            self.downloaded_bytes += result.nbytes
        return result


def is_on_device(tensor):
    return not tensor.is_sparse and getattr(tensor.untyped_storage(), "is_on_device", False)


def get_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def check_devices(name, args, tensors):
    """CUDA accepts CPU scalars anywhere, and CPU indices into a tensor on the device."""
    if name in ("numpy", "__array__"):
        raise TypeError("a tensor on the device cannot be converted to NumPy")
    if name in CROSS_DEVICE_CALLS or (name in INDEXING_CALLS and is_on_device(args[0])):
        return
    if any(tensor.ndim and not is_on_device(tensor) for tensor in tensors):
        raise RuntimeError(f"{name} received tensors on both the device and the CPU")
