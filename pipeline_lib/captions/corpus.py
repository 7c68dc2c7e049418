"""The training corpus: generated captions, the user's captions and templates, with their labels."""

from collections import Counter
from typing import Any

import polars as pl
from pydantic import NonNegativeInt
from tqdm import tqdm

from pipeline_lib.captions.cleaning import normalize_caption
from pipeline_lib.captions.nouns import NounFilter
from pipeline_lib.captions.sampling import compute_stable_hash
from pipeline_lib.captions.templates import build_template_captions
from pipeline_lib.settings import Settings
from pipeline_lib.vocabulary.vocabulary import Vocabulary

CORPUS_SCHEMA = pl.Schema({"text": pl.String(), "labels": pl.List(pl.Int32), "source": pl.String()})
DROPPED_SCHEMA = pl.Schema({"text": pl.String(), "reason": pl.String(), "source": pl.String()})

MIN_CAPTIONS_PER_CLASS = 3

type LabelledCaption = tuple[str, list[int], str]  # a row of CORPUS_SCHEMA
type DroppedCaption = tuple[str, str, str]  # a row of DROPPED_SCHEMA


class NounsParams(Settings):
    limit: NonNegativeInt | None
    keep_unlabelled: bool
    # True is the papers' filter. With False, a caption also gets the class that it was generated for.
    dictionary: bool = True


def build_corpus(
    vocabulary: Vocabulary, generated: pl.DataFrame, user: pl.DataFrame, params: NounsParams, seed: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Label and deduplicate the captions, apply `params.limit`, and append the templates.

    Args:
        vocabulary: The classes.
        generated: The generated captions, with the columns `text`, `reason` and `written_for`.
        user: The user's captions, with `text` and `reason`. They take precedence over generated duplicates.
        params: The settings of the noun filter.
        seed: The seed that selects the captions if there are more than `params.limit`.

    Returns:
        The kept captions (`CORPUS_SCHEMA`), and those dropped here or earlier (`DROPPED_SCHEMA`).
    """
    sources = {"user": user.with_columns(written_for=None), "llm": generated}
    kept, dropped = _label_captions(vocabulary, sources, params)
    if params.limit is not None:
        selected = _select_balanced_subset(kept, params.limit, seed)
        for index, (text, _, source) in enumerate(kept):
            if index not in selected:
                dropped.append((text, "over the limit", source))
        kept = [caption for index, caption in enumerate(kept) if index in selected]
    kept += [(text, labels, "template") for text, labels in build_template_captions(vocabulary)]
    return pl.DataFrame(kept, CORPUS_SCHEMA, orient="row"), pl.DataFrame(
        dropped, DROPPED_SCHEMA, orient="row"
    )


def _label_captions(
    vocabulary: Vocabulary, sources: dict[str, pl.DataFrame], params: NounsParams
) -> tuple[list[LabelledCaption], list[DroppedCaption]]:
    noun_filter = NounFilter(vocabulary, use_dictionary=params.dictionary)
    seen_keys = set()
    kept: list[LabelledCaption] = []
    dropped: list[DroppedCaption] = []
    for source, frame in sources.items():
        rows = frame.select("text", "reason", "written_for").iter_rows()
        for text, reason, written_for in tqdm(rows, f"{source} captions", frame.height, delay=2):
            if reason is not None:
                dropped.append((text, reason, source))
                continue
            key, labels = normalize_caption(text), noun_filter.find_labels(text)
            if written_for is not None and not params.dictionary:
                labels = sorted({*labels, written_for, *vocabulary.get_ancestors(written_for)})
            if key in seen_keys:
                dropped.append((text, "duplicate", source))
            elif labels or params.keep_unlabelled:
                kept.append((text, labels, source))
            else:
                dropped.append((text, "no class", source))
            seen_keys.add(key)
    return kept, dropped


def _select_balanced_subset(captions: list[LabelledCaption], limit: int, seed: int) -> set[int]:
    """Return the indices of `limit` captions, selected round-robin over the classes.

    Within a class, captions are ordered by the hash of their text, so adding captions preserves the order.
    Unlabelled captions count as one more class.
    """
    shuffled = sorted(range(len(captions)), key=lambda i: compute_stable_hash(seed, captions[i][0]))
    counts: Counter[int] = Counter()
    ranks = {}
    for i in shuffled:
        labels = captions[i][1] or [-1]
        ranks[i] = min(counts[label] for label in labels)
        counts.update(labels)
    return set(sorted(shuffled, key=ranks.__getitem__)[:limit])


def summarize_corpus(vocabulary: Vocabulary, kept: pl.DataFrame, dropped: pl.DataFrame) -> dict[str, Any]:
    """Return the caption counts, where generated + user + templates = rejected + kept."""
    sources = Counter(kept["source"]) + Counter(dropped["source"])
    per_class = Counter(kept["labels"].explode())
    non_template_counts = Counter(kept.filter(pl.col("source") != "template")["labels"].explode())
    return {
        "generated": sources["llm"],
        "user": sources["user"],
        "templates": sources["template"],
        "rejected": dict(sorted(Counter(dropped["reason"]).items())),
        "kept": kept.height,
        "per_class": {name: per_class[index] for index, name in enumerate(vocabulary.names)},
        "short_of_text": [
            name for i, name in enumerate(vocabulary.names) if non_template_counts[i] < MIN_CAPTIONS_PER_CLASS
        ],
    }
