"""Garbage collector settings for wordsight's own programs. The library never changes them."""

import atexit
import gc
import sys


def tune_garbage_collector() -> None:
    """Collect rarely, because each collection traverses the millions of objects that torch creates."""
    gc.set_threshold(500_000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # Triton, which torch loads to export or train, reports objects that were not collected as leaks.
    if "triton" not in sys.modules:
        gc.freeze()
