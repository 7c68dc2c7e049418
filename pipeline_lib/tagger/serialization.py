"""Saves and loads a tagger directory: tagger.json, classes.json, the calibration, and each scorer."""

import json
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.calibration.adaptation import AdaptationCalibrator
from pipeline_lib.calibration.linear import LinearCalibrator
from pipeline_lib.calibration.mlp import MlpCalibrator
from pipeline_lib.errors import InputError
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.settings import Settings, validate_value
from pipeline_lib.store.records import check_version, read_json, write_json
from pipeline_lib.store.tensors import load_tensors, save_tensors
from pipeline_lib.store.transaction import check_replaceable, read_snapshot, replace_files
from pipeline_lib.tagger.identity import FORMAT_VERSION, MANIFEST_NAME, create_tagger_id, read_tagger_id
from pipeline_lib.tagger.migration import FORMAT_1_CALIBRATION_NAME, Format1Manifest, read_format_1_fields
from pipeline_lib.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from pipeline_lib.tagger.tagger import Tagger

CALIBRATION_NAME, ADAPTATION_NAME = "calibration.safetensors", "adaptation.safetensors"
CLASSES_NAME = "classes.json"
SCORER_FILES = ("scorer.json", "weights.safetensors")


class Manifest(Settings):
    """The content of tagger.json."""

    id: str | None = None  # None in format 2, and for the added classes
    methods: list[str]
    encoder: ImageEncoder
    classes: list[str]
    calibration: Literal["linear", "names"]
    probe: bool
    added: bool
    thresholds: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)  # by class name
    checksums: dict[str, int]  # CRC-32 of each file of weights
    classes_checksum: int | None = None  # CRC-32 of classes.json; None in format 2


def check_tagger_directory(directory: Path, methods: list[str]) -> None:
    """Raise an InputError if a tagger with `methods` cannot be saved in `directory`."""
    names = [MANIFEST_NAME, CLASSES_NAME, CALIBRATION_NAME]
    names += [f"{method}/{name}" for method in methods for name in SCORER_FILES]
    _check_is_directory(directory)
    read_snapshot(
        directory, MANIFEST_NAME, lambda path: check_replaceable(path, names, _list_owned_files(path))
    )


def save_tagger(directory: Path, tagger: Tagger) -> None:
    """Replace the tagger in `directory`, if any, in one transaction. No other file is replaced or deleted."""
    _check_is_directory(directory)
    with replace_files(directory, MANIFEST_NAME, _list_owned_files) as staging_directory:
        tagger_id = tagger.id
        if tagger_id is None:
            with suppress(InputError, OSError):
                tagger_id = read_tagger_id(directory)
        _write_tagger(staging_directory, tagger, tagger_id or create_tagger_id())


def _check_is_directory(directory: Path) -> None:
    for path in (directory, *directory.parents):
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file, but a tagger is saved as a directory")


def _list_owned_files(directory: Path) -> set[str]:
    """Return the relative paths of the files that `save_tagger` wrote in `directory`.

    Formats 1 and 2 left an earlier tagger's parts in place, so this includes parts that are not in use.
    """
    manifest = _read_document(directory / MANIFEST_NAME)
    if not {"format_version", "methods", "encoder", "classes"} <= manifest.keys():
        return set()
    check_version(manifest["format_version"], directory / MANIFEST_NAME, FORMAT_VERSION)
    names = {MANIFEST_NAME, CALIBRATION_NAME, ADAPTATION_NAME, FORMAT_1_CALIBRATION_NAME}
    if _has_unedited_classes(directory, manifest):
        names.add(CLASSES_NAME)
    for subdirectory in directory.iterdir():
        is_listed = subdirectory.name in manifest["methods"]
        if is_listed or _read_document(subdirectory / "scorer.json").get("method") == subdirectory.name:
            names.update(f"{subdirectory.name}/{name}" for name in SCORER_FILES)
    names.update(f"added/{name}" for name in _list_owned_files(directory / "added"))
    return {name for name in names if (directory / name).is_file()}


def _has_unedited_classes(directory: Path, manifest: dict[str, Any]) -> bool:
    """Return whether classes.json is as it was saved. It could be edited, or be the user's own list."""
    try:
        if "classes_checksum" in manifest:
            return _compute_classes_checksum(directory) == manifest["classes_checksum"]
        return Vocabulary.load(directory / CLASSES_NAME).names == manifest["classes"]
    except OSError, ValueError, LookupError, TypeError:
        return False


