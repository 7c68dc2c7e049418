"""Select the device and the numeric precision from the hardware.

WORDSIGHT_DEVICE and WORDSIGHT_PRECISION override the selection. They describe a machine and not an
experiment, so they are not DVC parameters.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline_lib.errors import InputError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_DEVICE_LOCK = threading.RLock()
_CPU_FP32_FORCED = ContextVar("cpu_fp32_forced", default=False)


def get_device() -> torch.device:
    """Return the device that WORDSIGHT_DEVICE names, or else the first available of CUDA, MPS and CPU."""
    name = "cpu" if _CPU_FP32_FORCED.get() else os.environ.get("WORDSIGHT_DEVICE")
    if name:
        return _parse_device(name)
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _parse_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"WORDSIGHT_DEVICE is '{name}': use cpu, cuda, cuda:N or mps") from None
    if device.type != "cpu" and not _is_available(device):
        raise InputError(f"WORDSIGHT_DEVICE is '{name}', but torch finds no such device on this machine")
    return device


def _is_available(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        return False
    return (device.index or 0) < torch.accelerator.device_count()


def get_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, or else float32, which is faster than emulation."""
    precision = "fp32" if _CPU_FP32_FORCED.get() else get_precision_override()
    if precision in DTYPES:
        return DTYPES[precision]
    if device.type == "cuda":
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bf16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if has_native_bf16 else torch.float32


def get_precision_override() -> str:
    """Return the value of WORDSIGHT_PRECISION, or "" if it is not set."""
    precision = os.environ.get("WORDSIGHT_PRECISION", "")
    if precision and precision not in (*DTYPES, "int8"):
        raise InputError(f"WORDSIGHT_PRECISION is '{precision}': use one of int8, {', '.join(DTYPES)}")
    return precision


def get_text_precision() -> str:
    """Return the precision of the text encoder: "bf16" or "fp32"."""
    return "bf16" if get_dtype(get_device()) == torch.bfloat16 else "fp32"


def get_image_precision() -> str:
    """Return the precision of the image encoder. By default it is "int8" on a CPU, and as text on a GPU."""
    return get_precision_override() or ("int8" if get_device().type == "cpu" else get_text_precision())


def get_cpu_count() -> int:
    """Return the number of CPUs available to this process."""
    return os.process_cpu_count() or 1


def acquire_device_lock() -> AbstractContextManager:
    """Return a context manager that serializes GPU use, because MPS crashes under concurrent threads.

    Hold it until the result has been copied to the CPU.
    """
    return nullcontext() if get_device().type == "cpu" else _DEVICE_LOCK


@contextmanager
def force_cpu_fp32() -> Iterator[None]:
    """Select the CPU and float32 in this context, to trace a graph that any machine can run."""
    token = _CPU_FP32_FORCED.set(True)
    try:
        yield
    finally:
        _CPU_FP32_FORCED.reset(token)


@contextmanager
def disable_tf32_convolutions() -> Iterator[None]:
    """Run float32 convolutions in float32. By default, cuDNN rounds their inputs to 10 bits."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous_precision


@contextmanager
def use_deterministic_gradients() -> Iterator[None]:
    """Make training on CUDA repeatable. Its default backward kernels sum in a different order on each run."""
    if get_device().type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    # With `warn_only`, a user's method may use any operation, but fused attention stays non-deterministic.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with sdpa_kernel(SDPBackend.MATH), disable_tf32_convolutions():
            yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def limit_torch_threads(thread_count: int) -> Iterator[None]:
    """Limit torch to `thread_count` threads while an encoder uses all CPUs, because idle threads spin."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(max(1, min(previous_count, thread_count)))
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
