"""A key-value cache for a batch whose rows start with the same tokens.

The cache of transformers would hold one copy of the prefix's keys and values per row, and copy them again
at every step. Here they are stored once, and the queries of all rows attend to them in one matrix product
(Juravsky et al. 2024, Hydragen). This is registered as an attention function, so the model's own code does
everything else.

Shapes: B rows, H key heads, G query heads per key head, T new tokens, P prefix tokens, L tokens of a row
after the prefix, D head size.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from pipeline_lib.errors import InputError

ATTENTION_NAME = "wordsight_shared_prefix"


class SharedPrefixBatch:
    """The decoding state of a batch. `prefix` has each layer's keys and values as a [2, H, P, D] tensor."""

    def __init__(
        self, model: Any, prefix: dict[int, Tensor] | None = None, *, use_cache: bool = True
    ) -> None:
        self.model = model
        self.use_cache = use_cache  # a batch with a single forward pass needs no cache
        self.prefix = prefix or {}
        self.prefix_length = next((layer.shape[2] for layer in self.prefix.values()), 0)
        self.row_cache: dict[int, Tensor] = {}  # per layer [2, B, H, L, D]
        self.is_token = torch.empty(0, dtype=torch.bool, device=model.device)  # [B, L], false at padding

    def append_tokens(self, tokens: list[list[int]]) -> Tensor:
        """Append `tokens` to the rows and return the next-token logits, [B, vocabulary]."""
        width, device = max(map(len, tokens)), self.model.device
        ids = torch.tensor([[-1] * (width - len(row)) + row for row in tokens], device=device)
        self.is_token = torch.cat([self.is_token, ids >= 0], dim=1)
        positions = (self.prefix_length + self.is_token.cumsum(1) - 1)[:, -width:].clamp(min=0)
        length = self.is_token.shape[1]
        causal = torch.ones(width, length, dtype=torch.bool, device=device).tril(length - width)
        self.is_masked = ~(causal & self.is_token[:, None, None, None])  # [B, 1, 1, T, L]
        output = self.model(
            input_ids=ids.clamp(min=0), position_ids=positions, use_cache=False, logits_to_keep=1, rows=self
        )
        return output.logits[:, -1].float()

    def select_rows(self, rows: list[int]) -> None:
        """Keep `rows`, in this order. A row may be repeated."""
        indices = torch.tensor(rows, device=self.model.device)
        self.is_token = self.is_token[indices]
        for layer_index, layer in self.row_cache.items():
            self.row_cache[layer_index] = layer.index_select(1, indices)

    def get_prefix(self, length: int) -> dict[int, Tensor]:
        """Return the keys and values of the first `length` tokens of row 0, as another batch's prefix."""
        return {layer_index: layer[:, 0, :, :length].float() for layer_index, layer in self.row_cache.items()}

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        keys_and_values = torch.stack([key, value])
        if layer_index in self.row_cache:
            keys_and_values = torch.cat([self.row_cache[layer_index], keys_and_values], dim=3)
        if self.use_cache:
            self.row_cache[layer_index] = keys_and_values
        # These products are too small to gain from half precision, and the softmax needs float32.
        row_keys, row_values = keys_and_values.float()
        prefix_keys, prefix_values = self.prefix.get(
            layer_index, row_keys.new_empty(2, key.shape[1], 0, key.shape[3])
        )
        queries = (query.float() * scale).unflatten(1, (key.shape[1], -1))  # [B, H, G, T, D]

        prefix_scores = torch.einsum("bhgtd,hpd->bhgtp", queries, prefix_keys)
        row_scores = torch.einsum("bhgtd,bhld->bhgtl", queries, row_keys).masked_fill_(self.is_masked, -1e30)
        weights = torch.cat([prefix_scores, row_scores], dim=-1).softmax(-1)
        output = torch.einsum("bhgtp,hpd->bthgd", weights[..., : self.prefix_length], prefix_values)
        output += torch.einsum("bhgtl,bhld->bthgd", weights[..., self.prefix_length :], row_values)
        return output.flatten(2, 3).to(query.dtype)


def _compute_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    rows: SharedPrefixBatch,
    **options: Any,
) -> tuple[Tensor, None]:
    window = options.get("sliding_window") or float("inf")
    if (
        options.get("softcap")
        or options.get("s_aux") is not None
        or window < rows.prefix_length + rows.is_token.shape[1]
    ):
        raise InputError("the model's attention variant is unsupported: serve it and use the openai backend")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return rows.compute_attention(module.layer_idx, query, key, value, scale), None


AttentionInterface.register(ATTENTION_NAME, _compute_attention)
