"""Labelled sets for measuring tags: directories with labels, and further class lists for their images."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from safetensors import safe_open

from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.backbones.weights import WEIGHTS_FILE_NAME, locate_backbone
from pipeline_lib.calibration import adaptation, mlp
from pipeline_lib.calibration.mlp import MlpCalibrator
from pipeline_lib.datasets.read import read_image_set
from pipeline_lib.evaluation.metrics import compute_tag_quality
from pipeline_lib.library.index import Index
from pipeline_lib.photos.decoding import load_image
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.tagger.builder import build_tagger
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.training.corpus import embed_texts, get_text_encoder
from pipeline_lib.vocabulary.labels import POSITIVE
from pipeline_lib.vocabulary.vocabulary import Vocabulary

CLASS_LISTS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
WEIGHTS = {"coco": 2, "voc": 1, "scenes": 0.6, "pets": 1.2}  # COCO and pets have most of the hard classes
DEFAULT_WEIGHT = 0.8
OTHER_BACKBONE_WEIGHT = 0.4
ATTRIBUTE_WEIGHT = 1.2
MAX_REMOVED_PREVALENCE = 0.3  # removing a more frequent class would leave too few images
MIN_COLLECTION_SIZE = 60
TRANSFORMS = {
    "black and white": lambda image: image.convert("L"),
    "blurry": lambda image: image.filter(ImageFilter.GaussianBlur(5)),
    "sepia": lambda image: ImageOps.colorize(image.convert("L"), "#2a1505", "#fff0d0", "#a0744a"),
    "underexposed": lambda image: ImageEnhance.Brightness(image).enhance(0.18),
    "pixelated": lambda image: image.resize((32, 24)).resize(image.size, Image.Resampling.NEAREST),
}


def use_calibration_constants(directory: Path) -> None:
    """Make new taggers use the constants in `directory`, as `benchmarks.calibration --folds` writes them."""
    mlp.CONSTANTS_PATH = directory / mlp.CONSTANTS_PATH.name
    adaptation.CONSTANTS_PATH = directory / adaptation.CONSTANTS_PATH.name


@dataclass(frozen=True)
class TagSet:
    """A tagger with N encoded and labelled images."""

    name: str
    source: str  # the name of the set that the images come from
    tagger: Tagger
    features: Features
    labels: np.ndarray  # [N, C]
    paths: list[Path]
    weight: float = 1  # when fitting the calibration

    @staticmethod
    def from_directory(directory: Path, backbone: str | None = None) -> TagSet:
        """Read `classes.txt` and `labels.csv`, and build a tagger from the names. Skip unreadable images.

        Directories such as `coco` and `coco-val`, whose names agree up to a hyphen, have the same source.
        """
        tagger = Tagger.from_classes(directory / "classes.txt", backbone=backbone)
        image_set = read_image_set(directory / "labels.csv", None, tagger.vocabulary)
        index = Index(tagger.encoder, image_set.paths)
        row_by_path = {str(path): row for row, path in enumerate(image_set.paths)}
        name = directory.resolve().name
        source = name.partition("-")[0]
        return TagSet(
            name=f"{name}@{backbone}" if backbone else name,
            source=source,
            tagger=tagger,
            features=index[:],
            labels=image_set.labels[[row_by_path[path] for path in index.paths]],
            paths=list(map(Path, index.paths)),
            weight=WEIGHTS.get(source, DEFAULT_WEIGHT) * (OTHER_BACKBONE_WEIGHT if backbone else 1),
        )

    @property
    def encoder(self) -> ImageEncoder:
        return self.tagger.encoder

    @cached_property
    def calibration_features(self) -> torch.Tensor:
        """[N, C, F]"""
        calibrator, (scorer,) = self.tagger.calibration, self.tagger.scorers
        assert isinstance(calibrator, MlpCalibrator)
        return torch.cat([calibrator.compute_inputs(scorer, batch) for batch in self.features.batches()])

    @cached_property
    def is_positive(self) -> torch.Tensor:
        """[N, C]"""
        return torch.from_numpy(self.labels == POSITIVE)

    def compute_f1(self, probabilities: np.ndarray) -> float:
        """Return the macro-F1 in percent."""
        return 100 * compute_tag_quality(probabilities, self.labels).overall["macro_f1"]

    def compute_zero_shot_probabilities(self) -> np.ndarray:
        """Return the baseline [N, C]: a softmax over one prompt per class, at the backbone's temperature."""
        backbone = self.encoder.backbone
        with safe_open(locate_backbone(backbone) / WEIGHTS_FILE_NAME, "pt") as weights:
            logit_scale = weights.get_tensor("logit_scale").exp()
        prompts = [f"a photo of a {definition.phrase}." for definition in self.tagger.vocabulary]
        prompt_embeddings = embed_texts(get_text_encoder(backbone), prompts, get_cache_directory())
        return (logit_scale * self.features.pooled @ prompt_embeddings.T).softmax(1).numpy()

    def select_collections_without_classes(self) -> Iterator[torch.Tensor]:
        """Yield the rows of up to three collections, each without a third of the classes."""
        is_rare = self.is_positive.float().mean(0) < MAX_REMOVED_PREVALENCE
        for remainder in range(3):
            is_removed = (torch.arange(len(is_rare)) % 3 == remainder) & is_rare
            rows = (~self.is_positive[:, is_removed].any(1)).nonzero()[:, 0]
            if is_removed.any() and len(rows) >= MIN_COLLECTION_SIZE:
                yield rows

    def iter_derived_sets(self) -> Iterator[TagSet]:
        """Yield a set for each class list in tag_sets.yaml that uses this set's images."""
        for name, spec in CLASS_LISTS.items():
            if spec["of"] != self.source:
                continue
            classes = spec["classes"]
            if not isinstance(classes, dict):
                classes = {label: label for label in classes}
            columns = [self._match_labels(text.split(", ") if text else []) for text in classes.values()]
            labels = np.stack(columns, 1)
            selections = {"all": True, "any": labels.any(1), "one": labels.sum(1) == 1}
            is_selected = selections[spec.get("photos", "all")] & ~self._match_labels(spec.get("without", []))
            rows = np.flatnonzero(is_selected).tolist()
            features = self.features if len(rows) == len(labels) else self.features[rows]
            yield self._derive_set(name, list(classes), features, labels[rows], spec["weight"])

    def create_attribute_set(self, image_count: int = 240) -> TagSet:
        """Return a set with exact attribute labels, by applying one of `TRANSFORMS` to half of the images."""
        images = [load_image(path) for path in self.paths[:image_count]]
        colour_images = [image for image in images if np.asarray(image).std(2).mean() > 4]
        transforms = list(TRANSFORMS.values())
        transform_indices = np.arange(len(colour_images)) % (2 * len(transforms))
        transformed = (
            transforms[index](image) if index < len(transforms) else image
            for index, image in zip(transform_indices, colour_images, strict=True)
        )
        features = Features.concat(self.encoder.encode_images(transformed))
        labels = transform_indices[:, None] == np.arange(len(transforms))
        return self._derive_set("attributes", list(TRANSFORMS), features, labels, ATTRIBUTE_WEIGHT)

    def _derive_set(
        self, name: str, classes: list[str], features: Features, labels: np.ndarray, weight: float
    ) -> TagSet:
        tagger = build_tagger(Vocabulary.from_names(classes), self.encoder)
        return TagSet(name, self.source, tagger, features, labels.astype(np.int8), [], weight)

    def _match_labels(self, expressions: list[str]) -> np.ndarray:
        """Return a mask [N] of the images that match any expression. "cat & bed" requires both labels."""
        matches = np.zeros(len(self.labels), bool)
        for expression in expressions:
            columns = [self.tagger.classes.index(name) for name in expression.split(" & ")]
            matches |= (self.labels[:, columns] == POSITIVE).all(1)
        return matches
