"""The stage `fingerprint`.

Other stages depend on its hashes instead of on source files, so dvc.yaml needs no lists of modules.
"""

from collections.abc import Iterable
from pathlib import Path

from pipeline_lib.methods.registry import list_methods
from pipeline_lib.projects.record import check_project_version
from pipeline_lib.projects.signatures import compute_signatures
from pipeline_lib.projects.template import complete_params_file
from pipeline_lib.store.code_hashes import ROOT, hash_modules

STAGES_THAT_LOAD_METHODS = ("export", "score")  # by name, so no import statement shows the dependency


def write_fingerprints(code_hashes_directory: Path, signatures_directory: Path) -> None:
    """Write the code hashes and the input signatures, one per file.

    Because this stage runs first, it also adds the defaults of newly listed methods to params.yaml.
    """
    check_project_version(Path())
    complete_params_file(Path())
    _write_values(code_hashes_directory, compute_stage_hashes(ROOT, list_methods()))
    _write_values(signatures_directory, compute_signatures())


def compute_stage_hashes(root: Path, method_names: Iterable[str]) -> dict[str, str]:
    """Hash the code and data files that each stage script and each method under `root` can reach."""
    methods_directory = root / "pipeline_lib" / "methods"
    entry_points = {script.stem: [script] for script in sorted(root.glob("stages/[!_]*.py"))}
    for name, files in entry_points.items():
        if name in STAGES_THAT_LOAD_METHODS:
            files.extend(methods_directory.glob("[!_]*.py"))
    for name in method_names:
        entry_points.setdefault(name, []).extend([methods_directory / f"{name}.py", root / "stages/learn.py"])
    return {name: hash_modules(files, root) for name, files in entry_points.items()}


def _write_values(directory: Path, values: dict[str, str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, value in values.items():
        (directory / name).write_bytes(f"{value}\n".encode())
