"""Recipes: the repository's params.yaml with the overrides in recipes/NAME.yaml."""

from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import yaml

PACKAGE_DIRECTORY = Path(__file__).resolve().parent
# A wheel contains copies of dvc.yaml and params.yaml. An editable installation uses the repository's.
TEMPLATE_DIRECTORY = (
    PACKAGE_DIRECTORY / "template" if (PACKAGE_DIRECTORY / "template").is_dir() else PACKAGE_DIRECTORY.parent
)


def load_recipe_params(name: str) -> dict[str, Any]:
    """Return all parameters of the recipe `name`, which is `paper`, `fast` or `best`."""
    params = yaml.safe_load((TEMPLATE_DIRECTORY / "params.yaml").read_bytes())
    apply_recipe(params, PACKAGE_DIRECTORY / "recipes" / f"{name}.yaml")
    return params


def apply_recipe(params: MutableMapping[str, Any], recipe_file: Path) -> None:
    """Apply a recipe to `params` in place, after the recipe that its key `base` names."""
    overrides = yaml.safe_load(recipe_file.read_bytes())
    if base := overrides.pop("base", None):
        apply_recipe(params, recipe_file.with_stem(base))
    apply_overrides(params, overrides)


def apply_overrides(params: MutableMapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Merge non-empty mappings recursively, in place. Any other value, including {}, replaces the old one."""
    for key, value in overrides.items():
        if isinstance(value, Mapping) and value and isinstance(params.get(key), Mapping) and params[key]:
            apply_overrides(params[key], value)
        else:
            params[key] = value
