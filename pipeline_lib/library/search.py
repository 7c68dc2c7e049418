"""Finds the images that show a text, or that are similar to another image.

A text becomes a tagger with one class. That tagger's probability is each image's score, so it decides both
the order and the matches, and a tag made from the same text selects the same images.
"""

import math
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.calibration.thresholds import DEFAULT_THRESHOLD
from pipeline_lib.errors import InputError
from pipeline_lib.library.index import Index
from pipeline_lib.photos import escape_undecodable_bytes
from pipeline_lib.tagger.builder import build_tagger
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.class_list import parse_class_strings
from pipeline_lib.vocabulary.negation import is_english, resolve_negations
from pipeline_lib.vocabulary.vocabulary import Vocabulary

SHORTLIST_SIZE = 1000  # views whose regions are read at a time
CALIBRATION_BATCH_SIZE = 150
CANDIDATES_PER_RESULT = 3  # both sizes grow with `top`
MAX_FULL_COUNT_SIZE = (
    4000  # among more images, a text search stops early and its match count is a lower bound
)
TAIL_FRACTION = 0.25  # such a search continues only if this last part of a shortlist or batch has a match
# The best image needs a probability of 0.5 among 20 images, 0.9 among 1,600, and never more than 0.95.
SMALL_INDEX_SIZE, MAX_REQUIRED_PROBABILITY = 20, 0.95
MIN_MATCH_COSINE = 0.75  # with SigLIP2, the closest image of an unrelated set usually stays below it
COSINE_BATCH_SIZE = 4096
MAX_QUERY_LENGTH = 300  # characters; the text encoder reads about 60 words


class SearchResult(NamedTuple):
    """The best `top` images of a search. `rows[:matches]` are those that match."""

    rows: list[int]  # of the index, best first
    scores: list[float]  # each row's own probability for a text, or its cosine for an image
    matches: int  # the number of matches found, which can exceed `top`; see MAX_FULL_COUNT_SIZE


def search(
    index: Index,
    query: str | Path | Image.Image | int,
    top: int = 20,
    *,
    rows: Sequence[int] | None = None,
    language: str | None = None,
) -> SearchResult:
    """Return the images of an index that best fit a query.

    Args:
        index: The images to search.
        query: A text, or an example image: a path, a PIL image, or a row of the index.
        top: The maximum number of images to return.
        rows: The rows of the index to search; by default all.
        language: The code of the text's language, such as "de". By default it is English.

    Returns:
        The best rows with their scores, and the number of matches. For a text and more than 4,000 images,
        that number is a lower bound.

    Raises:
        InputError: If `top` is below 1, or the text is empty or too long.

    Example:
        >>> result = search(index, "red bus")
        >>> [index.paths[row] for row in result.rows[: result.matches]]
    """
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    if isinstance(query, str):
        return search_class(index, build_query_tagger(query, index.encoder, language), top, rows=rows)
    (example,) = [index[[query]]] if isinstance(query, int) else index.encoder.encode_images([query])
    candidates = _get_candidate_rows(index, rows)
    batches = candidates.split(COSINE_BATCH_SIZE)
    cosines = torch.cat([index.pooled[batch].float() @ example.pooled[0] for batch in batches])
    return _select_best(candidates.numpy(), cosines.clamp_max(1).numpy(), MIN_MATCH_COSINE, top)


def search_class(
    index: Index, tagger: Tagger, top: int, *, rows: Sequence[int] | None = None
) -> SearchResult:
    """Search for the only class of a tagger from `build_query_tagger`. See `search` for the arguments."""
    candidates = _get_candidate_rows(index, rows)
    if not len(candidates):
        return SearchResult([], [], 0)
    probabilities = _score_candidates(index, tagger, candidates, top)
    scored_rows, scores = np.array(list(probabilities)), np.array(list(probabilities.values()))
    result = _select_best(scored_rows, scores, DEFAULT_THRESHOLD, top)
    if result.scores[0] < compute_required_probability(len(candidates)):
        return result._replace(matches=0)
    return result


