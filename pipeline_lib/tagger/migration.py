"""Reads taggers that were stored in formats 1 and 2. Their files are never modified.

Neither format stores an id. Format 1 also has no classes.json and no checksums, and it stores the probe as
the last method of its ensemble, with a weight of 1.
"""

import hashlib
from pathlib import Path
from typing import Any

from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.calibration.linear import LinearCalibrator
from pipeline_lib.methods import probe
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.settings import Settings
from pipeline_lib.store.records import read_json
from pipeline_lib.store.tensors import load_tensors
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary, create_phrase

FORMAT_1_CALIBRATION_NAME = "fusion.safetensors"


class Format1Manifest(Settings):
    """The content of tagger.json in format 1."""

    methods: list[str]
    encoder: ImageEncoder
    classes: list[str]
    ancestors: list[list[int]]


def read_format_1_fields(directory: Path, manifest: Format1Manifest) -> dict[str, Any]:
    """Return the arguments of `Tagger` for the format 1 tagger in `directory`."""
    definitions = [
        ClassDefinition(
            name, create_phrase(name), parent=manifest.classes[ancestors[0]] if ancestors else None
        )
        for name, ancestors in zip(manifest.classes, manifest.ancestors, strict=True)
    ]
    checksum = manifest.encoder.checksum
    scorers = [Scorer.load(directory / method, checksum) for method in manifest.methods if method != "probe"]
    tensors = load_tensors(directory / FORMAT_1_CALIBRATION_NAME)
    return {
        "vocabulary": Vocabulary(definitions),
        "encoder": manifest.encoder,
        "scorers": scorers,
        "calibration": LinearCalibrator(tensors | {"weights": tensors["weights"][: len(scorers)]}),
        "probe": _read_format_1_probe(directory / "probe", checksum) if "probe" in manifest.methods else None,
    }


def derive_tagger_id(directory: Path, methods: list[str]) -> str:
    """Hash the weights that adaptation, fine-tuning and added classes leave unchanged."""
    digest = hashlib.sha256()
    for method in methods:
        if method != "probe":
            digest.update((directory / method / "weights.safetensors").read_bytes())
    return digest.hexdigest()[:32]


def list_origin_candidates(directory: Path) -> list[Path]:
    """Return the paths from which a review may have fine-tuned the format 2 tagger in `directory`.

    The only record is the name of the review's table: `NAME-answers.csv` beside `NAME` or `NAME.txt`.
    """
    if not (directory / "review.json").is_file():
        return []
    table_path = (directory / read_json(directory / "review.json")["table"]).resolve()
    name = table_path.name.removesuffix("-answers.csv")
    siblings = sorted(path for path in table_path.parent.glob("*") if name in (path.name, path.stem))
    return [path for path in [*siblings, Path(name)] if path != table_path]


def _read_format_1_probe(directory: Path, checksum: str) -> Scorer:
    stored_params = read_json(directory / "scorer.json")["params"]
    params = probe.Params(**{key.replace("freedom", "std"): value for key, value in stored_params.items()})
    tensors = load_tensors(directory / "weights.safetensors")
    tensors["queries"] = tensors.pop("finder")
    return Scorer("probe", params, tensors, checksum)
