"""Built-in synonyms for the classes of VOC, COCO and NUS-WIDE, as in the papers' noun filter.

The user's synonyms replace the built-in ones. If the user describes an ambiguous name ("mouse: the rodent"),
its entry applies only if the description has the entry's sense.
"""

from pathlib import Path

import yaml
from pydantic import Field

from pipeline_lib.settings import Settings
from pipeline_lib.vocabulary.reference_concepts import get_hyponyms
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, normalize_spelling
from pipeline_lib.vocabulary.words import WordList, singularize, tokenize


class DictionaryEntry(Settings):
    """An entry of dictionary.yaml, which documents the fields."""

    words: WordList = Field(default=[])
    also: WordList = Field(default=[])
    includes: WordList = Field(default=[])
    kinds: str = ""
    sense: WordList = Field(default=[])


def _normalize_phrase(name: str) -> str:
    *start, last = tokenize(name) or [name]
    return normalize_spelling(" ".join([*start, singularize(last)]))


_CONTENT = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
ENTRIES = {name: DictionaryEntry(**fields) for name, fields in _CONTENT.items()}
_ENTRY_NAMES = {
    _normalize_phrase(other): name for name, entry in ENTRIES.items() for other in [name, *entry.also]
}


def has_dictionary_sense(definition: ClassDefinition) -> bool:
    """Return False if the class's description or synonyms indicate another sense than its entry's."""
    name = _ENTRY_NAMES.get(_normalize_phrase(definition.phrase))
    user_words = {
        singularize(word) for word in tokenize(" ".join([definition.description or "", *definition.synonyms]))
    }
    if name is None or not ENTRIES[name].sense or not user_words:
        return True
    return not user_words.isdisjoint(map(singularize, ENTRIES[name].sense + ENTRIES[name].words))


def get_built_in_words(definition: ClassDefinition) -> list[str]:
    """Return the words that indicate a class. One with no entry, such as "furniture", gets its hyponyms."""
    if definition.synonyms or not has_dictionary_sense(definition):
        return []
    name = _ENTRY_NAMES.get(_normalize_phrase(definition.phrase))
    if name is None:
        return get_hyponyms(definition.phrase) or get_hyponyms(singularize(definition.phrase))
    parts = [name, *ENTRIES[name].includes]
    return [word for part in parts for word in [part, *ENTRIES[part].words]] + get_hyponyms(
        ENTRIES[name].kinds
    )
