"""The tagger model, which is also the Python API."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.annotations.paths import ReviewPaths, find_source_table
from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import SCORING_BATCH_SIZE, ImageEncoder
from pipeline_lib.calibration.adaptation import AdaptationCalibrator
from pipeline_lib.calibration.calibrator import (
    AddedClassCalibrator,
    CalibrationContext,
    Calibrator,
    ProbeCalibrator,
    apply_calibrators,
)
from pipeline_lib.calibration.constraints import ClassConstraints, NegationCalibrator
from pipeline_lib.calibration.linear import LinearCalibrator
from pipeline_lib.calibration.mlp import MlpCalibrator
from pipeline_lib.calibration.thresholds import TagRule, Threshold
from pipeline_lib.errors import InputError
from pipeline_lib.methods import probe
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.photos.decoding import ImageSource, is_single_image
from pipeline_lib.photos.discovery import find_images
from pipeline_lib.store.code_hashes import compute_code_hash
from pipeline_lib.store.file_identity import get_stat_signature
from pipeline_lib.store.tensors import serialize_tensors
from pipeline_lib.tagger import serialization
from pipeline_lib.tagger.example_record import select_classes
from pipeline_lib.tagger.heat_maps import compute_heat_maps
from pipeline_lib.tagger.identity import MANIFEST_NAME
from pipeline_lib.tagger.instant import encoder_of
from pipeline_lib.tagger.stored_answers import read_stored_answers, store_answers
from pipeline_lib.vocabulary.class_list import (
    load_vocabulary,
    parse_class_strings,
    resolve_class_list,
)
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

if TYPE_CHECKING:
    from pipeline_lib.tagger.label_overrides import LabelOverrides


@dataclass(frozen=True, eq=False, repr=False)
class Tagger:
    """Tags images with a list of classes. Create one with `from_classes` or `load`.

    An image is a path, the bytes of a file, an open binary file, a PIL image or a NumPy array.
    A tagger is immutable: `adapt` and `with_class` return a new one.

    Attributes:
        vocabulary: The classes.
        encoder: Computes the features of images.
        scorers: The methods that compute scores from features.
        calibration: Converts the scores to logits.
        probe: The correction that was learned from labels.
        adaptation: The correction that was learned from unlabelled images.
        added: The tagger of the last classes, if `with_class` added them.
        thresholds: The thresholds that `calibrate` chose, by class name. The other classes use 0.5.
        id: Identifies the tagger across rebuilds. It is assigned when the tagger is first saved.
        source: The directory or class list that the tagger was loaded from.

    Example:
        >>> tagger = Tagger.from_classes(["dog", "wet road"])
        >>> tagger.tag("park.jpg")
        {'dog': 0.97}
    """

    vocabulary: Vocabulary
    encoder: ImageEncoder
    scorers: list[Scorer]
    calibration: LinearCalibrator | MlpCalibrator
    probe: Scorer | None = None
    adaptation: AdaptationCalibrator | None = None
    added: Tagger | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    id: str | None = None
    source: Path | None = None

    @staticmethod
    def from_classes(
        classes: Iterable[str] | str | os.PathLike,
        *,
        one_of: bool = False,
        exactly_one: bool = False,
        language: str | None = None,
        recipe: str = "fast",
        backbone: str | Path | None = None,
    ) -> Tagger:
        """Build a tagger from class names alone, in seconds and without a language model.

        Args:
            classes: The names, each with an optional description ("mouse: the computer device"), or the
                path of a class list, or "starter" for about 300 everyday classes.
            one_of: Whether an image shows at most one of the classes.
            exactly_one: Whether every image shows exactly one of the classes.
            language: The language code of the names, such as "de". The default is English.
            recipe: "fast", or "best", which detects smaller objects and is five times slower per image.
            backbone: An open_clip name or a model directory that replaces the recipe's backbone.

        Raises:
            InputError: If the class list, `language`, `recipe` or `backbone` is invalid.

        Example:
            >>> Tagger.from_classes(["Hund", "Katze"], one_of=True, language="de").classes
            ['Hund', 'Katze']
        """
        vocabulary = load_vocabulary(classes, language)
        source = Path(classes).absolute() if isinstance(classes, str | os.PathLike) else None
        encoder = encoder_of(recipe, backbone)
        vocabulary = vocabulary.with_options(one_of=one_of, exactly_one=exactly_one)
        return replace(_build_from_names(vocabulary, encoder), source=source)

    @staticmethod
    def load(folder: str | Path, backbone: str | Path | None = None) -> Tagger:
        """Load a stored tagger, or build the tagger of a class list.

        Args:
            folder: A directory that `save`, `wordsight build` or `dvc repro` wrote, or a class list.
            backbone: The new path of the tagger's backbone, if it is a local directory that has moved.

        Raises:
            InputError: If `folder` holds no tagger, a corrupt one, or one in a newer format.

        Example:
            >>> Tagger.load("models/tagger").classes
            ['dog', 'wet road']
        """
        path = Path(folder)
        if not (path / MANIFEST_NAME).is_file() and resolve_class_list(path).is_file():
            return Tagger.from_classes(path, backbone=backbone)
        return replace(serialization.load_tagger(path, Tagger, backbone), source=path.absolute())

    def save(self, folder: str | Path) -> None:
        """Write the tagger to a directory, which can then be copied anywhere.

        Args:
            folder: The directory. An earlier tagger in it is replaced in one transaction.

        Raises:
            InputError: If saving would overwrite a file that is not part of a tagger.

        Example:
            >>> tagger.save("my-tagger")
        """
        serialization.save_tagger(Path(folder), self)

    @property
    def classes(self) -> list[str]:
        """The class names as the user wrote them, in the order of the columns of `probabilities`."""
        return self.vocabulary.names

    def tag(self, photo: ImageSource, threshold: Threshold | None = None) -> dict[str, float]:
        """Return the tags of an image with their probabilities, in descending order.

        The user's answers about an image file override the model, as they do in `wordsight tag`.

        Args:
            photo: One image.
            threshold: The minimum probability of a tag. Raise it for precision, and lower it for recall.
                By default it is the class's entry in `thresholds`, or 0.5. A mapping sets it by class name;
                the other classes keep their default, or take their parent's threshold if that is higher.
                The ancestors of a tag are always tags.

        Raises:
            PhotoError: If the image cannot be read.
            InputError: If `threshold` is not from 0 to 1, or names an unknown class.

        Example:
            >>> tagger.tag("park.jpg", threshold={"wet road": 0.3})
            {'dog': 0.97, 'wet road': 0.41}
        """
        (tags,) = self.tag_all([photo], threshold)
        return tags

    def tag_all(
        self, photos: Iterable[ImageSource], threshold: Threshold | None = None
    ) -> Iterator[dict[str, float]]:
        """Yield the tags of each image, in order and in constant memory.

        It uses all CPU cores, which a loop over `tag` does not.

        Args:
            photos: The images.
            threshold: As in `tag`.

        Raises:
            PhotoError: If an image cannot be read.

        Example:
            >>> list(tagger.tag_all(["park.jpg", "desk.jpg"]))
            [{'dog': 0.97}, {}]
        """
        rule = self.tag_rule.override(threshold)
        overrides = self._load_current_answers()
        pending_answers: deque[dict[int, bool]] = deque()  # of the images that are in the encoder

        def look_up_answers(image: ImageSource) -> ImageSource:
            pending_answers.append(overrides.get(image))
            return image

        images: Any = [photos] if is_single_image(photos) else photos
        for features in self.encoder.encode_images(map(look_up_answers, images)):
            for probabilities in self.score(features):
                yield rule.tags(probabilities, pending_answers.popleft())

    def probabilities(self, photos: ImageSource | Iterable[ImageSource]) -> np.ndarray:
        """Return the probability of every class.

        Args:
            photos: One image, or an iterable of images.

        Returns:
            A float32 array: [classes] for one image, or [images, classes] for an iterable.

        Raises:
            PhotoError: If an image cannot be read.

        Example:
            >>> tagger.probabilities(["park.jpg", "desk.jpg"]).round(2)
            array([[0.97, 0.41], [0.01, 0.  ]], dtype=float32)
        """
        images: Any = photos
        if is_single_image(images):
            return self.probabilities([images])[0]
        groups = batched(self.encoder.encode_images(images), SCORING_BATCH_SIZE, strict=False)
        return self.score_batches(map(Features.concat, groups))

    def heat_maps(self, photo: ImageSource) -> np.ndarray:
        """Return a map for each class that shows which regions of an image contribute to its score.

        Args:
            photo: One image.

        Returns:
            An array [classes, 56, 56] that covers the whole image. A map's maximum is the class probability.

        Example:
            >>> tagger.heat_maps("park.jpg")[0].max().round(2)
            0.97
        """
        (features,) = self.encoder.encode_images([photo])
        maps = compute_heat_maps(self._compute_region_scores(features), self.encoder.get_region_boxes())
        return maps * self.score(features)[0, :, None, None]

    def adapt(self, photos: Iterable[ImageSource] | str | os.PathLike) -> Tagger:
        """Return a tagger that is calibrated to a collection of unlabelled images.

        Args:
            photos: A directory, or an iterable of images. A few hundred are enough.

        Raises:
            InputError: If there are too few images, or the tagger is already fine-tuned on labels.

        Example:
            >>> tagger.adapt("photos/").save("my-tagger")
        """
        images = find_images([os.fspath(photos)]) if isinstance(photos, str | os.PathLike) else photos
        return self.adapt_to_features(self.encoder.encode_images(images))

    def with_class(self, name: str) -> Tagger:
        """Return a tagger with one more class. The other classes keep their probabilities.

        Args:
            name: The class name, with an optional description ("mouse: the computer device").

        Raises:
            InputError: If the tagger already has the class.

        Example:
            >>> tagger.with_class("red bus").classes
            ['dog', 'wet road', 'red bus']
        """
        vocabulary = parse_class_strings([name], self.vocabulary.language, existing=self.vocabulary)
        if len(vocabulary) == len(self.vocabulary):
            raise InputError(f"name must be a class name, not {name!r}")
        added = self._append_added_class(self.added, vocabulary.definitions[-1])
        new_probe = probe.append_class(self.probe, added.class_vectors[-1]) if self.probe else None
        return replace(self, vocabulary=vocabulary, added=added, probe=new_probe)

    def without_class(self, name: str) -> Tagger:
        """Return a tagger without an added class. The other classes keep their probabilities.

        Args:
            name: The name of a class that `with_class` added.

        Raises:
            InputError: If `with_class` did not add the class.

        Example:
            >>> tagger.with_class("red bus").without_class("red bus").classes
            ['dog', 'wet road']
        """
        if not self.added or name not in self.added.classes:
            raise InputError(f"class '{name}' was not added by with_class: edit the class list to remove it")
        definitions = [definition for definition in self.vocabulary if definition.name != name]
        vocabulary = Vocabulary(definitions, self.vocabulary.language)
        added = None
        for definition in self.added.vocabulary:
            if definition.name != name:
                added = self._append_added_class(added, definition)
        indices = [index for index, other in enumerate(self.classes) if other != name]
        new_probe = select_classes([(self.probe, index) for index in indices]) if self.probe else None
        thresholds = {other: value for other, value in self.thresholds.items() if other != name}
        tagger = replace(self, vocabulary=vocabulary, added=added, probe=new_probe, thresholds=thresholds)
        return store_answers(tagger, read_stored_answers(self))

    def load_answers(self, *, use_cache: bool = True) -> LabelOverrides:
        """Return the user's answers: those that the tagger stores, and those in its table as it is now.

        Args:
            use_cache: Whether to cache the fingerprints of the image files that are looked up.

        Example:
            >>> tagger.load_answers().get("park.jpg")
            {0: True}
        """
        from pipeline_lib.tagger.label_overrides import LabelOverrides  # slow to import

        if self.source is None:
            return LabelOverrides(self, None, None, use_cache=use_cache)
        return LabelOverrides(self, self._table_path, find_source_table(self.source), use_cache=use_cache)

    def score(self, features: Features, cached_scores: Mapping[str, Tensor] | None = None) -> np.ndarray:
        """Return the probabilities [B, classes] of encoded images. Every prediction is computed here.

        Args:
            features: A batch of B images that `encoder` has encoded.
            cached_scores: Scores [B, classes] of `features` that are already computed, by method name.

        Example:
            >>> [tagger.score(batch).shape for batch in tagger.encoder.encode_images(["park.jpg"])]
            [(1, 2)]
        """
        return self.constraints.compute_probabilities(self.logits(features, cached_scores)).numpy()

    def score_batches(self, batches: Iterable[Features]) -> np.ndarray:
        """Return the probabilities [images, classes] of any number of batches of encoded images."""
        empty = np.zeros((0, len(self.classes)), np.float32)
        return np.concatenate([empty, *map(self.score, batches)])

    def logits(self, features: Features, cached_scores: Mapping[str, Tensor] | None = None) -> Tensor:
        """Return the logits [B, classes]. The arguments are those of `score`."""
        groups = self.positive_constraints.groups
        context = CalibrationContext(features, self.scorers, groups, cached_scores or {})
        return apply_calibrators(self.calibrators, context)

    def adapt_to_features(self, unlabelled: Iterable[Features]) -> Tagger:
        """Return a tagger that is adapted to batches of encoded images, replacing any earlier adaptation."""
        if self.probe:
            raise InputError("the tagger is fine-tuned on labels: adapt a tagger before fine-tuning it")
        source = self
        if (
            not isinstance(self.calibration, MlpCalibrator)
            or not self.calibration.class_statistics.competitors
        ):
            # Adaptation reads a ridge head and competitors, which fusions and taggers of format 2 lack.
            definitions = self.vocabulary.positive.definitions[: len(self.calibration.weights.T)]
            source = _build_from_names(Vocabulary(definitions, self.vocabulary.language), self.encoder)
        assert isinstance(source.calibration, MlpCalibrator)
        batches = (
            (apply_calibrators([self.calibration], CalibrationContext(batch, self.scorers)), batch)
            for batch in unlabelled
        )
        classes, head = source.calibration.class_statistics, source.scorers[0].tensors
        return replace(self, adaptation=AdaptationCalibrator.fit(batches, classes, head))

    @cached_property
    def tag_rule(self) -> TagRule:
        """The rule that selects tags from probabilities, at the stored thresholds."""
        return TagRule.from_stored(self.vocabulary, self.thresholds)

    @cached_property
    def calibrators(self) -> list[Calibrator]:
        """The steps from image features to logits, in order."""
        calibrators: list[Calibrator] = [self.calibration]
        if self.adaptation:
            calibrators.append(self.adaptation)
        calibrators.append(self._negation)
        if self.added:
            calibrators.append(AddedClassCalibrator(self.added.logits))
        calibrators.append(self.constraints)
        if self.probe:
            calibrators.append(ProbeCalibrator(self.probe))
        return calibrators

    @cached_property
    def constraints(self) -> ClassConstraints:
        """The class hierarchy and the groups of mutually exclusive classes, which probabilities respect."""
        return ClassConstraints(self.vocabulary)

    @cached_property
    def positive_constraints(self) -> ClassConstraints:
        """The constraints on the columns of `scorers`, `calibration` and `adaptation`, which are positive."""
        return ClassConstraints(self.vocabulary.positive)

    @cached_property
    def _negation(self) -> NegationCalibrator:
        added_count = len(self.added.classes) if self.added else 0
        return NegationCalibrator(self.vocabulary, len(self.classes) - added_count)

    @cached_property
    def class_vectors(self) -> Tensor:
        """Vectors [classes, D] whose dot product with a region's features scores that region.

        A negated class has the vector of its positive class.
        """
        ridge = next((scorer for scorer in self.scorers if scorer.method == "ridge"), None)
        if ridge is None:
            (ridge,) = _build_from_names(self.vocabulary, self.encoder).scorers
        vectors = ridge.tensors["head"][self._negation.columns]
        return torch.cat([vectors, self.added.class_vectors]) if self.added else vectors

    @cached_property
    def identity(self) -> str:
        """A hash of everything that determines the probabilities."""
        parts = [part.identity for part in (self.encoder, *self.scorers, self.probe, self.added) if part]
        description = repr((self.vocabulary.definitions, compute_code_hash(__file__), parts))
        digest = hashlib.sha256(description.encode())
        digest.update(serialize_tensors(self.calibration.tensors))
        if self.adaptation:
            digest.update(serialize_tensors(self.adaptation.tensors))
        return digest.hexdigest()[:32]

    def _append_added_class(self, added: Tagger | None, definition: ClassDefinition) -> Tagger:
        """Append a one-class tagger to `added`, so that no added class depends on another."""
        language = self.vocabulary.language
        if added is None:
            return _build_from_names(Vocabulary([definition], language), self.encoder)
        vocabulary = Vocabulary((*added.vocabulary.definitions, definition), language)
        return replace(added, vocabulary=vocabulary, added=self._append_added_class(added.added, definition))

    @cached_property
    def _table_path(self) -> Path | None:
        return ReviewPaths.from_tagger(self.source).table if self.source else None

    @cached_property
    def _answers_by_signature(self) -> dict[str, LabelOverrides]:
        return {}

    def _load_current_answers(self) -> LabelOverrides:
        """Return `load_answers()`, which is repeated only after the table has changed."""
        signature = get_stat_signature(str(self._table_path)) if self._table_path else ""
        overrides = self._answers_by_signature.get(signature)
        if overrides is None:
            overrides = self.load_answers(use_cache=False)
            self._answers_by_signature.clear()
            self._answers_by_signature[signature] = overrides
        return overrides

    def _compute_region_scores(self, features: Features) -> Tensor:
        """Return the scores [R, classes] of the R regions of one image."""
        method_scores = torch.stack(
            [scorer.compute_scores(features).regions[0] for scorer in self.scorers], 1
        )
        scores = self._negation.convert_scores((method_scores * self.calibration.weights).sum(1))
        return torch.cat([scores, self.added._compute_region_scores(features)], 1) if self.added else scores

    def __repr__(self) -> str:
        return f"<Tagger of {len(self.classes)} classes on {self.encoder.backbone}>"


def _build_from_names(vocabulary: Vocabulary, encoder: ImageEncoder) -> Tagger:
    from pipeline_lib.tagger.builder import build_tagger  # the builder imports this module

    return build_tagger(vocabulary, encoder)
