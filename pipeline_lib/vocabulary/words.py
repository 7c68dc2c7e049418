"""Tokenization, and the singular and plural forms of English nouns."""

import re
import unicodedata
from functools import cache
from typing import Annotated

import inflect
from pydantic import BeforeValidator

# A list of words that a data file writes as one comma-separated string.
WordList = Annotated[list[str], BeforeValidator(lambda text: [word.strip() for word in text.split(",")])]

_TOKEN = re.compile(r"[^\W_]+|[^\w\s-]")  # hyphens and underscores separate words
_ENGLISH = inflect.engine()


def tokenize(text: str) -> list[str]:
    """Split `text` into case-folded words and punctuation marks."""
    return _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold().replace("’", "'"))


@cache
def singularize(word: str) -> str:
    # inflect treats any final s as a plural ending, as in "grass" and "bus".
    if len(word) < 3 or not word.isalpha() or word.endswith(("ss", "us")):
        return word
    return _ENGLISH.singular_noun(word) or word


@cache
def get_noun_forms(word: str) -> frozenset[str]:
    """Return the singular and plural forms of a noun. Unlike stemming, "train" does not match "training"."""
    if len(word) < 2 or not word.isalpha():
        return frozenset([word])
    singular = singularize(word)
    regular_plural = singular + ("es" if singular.endswith(("s", "x", "ch", "sh")) else "s")
    return frozenset([word, singular, regular_plural, _ENGLISH.plural_noun(singular)])
