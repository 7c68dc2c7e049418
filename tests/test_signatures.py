"""The signatures of stage inputs that DVC cannot track."""

import shutil
from pathlib import Path

import pytest
import yaml
from PIL import Image

from pipeline_lib.projects.signatures import compute_signatures
from pipeline_lib.recipes import TEMPLATE_DIRECTORY, apply_overrides


def update_params(changes):
    params = yaml.safe_load(Path("params.yaml").read_bytes())
    apply_overrides(params, changes)
    Path("params.yaml").write_text(yaml.safe_dump(params))


def write_image(path, color="black"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), color).save(path)


def find_changed_signatures(before):
    return {name for name, signature in compute_signatures().items() if signature != before[name]}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORDSIGHT_DEVICE", "cpu")
    for name in ("dvc.yaml", "params.yaml"):
        shutil.copy(TEMPLATE_DIRECTORY / name, name)
    Path("classes.txt").write_text("dog\ncat\n")
    update_params({"classes": "classes.txt"})
    for name in ("images/a.png", "images/b.png", "other/c.png"):
        write_image(name)
    Path("labels.csv").write_text("path,dog,cat\nimages/a.png,1,0\nimages/b.png,0,1\nother/c.png,0,0\n")


@pytest.mark.parametrize("role", ["eval", "train", "unlabelled"])
def test_ids_file_changes_only_its_image_set(role):
    Path("ids.txt").write_text("a.png\n")
    update_params({role: {"images": {"path": "labels.csv", "folder": "images", "ids": "ids.txt"}}})
    before = compute_signatures()
    Path("ids.txt").write_text("b.png\n")
    assert find_changed_signatures(before) == {f"{role}_images"}


def test_generated_image_set_depends_only_on_its_ids_file():
    Path("ids.txt").write_text("a.png\n")
    update_params({"eval": {"images": {"ids": "ids.txt"}}})
    before = compute_signatures()
    write_image("data/toy/dog/a.png")
    assert find_changed_signatures(before) == set()
    Path("ids.txt").write_text("b.png\n")
    assert find_changed_signatures(before) == {"eval_images"}


def test_image_outside_the_tracked_directory_changes_the_signature():
    update_params({"eval": {"images": {"path": "labels.csv", "folder": "images"}}})
    before = compute_signatures()
    Path("images/a.png").touch()
    assert find_changed_signatures(before) == set()
    write_image("other/c.png", "red")
    assert find_changed_signatures(before) == {"eval_images"}


def test_restored_answered_image_changes_the_signature():
    Path("data").mkdir()
    Path("data/answers.csv").write_text(f"path,dog,cat\n{Path('images/a.png').absolute()},1,0\n")
    Path("images").rename("unmounted")
    before = compute_signatures()
    Path("unmounted").rename("images")
    assert find_changed_signatures(before) == {"answered_images"}


def test_missing_image_set_does_not_stop_other_stages():
    update_params({"train": {"images": {"path": "unmounted", "folder": "unmounted"}}})
    assert compute_signatures()["train_images"] == "unreadable"


@pytest.mark.parametrize(
    ("precision", "expected"), [("int8", {"image_encoder"}), ("bf16", {"image_encoder", "text_encoder"})]
)
def test_precision_changes_the_encoder_signatures(precision, expected, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")
    before = compute_signatures()
    monkeypatch.setenv("WORDSIGHT_PRECISION", precision)
    assert find_changed_signatures(before) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"backbone": "model"}, {"image_encoder", "text_encoder"}),
        ({"llm": {"model": "model"}}, {"llm"}),
        ({"plausibility": {"llm": {"model": "model"}}}, {"judge"}),
    ],
)
def test_local_model_files_change_the_signature(changes, expected):
    Path("model").mkdir()
    Path("model/model.safetensors").write_bytes(b"first")
    update_params(changes)
    before = compute_signatures()
    Path("model/model.safetensors").write_bytes(b"other")
    assert find_changed_signatures(before) == expected
