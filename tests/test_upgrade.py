"""`wordsight upgrade` on projects of format version 1 and later."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from released import VERSION_1_DIRECTORY, VERSION_2_DIRECTORY

from pipeline_lib.errors import InputError
from pipeline_lib.projects import template, yaml_text
from pipeline_lib.projects.create import create_project
from pipeline_lib.projects.migration import VERSION_1_TEMPLATE_DIRECTORY
from pipeline_lib.projects.record import read_project_id
from pipeline_lib.projects.upgrade import LLM_REQUEST_PARAMS, upgrade_project
from pipeline_lib.recipes import TEMPLATE_DIRECTORY, apply_overrides
from pipeline_lib.tagger.identity import read_tagger_id


def create_version_1_project(directory, recipe):
    (directory / "data").mkdir(parents=True)
    shutil.copy(VERSION_1_DIRECTORY / f"projects/{recipe}.yaml", directory / "params.yaml")
    shutil.copy(VERSION_1_TEMPLATE_DIRECTORY / "pipeline.yaml", directory / "dvc.yaml")
    (directory / "data/classes.txt").write_text("kettle\ngoat\nwet road\n")
    return directory


def replace_in_file(file, *pairs):
    text = file.read_text("utf-8")
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new, 1)
    file.write_text(text, "utf-8")


def update_params(project, changes):
    params = read_yaml(project / "params.yaml")
    apply_overrides(params, changes)
    (project / "params.yaml").write_text(yaml.safe_dump(params))


def read_yaml(file):
    return yaml.safe_load(file.read_bytes())


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def run_stage(project, name):
    command = [sys.executable, "-m", f"stages.{name}"]
    environment = os.environ | {"WORDSIGHT_CACHE": str(project / ".cache")}
    return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("recipe", ["fast", "best", "paper"])
def test_unmodified_project_upgrades_to_the_current_defaults(recipe, tmp_path):
    project, defaults = create_version_1_project(tmp_path, recipe), template.render_defaults(recipe)
    before = read_yaml(project / "params.yaml")
    assert upgrade_project(project)
    after, expected = (
        read_yaml(project / "params.yaml"),
        template.remove_unused_params(yaml.safe_load(defaults["params.yaml"])),
    )
    for (key,) in LLM_REQUEST_PARAMS:
        retained, _ = after.pop(key), expected.pop(key)
        assert retained == before[key] or all(
            retained[name] == before[key][name] for name in retained.keys() & before[key]
        )
    assert after == expected and "code" not in after
    assert (project / "dvc.yaml").read_text("utf-8") == defaults["dvc.yaml"]
    assert (project / "data/answers.csv").read_text() == "path\n"
    upgraded_files = read_files(project)
    assert upgrade_project(project) == [] and read_files(project) == upgraded_files


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_user_values_comments_and_stages_are_preserved(newline, tmp_path):
    project = create_version_1_project(tmp_path, "fast")
    table = project / "labels.csv"
    table.touch()
    replace_in_file(
        project / "params.yaml",
        ("seed: 0", "# Birds of Łódź\nseed: 7  # lucky"),
        ('/opt/wordsight"', '/opt/wordsight"  # on the server'),
        ("eval: {}", f"eval: {{images: {{path: '{table}', split: null, folder: '{table}'}}}}"),
        ("  base_url: null", "  # our proxy\n  base_url: 'http://localhost:1/v1#x'\n  concurrency: 3"),
        ("global_freedom: 3", "global_freedom: 9"),
        ("shares: {}", "shares: {ridge: 2}"),
        ("learn: [plain_clip, ridge]", "learn:\n    - ridge  # the best\n    - calip"),
        ("alpha: 1.0", "alpha: 2.5"),
        ("\ncoop:", "\n# try this next\ncoop:"),
        ("\ndualcoop:", "\nmine: {depth: 1e-3, answer: 'no'}\ndualcoop:"),
    )
    (project / "params.yaml").write_text(
        (project / "params.yaml").read_text("utf-8") + "# the end", "utf-8", newline=newline
    )
    replace_in_file(
        project / "dvc.yaml",
        (
            "stages:\n",
            "stages:\n  # ships it\n  publish:\n    cmd: |  # twice\n      echo '# a'\n\n      echo b\n",
        ),
        ("    params: [classes]", "    params: [classes, mine, lambda]\n    frozen: true"),
        ("    do: *from_text", "    do: {<<: *from_text, desc: slow}"),
    )
    upgrade_project(project)

    params, text = read_yaml(project / "params.yaml"), (project / "params.yaml").read_text("utf-8")
    assert params["seed"] == 7 and params["mine"] == {"depth": "1e-3", "answer": "no"}
    assert params["llm"]["base_url"].endswith("#x") and params["llm"]["concurrency"] == 3
    assert params["methods"]["learn"] == ["ridge", "calip"] and params["calip"]["text_scale"] == 2
    assert params["tagger"]["shares"] == {"ridge": 2} and params["tagger"]["methods"] == ["ridge"]
    assert params["tagger"]["probe"]["global_std"] == 9 and "_freedom" not in text
    assert params["tip_adapter"]["alpha"] == 2.5 and params["lambda"] == 0.5 and "dualcoop" not in params
    assert params["unwatched"] == ["eval"] and params["eval"]["images"]["folder"] == "data/stamps/eval"
    for comment in ["# Birds of Łódź\nseed: 7  # lucky", "  # our proxy\n  base_url:", "- ridge  # the best"]:
        assert comment in text
    assert all(comment in text for comment in ["# try this next\ncoop:", "# on the server", "# the end"])
    stages, text = read_yaml(project / "dvc.yaml")["stages"], (project / "dvc.yaml").read_text("utf-8")
    assert stages["publish"] == {"cmd": "echo '# a'\n\necho b\n"}
    assert "# ships it\n  publish:" in text and text.count("# twice") == 1
    assert stages["read_classes"]["frozen"] and {"mine", "one_of"} < set(stages["read_classes"]["params"])
    assert stages["train_pvp"]["do"] == stages["learn"]["do"] | {"desc": "slow"}


def test_new_defaults_replace_only_unmodified_values(tmp_path, monkeypatch):
    project, new_template = tmp_path / "project", tmp_path / "later"
    create_project(project, "paper", {"data/classes.txt": None}, {})
    update_params(project, {"lambda": 0.3, "evaluate": {"seed": 4}})
    new_template.mkdir()
    shutil.copy(TEMPLATE_DIRECTORY / "dvc.yaml", new_template)
    params = read_yaml(TEMPLATE_DIRECTORY / "params.yaml") | {
        "lambda": 0.9,
        "evaluate": {"resamples": 7, "level": 0.9},
    }
    params["generate"]["temperature"] = 0.123
    (new_template / "params.yaml").write_text("# Later.\n" + yaml.safe_dump(params))
    monkeypatch.setattr("pipeline_lib.recipes.TEMPLATE_DIRECTORY", new_template)
    notes = "\n".join(upgrade_project(project))
    params = read_yaml(project / "params.yaml")
    assert params["lambda"] == 0.3 and params["evaluate"] == {"resamples": 7, "level": 0.9}
    assert params["generate"]["temperature"] != 0.123
    assert "# No longer used: evaluate.seed: 4\n" in (project / "params.yaml").read_text("utf-8")
    assert "`evaluate.seed: 4` is no longer used" in notes and "evaluate.resamples was" in notes


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("params.yaml", ("seed: 0", "seed: [0"), "not valid YAML"),
        ("params.yaml", ("seed: 0", "seed: 0\nseed: 1"), "duplicate key"),
        ("params.yaml", ("\nmethods:", "\nmethods: ridge\nwas:"), "methods"),
        ("dvc.yaml", ("stages:\n", "stages:\n  mine: {cmd: 'ls ${code}'}\n"), "no longer exists"),
        ("dvc.yaml", ("stages.fingerprint", "mine"), "not a project"),
    ],
)
def test_failed_upgrade_changes_no_file(name, change, message, tmp_path):
    replace_in_file(create_version_1_project(tmp_path, "fast") / name, change)
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=message):
        upgrade_project(tmp_path)
    assert read_files(tmp_path) == before


def test_upgrade_rejects_an_existing_path_that_a_new_stage_would_delete(tmp_path):
    (create_version_1_project(tmp_path, "fast") / "data/stamps").mkdir()
    with pytest.raises(InputError, match="data/stamps"):
        upgrade_project(tmp_path)


@pytest.mark.parametrize("failing_file", ["params.yaml", ".wordsight.json"])
def test_interrupted_upgrade_can_be_repeated(failing_file, tmp_path, monkeypatch):
    uninterrupted, interrupted = (
        create_version_1_project(tmp_path / name, "best") for name in ("whole", "broken")
    )
    for project in (uninterrupted, interrupted):
        replace_in_file(
            project / "params.yaml", ("local_freedom: 4", "local_freedom: 1"), ("seed: 0", "seed: 0  # mine")
        )
    upgrade_project(uninterrupted)
    replace = Path.replace

    def replace_or_fail(source, destination):
        if destination.name == failing_file:
            raise RuntimeError("interrupted")
        return replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_fail)
        with pytest.raises(RuntimeError, match="interrupted"):
            upgrade_project(interrupted)
    upgrade_project(interrupted)
    for name in ("params.yaml", "dvc.yaml", ".wordsight.json"):
        assert read_yaml(interrupted / name) | {"id": None} == read_yaml(uninterrupted / name) | {"id": None}
    assert "# mine" in (interrupted / "params.yaml").read_text("utf-8")


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_version_1_project_requires_an_upgrade_and_reuses_cached_responses(recipe, tmp_path):
    project = create_version_1_project(tmp_path, recipe)
    params = read_yaml(project / "params.yaml")
    # The URL of the cached responses. With max_requests 0, a cache miss fails before any request is sent.
    llm = {"backend": "openai", "model": "m", "base_url": "http://127.0.0.1:34129/v1", "max_requests": 0}
    update_params(project, {"llm": llm, "generate": {"per_class": 3}})
    if params["plausibility"]["enabled"]:
        update_params(project, {"plausibility": {"llm": llm}})
    (project / ".cache").mkdir()
    shutil.copy(VERSION_1_DIRECTORY / "replies.sqlite", project / ".cache")
    for name in ("fingerprint", "read_classes"):
        result = run_stage(project, name)
        assert (
            result.returncode == 1
            and result.stderr.count("\n") == 1
            and "`wordsight upgrade`" in result.stderr
        )

    upgrade_project(project)
    for name in ("read_classes", "generate", "plausibility"):
        result = run_stage(project, name)
        assert result.returncode == 0, result.stderr
    judged = pl.read_parquet(project / "data/captions/judged.parquet")
    assert judged["text"].str.starts_with("A photo of").to_list() == [True] * 9
    assert judged["plausibility"].to_list() == [1 if recipe == "paper" else None] * 9


def test_version_2_project_requires_an_upgrade_and_gets_the_current_pipeline(tmp_path):
    shutil.unpack_archive(VERSION_2_DIRECTORY / "project.zip", tmp_path)
    replace_in_file(tmp_path / "dvc.yaml", ("metrics/report.html]", "metrics/report.html, notes.txt]"))
    result = run_stage(tmp_path, "fingerprint")
    assert result.returncode == 1 and "`wordsight upgrade`" in result.stderr

    upgrade_project(tmp_path)
    expected = read_yaml(TEMPLATE_DIRECTORY / "dvc.yaml")
    expected["stages"]["evaluate"]["do"]["outs"].append("notes.txt")
    assert read_yaml(tmp_path / "dvc.yaml") == expected
    project_id = read_project_id(tmp_path)
    assert upgrade_project(tmp_path) == []
    assert run_stage(tmp_path, "fingerprint").returncode == 0
    assert (tmp_path / "data/signatures/project_id").read_text() == f"{project_id}\n"


@pytest.mark.parametrize(("overlap", "is_reported"), [(1, False), (1.2, True)])
def test_upgrade_removes_view_overlap(overlap, is_reported, tmp_path):
    shutil.unpack_archive(VERSION_2_DIRECTORY / "project.zip", tmp_path)
    update_params(tmp_path, {"view": {"tiles": 2, "overlap": overlap}})
    messages = "\n".join(upgrade_project(tmp_path))
    assert read_yaml(tmp_path / "params.yaml")["view"] == {"size": None, "tiles": 2}
    assert ("view.overlap" in messages) == is_reported


def test_upgrade_adopts_the_id_of_the_built_tagger(tmp_path):
    projects = [tmp_path / name for name in ("built", "first", "second")]
    for project in projects:
        shutil.unpack_archive(VERSION_2_DIRECTORY / "project.zip", project)
    tagger_directory = shutil.copytree(VERSION_2_DIRECTORY / "pets", projects[0] / "models/tagger")
    for project in projects:
        upgrade_project(project)
    assert read_project_id(projects[0]) == read_tagger_id(tagger_directory)
    assert len(set(map(read_project_id, projects))) == 3


WORDS = st.text("ab#:'\" -é", max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)
DOCUMENTS = st.dictionaries(st.sampled_from("abcd"), VALUES, min_size=1)


@given(DOCUMENTS, DOCUMENTS, st.booleans())
@example({"a": None}, {"a": [":a", "a?b"]}, False)
def test_rewrite_yaml_sets_the_values_and_preserves_all_comments(old, new, use_flow_style):
    lines = yaml.safe_dump(old, default_flow_style=None if use_flow_style else False, width=999).splitlines()
    text = "".join(f"# above {row}.\n{line}  # beside {row}.\n" for row, line in enumerate(lines))
    rewritten = yaml_text.rewrite_yaml(yaml.safe_dump(old), new, yaml_text.extract_comments(text))
    assert yaml.safe_load(rewritten) == new
    assert all(
        f"# {position} {row}." in rewritten for row in range(len(lines)) for position in ("above", "beside")
    )
