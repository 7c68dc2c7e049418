"""Parsing of responses: the text without the model's reasoning, and the classification result.

Responses are cached verbatim and parsed on every read, so changes here also apply to cached responses.
"""

import re

from pipeline_lib.llm.chat import Response, Task

REASONING_TAG = r"(?:think|thinking|thought|reasoning)"
# Some chat templates open the tag in the prompt, so the response only closes it.
REASONING = re.compile(
    rf"(?:<{REASONING_TAG}>|\[THINK\]).*?(?:</{REASONING_TAG}>|\[/THINK\]|$)|^.*(?:</{REASONING_TAG}>|\[/THINK\]|\|>final<\|message\|>)",
    re.I | re.S,
)
# With such a template, truncated reasoning has no tag at all.
UNTAGGED_REASONING = re.compile(
    r"(?:okay|alright|hmm+|so|first),? (?:so|the user|let|i|we)\b|the user\b|(?:we|i) need to\b|let me think",
    re.I,
)
NEGATION_BEFORE = re.compile(
    r"(?:\b(?:not|never|hardly|less|least|far from)|n['’]t)\b(?:[\s*_-]+\w+){0,3}[\s*_\"'-]*$"
)
NEGATION_AFTER = re.compile(r"[ *_]+(?:not|impossible)\b|[ *_]*[?:][ *_]*no\b")


def parse_response(task: Task, response: Response) -> Response:
    """Return `response` without reasoning, and with the probability that its text implies."""
    text = _strip_reasoning(response)
    if not task.answers:
        return response._replace(text=text)
    first, second = (answer.lower() for answer in task.answers)
    verdict = re.sub(rf"\b{first}\W+(?:or\W+)?{second}\b\??", "", text.lower())  # an echo of the question
    match = re.search(rf"(?<![a-z])({first}|{second})(?![a-z])", verdict)
    if match is None:
        return response._replace(text=text, probability=None)
    is_negated = bool(NEGATION_BEFORE.search(verdict, 0, match.start())) != bool(
        NEGATION_AFTER.match(verdict, match.end())
    )
    # The stored probability is that of the first token, so it applies only if the answer starts there.
    if (
        response.probability is not None
        and response.text.lower() == verdict
        and match.start() == 0
        and not is_negated
    ):
        return response
    return response._replace(text=text, probability=float((match[1] == first) != is_negated))


def is_empty_response(task: Task, response: Response) -> bool:
    """Return whether `response` is unusable but not a refusal, as when reasoning took all its tokens."""
    if response.finish_reason == "refused":
        return False
    parsed = parse_response(task, response)
    return parsed.probability is None if task.answers else not parsed.text


def _strip_reasoning(response: Response) -> str:
    text, tag_count = REASONING.subn("", response.text)
    if response.finish_reason == "cut off" and not tag_count and UNTAGGED_REASONING.match(text):
        return ""
    return text.strip()
