"""Hashes a module together with all the project's modules and data files that it can reach.

Stages and caches depend on these hashes, so an edit or an upgrade invalidates only the results that it can
change. Imports are found by parsing, not by importing.
"""

import ast
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("pipeline_lib", "stages")
# These modules decide where results are computed and stored, but not their values.
EXCLUDED_MODULES = ("pipeline_lib.library.cluster", "pipeline_lib.store.cache", "pipeline_lib.store.eviction")
# The libraries that decode images, tokenize texts and run encoders.
LIBRARIES = (
    *("pillow", "pillow-heif", "imagecodecs", "rawpy"),
    *("open-clip-torch", "timm", "tokenizers", "ftfy", "torch", "onnxruntime"),
)
BLOCK_FIELDS = ("body", "orelse", "finalbody", "handlers", "cases")  # the AST fields that hold statements
DOCUMENTED_NODES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
YAML_COMMENT_LINE = re.compile(rb"(?m)^#.*\n")


@cache
def compute_code_hash(module_file: str) -> str:
    """Return a short hash of a module's code and of the versions of `LIBRARIES`, for a cache's name.

    Every command waits for this, so it hashes the files' bytes. Ignoring comments would take 0.2 s longer.

    Args:
        module_file: The `__file__` of the module that computes the cached values.
    """
    description = f"{_hash_files([Path(module_file)], ROOT, Path.read_bytes)} {_get_library_versions()}"
    return hashlib.sha256(description.encode()).hexdigest()[:12]


def hash_modules(entry_points: Iterable[Path], root: Path) -> str:
    """Return the SHA-256 of what `entry_points` can reach, ignoring comments, docstrings and formatting."""
    return _hash_files(entry_points, root, _read_significant_content)


def _hash_files(entry_points: Iterable[Path], root: Path, read_content: Callable[[Path], bytes]) -> str:
    """Return the SHA-256 of `entry_points`, their transitive imports under `root`, and their data files."""
    modules: set[Path] = set()
    pending = set(entry_points)
    while pending:
        modules |= pending
        pending = {file for module in pending for file in find_imported_files(module, root)} - modules
    files = modules.union(*map(_find_data_files, modules))
    digest = hashlib.sha256()
    for name in sorted(file.relative_to(root).as_posix() for file in files):
        content = read_content(root / name)
        digest.update(f"{name}:{len(content)}:".encode() + content)
    return digest.hexdigest()


@cache
def find_imported_files(file: Path, root: Path) -> frozenset[Path]:
    """Return the files of the project's modules that `file` imports, including inside functions."""
    names: list[str] = []
    for node in _walk_statements(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parts = list(file.relative_to(root).parts[: -node.level]) if node.level else []
            if node.module:
                parts.append(node.module)
            module = ".".join(parts)
            names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    split_names = (name.split(".") for name in names if name not in EXCLUDED_MODULES)
    stems = [root.joinpath(*parts) for parts in split_names if parts[0] in PACKAGES]
    paths = [path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py")]
    # On a case-insensitive file system, the class Tagger must not be mistaken for tagger.py.
    files = filter(Path.is_file, paths)
    return frozenset(path for path in files if path.name in os.listdir(path.parent))  # noqa: PTH208 (faster)


@cache
def _get_library_versions() -> list[str]:
    """Omit local labels such as "+cpu", which may differ between the nodes of a cluster."""
    return [
        distribution.version.partition("+")[0]
        for name in LIBRARIES
        for distribution in islice(distributions(name=name), 1)
    ]


def _find_data_files(module: Path) -> list[Path]:
    """Return the files beside `module`, or in directories beside it, whose names start with its stem."""
    siblings = [path for path in module.parent.glob(f"{module.stem}*") if path.suffix != ".py"]
    directories = [path for path in siblings if path.is_dir() and not (path / "__init__.py").exists()]
    nested = [path for directory in directories for path in directory.rglob("*")]
    return [path for path in siblings + nested if path.is_file()]


def _read_significant_content(file: Path) -> bytes:
    """Return bytes that change only if an edit of `file` can change a result."""
    content = file.read_bytes()
    if file.suffix == ".py":
        return _hash_syntax_tree(content, file)
    content = content.replace(b"\r\n", b"\n")  # git converts line endings on Windows
    return YAML_COMMENT_LINE.sub(b"", content) if file.suffix == ".yaml" else content


@cache
def _hash_syntax_tree(source: bytes, file: Path) -> bytes:
    """Return the SHA-256 of the syntax tree without its docstrings."""
    tree = ast.parse(source, file)
    for node in _walk_statements(tree):
        if isinstance(node, DOCUMENTED_NODES) and ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
    return hashlib.sha256(ast.dump(tree).encode()).digest()


def _walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and then its nested statements. Unlike `ast.walk`, it skips expressions."""
    yield node
    for field in BLOCK_FIELDS:
        for child in getattr(node, field, ()):
            yield from _walk_statements(child)
