"""Load a backbone's tokenizer."""

import html
import json
import string
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.backbones.weights import locate_tokenizer, read_config
from pipeline_lib.errors import InputError

type Tokenizer = Callable[[list[str], int], Tensor]  # (texts, length) to padded token ids [texts, length]

PUNCTUATION_TABLE = str.maketrans(dict.fromkeys(string.punctuation) | {"_": " "})
WORD_CACHE_SIZE = 2**17


def load_tokenizer(backbone: str) -> Tokenizer:
    directory = locate_tokenizer(backbone)
    text_config = read_config(backbone)["model_cfg"]["text_cfg"]
    try:
        if _is_siglip2_tokenizer(directory, text_config):
            return _load_siglip2_tokenizer(directory / "tokenizer.json")
        import open_clip

        tokenizer = open_clip.get_tokenizer(f"local-dir:{directory}")
        is_clip_tokenizer = isinstance(tokenizer, open_clip.SimpleTokenizer) and not text_config.get(
            "tokenizer_kwargs"
        )
        return _add_word_cache(tokenizer) if is_clip_tokenizer else tokenizer
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"backbone '{backbone}': cannot load its tokenizer: {error}") from None


def _is_plain_text(text: str) -> bool:
    """Return whether the slow repair of encodings and HTML entities would certainly not change `text`."""
    return text.isascii() and text.isprintable() and "&" not in text


def _add_word_cache(tokenizer: Any) -> Tokenizer:
    """Reproduce the ids of CLIP's tokenizer, whose tokens never span a space, from a cache of words."""
    encode_word = lru_cache(WORD_CACHE_SIZE)(tokenizer.encode)

    def tokenize_texts(texts: list[str], length: int) -> Tensor:
        token_ids = np.zeros((len(texts), length), np.int64)
        for row, text in zip(token_ids, texts, strict=True):
            if _is_plain_text(text):
                body = [token for word in text.split() for token in encode_word(word)]
            else:
                body = tokenizer.encode(text)
            ids = [tokenizer.sot_token_id, *body[: length - 2], tokenizer.eot_token_id]
            row[: len(ids)] = ids
        return torch.from_numpy(token_ids)

    return tokenize_texts


def _is_siglip2_tokenizer(directory: Path, text_config: dict[str, Any]) -> bool:
    if text_config.get("tokenizer_kwargs") != {"clean": "canonicalize"}:
        return False
    if not (directory / "tokenizer.json").is_file():
        return False
    tokenizer_config = json.loads((directory / "tokenizer_config.json").read_bytes())
    return tokenizer_config.get("tokenizer_class") == "GemmaTokenizer"


def _load_siglip2_tokenizer(path: Path) -> Tokenizer:
    """Reproduce open_clip's token ids without importing it and transformers, which takes seconds."""
    import ftfy
    import tokenizers

    model = tokenizers.Tokenizer.from_file(str(path))

    def canonicalize_text(text: str) -> str:
        if not _is_plain_text(text):
            text = html.unescape(html.unescape(ftfy.fix_text(text)))
        return " ".join(text.translate(PUNCTUATION_TABLE).lower().split())

    def tokenize_texts(texts: list[str], length: int) -> Tensor:
        model.enable_truncation(length)
        model.enable_padding(pad_id=model.token_to_id("<pad>"), length=length)
        encodings = model.encode_batch_fast([canonicalize_text(text) for text in texts])
        return torch.from_numpy(np.array([encoding.ids for encoding in encodings], np.int64))

    return tokenize_texts
