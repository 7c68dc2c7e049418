"""benchmarks/tables.yaml is consistent with the parameters and the subsets that it names."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from dvc.utils.hydra import apply_overrides
from PIL import Image

from benchmarks import reproduce, tables
from pipeline_lib.datasets.read import ImageSource, read_image_set
from pipeline_lib.errors import InputError
from pipeline_lib.methods.registry import get_method
from pipeline_lib.recipes import load_recipe_params

TABLES = tables.SPECIFICATION["tables"]


@pytest.mark.parametrize("table", TABLES)
def test_every_row_gives_valid_parameters_and_every_column_a_score(tmp_path, table):
    spec, file = TABLES[table], tmp_path / "params.yaml"
    for row in spec["rows"].values():
        file.write_text(yaml.safe_dump(load_recipe_params(spec.get("recipe", "paper"))))
        apply_overrides(file, tables.format_overrides(spec["set"] | row))
        params = yaml.safe_load(file.read_text())
        params["tai_pp"]["lambda"] = params["lambda"]
        methods = [name for names in params["methods"].values() for name in names]
        for name in methods:
            get_method(name).Params(**params[name])
        assert {member for members in params["ensembles"].values() for member in members} <= set(methods)
        required_scores = {*spec["columns"], *spec["columns"].values()} - {None, "first row"}
        assert required_scores <= {*methods, *params["ensembles"], "tagger"}
        assert spec.get("train") or not params["methods"]["adapt"]


def test_cell_averages_the_seeds():
    labels = np.tile([[1], [0]], (20, 1)).astype(np.int8)
    perfect, tied = labels.astype(np.float32), np.zeros((40, 1), np.float32)
    assert tables.format_cell([perfect, tied], None, labels) == "75.0"
    assert tables.format_cell([perfect, tied], [tied, tied], labels).startswith("75.0 (+25.0; +0.0 to +")


def test_reproduce_creates_a_project_for_the_listed_images(tmp_path, monkeypatch):
    listed = [
        int(line) for line in (reproduce.SUBSET_DIRECTORY / "coco-val2014.txt").read_text().splitlines()[1:]
    ]
    images = [{"id": image_id, "file_name": f"COCO_val2014_{image_id:012}.jpg"} for image_id in [*listed, 1]]
    coco = tmp_path / "coco"
    (coco / "annotations").mkdir(parents=True)
    (coco / "val2014").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "blank.jpg")
    for image in images:
        shutil.copy(tmp_path / "blank.jpg", coco / "val2014" / image["file_name"])
    instances = {"images": images, "categories": [{"id": 1, "name": "person"}]}
    instances["annotations"] = [{"image_id": listed[0], "category_id": 1}]
    (coco / "annotations/instances_val2014.json").write_text(json.dumps(instances))
    captions = {"annotations": [{"caption": "A dog\non a bed.\n"}]}
    (coco / "annotations/captions_train2014.json").write_text(json.dumps(captions))
    downloads, projects = [], []

    def record_download(name, directory):
        downloads.append(name)
        return directory

    monkeypatch.setattr(reproduce, "download_dataset", record_download)
    monkeypatch.setattr(reproduce, "print_paper_table", lambda project, *rest: projects.append(project))

    reproduce.main(tmp_path, "coco", "zero_shot")
    reproduce.main(tmp_path, "coco", "concept_ablations")
    assert downloads == ["coco-val2014", "coco-annotations"] and projects[0] == projects[1]
    params = yaml.safe_load((projects[0] / "params.yaml").read_text())
    source = ImageSource(**params["eval"]["images"])
    assert len(read_image_set(source.path, source.split, None, ids=source.ids).paths) == 1220
    assert Path(projects[0], params["captions"]["path"]).read_text() == "A dog on a bed."
    with pytest.raises(InputError, match="'voc' is not among the datasets: choose from coco"):
        reproduce.main(tmp_path, "voc", "few_shot")


def test_manual_command_selects_the_papers_schedule(tmp_path):
    manual = (Path(__file__).parents[1] / "docs/paper-methods.md").read_text(encoding="utf-8")
    file = tmp_path / "params.yaml"
    file.write_text(yaml.safe_dump(load_recipe_params("paper")))
    apply_overrides(file, re.findall(r"-S '?([^\s']+)", manual.split("```sh")[-1]))
    params = yaml.safe_load(file.read_text())
    first = get_method("pvp").Params(**params["pvp"])
    second = get_method("tai_pp").Params(**params["tai_pp"], **{"lambda": 0.5})
    assert (first.targets, first.relu_sharpness, first.size, first.schedule.epochs) == (None, None, 224, 40)
    assert (second.schedule.optimizer, second.schedule.epochs) == ("sgd", 20)
