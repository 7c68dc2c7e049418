"""The frozen text tower, for sentences and for learned prompts.

CLIP's tower is causal, so padding is dropped and a context that all classes share is computed once.
SigLIP's is bidirectional and pools the last of a fixed number of positions, so neither optimization
applies. Its token vectors are not in the joint embedding space, so it returns none.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear
from torch.nn.utils.rnn import pad_sequence

from pipeline_lib.backbones.device_queue import DeviceQueue, PendingTensors, overlap_batches
from pipeline_lib.backbones.features import pack_plain_rows, unit
from pipeline_lib.backbones.low_rank import quantize_vectors
from pipeline_lib.backbones.models.architecture import get_text_layer_config
from pipeline_lib.backbones.models.transformer import OPEN_CLIP_LAYER_NAMES, apply_layer_norm, load_blocks
from pipeline_lib.backbones.tokenizer import load_tokenizer
from pipeline_lib.backbones.weights import Affine, Weights, read_config
from pipeline_lib.device import get_device, get_dtype
from pipeline_lib.device_memory import BatchSizer
from pipeline_lib.errors import InputError

MIN_TEXT_TOKENS = 8  # the positions that a learned context must leave for the class name


class TextTower:
    def __init__(self, backbone: str) -> None:
        layer_config = get_text_layer_config(backbone)
        config = read_config(backbone)["model_cfg"]
        self.device = get_device()
        self.dtype = get_dtype(self.device)
        self.tokenizer = load_tokenizer(backbone)
        self.causal = not config["text_cfg"].get("no_causal_mask")
        self.eps = layer_config.eps
        weights = Weights(backbone, "text." if config.get("custom_text") else "", self.device, self.dtype)
        # Stays memory-mapped, because SigLIP2 has 256,000 tokens.
        self.token_embeddings = weights.get_raw("token_embedding.weight")
        self.positions = weights.get_fp32("positional_embedding").to(self.device)
        self.blocks = load_blocks(weights, "transformer.resblocks.", OPEN_CLIP_LAYER_NAMES, layer_config)
        self.final_norm = Affine(
            weights.get_fp32("ln_final.weight").to(self.device),
            weights.get_fp32("ln_final.bias").to(self.device),
        )
        self.projection = None
        if "text_projection" in weights:
            self.projection = Affine.without_bias(weights["text_projection"].T)
        elif config["text_cfg"].get("proj_type") != "none":
            self.projection = weights.get_affine("text_projection.")
        self.width = self.token_embeddings.shape[1]
        self.batch_tokens = 1024 if self.device.type == "cpu" else 32768
        self._queue = DeviceQueue(self.device)

    def encode(self, texts: Sequence[str], *, tokens: bool) -> list[bytes]:
        """Return one plain row per text: its global vector and, with `tokens`, its token vectors."""
        (rows,) = self.encode_batches([texts], tokens=tokens)
        return rows

    def encode_batches(self, batches: Iterable[Sequence[str]], *, tokens: bool) -> Iterator[list[bytes]]:
        """Yield the rows of each batch, as `encode` returns them. A GPU meanwhile encodes the next ones."""
        submissions = (self._submit_texts(texts, tokens=tokens and self.causal) for texts in batches)
        for text_indices, parts in overlap_batches(submissions):
            rows = [b""] * len(text_indices)
            packed_rows = (row for part in parts for row in pack_plain_rows(*part))
            for index, row in zip(text_indices, packed_rows, strict=True):
                rows[index] = row
            yield rows

    def encode_prompts(self, context: Tensor, names: Sequence[str]) -> Tensor:
        """Encode the prompts [context, class name], differentiably in `context`.

        Args:
            context: K sets of M vectors: [K, 1, M, width] if the classes share them, or [K, N, M, width].
            names: The N class names.

        Returns:
            Unit vectors [K, N, D].
        """
        set_count, context_count, context_length, _ = context.shape
        token_ids = self._tokenize([f"{name}." for name in names], context_length)
        embedded_names = [self._embed_tokens(ids) for ids in token_ids]
        if not self.causal:
            suffix = torch.stack(embedded_names).expand(set_count, -1, -1, -1)
            sequences = torch.cat([context.expand(-1, len(names), -1, -1), suffix], 2)
            hidden = self._run_blocks(sequences.flatten(0, 1))
            return unit(self._project(hidden[:, -1])).view(set_count, len(names), -1)
        start_token = embedded_names[0][:1].expand(set_count, context_count, 1, -1)
        prefix = torch.cat([start_token, context], 2)
        suffixes = [embedded[1:] for embedded in embedded_names]
        if context_count > 1:
            return unit(self._project(self._run_padded_prompts(prefix, suffixes)))
        return unit(self._project(self._run_packed_prompts(prefix[:, 0], suffixes)))

    def embed_words(self, text: str) -> Tensor:
        """Return the input embeddings [n, width] of the tokens of `text`, without special tokens."""
        (ids,) = self._tokenize([text])
        return self._embed_tokens(ids[1:-1] if self.causal else ids[ids != ids[-1]][:-1])

    def _run_padded_prompts(self, prefix: Tensor, suffixes: list[Tensor]) -> Tensor:
        """Return the end tokens' states [K, N, width], given one `prefix` per class [K, N, M + 1, width]."""
        set_count, class_count, prefix_length, _ = prefix.shape
        lengths = torch.tensor([len(suffix) for suffix in suffixes], device=self.device)
        padded = pad_sequence(suffixes, batch_first=True).expand(set_count, -1, -1, -1)
        hidden = self._run_blocks(torch.cat([prefix, padded], 2).flatten(0, 1))
        hidden = hidden.unflatten(0, (set_count, class_count))
        return hidden[:, torch.arange(class_count), prefix_length - 1 + lengths]

    def _run_packed_prompts(self, prefix: Tensor, suffixes: list[Tensor]) -> Tensor:
        """Return the end tokens' states [K, N, width], given a shared `prefix` [K, M + 1, width].

        One sequence holds the prefix and every name. A name attends only to the prefix and to itself.
        """
        set_count, prefix_length, _ = prefix.shape
        lengths = torch.tensor([len(suffix) for suffix in suffixes], device=self.device)
        class_indices = torch.cat([lengths.new_full((prefix_length,), -1), torch.repeat_interleave(lengths)])
        suffix_positions = [prefix_length + torch.arange(len(suffix)) for suffix in suffixes]
        position_indices = torch.cat([torch.arange(prefix_length), *suffix_positions])
        mask = ((class_indices[:, None] == class_indices) | (class_indices == -1)).tril()
        packed = torch.cat(suffixes).expand(set_count, -1, -1)
        hidden = (torch.cat([prefix, packed], 1) + self.positions[position_indices]).to(self.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return hidden[:, prefix_length - 1 + lengths.cumsum(0)]

    def _tokenize(self, texts: Sequence[str], context_length: int = 0) -> list[Tensor]:
        token_ids, lengths = self._tokenize_padded(texts, context_length)
        return [ids[:length] for ids, length in zip(token_ids, lengths, strict=True)]

    def _tokenize_padded(self, texts: Sequence[str], context_length: int = 0) -> tuple[Tensor, list[int]]:
        """Return the token ids [texts, positions], and how many of each text's the tower must read."""
        max_context_length = len(self.positions) - MIN_TEXT_TOKENS
        if context_length > max_context_length:
            raise InputError(
                f"a context of {context_length} tokens is too long: the maximum is {max_context_length}"
            )
        token_ids = self.tokenizer(list(texts), len(self.positions) - context_length)
        if not self.causal:
            return token_ids, [token_ids.shape[-1]] * len(texts)
        return token_ids, (token_ids.argmax(1) + 1).tolist()  # CLIP's end-of-text token has the highest id

    def _submit_texts(self, texts: Sequence[str], *, tokens: bool) -> tuple[list[int], list[PendingTensors]]:
        """Start encoding `texts`, grouped by length so that no batch needs padding.

        Returns:
            The indices of the texts in the order of the results, and the results.
        """
        token_ids, lengths = self._tokenize_padded(texts)
        indices_by_length: dict[int, list[int]] = defaultdict(list)
        for index, length in enumerate(lengths):
            indices_by_length[length].append(index)
        text_indices, parts = [], []
        for length, indices in indices_by_length.items():
            submit_rows = partial(self._submit_rows, token_ids[indices, :length], tokens=tokens)
            parts += BatchSizer(self.batch_tokens // length).map_batches(submit_rows, len(indices))
            text_indices += indices
        return text_indices, parts

    def _submit_rows(self, token_ids: Tensor, rows: slice, *, tokens: bool) -> PendingTensors:
        return self._queue.submit(partial(self._encode_token_ids, token_ids[rows], tokens=tokens))

    def _encode_token_ids(self, token_ids: Tensor, *, tokens: bool) -> tuple[Tensor, Tensor]:
        """Return unit vectors [B, D] and int8 token vectors [B, n, D]. Without `tokens`, n is 0."""
        # Only the distinct tokens' embeddings are transferred.
        distinct_ids, indices = token_ids.unique(return_inverse=True)
        table = self._queue.upload(embedding(distinct_ids, self.token_embeddings))
        hidden = self._run_blocks(embedding(self._queue.upload(indices), table).float())
        vectors = self._project(hidden[:, 1:] if tokens else hidden[:, -1:])
        return unit(vectors[:, -1]).half(), quantize_vectors(vectors if tokens else vectors[:, :0])

    def _embed_tokens(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.token_embeddings).to(self.device).float()

    def _run_blocks(self, embeddings: Tensor) -> Tensor:
        """Return every token's state [B, N, width], or only the last token's if the tower is not causal."""
        length = embeddings.shape[1]
        mask = None
        if self.causal:
            mask = torch.ones(length, length, dtype=torch.bool, device=self.device).tril()
        x = (embeddings + self.positions[:length]).to(self.dtype)
        *blocks, last_block = self.blocks
        for block in blocks:
            x = block(x, mask)
        if self.causal:
            return last_block(x, mask)
        q, k, v = last_block.project_qkv(x)
        return last_block.feed_forward(x[:, -1:] + last_block.attend(q[:, -1:], k, v))

    def _project(self, hidden: Tensor) -> Tensor:
        hidden = apply_layer_norm(hidden.float(), self.final_norm, self.eps).to(self.dtype)
        return linear(hidden, *self.projection) if self.projection else hidden
