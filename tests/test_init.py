"""`wordsight init`, with real git and DVC. Running a project's pipeline is tested elsewhere."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image
from typer.testing import CliRunner

from pipeline_lib.cli.init import Recipe
from pipeline_lib.cli.main import app
from pipeline_lib.errors import InputError
from pipeline_lib.projects.template import complete_params_file
from pipeline_lib.recipes import TEMPLATE_DIRECTORY, load_recipe_params
from pipeline_lib.vocabulary.class_list import read_class_list


@pytest.fixture(autouse=True)
def user_directory(tmp_path, monkeypatch):
    """A working directory with a class list and labelled images, for a user with no git configuration."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("DVC_NO_ANALYTICS", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("my $(classes).TXT").write_text("dog\ncat\n")
    for number, directory in enumerate(["val $(x)", "shots"]):
        Path(directory).mkdir()
        for shade, name in enumerate("ab"):
            Image.new("RGB", (8, 8), (number, shade, 0)).save(f"{directory}/{name}.png")
        Path(f"{directory}.csv").write_text(f"path,dog,cat\n{directory}/a.png,1,0\n{directory}/b.png,0,1\n")


def run_init(directory, *options):
    arguments = ["init", directory, "--classes", "my $(classes).TXT", *options]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    return yaml.safe_load(Path(directory, "params.yaml").read_bytes())


def run_command(directory, *command):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_files():
    return {path: path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}


def test_project_inside_another_repository_is_committed_and_runs(tmp_path):
    run_command(".", "git", "init")
    Path("captions.txt").write_text("A dog chases a cat.\n")
    params = run_init(
        "project", "--eval", "val $(x).csv", "--train", "shots.csv", "--captions", "captions.txt"
    )

    assert params["toy"] == params["unlabelled"] == {} and params["generate"]["per_class"] == 0
    assert params["eval"]["images"]["folder"] == str(tmp_path / "val $(x)")
    assert Path("project", params["captions"]["path"]).read_text() == "A dog chases a cat.\n"
    assert "analytics = false" in Path("project/.dvc/config").read_text().lower()
    assert run_command("project", "git", "status", "--porcelain") == ""
    assert run_command("project", "git", "log", "--format=%an") == "wordsight\n"
    assert run_command(".", "git", "ls-files") == ""

    run_command("project", sys.executable, "-m", "dvc", "repro", "list_train")
    assert Path("project/data/features/train_labels.parquet").exists()
    for name in [*run_command("project", "git", "ls-files").split(), "dvc.lock"]:
        assert str(TEMPLATE_DIRECTORY) not in Path("project", name).read_text(encoding="utf-8")


@pytest.mark.parametrize("recipe", list(Recipe))
def test_project_has_only_the_params_of_its_recipe(recipe):
    params = run_init("project", "--recipe", recipe, "--one-of", "--exactly-one", "--language", "de")
    defaults = load_recipe_params(recipe)
    methods = {file.stem for file in TEMPLATE_DIRECTORY.glob("pipeline_lib/methods/*.py")}
    listed = {name for names in defaults["methods"].values() for name in names}
    assert params.keys() & methods == listed
    assert all(params[key] == defaults[key] for key in [*listed, "backbone", "tagger", "generate"])
    assert ("lambda" in params) == ("llm" in params["plausibility"]) == (recipe == "paper")
    assert params["eval"] == params["train"] == {}
    assert params["one_of"] is params["exactly_one"] is True and params["language"] == "de"
    assert "# 0 loads no LLM" in Path("project/params.yaml").read_text(encoding="utf-8")


def test_newly_listed_method_and_enabled_judge_get_their_defaults():
    run_init("project")
    project, defaults = Path("project"), load_recipe_params("fast")
    file = project / "params.yaml"
    text = file.read_text("utf-8").replace("enabled: false", "enabled: true")
    text = text.replace("train_pvp: []", "train_pvp: [pvp]").replace("colearn: []", "colearn: [tai_pp]")
    file.write_text(text + "\n# short\npvp: {schedule: {steps: 2}}  # mine\n", "utf-8")
    complete_params_file(project)
    text = file.read_text("utf-8")
    params = yaml.safe_load(text)
    assert params["tai_pp"] == defaults["tai_pp"] and params["lambda"] == 0.5
    assert params["pvp"] == defaults["pvp"] | {"schedule": defaults["pvp"]["schedule"] | {"steps": 2}}
    assert params["plausibility"] == defaults["plausibility"] | {"enabled": True}
    assert "\n# short\npvp:" in text and "# mine" in text and "coop" not in params
    complete_params_file(project)
    assert file.read_text("utf-8") == text


def test_init_prints_the_classes_and_accepts_evaluation_images_as_unlabelled():
    arguments = ["init", "project", "--classes", "my $(classes).TXT", "--eval", "shots.csv"]
    arguments += ["--unlabelled", "shots"]
    assert "Read 2 classes: 'dog', 'cat'" in CliRunner().invoke(app, arguments, catch_exceptions=False).output


def test_edited_image_is_detected_in_a_directory_too_large_to_track():
    for number in range(1100):
        Path(f"shots/other-{number}").touch()
    assert run_init("project", "--eval", "shots.csv")["unwatched"] == ["eval"]
    manifest = Path("project/data/inputs/eval_images.parquet")
    run_command("project", "dvc", "repro", "list_eval")
    before = manifest.read_bytes()
    Image.new("RGB", (8, 8), "red").save("shots/a.png")
    run_command("project", "dvc", "repro", "list_eval")
    assert manifest.read_bytes() != before


def test_built_in_class_list_is_copied_into_the_project():
    assert CliRunner().invoke(app, ["init", "project", "--classes", "voc"]).exit_code == 0
    class_list_path = yaml.safe_load(Path("project/params.yaml").read_bytes())["classes"]
    assert len(read_class_list(Path("project", class_list_path))) == 20


def test_existing_files_in_the_directory_are_unchanged():
    before = read_files()
    run_init(".", "--eval", "shots.csv")
    assert before.items() <= read_files().items()
    assert "shots" not in run_command(".", "git", "ls-files")


@pytest.mark.parametrize(
    "existing_file", ["params.yaml", "data/classes.txt", "models/tagger/notes.txt", "data"]
)
def test_conflicting_file_aborts_without_changes(existing_file):
    Path("project", existing_file).parent.mkdir(parents=True)
    Path("project", existing_file).write_text("mine")
    before = read_files()
    with pytest.raises(InputError, match="already has"):
        run_init("project")
    assert read_files() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--eval", "nowhere"], "nowhere does not exist"),
        (["--eval-split", "val"], "--eval-split needs --eval"),
        (["--eval", "shots.csv", "--train", "shots.csv"], "also evaluation images"),
        (["--language", "xx"], "no language 'xx'"),
        (["--unlabelled", "."], "cannot lie inside"),
    ],
)
def test_invalid_input_is_reported_before_anything_is_written(options, message):
    with pytest.raises(InputError, match=message):
        run_init("project", *options)
    assert not Path("project").exists()
