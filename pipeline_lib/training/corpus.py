"""Encoded captions as training data. Memory use does not grow with the size of the corpus."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import embedding

from pipeline_lib.backbones.features import unit, unpack_plain_rows
from pipeline_lib.backbones.text_encoder import TextEncoder
from pipeline_lib.captions.templates import build_template_captions
from pipeline_lib.device import get_dtype
from pipeline_lib.store.shards import MemoryShards, Shards
from pipeline_lib.vocabulary.vocabulary import Vocabulary

MAX_WINDOW_SHARDS = 16  # about 1 GB of captions in memory


@lru_cache(maxsize=1)
def get_text_encoder(backbone: str) -> TextEncoder:
    """Return a shared text encoder, so that a process that builds many taggers loads the weights once."""
    return TextEncoder(backbone, tokens=False)


def embed_texts(encoder: TextEncoder, texts: Sequence[str], cache: Path) -> Tensor:
    """Return the unit vectors [N, D] of `texts`, using the cache in the directory `cache`."""
    pooled, _, _ = unpack_plain_rows(list(encoder.encode_cached(texts, cache)), encoder.dim)
    return unit(pooled)


@dataclass(frozen=True)
class Captions:
    """A batch or a shard of B encoded captions with their labels."""

    pooled: Tensor  # [B, D]
    sparse_labels: Tensor  # [B, C] bool; a shard's dense labels for 25,000 classes would take a gigabyte
    tokens: Tensor  # [T, D] int8: the tokens of all captions, concatenated; empty with SigLIP
    token_counts: Tensor  # [B]

    @cached_property
    def labels(self) -> Tensor:
        """The classes that each caption names, as booleans [B, C]."""
        return self.sparse_labels.to_dense().to(self.pooled.device)

    def select(self, indices: Tensor, device: torch.device) -> Captions:
        """Return the captions at `indices` on `device`, with `pooled` in float32."""
        counts = self.token_counts[indices]
        shifts = _compute_offsets(self.token_counts)[indices] - _compute_offsets(counts)
        token_indices = torch.arange(int(counts.sum())) + shifts.repeat_interleave(counts)
        return Captions(
            self.pooled[indices].float().to(device),
            self.sparse_labels.index_select(0, indices).coalesce(),
            self.tokens.index_select(0, token_indices).to(device),
            counts.to(device),
        )

    def noisy(self, std: float) -> Tensor:
        """Return `pooled` with Gaussian noise, normalized again. Noise helps training transfer to images.

        Args:
            std: The standard deviation of the noise in each dimension.
        """
        return unit(self.pooled + std * torch.randn_like(self.pooled)) if std else self.pooled

    def local_similarity(self, vectors: Tensor, scale: float) -> Tensor:
        """Return the similarities [B, C] of each caption's tokens, pooled like an image's regions.

        Args:
            vectors: The class vectors [C, D].
            scale: The inverse temperature of the softmax over a caption's tokens.
        """
        if not len(self.tokens):
            return self.pooled @ vectors.T
        tokens = self.tokens.to(get_dtype(vectors.device))
        similarity = (tokens @ vectors.to(tokens.dtype).T).float() / tokens.norm(dim=1, keepdim=True)
        # Pad the captions to one length. `index_add` would be simpler, but is not deterministic on CUDA.
        positions = torch.arange(int(self.token_counts.max()), device=similarity.device)
        is_token = positions < self.token_counts[:, None]
        token_indices = (_compute_offsets(self.token_counts)[:, None] + positions) * is_token
        padded = embedding(token_indices, similarity)
        weights = (scale * padded).masked_fill(~is_token[..., None], -torch.inf).softmax(1)
        return (weights * padded).sum(1)


class Corpus:
    """The labelled captions. `len` counts the captions, and iteration yields one `Captions` per shard."""

    def __init__(self, shards: Shards | MemoryShards, class_count: int) -> None:
        self.shards = shards
        self.class_count = class_count
        self._window: Captions | None = None
        self._window_index = 0

    def __len__(self) -> int:
        return sum(self.shards.counts)

    def __iter__(self) -> Iterator[Captions]:
        return (self._read_shards([index]) for index in range(len(self.shards.counts)))

    def batch(self, step: int, size: int, device: torch.device) -> Captions:
        """Return a random batch of captions.

        Args:
            step: The training step. It selects the window of shards to sample, so that each epoch visits
                every window once.
            size: The number of captions.
            device: The device of the batch.
        """
        shard_count = len(self.shards.counts)
        window_count = math.ceil(shard_count / MAX_WINDOW_SHARDS)
        window_index = step * size * window_count // len(self) % window_count
        if self._window is None or self._window_index != window_index:
            self._window = None  # free the memory before reading the next window
            self._window = self._read_shards(range(window_index, shard_count, window_count))
            self._window_index = window_index
        return self._window.select(torch.randperm(len(self._window.pooled))[:size], device)

    def _read_shards(self, indices: Iterable[int]) -> Captions:
        shards = [self.shards.read(index) for index in indices]
        vector_rows = [row for shard in shards for row in shard["vectors"]]
        label_lists = [labels for shard in shards for labels in shard["labels"]]
        pooled, tokens, token_counts = unpack_plain_rows(vector_rows, self.shards.dim)
        pairs = [(row, column) for row, labels in enumerate(label_lists) for column in labels]
        sparse_labels = torch.sparse_coo_tensor(
            torch.tensor(pairs, dtype=torch.long).view(-1, 2).T,
            torch.ones(len(pairs), dtype=torch.bool),
            (len(pooled), self.class_count),
            check_invariants=True,
        )
        return Captions(pooled, sparse_labels.coalesce(), tokens, token_counts)


def encode_template_corpus(vocabulary: Vocabulary, encoder: TextEncoder, cache: Path) -> Corpus:
    """Return the corpus of the classes' template sentences, using the cache in the directory `cache`."""
    captions = build_template_captions(vocabulary)
    rows = encoder.encode_cached([caption for caption, _ in captions], cache)
    records = ({"labels": labels, "vectors": row} for (_, labels), row in zip(captions, rows, strict=True))
    return Corpus(MemoryShards(records, encoder.dim), len(vocabulary))


def _compute_offsets(counts: Tensor) -> Tensor:
    """Return the start index of each of the consecutive segments with lengths `counts`."""
    return counts.cumsum(0) - counts
