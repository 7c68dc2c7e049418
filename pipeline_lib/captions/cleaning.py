"""Extraction of captions from a response, without list markers and commentary."""

import re
from typing import NamedTuple

from pipeline_lib.llm.chat import Response

MIN_WORDS, MAX_WORDS = 3, 50
LIST_MARKERS = re.compile(r"^(?:[-*•>#]+\s*|\(?\d+[.):]\s+|(?:sentence|caption|answer)\s*\d*\s*:\s*)+", re.I)
QUOTES = " \"'“”‘’`"
INTRODUCTION = re.compile(r"^(?:sure|certainly|of course|okay|here(?:'s| is| are))\b[^:]*:", re.I)
COMMENTARY = re.compile(
    r"^(?:sure|certainly|of course|okay|note|let me know|i hope|hope th|feel free|would you like)\b"
    r"|^(?:these|this|the above) (?:sentence|caption)s?\b|:$",
    re.I,
)
REFUSAL = re.compile(r"^(?:i'm sorry|i am sorry|sorry|i can(?:no|')t|i'm unable|i apologi|as an ai)", re.I)


class Caption(NamedTuple):
    text: str
    reason: str | None = None  # why it is dropped; None if it is kept


def normalize_caption(text: str) -> str:
    """Return a deduplication key that ignores letter case, punctuation and spacing."""
    return " ".join(re.findall(r"\w+", text.casefold()))


def extract_captions(response: Response) -> list[Caption]:
    """Return the captions in `response`. An unusable response gives one dropped entry, so it is counted."""
    if response.finish_reason == "refused" or REFUSAL.match(response.text.replace("’", "'").strip()):
        return [Caption(response.text, "refused")]
    lines = [
        line
        for line in map(_strip_formatting, response.text.splitlines())
        if line and not COMMENTARY.search(line)
    ]
    if not lines:
        return [Caption(response.text, "cut off" if response.finish_reason == "cut off" else "empty")]
    captions = [Caption(line, _check_length(line)) for line in lines]
    if response.finish_reason == "cut off" and not lines[-1].endswith((".", "!", "?")):
        captions[-1] = Caption(lines[-1], "cut off")
    return captions


def _strip_formatting(line: str) -> str:
    line = INTRODUCTION.sub("", " ".join(line.replace("**", "").split()))
    return LIST_MARKERS.sub("", line.strip(QUOTES)).strip(QUOTES)


def _check_length(line: str) -> str | None:
    """Return the reason to drop `line`, or None if its word count is in range."""
    word_count = len(line.split())
    if word_count < MIN_WORDS:
        return "too short"
    if word_count > MAX_WORDS:
        return "too long"
    return None
