"""The library behind the wordsight command and its DVC pipeline."""

import os

# torch's idle threads busy-wait for milliseconds, which on a busy machine takes the CPU from the threads that
# they wait for. A short wait costs nothing on an idle one. OpenMP reads this when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
