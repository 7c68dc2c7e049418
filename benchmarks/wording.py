"""The effect of synonyms and other languages: `python -m benchmarks.wording COCO_DIR VOC_DIR`.

Each directory holds `classes.txt` and `labels.csv`. Every tagger here is built from class names alone.
"""

from pathlib import Path

import numpy as np
import yaml

from benchmarks.harness import Row, print_table
from benchmarks.tag_sets import CLASS_LISTS, TagSet
from pipeline_lib.evaluation.metrics import compute_mean_ap, compute_tag_quality
from pipeline_lib.tagger.tagger import Tagger
from stages.common import run_script

TRANSLATIONS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def measure_names(
    title: str,
    tag_set: TagSet,
    names: list[str],
    columns: list[int] | slice = slice(None),
    language: str | None = None,
) -> Row:
    """Measure the classes `columns` of a tagger that is built from `names`."""
    probabilities = Tagger.from_classes(names, language=language).score(tag_set.features)[:, columns]
    labels = tag_set.labels[:, columns]
    f1 = float(np.nanmean(compute_tag_quality(probabilities, labels).f1))
    return {"": title, "macro-F1": 100 * f1, "mAP": 100 * compute_mean_ap(probabilities, labels)}


def measure_synonyms(coco: TagSet) -> None:
    synonyms = {name: synonym for synonym, name in CLASS_LISTS["other words"]["classes"].items()}
    names = coco.tagger.classes
    columns = [names.index(name) for name in synonyms]
    rows = [
        measure_names("COCO's names", coco, names, columns),
        measure_names("synonyms", coco, [synonyms.get(name, name) for name in names], columns),
    ]
    print_table(f"{len(columns)} classes of COCO", rows)


def measure_languages(voc: TagSet) -> None:
    rows = [measure_names("en", voc, voc.tagger.classes)]
    for language, names in TRANSLATIONS.items():
        rows.append(measure_names(language, voc, names.split(", "), language=language))
    rows.append(measure_names("de, without the option", voc, TRANSLATIONS["de"].split(", ")))
    print_table("VOC", rows)


def main(coco: Path, voc: Path) -> None:
    measure_synonyms(TagSet.from_directory(coco))
    measure_languages(TagSet.from_directory(voc))


if __name__ == "__main__":
    run_script(main)
