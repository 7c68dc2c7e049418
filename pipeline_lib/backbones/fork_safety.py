"""Keep torch usable in a forked child, such as a worker of `multiprocessing` or gunicorn."""

import ctypes
import os
import sys
from functools import cache, partial

import torch  # noqa: F401  (loads libtorch_cpu.so)

OMP_PAUSE_SOFT = 1  # OpenMP 5.0: release the threads and keep the settings


@cache
def register_fork_handler() -> None:
    """Stop OpenMP's idle threads before each fork. Both processes start new ones when they need them.

    A child inherits the GNU runtime's thread pool without its threads, and would deadlock waiting for them.
    The runtimes of other systems handle a fork themselves.
    """
    if sys.platform != "linux":
        return
    try:
        torch_library = ctypes.PyDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
    except OSError:  # a statically linked build of torch
        return
    # The symbol lookup includes the library's dependencies, so it finds torch's own OpenMP runtime.
    pause_threads = getattr(torch_library, "omp_pause_resource_all", None)
    if pause_threads:
        os.register_at_fork(before=partial(pause_threads, OMP_PAUSE_SOFT))