def compute_required_probability(image_count: int) -> float:
    """Return the probability that the best image must reach. Among many, some reach 0.5 for any text."""
    odds = math.sqrt(max(1, image_count / SMALL_INDEX_SIZE))
    return min(odds / (1 + odds), MAX_REQUIRED_PROBABILITY)


def build_query_tagger(text: str, encoder: ImageEncoder, language: str | None = None) -> Tagger:
    """Build a tagger whose only class is `text`. As in `Tagger.with_class`, ": " starts a description."""
    query = " ".join(escape_undecodable_bytes(text).split())
    if not query:
        raise InputError("the query is empty: give a text such as 'red bus'")
    if len(query) > MAX_QUERY_LENGTH:
        raise InputError(f"the query has {len(query)} characters; the maximum is {MAX_QUERY_LENGTH}")
    if ": " in query:
        return build_tagger(parse_class_strings([query], language), encoder)
    definitions = Vocabulary.from_names([query]).definitions
    if is_english(language):
        definitions = tuple(resolve_negations(definitions, [0]))
    return build_tagger(Vocabulary(definitions, language), encoder)


def _get_candidate_rows(index: Index, rows: Sequence[int] | None) -> Tensor:
    return torch.arange(len(index)) if rows is None else torch.tensor(rows, dtype=torch.long)


def _select_best(rows: np.ndarray, scores: np.ndarray, threshold: float, top: int) -> SearchResult:
    best = np.lexsort((rows, -scores))[:top]
    return SearchResult(rows[best].tolist(), scores[best].tolist(), int((scores >= threshold).sum()))


class _StoppingRule(NamedTuple):
    """Decides whether a text search calibrates more images."""

    tail_fraction: float
    max_match_count: float

    def should_stop(self, rows: Sequence[int], probabilities: dict[int, float]) -> bool:
        """Return whether enough matches are found, or the tail of the ordered `rows` has none."""
        if sum(value >= DEFAULT_THRESHOLD for value in probabilities.values()) >= self.max_match_count:
            return True
        tail = rows[-math.ceil(self.tail_fraction * len(rows)) :]
        return all(probabilities.get(row, 0) < DEFAULT_THRESHOLD for row in tail)


def _score_candidates(index: Index, tagger: Tagger, candidates: Tensor, top: int) -> dict[int, float]:
    """Return probabilities by row, for the candidates that are most likely to match.

    Calibrating an image takes over a millisecond, so two cheaper scores decide what is calibrated first:
    the global vectors order the shortlists, and the ridge head orders the images within a shortlist.
    """
    shortlist_size = max(SHORTLIST_SIZE // index.encoder.views, CANDIDATES_PER_RESULT * top)
    batch_size = max(CALIBRATION_BATCH_SIZE, CANDIDATES_PER_RESULT * top)
    if len(candidates) > MAX_FULL_COUNT_SIZE:
        rule = _StoppingRule(TAIL_FRACTION, max_match_count=batch_size)
    else:
        rule = _StoppingRule(tail_fraction=1, max_match_count=math.inf)
    (sign,) = tagger.vocabulary.score_signs
    global_scores = sign * (index.pooled @ tagger.class_vectors[0].half())[candidates]
    ordered_rows = candidates[global_scores.argsort(descending=True, stable=True)].tolist()
    probabilities: dict[int, float] = {}
    for shortlist in batched(ordered_rows, shortlist_size, strict=False):
        for batch in batched(_sort_by_ridge_score(index, tagger, shortlist), batch_size, strict=False):
            scores = tagger.score_batches(index.batches(batch))[:, 0]
            probabilities.update(zip(batch, scores.tolist(), strict=True))
            if rule.should_stop(batch, probabilities):
                break
        if rule.should_stop(shortlist, probabilities):
            break
    return probabilities


def _sort_by_ridge_score(index: Index, tagger: Tagger, shortlist: Sequence[int]) -> list[int]:
    (ridge,) = tagger.scorers
    rows = sorted(shortlist)  # the cache is fastest in row order
    (sign,) = tagger.vocabulary.score_signs
    scores = sign * torch.cat([ridge.compute_totals(features)[:, 0] for features in index.batches(rows)])
    return torch.tensor(rows)[scores.argsort(descending=True, stable=True)].tolist()
