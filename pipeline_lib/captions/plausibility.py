"""The plausibility filter of TAI++: could the scene in a caption occur in reality?

A small model nearly always generates the same answer, but its token probabilities do rank the captions.
The score is therefore the probability of "Likely" relative to "Unlikely".
"""

from collections.abc import Sequence
from pathlib import Path

import polars as pl
import yaml
from pydantic import Field

from pipeline_lib.errors import InputError
from pipeline_lib.llm.chat import LlmParams, Request, Task
from pipeline_lib.llm.client import request_completions
from pipeline_lib.settings import Settings

PLAUSIBILITY_TASK = Task(**yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes()))


class PlausibilityParams(Settings):
    enabled: bool
    threshold: float = Field(0.15, ge=0, le=1)
    llm: LlmParams = LlmParams(backend="local", model="HuggingFaceTB/SmolLM2-1.7B-Instruct")


def score_plausibility(texts: Sequence[str], llm: LlmParams, cache_directory: Path) -> list[float | None]:
    """Return the probability of "Likely" for each text, or None where the model gave neither answer."""
    return [
        response.probability
        for response in request_completions(
            llm, PLAUSIBILITY_TASK, [Request(text) for text in texts], cache_directory
        )
    ]


def mark_implausible_captions(
    captions: pl.DataFrame, params: PlausibilityParams, cache_directory: Path
) -> pl.DataFrame:
    """Score the captions that are not yet dropped, and drop those below `params.threshold`.

    Args:
        captions: A table with the columns `text` and `reason` (null if kept).
        params: The threshold and the model. If not `params.enabled`, no caption is scored.
        cache_directory: The directory of the response cache.

    Returns:
        `captions` with a `plausibility` column, and the reason "implausible" where it applies.

    Raises:
        InputError: If the model fails, or never gives either answer.
    """
    texts = captions.filter(pl.col("reason").is_null())["text"].to_list() if params.enabled else []
    scores = dict(zip(texts, score_plausibility(texts, params.llm, cache_directory), strict=True))
    if scores and all(score is None for score in scores.values()):
        raise InputError(
            f"{params.llm.model} never answered likely or unlikely. "
            "A reasoning model needs plausibility.llm.reasoning_tokens"
        )
    column = pl.Series("plausibility", [scores.get(text) for text in captions["text"]], dtype=pl.Float64)
    verdict = pl.when(pl.col("plausibility") < params.threshold).then(pl.lit("implausible"))
    return captions.with_columns(column).with_columns(reason=pl.coalesce("reason", verdict))
