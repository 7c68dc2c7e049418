"""A user's project from `init` to `tag`, through DVC, on a tiny backbone."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml
from PIL import Image
from sklearn.metrics import average_precision_score

from pipeline_lib.recipes import TEMPLATE_DIRECTORY, apply_overrides
from pipeline_lib.tagger.tagger import Tagger
from wordsight import Review

CLASSES = ["cat", "<b>dog $(x)"]


def run_command(directory, *command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        command, cwd=directory, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def reproduce_and_list_stages(project):
    first, *others = re.findall(r"Running stage '(.*)'", run_command(project, "dvc", "repro"))
    assert first == "fingerprint"
    return others


def create_labelled_images(directory, count, seed):
    generator = np.random.default_rng(seed)
    directory.mkdir()
    for index in range(count):
        pixels = generator.integers(0, 256, (2, 2, 3), np.uint8)
        Image.fromarray(pixels).resize((50, 40)).save(directory / f"{index:02}.png")
    labels = {name: generator.permutation(count) % 2 for name in CLASSES}
    pl.DataFrame({"path": [f"{index:02}.png" for index in range(count)], **labels}).write_csv(
        directory / "labels.csv"
    )


def update_params(project, changes):
    params = yaml.safe_load((project / "params.yaml").read_bytes())
    apply_overrides(params, changes)
    (project / "params.yaml").write_text(yaml.safe_dump(params))


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, backbones):
    """A user's directory with image sets and a reproduced project, and a snapshot of it."""
    home = tmp_path_factory.mktemp("user")
    for seed, name in enumerate(["eval", "train", "pool"]):
        create_labelled_images(home / name, 12, seed)
    (home / "classes.txt").write_text("\n".join(CLASSES))
    (home / "captions.txt").write_text("A cat on a mat.\nAn empty street.\n")
    sets = ["--eval", "eval/labels.csv", "--train", "train/labels.csv", "--unlabelled", "pool"]
    run_command(
        home, "wordsight", "init", "project", "--classes", "classes.txt", "--captions", "captions.txt", *sets
    )
    update_params(
        home / "project",
        {"backbone": backbones["vit"], "methods": {"learn": ["ridge"], "adapt": ["tip_adapter"]}},
    )
    run_command(home / "project", "dvc", "repro")
    snapshot = shutil.copytree(home, tmp_path_factory.mktemp("snapshot") / "user", symlinks=True)
    return home, snapshot


@pytest.fixture
def project(baseline):
    """The project as first reproduced. It is restored in place, because params.yaml has absolute paths."""
    home, snapshot = baseline
    shutil.rmtree(home)
    shutil.copytree(snapshot, home, symlinks=True)
    return home / "project"


def test_command_api_and_evaluate_stage_agree(project):
    assert reproduce_and_list_stages(project) == []
    run_command(project, "wordsight", "tag", "models/tagger", "../eval", "--scores", "../scores.csv")
    score_table = pl.read_csv(project.parent / "scores.csv")
    assert score_table.columns == ["path", *CLASSES]
    api_probabilities = Tagger.load(project / "models/tagger").probabilities(
        sorted(project.parent.glob("eval/*.png"))
    )
    np.testing.assert_allclose(score_table[CLASSES].to_numpy(), api_probabilities, atol=1e-3)
    np.testing.assert_allclose(np.load(project / "data/eval/scores/tagger.npy"), api_probabilities, atol=1e-3)
    labels = pl.read_csv(project.parent / "eval/labels.csv")[CLASSES].to_numpy()
    reported = json.loads((project / "metrics/summary.json").read_bytes())["map"]
    assert set(reported) == {"ridge", "tip_adapter", "tagger"}
    assert reported["tagger"] == pytest.approx(
        100 * average_precision_score(labels, api_probabilities), abs=0.01
    )


