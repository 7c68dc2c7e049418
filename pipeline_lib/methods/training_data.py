"""The input of a method's `learn`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.text_encoder import TextEncoder
from pipeline_lib.captions.templates import get_language
from pipeline_lib.device import get_device
from pipeline_lib.errors import InputError
from pipeline_lib.training.class_embeddings import ClassEmbeddings
from pipeline_lib.training.corpus import Corpus, embed_texts, get_text_encoder
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from pipeline_lib.vocabulary.vocabulary import Vocabulary


@dataclass
class TrainingData:
    """Everything that a method may learn from. Encoders and embeddings are loaded on first use.

    Attributes:
        backbone: The backbone's name.
        vocabulary: The classes, in the order of the score columns.
        corpus: The labelled captions.
        seed: The run's random seed.
        cache: The directory of the text embedding cache.
        checkpoint: The file from which `train` resumes an interrupted run.
        start: The tensors of the method that this one continues.
        images: The training images and their labels, if the method is listed under `methods.adapt`.
        losses: The loss curves by name, which `train` fills.
        device: The device to train on.
    """

    backbone: str
    vocabulary: Vocabulary
    corpus: Corpus
    seed: int
    cache: Path
    checkpoint: Path = Path()
    start: dict[str, Tensor] = field(default_factory=dict)
    images: tuple[Features, Tensor] | None = None
    losses: dict[str, list[float]] = field(default_factory=dict)
    device: torch.device = field(default_factory=get_device)

    @property
    def phrases(self) -> list[str]:
        """Each class's name as it appears in a sentence."""
        return [definition.phrase for definition in self.vocabulary]

    @cached_property
    def text(self) -> TextEncoder:
        """The backbone's text encoder."""
        return get_text_encoder(self.backbone)

    @cached_property
    def reference_embeddings(self) -> ReferenceEmbeddings:
        """The text embeddings of the reference concepts."""
        return ReferenceEmbeddings.load(self.backbone)

    @cached_property
    def class_embeddings(self) -> ClassEmbeddings:
        """The text embeddings of the classes."""
        return ClassEmbeddings(self.vocabulary, self.reference_embeddings, self.embed)

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Return the unit vectors [N, D] of sentences, using the cache.

        Args:
            texts: N sentences.
        """
        return embed_texts(self.text, texts, self.cache)

    def photo_prompts(self) -> Tensor:
        """Return the unit vectors [C, D] of "a photo of a CLASS.", in the classes' language."""
        template = get_language(self.vocabulary.language).templates[0]
        return self.embed([template.format(phrase) for phrase in self.phrases])

    def labelled(self) -> tuple[Features, Tensor]:
        """Return the training images and their labels [N, C]: 1 is present, 0 absent and -1 unknown.

        Raises:
            InputError: The method is not listed under `methods.adapt`, so there are no training images.
        """
        if self.images is None:
            raise InputError("this method learns from labelled images: list it under methods.adapt")
        return self.images

    def image_batch(self, size: int) -> tuple[Features, Tensor]:
        """Return a random batch of `labelled()` on `device`.

        Args:
            size: The number of images.
        """
        images, labels = self.labelled()
        rows = torch.randperm(len(labels))[:size]
        return images[rows].to(self.device), labels[rows].to(self.device)
