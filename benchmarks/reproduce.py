"""Downloads a dataset and rebuilds a paper's table: `python -m benchmarks.reproduce DIR DATASET TABLE`.

DIR stores the downloads and the projects, so later tables reuse them.
"""

import json
import random
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.tables import SPECIFICATION, Rows, Seeds, Table, get_entry
from benchmarks.tables import main as print_paper_table
from pipeline_lib.datasets.download import download_dataset
from pipeline_lib.projects.create import create_project
from pipeline_lib.projects.image_tracking import enable_stamp_stage
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.vocabulary.class_list import resolve_class_list
from stages.common import run_script

CAPTION_COUNT = 63_545  # the sample size of the published results
SUBSET_DIRECTORY = Path(__file__).parent / "subsets"


def write_human_captions(directory: Path) -> Path:
    """Write a fixed sample of the captions of COCO's training images, which are never evaluated."""
    source = (
        download_dataset("coco-annotations", directory / "coco") / "annotations" / "captions_train2014.json"
    )
    texts = [" ".join(entry["caption"].split()) for entry in json.loads(source.read_bytes())["annotations"]]
    file = directory / "captions.txt"
    file.write_text(
        "\n".join(random.Random(0).sample(texts, min(CAPTION_COUNT, len(texts)))), encoding="utf-8"
    )
    return file


def build_image_set_params(
    sets: dict[str, Any], directory: Path, images: Path | None, *, full: bool
) -> dict[str, Any]:
    """Return the parameters of the evaluation and training sets, and download them unless `images` is set."""
    params: dict[str, Any] = {}
    for role, dataset_spec in sets.items():
        source = {"path": str((images or download_dataset(dataset_spec["download"], directory)).resolve())}
        source["split"] = (
            dataset_spec["split"] if full else dataset_spec.get("subset_split", dataset_spec["split"])
        )
        if not full:
            source["ids"] = str((SUBSET_DIRECTORY / dataset_spec["subset"]).resolve())
        params[role] = {"images": source}
        enable_stamp_stage(params, role)
    return params


def main(
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    dataset: Annotated[str, typer.Argument(help=", ".join(SPECIFICATION["datasets"]))],
    table: Table,
    rows: Rows = None,
    seeds: Seeds = 1,
    full: Annotated[bool, typer.Option("--full", help="The whole benchmark, not the subset.")] = False,
    images: Annotated[Path | None, typer.Option(help="Your own copy of the dataset.")] = None,
    captions: Annotated[
        Path | None, typer.Option(help="Captions to use instead of COCO's. Read once per project.")
    ] = None,
) -> None:
    dataset_spec, table_spec = (
        get_entry(SPECIFICATION, "datasets", dataset),
        get_entry(SPECIFICATION, "tables", table),
    )
    get_entry(table_spec, "datasets", dataset)
    for name in rows or []:
        get_entry(table_spec, "rows", name)
    roles = ["eval", "train"] if table_spec.get("train") else ["eval"]
    recipe = table_spec.get("recipe", "paper")
    project = directory / "-".join([dataset, "full" if full else "subset", recipe, *roles])
    if not ProjectLayout(project).params_file.exists():
        directory.mkdir(parents=True, exist_ok=True)
        params = build_image_set_params(
            {role: dataset_spec[role] for role in roles}, directory / dataset, images, full=full
        )
        captions = captions or write_human_captions(directory)
        classes, texts = "data/classes.txt", f"data/captions{captions.suffix}"
        params |= {"classes": classes, "captions": {"path": texts}, "generate": {"per_class": 0}}
        if recipe == "paper":
            params["view"] = {"size": dataset_spec["size"]}
        input_files = {
            classes: resolve_class_list(Path(dataset)),
            texts: captions,
            "data/outside/.gitkeep": None,
        }
        create_project(project, recipe, input_files, params)
    print_paper_table(project, table, rows, seeds)


if __name__ == "__main__":
    run_script(main)
