"""The scripts that dvc.yaml runs. Each parses its arguments and calls `pipeline_lib.projects.steps`."""

import os

from pipeline_lib.garbage_collection import tune_garbage_collector

# Otherwise typeguard recompiles inflect with type checks on every import.
os.environ.setdefault("TYPEGUARD_DISABLE", "1")

tune_garbage_collector()
