"""Caption generation with a language model. The prompts are in generation.yaml."""

import math
from collections import Counter
from pathlib import Path
from typing import Literal

import polars as pl
import yaml
from pydantic import Field, field_validator

from pipeline_lib.captions.cleaning import extract_captions, normalize_caption
from pipeline_lib.captions.sampling import sample_class_groups
from pipeline_lib.errors import InputError
from pipeline_lib.llm.chat import LlmParams, Request, Response, Task
from pipeline_lib.llm.client import Job, run_jobs
from pipeline_lib.settings import Settings
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

MAX_CAPTIONS = 5_000_000
STYLES = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


class GenerateParams(Settings):
    per_class: int = Field(ge=0)
    style: list[Literal["keywords", "list", "scene"]] = Field(min_length=1)
    temperature: float = Field(ge=0, le=2)

    @field_validator("style", mode="before")
    @classmethod
    def _wrap_single_style(cls, style: object) -> object:
        return style if isinstance(style, list) else [style]

    def with_caption_limit(self, limit: int | None, class_count: int) -> GenerateParams:
        """Return a copy that requests at most `limit` captions in total, since no more would be kept."""
        max_per_class = self.per_class if limit is None else limit // class_count
        return self.model_copy(update={"per_class": min(self.per_class, max_per_class)})


def _format_subject(definition: ClassDefinition) -> str:
    return f"{definition.phrase} ({definition.description})" if definition.description else definition.phrase


def plan_requests(vocabulary: Vocabulary, params: GenerateParams, seed: int) -> list[Job]:
    """Return one job per style. The entries of `params.style` share each class's captions evenly.

    A style that is listed twice gets two shares in one job, because equal jobs would repeat their requests.
    """
    if params.per_class * len(vocabulary) > MAX_CAPTIONS:
        raise InputError(
            f"generate.per_class = {params.per_class} for {len(vocabulary)} classes exceeds "
            f"the limit of {MAX_CAPTIONS:,} captions"
        )
    shares: Counter[str] = Counter()
    for index, name in enumerate(params.style):
        shares[name] += len(range(index, params.per_class, len(params.style)))
    jobs: list[Job] = []
    for style_name, share in shares.items():
        style = STYLES[style_name]
        groups = sample_class_groups(
            vocabulary, math.ceil(share / style["sentences"]), style["classes"], seed
        )
        requests = [
            Request(", ".join(_format_subject(vocabulary.definitions[i]) for i in group), request_seed)
            for group, request_seed in groups
        ]
        task = Task(**style["task"], temperature=params.temperature, one_sentence=style["sentences"] == 1)
        jobs.append((task, requests))
    return jobs


def collect_captions(responses: list[Response]) -> pl.DataFrame:
    """Return the captions in `responses`, with the columns `text` and `reason` (null if kept)."""
    seen, rows = set(), []
    for response in responses:
        for text, reason in extract_captions(response):
            if reason is None:
                key = normalize_caption(text)
                reason = "duplicate" if key in seen else None
                seen.add(key)
            rows.append((text, reason))
    return pl.DataFrame(rows, schema={"text": pl.String, "reason": pl.String}, orient="row")


def generate_captions(
    vocabulary: Vocabulary, params: GenerateParams, llm: LlmParams, seed: int, cache_directory: Path
) -> tuple[pl.DataFrame, dict[str, int]]:
    """Generate captions for every class.

    Args:
        vocabulary: The classes.
        params: The number and style of the captions.
        llm: The language model.
        seed: The seed from which each request's classes and sampling seed are derived.
        cache_directory: The directory of the response cache.

    Returns:
        The captions and the usage counts. The captions have the columns `text`, `reason` (null if kept) and
        `written_for` (the class index, if the request named one class). The counts include cached
        responses, so they are reproducible.

    Raises:
        InputError: If the model fails, or generates no usable caption.
    """
    jobs = plan_requests(vocabulary, params, seed)
    requests = [request for _, job_requests in jobs for request in job_requests]
    responses = run_jobs(llm, jobs, cache_directory)
    class_by_subject = {_format_subject(definition): index for index, definition in enumerate(vocabulary)}
    requested_classes = [
        class_by_subject.get(request.text)
        for request, response in zip(requests, responses, strict=True)
        for _ in extract_captions(response)
    ]
    captions = collect_captions(responses).with_columns(
        written_for=pl.Series(requested_classes, dtype=pl.Int32)
    )
    kept_count = captions["reason"].null_count()
    if responses and not kept_count:
        reason = captions["reason"].mode().sort()[0]
        if reason == "cut off":
            advice = "A reasoning model needs llm.reasoning_tokens"
        else:
            advice = "Its responses are cached: change the seed to request new ones"
        raise InputError(f"{llm.model} generated no usable caption (mostly '{reason}'). {advice}")
    return captions, {
        "requests": len(requests),
        "prompt_tokens": sum(response.prompt_tokens for response in responses),
        "completion_tokens": sum(response.completion_tokens for response in responses),
        "captions": kept_count,
    }
