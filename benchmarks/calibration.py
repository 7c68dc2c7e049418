"""Fits and cross-validates the calibration's constants: `python -m benchmarks.calibration DIR...`.

Each directory holds `classes.txt` and `labels.csv`. `DIR@BACKBONE` uses another backbone. tag_sets.yaml
expects the directory names coco, voc, scenes, aerial, pets and weather. The command prints each set's results
with constants that were fitted without that set, and then writes mlp.json and adaptation.json.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
from torch import Tensor
from typer import Option

from benchmarks.fitting import Examples, fit_gate, fit_network
from benchmarks.harness import Row, print_table
from benchmarks.tag_sets import MIN_COLLECTION_SIZE, TagSet
from pipeline_lib.calibration import adaptation, mlp
from pipeline_lib.calibration.collection import CollectionStatistics, ImageScores
from pipeline_lib.evaluation.metrics import compute_mean_ap
from pipeline_lib.store.tensors import Tensors, save_tensors
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from stages.common import run_script

FOLD_COUNT = 6
NAMES_RANKING_WEIGHT = 0.45
ADAPTATION_RANKING_WEIGHT = 0.1
ABSENT_CLASS_PENALTY = 0.012
MIN_FALSE_TAG_RATE = 0.005  # keeps a collection without false tags from dominating that penalty
PREVALENCE_WEIGHT = 15  # a frequent class counts for more, since users see its mistakes most
MAX_NEGATIVE_CELLS = 3000  # per class list
# Adaptation sees each set as several collections. These are their weights in the F1.
COLLECTION_WEIGHTS = {"whole": 1, "new images": 0.4, "one class in all": 0.2, "classes removed": 0}

# For each source, the constants fitted without its fold. Under None, those fitted on all sources.
type FoldConstants = dict[str | None, Tensors]


@dataclass
class Collection:
    """A collection to adapt to, with its features on the images `rows` that measure the result."""

    tag_set: TagSet
    kind: str  # a key of COLLECTION_WEIGHTS
    rows: Tensor
    is_absent: Tensor  # [C]
    logits: Tensor  # [rows, C], before adaptation
    image_features: Tensor
    class_features: Tensor
    network_logits: Tensor = field(init=False)
    adapted_logits: Tensor = field(init=False)

    @property
    def labels(self) -> Tensor:
        return self.tag_set.is_positive[self.rows]


def iter_collections(tag_set: TagSet, logits: Tensor) -> Iterator[Collection]:
    """Yield collections made from a set whose first calibrator gave `logits` [N, C]."""
    labels, rows = tag_set.is_positive, torch.arange(len(logits))
    selections = [("whole", rows, rows)]
    if tag_set.paths:  # not a derived class list
        shuffled = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        sample_size = max(adaptation.FULL_WEIGHT_IMAGE_COUNT, len(rows) // 3)
        selections.append(("new images", shuffled[:sample_size], shuffled[sample_size:]))
        for remaining in tag_set.select_collections_without_classes():
            selections.append(("classes removed", remaining, remaining))
        for index in labels.sum(0).topk(2).indices:
            positives = rows[labels[:, index]]
            if len(positives) >= MIN_COLLECTION_SIZE:
                selections.append(("one class in all", positives, positives))
    scores = ImageScores.compute(tag_set.tagger.scorers[0].tensors, logits, tag_set.features)
    for kind, fitted, measured in selections:
        statistics = CollectionStatistics.fit(
            scores.select(fitted), tag_set.tagger.calibration.class_statistics
        )
        yield Collection(
            tag_set=tag_set,
            kind=kind,
            rows=measured,
            is_absent=~labels[fitted].any(0),
            logits=logits[measured],
            image_features=statistics.compute_image_features(scores.select(measured)),
            class_features=statistics.compute_class_features(scores.select(fitted)),
        )


def compute_sampling_rates(tag_set: TagSet) -> Tensor:
    """Return [N, C]: a negative cell with a high score is kept more often."""
    scores = tag_set.calibration_features[..., 0]
    rates = torch.where(scores > 4.5, 1, torch.where(scores > 3, 0.3, 0.04))
    return (rates * min(1, MAX_NEGATIVE_CELLS / rates.sum())).clamp_min(min(0.5, 800 / scores.numel()))


def compute_class_weights(tag_set: TagSet) -> Tensor:
    weights = 1 + PREVALENCE_WEIGHT * tag_set.is_positive.float().mean(0)
    return tag_set.weight * weights / weights.sum()


def fit_mlp(sets: Sequence[TagSet]) -> Tensors:
    examples = (
        Examples(
            one.calibration_features, one.is_positive, compute_sampling_rates(one), compute_class_weights(one)
        )
        for one in sets
    )
    return fit_network(examples, NAMES_RANKING_WEIGHT)


def fit_adaptation_network(collections: Sequence[Collection]) -> Tensors:
    """Fit on the classes that occur in their collection. The gate handles the others."""
    examples = []
    for collection in collections:
        weight, tag_set = COLLECTION_WEIGHTS[collection.kind], collection.tag_set
        if weight and collection.labels.any():
            rates = compute_sampling_rates(tag_set)[collection.rows] * max(0.5, weight)
            weights = weight * compute_class_weights(tag_set) * collection.labels.any(0)
            examples.append(Examples(collection.image_features, collection.labels, rates, weights))
    return fit_network(examples, ADAPTATION_RANKING_WEIGHT)


def fit_adaptation_gate(collections: Sequence[Collection]) -> Tensors:
    examples, absent_weights = [], []
    for collection in collections:
        labels, set_weight = collection.labels, collection.tag_set.weight
        logits = torch.stack([collection.logits, collection.network_logits], 2)
        could_be_tag = logits.amax(2) > -1.5
        rates = could_be_tag * min(1, MAX_NEGATIVE_CELLS / (1 + int(could_be_tag.sum())))
        weights = set_weight * COLLECTION_WEIGHTS[collection.kind] * labels.any(0) / labels.shape[1]
        examples.append(Examples(logits, labels, rates, weights))
        absent_weights.append(_compute_absent_class_weights(collection))
    class_features = torch.cat([collection.class_features for collection in collections])
    return fit_gate(examples, class_features, torch.cat(absent_weights), ABSENT_CLASS_PENALTY)


def _compute_absent_class_weights(collection: Collection) -> Tensor:
    """Return [C]: the cost of one tag of an absent class, relative to such tags before adaptation."""
    is_absent = collection.is_absent
    if collection.kind not in ("whole", "classes removed") or is_absent.float().mean() < 0.1:
        return torch.zeros(len(is_absent))
    logits = collection.logits[:, is_absent]
    expected_tag_count = (logits >= 0).sum() + MIN_FALSE_TAG_RATE * logits.numel()
    return collection.tag_set.weight * is_absent / expected_tag_count


def fit_folds[T](
    items: Sequence[T], get_set: Callable[[T], TagSet], fit: Callable[[Sequence[T]], Tensors]
) -> FoldConstants:
    sources = sorted({get_set(item).source for item in items})
    training = [item for item in items if get_set(item).weight]
    constants: FoldConstants = {None: fit(training)}
    for start in range(min(FOLD_COUNT, len(sources))):
        fold = sources[start::FOLD_COUNT]
        constants |= dict.fromkeys(fold, fit([item for item in training if get_set(item).source not in fold]))
    return constants


def cross_validate(sets: Sequence[TagSet]) -> tuple[FoldConstants, FoldConstants, list[Collection]]:
    """Return the constants of both files, and the collections with their held-out logits.

    Each stage trains on the held-out outputs of the one before, as it will meet new domains in use.
    """
    networks = fit_folds(sets, lambda tag_set: tag_set, fit_mlp)
    collections: list[Collection] = []
    for tag_set in sets:
        logits = mlp.compute_logits(networks[tag_set.source], tag_set.calibration_features)
        collections += iter_collections(tag_set, logits)
    adaptation_networks = fit_folds(collections, lambda item: item.tag_set, fit_adaptation_network)
    for collection in collections:
        network = adaptation_networks[collection.tag_set.source]
        collection.network_logits = mlp.compute_logits(network, collection.image_features)
    gates = fit_folds(collections, lambda item: item.tag_set, fit_adaptation_gate)
    for collection in collections:
        gate = adaptation.compute_gate(gates[collection.tag_set.source], collection.class_features)
        collection.adapted_logits = collection.logits.lerp(collection.network_logits, gate)
    return networks, {source: adaptation_networks[source] | gates[source] for source in gates}, collections


def summarize_set(tag_set: TagSet, collections: Sequence[Collection]) -> Row:
    """Return a set's macro-F1, its mAP, and the percentage of images that an absent class tags."""
    whole, *others = (collection for collection in collections if collection.tag_set is tag_set)
    removed = [collection for collection in others if collection.kind == "classes removed"]
    scores = tag_set.tagger.scorers[0].compute_totals(tag_set.features)
    row: Row = {
        "set": tag_set.name,
        "F1 baseline": tag_set.compute_f1(tag_set.compute_zero_shot_probabilities()),
        "F1 names": tag_set.compute_f1(whole.logits.sigmoid().numpy()),
        "F1 adapted": tag_set.compute_f1(whole.adapted_logits.sigmoid().numpy()),
    }
    for title, values in {"score": scores, "names": whole.logits, "adapted": whole.adapted_logits}.items():
        row[f"mAP {title}"] = 100 * compute_mean_ap(values.numpy(), tag_set.labels)
    if removed:
        row["absent names"] = fmean(_compute_tag_rate(one.logits[:, one.is_absent]) for one in removed)
        row["absent adapted"] = fmean(
            _compute_tag_rate(one.adapted_logits[:, one.is_absent]) for one in removed
        )
    return row


