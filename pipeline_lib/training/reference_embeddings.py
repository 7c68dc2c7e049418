"""Step 1 of the default algorithm: text embeddings of a fixed list of reference concepts.

Input: a backbone, and the W concepts of vocabulary/reference_concepts.yaml.
Output: `ReferenceEmbeddings`. Step 2 (class_embeddings.py) and step 3 (class_matching.py) compare sentences
through its whitening, step 4 (methods/ridge.py) uses it as negative text, and step 5
(calibration/calibration_features.py) as the baseline of each image's scores.

Sentence embeddings share most of their direction, so any two have a high cosine. After whitening with the
covariance of the reference concepts, the cosine measures semantic similarity: about 0.9 for synonyms, 0.5
for siblings and 0 for unrelated concepts.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import torch
from torch import Tensor

from pipeline_lib.backbones.features import unit
from pipeline_lib.backbones.low_rank import quantize_vectors
from pipeline_lib.backbones.weights import compute_checksum
from pipeline_lib.captions.templates import get_language
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.store.tensors import load_tensors
from pipeline_lib.training.corpus import embed_texts, get_text_encoder
from pipeline_lib.vocabulary.reference_concepts import REFERENCE_CONCEPTS

BUNDLED_DIRECTORY = Path(__file__).with_name("reference_embeddings_vectors")
# Ridge penalties, as multiples of the covariance's mean eigenvalue.
WHITENING_PENALTY = 10
PROJECTION_PENALTY = 0.3


@dataclass(frozen=True)
class ReferenceEmbeddings:
    """The embeddings of the reference concepts, in the order of `REFERENCE_CONCEPTS`."""

    quantized: Tensor  # [W, D] int8

    @staticmethod
    @lru_cache(maxsize=1)
    def from_quantized(quantized: Tensor) -> ReferenceEmbeddings:
        """Wrap `quantized`. Taggers that share the tensor also share the matrices derived from it."""
        return ReferenceEmbeddings(quantized)

    @staticmethod
    @lru_cache(maxsize=1)
    def load(backbone: str) -> ReferenceEmbeddings:
        """Load the embeddings that the package bundles for `backbone`, or encode them if it has none."""
        path = ReferenceEmbeddings.get_bundled_path(backbone)
        if path.exists():
            return ReferenceEmbeddings.from_quantized(load_tensors(path)["vectors"])
        return ReferenceEmbeddings.encode(backbone)

    @staticmethod
    def encode(backbone: str) -> ReferenceEmbeddings:
        """Encode the reference concepts with the text encoder of `backbone`, through the cache."""
        vectors = embed_texts(get_text_encoder(backbone), _format_sentences(), get_cache_directory())
        return ReferenceEmbeddings.from_quantized(quantize_vectors(vectors))

    @staticmethod
    def get_bundled_path(backbone: str) -> Path:
        """Return the path of the bundled file. Its name hashes the weights and the sentences."""
        digest = hashlib.sha256("\n".join(_format_sentences()).encode()).hexdigest()[:8]
        return BUNDLED_DIRECTORY / f"{compute_checksum(backbone)}-{digest}.safetensors"

    @cached_property
    def vectors(self) -> Tensor:
        """Unit vectors [W, D]."""
        return unit(self.quantized)

    @cached_property
    def mean(self) -> Tensor:
        """The mean [D] of `vectors`."""
        return self.vectors.mean(0)

    @cached_property
    def whitened(self) -> Tensor:
        """`vectors` after `whiten` [W, D]."""
        return self.whiten(self.vectors)

    @cached_property
    def heads(self) -> Tensor:
        """Each concept's ridge head [W, D], which scores the concept on images."""
        return unit(self.whitened @ self._whitening.T)

    def whiten(self, vectors: Tensor) -> Tensor:
        """Whiten sentence embeddings [N, D] and normalize them to unit length."""
        return unit((vectors - self.mean) @ self._whitening)

    def project(self, vectors: Tensor) -> Tensor:
        """Remove from sentence embeddings [N, D] the directions in which the concepts do not vary."""
        centred = vectors - self.mean
        return unit(self.mean + unit(centred @ self._projection) * centred.norm(dim=1, keepdim=True))

    @cached_property
    def _projection(self) -> Tensor:
        precision = torch.linalg.inv(self._compute_covariance(PROJECTION_PENALTY))
        return (self._compute_covariance(0) @ precision).float()

    @cached_property
    def _whitening(self) -> Tensor:
        precision = torch.linalg.inv(self._compute_covariance(WHITENING_PENALTY))
        return torch.linalg.cholesky(precision).float().to(self.quantized.device)

    def _compute_covariance(self, penalty: float) -> Tensor:
        centred = (self.vectors - self.mean).cpu().double()  # MPS has no float64
        covariance = centred.T @ centred
        return covariance + penalty * covariance.diag().mean() * torch.eye(len(covariance))


def _format_sentences() -> list[str]:
    template = get_language("en").templates[0]
    return [template.format(concept) for concept in REFERENCE_CONCEPTS]
