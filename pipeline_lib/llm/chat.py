"""The settings, requests and responses that both language model backends share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, Self

from pydantic import Field, HttpUrl, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline_lib.settings import Settings

type FinishReason = Literal["complete", "cut off", "refused"]


class LlmParams(Settings):
    """The model to use, and the limits that apply to an endpoint."""

    backend: Literal["local", "openai"]
    model: str = Field(min_length=1)
    batch_size: PositiveInt = 256
    base_url: HttpUrl | None = None
    api_key_env: str | None = None
    concurrency: int = Field(default=16, ge=1, le=512)
    timeout: PositiveFloat = 60
    retries: NonNegativeInt = 10
    reasoning_tokens: NonNegativeInt = 0
    reasoning_effort: str | None = None
    max_requests: NonNegativeInt = 100_000
    max_tokens: NonNegativeInt = 30_000_000

    @model_validator(mode="after")
    def _validate_base_url(self) -> Self:
        if self.backend == "openai" and self.base_url is None:
            raise ValueError("the openai backend requires base_url, such as https://api.openai.com/v1")
        if self.base_url and (self.base_url.username or self.base_url.password):
            raise ValueError(
                "base_url must not contain credentials: name an environment variable in api_key_env"
            )
        return self


@dataclass(frozen=True)
class Task:
    """The prompt and sampling settings that many requests share. Every field is part of the cache key.

    Attributes:
        system: The system prompt.
        question: The template of the user message, with `{}` for a request's text.
        examples: Few-shot pairs of a text and the expected response.
        max_tokens: The maximum length of a response.
        temperature: The sampling temperature. 0 selects greedy decoding.
        one_sentence: Whether the local backend stops at the end of the first sentence.
        answers: For binary classification, two words. The response has the first one's probability.
    """

    system: str
    question: str
    examples: Sequence[Sequence[str]]
    max_tokens: int
    temperature: float = 0
    one_sentence: bool = False
    answers: Sequence[str] = ()

    def build_messages(self, text: str) -> list[dict[str, str]]:
        """Return the chat messages for a request's `text`."""
        messages = [{"role": "system", "content": self.system}]
        for example, answer in self.examples:
            messages.append({"role": "user", "content": self.question.format(example)})
            messages.append({"role": "assistant", "content": answer})
        return [*messages, {"role": "user", "content": self.question.format(text)}]


class Request(NamedTuple):
    text: str
    seed: int = 0


class Response(NamedTuple):
    text: str
    finish_reason: FinishReason = "complete"
    probability: float | None = None  # of `Task.answers[0]`
    prompt_tokens: int = 0
    completion_tokens: int = 0


type SaveCallback = Callable[[dict[Request, Response]], None]


class LlmBackend(Protocol):
    def complete(self, task: Task, requests: Sequence[Request], save: SaveCallback) -> None:
        """Pass responses to `save` as soon as they are ready. Each call of `save` is stored atomically."""
