"""The schema of a chat completion. `openai` does not validate what a server sends.

A response has been paid for, so a malformed optional field counts as missing and the text is kept.
"""

import json
import math
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError, WrapValidator

from pipeline_lib.llm.chat import FinishReason, Request, Response, Task

CHARACTERS_PER_TOKEN = 4  # an estimate that enforces `max_tokens` if a server reports no usage
FAILURE_REASONS = ("error", "abort", "insufficient_system_resource")  # finish reasons of an aborted response


def _validate_or_none(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


Lenient = WrapValidator(_validate_or_none)


class Token(BaseModel):
    token: str
    logprob: float
    top_logprobs: list[Token] | None = None


class Logprobs(BaseModel):
    content: list[Token] | None = None


class ContentPart(BaseModel):
    type: str = "text"
    text: Annotated[str | None, Lenient] = None


class Message(BaseModel):
    content: str | ContentPart | list[str | ContentPart] | None = None
    refusal: Any = None

    def list_parts(self) -> list[ContentPart]:
        parts = self.content if isinstance(self.content, list) else [self.content or ""]
        return [ContentPart(text=part) if isinstance(part, str) else part for part in parts]


class Choice(BaseModel):
    message: Message | None = None
    finish_reason: Annotated[str | None, Lenient] = None
    logprobs: Annotated[Logprobs | None, Lenient] = None
    error: Any = None


class Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Completion(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: Annotated[Usage | None, Lenient] = None

    @classmethod
    def parse(cls, body: str) -> Self:
        """Validate a response body. Lone surrogates, from a truncated emoji, are dropped: UTF-8 has none."""
        encoded = json.dumps(json.loads(body, strict=False), ensure_ascii=False).encode(errors="ignore")
        return cls.model_validate_json(encoded)

    def has_failed(self) -> bool:
        choice = self.choices[0]
        return (
            bool(choice.error)
            or choice.finish_reason in FAILURE_REASONS
            or not (choice.message or choice.finish_reason)
        )

    def to_response(self, task: Task, request: Request) -> Response:
        choice, usage = self.choices[0], self.usage or Usage()
        parts = (choice.message or Message()).list_parts()
        text = "".join(part.text or "" for part in parts if part.type in ("text", "output_text")).strip()
        prompt_length = sum(len(message["content"]) for message in task.build_messages(request.text))
        return Response(
            text,
            _get_finish_reason(choice),
            _compute_answer_probability(task, text, choice.logprobs),
            usage.prompt_tokens or prompt_length // CHARACTERS_PER_TOKEN,
            usage.completion_tokens or len(text) // CHARACTERS_PER_TOKEN,
        )


def _get_finish_reason(choice: Choice) -> FinishReason:
    message = choice.message or Message()
    has_refusal_part = any(part.type == "refusal" for part in message.list_parts())
    if message.refusal or has_refusal_part or choice.finish_reason == "content_filter":
        return "refused"
    return "cut off" if choice.finish_reason == "length" else "complete"


def _compute_answer_probability(task: Task, text: str, logprobs: Logprobs | None) -> float | None:
    """Return the probability of `task.answers[0]` from the first token, or None if that starts no answer."""
    if logprobs is None or not logprobs.content:
        return None
    candidates = [
        (token.token.strip().lower(), math.exp(min(token.logprob, 0)))
        for token in logprobs.content[0].top_logprobs or []
    ]
    answers = [answer.lower() for answer in task.answers]
    masses = [
        sum(probability for prefix, probability in candidates if prefix and answer.startswith(prefix))
        for answer in answers
    ]
    if any(mass and text.lower().startswith(answer) for mass, answer in zip(masses, answers, strict=True)):
        return masses[0] / sum(masses)
    return None