def _compute_tag_rate(logits: Tensor) -> float:
    return 100 * float((logits >= 0).float().mean())


def read_sets(directories: Sequence[str], held_out: Sequence[Path]) -> list[TagSet]:
    """Return the sets of the arguments, the class lists derived from them, and the `held_out` sets."""
    sets = []
    for argument in directories:
        directory, _, backbone = argument.partition("@")
        tag_set = TagSet.from_directory(Path(directory), backbone or None)
        sets.append(tag_set)
        if not backbone:
            sets += tag_set.iter_derived_sets()
        if tag_set.name == "voc":
            sets.append(tag_set.create_attribute_set())
    return sets + [replace(TagSet.from_directory(directory), weight=0) for directory in held_out]


def write_constants(path: Path, constants: Tensors) -> None:
    """Write one tensor per line."""
    lines = (
        f'  "{name}": {json.dumps(value.double().round(decimals=5).tolist())}'
        for name, value in constants.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def fit_and_report(sets: Sequence[TagSet], fold_directory: Path | None) -> None:
    networks, adaptation_constants, collections = cross_validate(sets)
    reported = [tag_set for tag_set in sets if tag_set.paths or not tag_set.weight]
    print_table("cross-validation by sets", [summarize_set(tag_set, collections) for tag_set in reported])
    for path, constants in (
        (mlp.CONSTANTS_PATH, networks),
        (adaptation.CONSTANTS_PATH, adaptation_constants),
    ):
        for source, tensors in constants.items():
            if source is None:
                write_constants(path, tensors)
            elif fold_directory:
                write_constants(fold_directory / source / path.name, tensors)


def main(
    directories: list[str],
    held_out: Annotated[list[Path] | None, Option(help="A set to measure and never fit on.")] = None,
    folds: Annotated[Path | None, Option(help="Write the constants fitted without SET to FOLDS/SET.")] = None,
) -> None:
    sets = read_sets(directories, held_out or [])
    backbone = sets[0].encoder.backbone
    bundled_path = ReferenceEmbeddings.get_bundled_path(backbone)
    if not bundled_path.exists():
        save_tensors(bundled_path, {"vectors": ReferenceEmbeddings.encode(backbone).quantized})
    fit_and_report(sets, folds)


if __name__ == "__main__":
    run_script(main)