def _compute_classes_checksum(directory: Path) -> int:
    """Return the CRC-32 of classes.json, ignoring line endings, which git may convert."""
    return zlib.crc32((directory / CLASSES_NAME).read_text("utf-8").encode())


def _read_document(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if there is none."""
    try:
        content = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def _write_tagger(directory: Path, tagger: Tagger, tagger_id: str | None) -> None:
    methods = [scorer.method for scorer in tagger.scorers]
    weight_files = []
    scorers = [*tagger.scorers, tagger.probe] if tagger.probe else tagger.scorers
    for scorer in scorers:
        scorer.save(directory / scorer.method)
        weight_files.append(f"{scorer.method}/weights.safetensors")
    for name, part in ((CALIBRATION_NAME, tagger.calibration), (ADAPTATION_NAME, tagger.adaptation)):
        if part:
            save_tensors(directory / name, part.tensors)
            weight_files.append(name)
    if tagger.added:
        _write_tagger(directory / "added", tagger.added, None)
    tagger.vocabulary.save(directory / CLASSES_NAME)
    manifest = Manifest(
        id=tagger_id,
        methods=methods,
        encoder=tagger.encoder,
        classes=tagger.classes,
        calibration="linear" if isinstance(tagger.calibration, LinearCalibrator) else "names",
        probe=bool(tagger.probe),
        added=bool(tagger.added),
        thresholds=dict(tagger.thresholds),
        checksums={name: zlib.crc32((directory / name).read_bytes()) for name in weight_files},
        classes_checksum=_compute_classes_checksum(directory),
    )
    write_json(directory / MANIFEST_NAME, manifest.model_dump(), FORMAT_VERSION)


def load_tagger(directory: Path, tagger_type: type[Tagger], backbone: str | Path | None) -> Tagger:
    """Read the tagger in `directory`, even while another process saves it."""

    def read_with_id(snapshot: Path) -> Tagger:
        return replace(_read_tagger(snapshot, tagger_type, backbone), id=read_tagger_id(snapshot))

    return read_snapshot(directory, MANIFEST_NAME, read_with_id)


def _read_tagger(directory: Path, tagger_type: type[Tagger], backbone: str | Path | None) -> Tagger:
    path = directory / MANIFEST_NAME
    if not path.is_file():
        cause = "it has no tagger.json" if directory.exists() else "no such directory or class list"
        raise InputError(f"{directory} is not a tagger: {cause}. Build one with `wordsight build`")
    content = read_json(path, FORMAT_VERSION)
    if json.loads(path.read_bytes())["format_version"] == 1:
        fields = read_format_1_fields(directory, validate_value(Format1Manifest, content, str(path)))
    else:
        manifest = validate_value(Manifest, content, str(path))
        fields = _read_fields(directory, manifest)
        if manifest.added:
            fields["added"] = _read_tagger(directory / "added", tagger_type, backbone)
    if backbone:
        fields["encoder"] = replace(fields["encoder"], backbone=str(backbone))
    return tagger_type(**fields)


def _read_fields(directory: Path, manifest: Manifest) -> dict[str, Any]:
    """Verify the stored files, and return the arguments of `Tagger` except `added`."""
    for name, checksum in manifest.checksums.items():
        if zlib.crc32((directory / name).read_bytes()) != checksum:
            raise InputError(f"{directory / name} is corrupt (checksum mismatch): copy or rebuild the tagger")
    vocabulary = Vocabulary.load(directory / CLASSES_NAME)
    if vocabulary.names != manifest.classes:
        raise InputError(f"{directory} is corrupt: classes.json and tagger.json list different classes")
    unknown_names = sorted(manifest.thresholds.keys() - set(manifest.classes))
    if unknown_names:
        raise InputError(
            f"{directory / MANIFEST_NAME} has a threshold for unknown class {unknown_names[0]!r}"
        )
    calibrator_type = LinearCalibrator if manifest.calibration == "linear" else MlpCalibrator
    backbone_checksum = manifest.encoder.checksum
    fields: dict[str, Any] = {
        "vocabulary": vocabulary,
        "encoder": manifest.encoder,
        "scorers": [Scorer.load(directory / method, backbone_checksum) for method in manifest.methods],
        "calibration": calibrator_type(load_tensors(directory / CALIBRATION_NAME)),
        "thresholds": manifest.thresholds,
    }
    if manifest.probe:
        fields["probe"] = Scorer.load(directory / "probe", backbone_checksum)
    if ADAPTATION_NAME in manifest.checksums:
        fields["adaptation"] = AdaptationCalibrator(load_tensors(directory / ADAPTATION_NAME))
    return fields