def test_clone_runs_on_another_installation_and_reruns_only_changed_code(project, tmp_path, monkeypatch):
    run_command(project, "git", "add", ".")
    run_command(project, "git", "commit", "--message", "Baseline")
    run_command(tmp_path, "git", "clone", project, "clone")
    clone, installation = tmp_path / "clone", tmp_path / "installed"
    shutil.copytree(project / ".dvc/cache", clone / ".dvc/cache")  # as `dvc fetch` would
    run_command(clone, "dvc", "checkout")
    for package in ("pipeline_lib", "stages"):
        shutil.copytree(
            TEMPLATE_DIRECTORY / package, installation / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copytree(
        TEMPLATE_DIRECTORY,
        installation / "pipeline_lib/template",
        ignore=lambda _, names: set(names) - {"dvc.yaml", "params.yaml"},
    )
    monkeypatch.setenv("PYTHONPATH", str(installation))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    with (installation / "stages/read_classes.py").open("a") as file:
        file.write("VERSION = 2\n")
    before = set(installation.rglob("*"))
    assert reproduce_and_list_stages(clone) == [
        "read_classes",
        "evaluate@images",
    ]  # the report is not transferred
    assert set(installation.rglob("*")) == before


def test_evaluation_labels_change_neither_the_tagger_nor_its_thresholds(project):
    def read_tagger_files():
        return {file: file.read_bytes() for file in project.glob("models/tagger/**/*.*")}

    update_params(project, {"tagger": {"thresholds": {"recall": 0.9}}})
    assert reproduce_and_list_stages(project) == ["export", "score@images", "evaluate@images"]
    assert list(Tagger.load(project / "models/tagger").thresholds) == CLASSES
    before, table = read_tagger_files(), project.parent / "eval/labels.csv"
    pl.read_csv(table).with_columns(cat=1 - pl.col("cat")).write_csv(table)
    assert reproduce_and_list_stages(project) == ["list_eval@images", "evaluate@images"]
    run_command(project, "dvc", "repro", "--force", "--single-item", "learn@ridge", "export")
    assert before and read_tagger_files() == before


def test_edited_ids_file_updates_the_metrics(project):
    ids_file = project.parent / "ids.txt"
    update_params(project, {"eval": {"images": {"ids": str(ids_file)}}})
    for image_count in (10, 12):
        ids_file.write_text("".join(f"{index:02}.png\n" for index in range(image_count)))
        run_command(project, "dvc", "repro", "list_eval")
        metrics = json.loads((project / "metrics/eval_images.json").read_bytes())
        assert metrics["eval_images"]["images"] == image_count


def test_push_and_git_receive_no_thumbnails(project, tmp_path):
    run_command(project, "git", "add", ".")
    run_command(project, "git", "commit", "--message", "Baseline")
    run_command(project, "dvc", "exp", "run", "-S", "evaluate.resamples=100")
    assert b"data:image/webp" in (project / "metrics/report.html").read_bytes()
    run_command(project, "dvc", "remote", "add", "--local", "--default", "store", tmp_path)
    run_command(project, "dvc", "push", "--run-cache", "--all-commits")
    stored_files = [path for root in (tmp_path, project / ".dvc/cache") for path in root.rglob("*")]
    assert any(tmp_path.iterdir())
    assert not any(b"data:image/webp" in path.read_bytes() for path in stored_files if path.is_file())
    assert "report.html" not in run_command(project, "git", "log", "--all", "--format=", "--name-only")


def test_score_stage_supports_streamed_features_and_outside_scores(project):
    scores = project / "data/eval/scores"
    stored = {name: np.load(scores / f"{name}.npy") for name in ("ridge", "tagger")}
    images = [str(file) for file in sorted(project.parent.glob("eval/*.png"))]
    outside = np.linspace(0.1, 0.9, 12)
    pl.DataFrame({"path": images, **dict.fromkeys(CLASSES, outside)}).write_csv(
        project / "data/outside/mine.csv"
    )
    update_params(project, {"store_eval_features": False, "ensembles": {"both": ["ridge", "outside_mine"]}})
    run_command(project, "dvc", "repro", "score@images")
    assert not list(project.glob("data/eval/features/*.parquet"))
    np.testing.assert_allclose(np.load(scores / "tagger.npy"), stored["tagger"], atol=1e-3)
    weight = json.loads((project / "models/weights.json").read_bytes())["ridge"]
    added = np.load(scores / "both.npy") - stored["ridge"] * weight
    assert np.corrcoef(added[:, 0], np.log(outside / (1 - outside)))[0, 1] > 0.999


def test_pipeline_reproduces_a_reviewed_tagger(project):
    images, original = sorted(project.parent.glob("pool/*.png")), Tagger.load(project / "models/tagger")
    review = Review(original, project.parent / "pool", labels=project / "data/answers.csv")
    for image, probability in zip(images[:6], original.probabilities(images)[:, 0], strict=False):
        review.answer(image, "cat", bool(probability < 0.5))
    run_command(project, "dvc", "repro", "export")
    rebuilt = Tagger.load(project / "models/tagger").probabilities(images)
    np.testing.assert_allclose(rebuilt, review.tagger.probabilities(images), atol=1e-3)
    assert abs(rebuilt - original.probabilities(images))[6:, 0].max() > 0.01


def test_precision_change_reruns_stages_and_keeps_the_tagger_id(project, monkeypatch):
    monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")
    output = run_command(project, "dvc", "repro", "export")
    assert {"encode_train@images", "export"} <= set(re.findall(r"Running stage '(.*)'", output))
    recorded = json.loads((project / "metrics/precision.json").read_bytes())["precision"]
    assert recorded == {"images": "fp32", "text": "fp32"}
    record = json.loads((project / ".wordsight.json").read_bytes())
    assert Tagger.load(project / "models/tagger").id == record["id"]


def test_misspelled_parameter_gives_a_one_line_error(project, tmp_path):
    (tmp_path / "params.yaml").write_bytes((project / "params.yaml").read_bytes())
    update_params(tmp_path, {"ridge": {"penality": 3}})
    command = [sys.executable, "-m", "stages.learn", "ridge", "out"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and re.fullmatch(
        r"error: params.yaml: ridge\.penality: .*\n", result.stderr
    )


def test_negated_class_is_built_and_evaluated_from_labels_of_its_positive_class(project):
    (project / "data/classes.txt").write_text("\n".join(["no cats", *CLASSES]))
    run_command(project, "dvc", "repro")
    probabilities = np.load(project / "data/eval/scores/tagger.npy")
    np.testing.assert_allclose(probabilities[:, 0] + probabilities[:, 1], 1, atol=1e-6)
    assert list(json.loads((project / "metrics/captions.json").read_bytes())["per_class"]) == CLASSES
    labels = pl.read_parquet(project / "data/eval/labels.parquet")
    assert (labels["no cats"] + labels["cat"] == 1).all()
