"""Encode texts to stored rows."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import batched
from pathlib import Path

from pipeline_lib.backbones.bundled_texts import get_bundle_path, load_bundle
from pipeline_lib.backbones.models.architecture import check_architecture
from pipeline_lib.backbones.models.text_tower import TextTower
from pipeline_lib.backbones.versions import get_text_version_hash
from pipeline_lib.backbones.weights import compute_checksum, read_config
from pipeline_lib.device import get_text_precision
from pipeline_lib.store.cache import get_or_compute

TEXT_BATCH_SIZE = 2048  # enough to fill the tower's batches, which hold texts of equal length
GPU_BATCH_MULTIPLIER = 4
MIN_LOGGED_TEXT_COUNT = 50  # fewer take only seconds to encode

log = logging.getLogger(__name__)


class TextEncoder:
    """A backbone's text tower. The weights load on first use, so cache hits never load them.

    Args:
        backbone: A local directory, an open_clip model name, or MODEL:WEIGHTS.
        tokens: Whether rows also hold a vector per token. Ignored for SigLIP, which has none.

    Attributes:
        dim: The number of dimensions of a vector.
        identity: The cache key of this encoder's rows. See versions.py.
    """

    def __init__(self, backbone: str, *, tokens: bool) -> None:
        check_architecture(backbone)
        config = read_config(backbone)["model_cfg"]
        self.backbone = backbone
        self.tokens = tokens and not config["text_cfg"].get("no_causal_mask")
        self.dim: int = config["embed_dim"]
        kind = "tokens" if self.tokens else "texts"
        self.identity = (
            f"{kind}-{get_text_version_hash()}-{compute_checksum(backbone)}-{get_text_precision()}"
        )

    @cached_property
    def tower(self) -> TextTower:
        return TextTower(self.backbone)

    def __reduce__(self) -> tuple[partial[TextEncoder], tuple[str]]:
        # A cluster's workers load their own weights.
        return partial(TextEncoder, tokens=self.tokens), (self.backbone,)

    def estimate_row_size(self, text: str) -> int:
        """Return the approximate size in bytes of the row of `text`."""
        token_count = min(76, len(text.split()) + 2) if self.tokens else 0
        return self.dim * (2 + token_count)

    def encode_rows(self, texts: Sequence[str]) -> Iterator[list[bytes]]:
        """Yield the plain rows of `texts` in batches. `unpack_plain_rows` reads them."""
        if len(texts) >= MIN_LOGGED_TEXT_COUNT:
            log.info("Encoding %d new sentences with %s.", len(texts), self.backbone)
        batch_size = TEXT_BATCH_SIZE if self.tower.causal else TEXT_BATCH_SIZE // 8
        if self.tower.device.type != "cpu":
            batch_size *= GPU_BATCH_MULTIPLIER
        yield from self.tower.encode_batches(batched(texts, batch_size, strict=False), tokens=self.tokens)

    def encode_cached(self, texts: Sequence[str], cache_directory: Path) -> Iterator[bytes]:
        """Yield one row per text, encoding only those that are neither bundled nor in `cache_directory`."""
        bundled_rows = {} if self.tokens else load_bundle(get_bundle_path(self.backbone))
        other_texts = [text for text in texts if text not in bundled_rows]
        other_rows = get_or_compute(
            cache_directory, self.identity, other_texts, other_texts, self.encode_rows
        )
        for text in texts:
            yield bundled_rows.get(text) or next(other_rows)
