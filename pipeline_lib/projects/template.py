"""Derives a project's dvc.yaml and params.yaml from the repository's, for one recipe."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from pipeline_lib import recipes
from pipeline_lib.projects import yaml_text
from pipeline_lib.projects.record import read_record
from pipeline_lib.store.atomic import write_atomically
from pipeline_lib.store.project_layout import ProjectLayout

log = logging.getLogger(__name__)

PARAMS_HEADER = "# The `{}` recipe. If you list another method, `dvc repro` adds its section here.\n"


def render_defaults(recipe: str) -> dict[str, str]:
    """Return a project's record without its id: the recipe's name and the complete text of both files."""
    pipeline_text = _read_template("dvc.yaml")
    _, _, params_body = _read_template("params.yaml").partition("\n")
    params: dict[str, Any] = recipes.load_recipe_params(recipe) | {"toy": {}, "eval": {}}
    return {
        "recipe": recipe,
        "dvc.yaml": yaml_text.rewrite_yaml(pipeline_text, yaml_text.parse_yaml(pipeline_text)),
        "params.yaml": yaml_text.rewrite_yaml(PARAMS_HEADER.format(recipe) + params_body, params),
    }


def iterate_stage_outputs(pipeline_text: str) -> Iterator[str]:
    """Yield the output paths of a dvc.yaml. For a path with a `${variable}`, yield its directory."""
    for stage in yaml.safe_load(pipeline_text)["stages"].values():
        stage = stage.get("do", stage)
        for entry in (*stage.get("outs", ()), *stage.get("metrics", ()), *stage.get("plots", ())):
            path = next(iter(entry)) if isinstance(entry, Mapping) else entry
            if "${" in path:
                path = path[: path.rfind("/", 0, path.find("${"))]
            yield path


def remove_unused_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return `params` without the sections that no stage reads, and the settings of a disabled judge."""
    used_keys = _find_used_keys(params)
    result = {key: value for key, value in params.items() if key in used_keys}
    if not params.get("plausibility", {}).get("enabled"):
        result["plausibility"] = {"enabled": False}
    return result


def add_missing_params(params: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `params` with the values from `defaults` that the stages read and that `params` lacks."""
    used_keys = _find_used_keys(params)
    result = dict(params) | {key: defaults[key] for key in defaults if key in used_keys and key not in params}
    sections_to_fill = [name for names in params["methods"].values() for name in names or []]
    if result["plausibility"] != {"enabled": False}:
        sections_to_fill.append("plausibility")
    for key in sections_to_fill:
        if key in defaults:
            result[key] = _fill_defaults(result[key], defaults[key])
    return result


def complete_params_file(project_directory: Path) -> None:
    """Write the defaults of newly listed methods to params.yaml: DVC requires every parameter to be there."""
    record = read_record(project_directory)
    if not record:
        return
    params_file = ProjectLayout(project_directory).params_file
    text, defaults_text = params_file.read_text("utf-8-sig"), record["params.yaml"]
    plain_params = yaml.safe_load(text)  # much faster than the parser that preserves the formatting
    if add_missing_params(plain_params, yaml.safe_load(defaults_text)) == plain_params:
        return

    before = yaml_text.parse_yaml(text)
    after = add_missing_params(before, yaml_text.parse_yaml(defaults_text))
    changed_keys = [key for key in after if key not in before or after[key] != before[key]]
    existing_paths = yaml_text.find_key_rows(text)
    new_comments = [
        comment
        for comment in yaml_text.extract_comments(defaults_text)
        if comment.key_path and comment.key_path[0] in changed_keys and comment.key_path not in existing_paths
    ]
    with write_atomically(params_file) as temporary_path:
        temporary_path.write_text(yaml_text.rewrite_yaml(text, after, new_comments), encoding="utf-8")
    log.info("Added the defaults of %s to params.yaml", ", ".join(changed_keys))


def _find_used_keys(params: Mapping[str, Any]) -> set[str]:
    """Return the top-level keys that the stages read, given the methods that `params` lists."""
    keys = set()
    for stage in yaml.safe_load(_read_template("dvc.yaml"))["stages"].values():
        section, _, list_name = stage.get("foreach", "").strip("${}").partition(".")
        items = [""]
        if list_name:  # as in `foreach: ${methods.learn}`
            items = params[section].get(list_name) or []
        for item in items:
            keys |= {key.replace("${item}", str(item)) for key in stage.get("do", stage).get("params", [])}
    return keys


def _fill_defaults(value: Any, default: Any) -> Any:
    if not (isinstance(default, Mapping) and isinstance(value, Mapping | None)):
        return value
    result = dict(value or {})
    for key, item in default.items():
        result[key] = _fill_defaults(result[key], item) if key in result else item
    return result


def _read_template(file_name: str) -> str:
    return (recipes.TEMPLATE_DIRECTORY / file_name).read_text("utf-8-sig")
