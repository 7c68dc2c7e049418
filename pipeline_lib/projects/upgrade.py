"""Upgrades a project's dvc.yaml and params.yaml, and preserves the user's values, stages and comments.

The project's record has the defaults that it started from, which are the base of a three-way merge.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from ruamel.yaml import YAMLError

from pipeline_lib.errors import InputError
from pipeline_lib.projects import migration, template, yaml_text
from pipeline_lib.projects.create import EMPTY_ANSWERS_TABLE, GITIGNORE
from pipeline_lib.projects.merge import ThreeWayMerger, find_differences, get_nested_value
from pipeline_lib.projects.record import RECORD_VERSION
from pipeline_lib.projects.yaml_text import Comment, KeyPath
from pipeline_lib.settings import validate_value
from pipeline_lib.store.atomic import write_atomically
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.store.records import write_json

# Mappings whose keys the user chooses.
USER_KEYED_PARAMS: set[KeyPath] = {("ensembles",), ("tagger", "shares")}
# A new default for one of these would invalidate the cached LLM responses.
LLM_REQUEST_PARAMS: list[KeyPath] = [("seed",), ("llm",), ("generate",), ("plausibility",)]
# These refer to each other, so none gets a new default if the user has changed one.
METHOD_NAME_PARAMS: list[KeyPath] = [
    ("methods",),
    ("ensembles",),
    ("tagger", "methods"),
    ("tagger", "shares"),
]


class FileVersions(NamedTuple):
    """The three texts of a file that are merged."""

    old: str
    user: str
    new: str


def upgrade_project(directory: Path) -> list[str]:
    """Upgrade a project to this version of wordsight. It is safe to repeat after an interruption.

    Args:
        directory: A project that `wordsight init` created.

    Returns:
        Messages for the user about what changed. The list is empty if the project was up to date.

    Raises:
        InputError: If `directory` is not such a project, or cannot be upgraded. No file is changed then.
    """
    project = ProjectLayout(directory)
    pipeline_text, params_text = _read_project_files(project)
    old_record = migration.read_or_infer_record(project, params_text)
    project_id = old_record.get("id") or migration.choose_project_id(project)
    new_record = {"id": project_id, **template.render_defaults(old_record["recipe"])}
    if old_record == new_record:
        return []

    pipeline = FileVersions(old_record["dvc.yaml"], pipeline_text, new_record["dvc.yaml"])
    params = FileVersions(old_record["params.yaml"], params_text, new_record["params.yaml"])
    _check_new_outputs(directory, pipeline)
    messages = [f"Upgraded the project to this version's `{new_record['recipe']}` recipe."]
    contents = {
        project.params_file: _merge_params(params, _find_words_in_stage_edits(pipeline), messages).encode(),
        project.pipeline_file: _merge_pipeline(pipeline, messages).encode(),
        **_get_missing_content(project),
    }
    # All files are written before any is replaced, and the record is replaced last.
    with ExitStack() as stack:
        write_json(stack.enter_context(write_atomically(project.record_file)), new_record, RECORD_VERSION)
        for path, content in contents.items():
            stack.enter_context(write_atomically(path)).write_bytes(content)
    return messages


def _read_project_files(project: ProjectLayout) -> tuple[str, str]:
    """Return the text of dvc.yaml and of params.yaml."""
    is_source_repository = (project.root / "stages" / "fingerprint.py").exists()
    if project.params_file.is_file() and not is_source_repository:
        pipeline_text, params_text = (
            _read_yaml_text(project.pipeline_file),
            _read_yaml_text(project.params_file),
        )
        if "stages.fingerprint" in pipeline_text:
            return pipeline_text, params_text
    raise InputError(f"{project.root.resolve()} is not a project made by `wordsight init`")


def _read_yaml_text(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
        document = yaml_text.parse_yaml(text)
    except (YAMLError, yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{file} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from None
    if not isinstance(document, Mapping):
        raise InputError(f"{file} does not contain a YAML mapping")
    return text


def _check_new_outputs(directory: Path, pipeline: FileVersions) -> None:
    """Raise an InputError if a new output path exists, because DVC would delete it."""
    old_outputs = set(template.iterate_stage_outputs(pipeline.old))
    new_outputs = set(template.iterate_stage_outputs(pipeline.new)) - old_outputs
    conflicts = sorted(name for name in new_outputs if os.path.lexists(directory / name))
    if conflicts:
        raise InputError(f"this version's stages would overwrite {', '.join(conflicts)}: move it first")


def _get_missing_content(project: ProjectLayout) -> dict[Path, bytes]:
    """Return the new content of .gitignore if it lacks patterns, and of the answers table if it is absent."""
    contents = {}
    gitignore_file = project.root / ".gitignore"
    patterns = gitignore_file.read_bytes().splitlines() if gitignore_file.exists() else []
    missing_patterns = [line for line in GITIGNORE.encode().splitlines() if line not in patterns]
    if missing_patterns:
        contents[gitignore_file] = b"\n".join([*patterns, *missing_patterns, b""])
    if not project.answers_table.exists():
        contents[project.answers_table] = EMPTY_ANSWERS_TABLE
    return contents


def _find_words_in_stage_edits(pipeline: FileVersions) -> set[str]:
    """Return the words in the parts of dvc.yaml that are in neither the old template nor the new one."""
    old, user, new = map(yaml_text.parse_yaml, pipeline)
    edits = [
        (path, value) for path, value in find_differences(old, user) if value != get_nested_value(new, path)
    ]
    return set(re.findall(r"\w+", _format_value(edits)))


def _merge_params(texts: FileVersions, words_in_stage_edits: set[str], messages: list[str]) -> str:
    old, user, new = (migration.rename_params(yaml_text.parse_yaml(text)) for text in texts)
    validate_value(dict[str, list[str]], user.get("methods"), "params.yaml: methods")
    pinned_paths = list(LLM_REQUEST_PARAMS)
    if any(get_nested_value(old, path) != get_nested_value(user, path) for path in METHOD_NAME_PARAMS):
        pinned_paths += METHOD_NAME_PARAMS
    for path in pinned_paths:
        _pin_old_default(get_nested_value(old, path[:-1]), get_nested_value(new, path[:-1]), path[-1])
    merger = ThreeWayMerger(atomic_paths=USER_KEYED_PARAMS, removed_values=migration.pop_removed_params(user))
    merged = merger.merge(old, user, new)
    migration.migrate_image_sets(merged, old)
    comments = _find_user_comments(texts) + _report_removed_values(merger, "params.yaml", messages)

    # A section that no built-in stage reads stays if the user edited it, or if their stages may read it.
    edited_paths = [path for path, _ in find_differences(old, user)] + [
        comment.key_path for comment in comments
    ]
    retained_keys = {path[0] for path in edited_paths if path} | words_in_stage_edits
    retained_sections = {key: value for key, value in merged.items() if key in retained_keys}
    params = template.add_missing_params(template.remove_unused_params(merged) | retained_sections, new)
    for path, value in find_differences(user, params):
        previous_value = get_nested_value(user, path)
        if previous_value is not None:
            change = f"was {_format_value(previous_value)}, and is now {_format_value(value)}"
            messages.append(f"params.yaml: {_format_key_path(path)} {change}")
    return yaml_text.rewrite_yaml(texts.new, params, comments)


def _merge_pipeline(texts: FileVersions, messages: list[str]) -> str:
    old, user, new = map(yaml_text.parse_yaml, texts)
    merger = ThreeWayMerger(merge_lists_as_sets=True)
    pipeline = merger.merge(old, user, new)
    migration.check_no_removed_variables(_format_value(pipeline))
    for path, value in merger.conflicts.items():
        messages.append(
            f"dvc.yaml: kept your {_format_key_path(path)}. "
            f"Check it against this version's: {_format_value(value)}"
        )
    comments = _find_user_comments(texts) + _report_removed_values(merger, "dvc.yaml", messages)
    return yaml_text.rewrite_yaml(texts.new, pipeline, comments)


def _pin_old_default(old: Any, new: Any, key: str) -> None:
    """Copy the default of `key` from `old` to `new`, recursively for the keys that both have."""
    if key not in old or key not in new:
        return
    if isinstance(old[key], Mapping) and key not in {path[-1] for path in USER_KEYED_PARAMS}:
        for nested_key in old[key]:
            _pin_old_default(old[key], new[key], nested_key)
    else:
        new[key] = old[key]


def _find_user_comments(texts: FileVersions) -> list[Comment]:
    template_comments = yaml_text.extract_comments(texts.old) + yaml_text.extract_comments(texts.new)
    template_texts = {comment.text for comment in template_comments}
    return [
        migration.rename_comment_key(comment)
        for comment in yaml_text.extract_comments(texts.user)
        if comment.text and comment.text not in template_texts
    ]


def _report_removed_values(merger: ThreeWayMerger, file_name: str, messages: list[str]) -> list[Comment]:
    """Add a message for each user value whose key was removed, and return comments that record the values."""
    comments = []
    for path, value in merger.removed_values.items():
        line = f"{_format_key_path(path)}: {_format_value(value)}"
        messages.append(f"{file_name}: your `{line}` is no longer used, and is now a comment")
        comments.append(Comment(path, f"# No longer used: {line}"))
    return comments


def _format_key_path(key_path: KeyPath) -> str:
    return ".".join(map(str, key_path))


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
