"""The differences between project format versions, which `upgrade_project` applies.

Version 1 has no record: its default files are in version_1/, and the parameter `code` names its installation.
Version 2 has a record without an id, and accepts the parameter `view.overlap`.
"""

from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import yaml

from pipeline_lib.errors import InputError
from pipeline_lib.projects import template, yaml_text
from pipeline_lib.projects.image_roles import Role
from pipeline_lib.projects.image_tracking import enable_stamp_stage
from pipeline_lib.projects.merge import find_differences, get_nested_value
from pipeline_lib.projects.record import read_record
from pipeline_lib.projects.yaml_text import Comment, KeyPath
from pipeline_lib.recipes import apply_recipe
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.tagger.identity import create_tagger_id, read_tagger_id

VERSION_1_TEMPLATE_DIRECTORY = Path(__file__).with_name("version_1")
VERSION_1_RECIPES = ("fast", "best", "paper")
RENAMED_PARAMS: dict[KeyPath, str] = {
    ("tagger", "probe", "global_freedom"): "global_std",
    ("tagger", "probe", "local_freedom"): "local_std",
}
# Removed parameters that were in no template, with the value that gives the current behaviour.
REMOVED_OPTIONAL_PARAMS: dict[KeyPath, Any] = {("view", "overlap"): 1}


def read_or_infer_record(project: ProjectLayout, params_text: str) -> dict[str, Any]:
    """Return the project's record. For version 1, infer it from the recipe nearest to `params_text`."""
    if record := read_record(project.root):
        return record
    defaults_text = (VERSION_1_TEMPLATE_DIRECTORY / "params.yaml").read_text("utf-8")
    params = yaml_text.parse_yaml(params_text)
    # After an interrupted upgrade, the header already names the recipe.
    named_recipes = [name for name in VERSION_1_RECIPES if template.PARAMS_HEADER.format(name) in params_text]
    candidates = {}
    for name in named_recipes or VERSION_1_RECIPES:
        candidates[name] = yaml.safe_load(defaults_text) | {"code": params.get("code"), "toy": {}, "eval": {}}
        apply_recipe(candidates[name], VERSION_1_TEMPLATE_DIRECTORY / f"{name}.yaml")
    recipe = min(candidates, key=lambda name: len(list(find_differences(candidates[name], params))))
    return {
        "recipe": recipe,
        "dvc.yaml": (VERSION_1_TEMPLATE_DIRECTORY / "pipeline.yaml").read_text("utf-8"),
        "params.yaml": yaml_text.rewrite_yaml(defaults_text, candidates[recipe]),
    }


def choose_project_id(project: ProjectLayout) -> str:
    """Adopt the id of the project's tagger, if it is built, so that it still owns its sidecar keywords."""
    try:
        return read_tagger_id(project.tagger_directory)
    except InputError, OSError:
        return create_tagger_id()


def rename_params(params: Any) -> Any:
    """Apply `RENAMED_PARAMS` in place, and return `params`."""
    for key_path, new_key in RENAMED_PARAMS.items():
        section = get_nested_value(params, key_path[:-1])
        if isinstance(section, MutableMapping) and key_path[-1] in section:
            section[new_key] = section.pop(key_path[-1])
    return params


def rename_comment_key(comment: Comment) -> Comment:
    """Attach a comment on a renamed parameter to the new name."""
    if comment.key_path not in RENAMED_PARAMS:
        return comment
    return comment._replace(key_path=(*comment.key_path[:-1], RENAMED_PARAMS[comment.key_path]))


def pop_removed_params(params: Any) -> dict[KeyPath, Any]:
    """Delete `REMOVED_OPTIONAL_PARAMS` from `params`, and return the values that had an effect."""
    removed_values = {}
    for key_path, neutral_value in REMOVED_OPTIONAL_PARAMS.items():
        section = get_nested_value(params, key_path[:-1])
        if isinstance(section, MutableMapping):
            value = section.pop(key_path[-1], neutral_value)
            if value != neutral_value:
                removed_values[key_path] = value
    return removed_values


def migrate_image_sets(params: dict[str, Any], old_defaults: Any) -> None:
    """Enable `stamp_images` for the sets of which version 1 tracked only the label table."""
    if "code" not in old_defaults:
        return
    for role in Role:
        images = (params.get(role) or {}).get("images")
        if images and images.get("folder") == images.get("path") and Path(images["path"]).is_file():
            enable_stamp_stage(params, role.value)


def check_no_removed_variables(pipeline_text: str) -> None:
    """Raise an InputError if the merged dvc.yaml still uses version 1's `${code}`."""
    if "${code}" in pipeline_text:
        raise InputError(
            "your own lines in dvc.yaml use ${code}, which no longer exists. Depend on data/code instead, "
            "and run `wordsight upgrade` again. Nothing was changed"
        )
