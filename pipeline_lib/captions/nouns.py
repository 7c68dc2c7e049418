"""The noun filter, which finds the classes that a caption names.

Multi-word phrases are matched longest first, so "hot dog" does not match "dog". Rules on the neighbouring
words (nouns.yaml) then exclude adjectives, verbs and negated nouns. NLTK's part-of-speech tagger is not used:
it needs a download, and it tags many nouns as verbs in captions, which are seldom full sentences.
"""

from collections import defaultdict
from pathlib import Path

import yaml
from nltk.tokenize import MWETokenizer
from pydantic import TypeAdapter

from pipeline_lib.vocabulary.dictionary import get_built_in_words, has_dictionary_sense
from pipeline_lib.vocabulary.vocabulary import Vocabulary
from pipeline_lib.vocabulary.words import WordList, get_noun_forms, tokenize

_RULES_FILE = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
WORD_LISTS = {name: set(TypeAdapter(WordList).validate_python(words)) for name, words in _RULES_FILE.items()}
VERBS = {form for verb in WORD_LISTS["verbs"] for form in get_noun_forms(verb)}


class NounFilter:
    def __init__(self, vocabulary: Vocabulary, *, use_dictionary: bool = True) -> None:
        """Without `use_dictionary`, only the user's own names and synonyms match."""
        self._noun_labels: dict[str, set[int]] = defaultdict(set)
        # Terms with an unusual sense, such as "orange: the colour", match as any part of speech.
        self._unconditional_labels: dict[str, set[int]] = defaultdict(set)
        for index, definition in enumerate(vocabulary):
            table = self._noun_labels if has_dictionary_sense(definition) else self._unconditional_labels
            labels = [index, *vocabulary.get_ancestors(index)]
            for term in [
                definition.name,
                definition.phrase,
                *definition.synonyms,
                *(get_built_in_words(definition) if use_dictionary else []),
            ]:
                for phrase in _list_inflections(term):
                    table[phrase].update(labels)
        compounds = [phrase for compound in WORD_LISTS["compounds"] for phrase in _list_inflections(compound)]
        known = [*self._noun_labels, *self._unconditional_labels, *compounds]
        self._phrase_tokenizer = MWETokenizer(
            [phrase.split() for phrase in known if " " in phrase], separator=" "
        )

    def find_labels(self, caption: str) -> list[int]:
        """Return the indices of the classes that `caption` names, and of their ancestors."""
        words = [".", ".", *self._phrase_tokenizer.tokenize(tokenize(caption)), ".", "."]
        found: set[int] = set()
        for index, word in enumerate(words[2:-2], 2):
            if (word in self._noun_labels or word in self._unconditional_labels) and not _is_negated(
                words, index
            ):
                found.update(self._unconditional_labels.get(word, ()))
                if not _is_modifier(words, index) and not _is_verb(words, index):
                    found.update(self._noun_labels.get(word, ()))
        return sorted(found)


def _list_inflections(term: str) -> list[str]:
    """Return the singular and plural of `term`, as space-separated tokens."""
    *first_words, last_word = tokenize(term) or [term]
    endings = (
        {last_word}
        if last_word in WORD_LISTS["plural_only"]
        else get_noun_forms(last_word) - WORD_LISTS["plural_only"]
    )
    return [" ".join([*first_words, ending]) for ending in endings]


def _is_negated(words: list[str], index: int) -> bool:
    previous_word = words[index - 2] if words[index - 1] in ("a", "an", "any") else words[index - 1]
    return previous_word in WORD_LISTS["negations"]


def _is_modifier(words: list[str], index: int) -> bool:
    word, next_word = words[index], words[index + 1]
    if word not in WORD_LISTS["modifiers"]:
        return False
    if word in WORD_LISTS["colours"]:
        conjuncts = [
            words[index + 2 * side] for side in (-1, 1) if words[index + side] in ("and", "or", ",", "&")
        ]
        if not WORD_LISTS["colours"].isdisjoint(conjuncts) or words[index - 1] in (
            "in",
            "is",
            "are",
            "painted",
        ):
            return True
    if word == "couple" and next_word == "of":
        return True
    return (
        next_word[0].isalnum()
        and next_word not in WORD_LISTS["phrase_ends"]
        and not next_word.endswith("ing")
    )


def _is_verb(words: list[str], index: int) -> bool:
    if words[index] not in VERBS or words[index - 1] in WORD_LISTS["before_noun"]:
        return False
    if words[index - 1] == "to" and words[index - 2] in ("next", "close"):
        return False
    return words[index - 1] in WORD_LISTS["before_verb"] or words[index + 1] in WORD_LISTS["before_noun"]
