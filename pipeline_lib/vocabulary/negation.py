"""Detects negated class names, such as "no people", and finds the class that each one negates."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from pipeline_lib.vocabulary.vocabulary import ClassDefinition, normalize_spelling

NEGATED_NAME = re.compile(
    r"(?P<prefix>no|not|non|without)(?P<separator>[ -]+)(?:(?:an?|any|the) )?(?P<phrase>[^\W\d].*)", re.I
)
ARTICLE = re.compile(r"^(?:with )?(?:(?:an?|any|the) )?", re.I)
# Traffic signs and idioms, whose negation word is part of the name.
LITERAL_NAME = re.compile(
    r"no[ -](?:parking|entry|stopping|standing|waiting|passing|overtaking|trespassing|outlet|exit|through"
    r"|(?:u|left|right)[ -]turns?|turns?|man['’]?s|bake|knead|frills|show socks?)\b|not safe for work",
    re.I,
)
# "No dogs sign" is probably a sign, and "no smoking" may be one.
AMBIGUOUS_PHRASE = re.compile(
    r".+ (?:sign|signage|symbol|icon|sticker|notice|poster|zone|area|allowed)s?|smoking", re.I
)
PRONOUNS = {"one": "person"}


def get_negated_phrase(name: str) -> str | None:
    """Return the part of `name` after its English negation word and article, or None if it has none."""
    match = NEGATED_NAME.fullmatch(name.replace("_", " "))
    return PRONOUNS.get(match["phrase"].lower(), match["phrase"]) if match else None


def is_english(language: str | None) -> bool:
    """Return whether a language code is English. "no" is a preposition in Portuguese, for example."""
    return re.split("[-_]", (language or "en").strip().lower())[0] == "en"


def resolve_negations(
    definitions: Sequence[ClassDefinition], detected_indices: Collection[int]
) -> list[ClassDefinition]:
    """Return `definitions` in which `negates` is the name of the positive class, if that is in the list.

    Args:
        definitions: The classes.
        detected_indices: The classes whose names are checked for a negation word.
    """
    phrases = {index: definition.negates for index, definition in enumerate(definitions)}
    for index in detected_indices:
        name = definitions[index].name
        if not phrases[index] and not LITERAL_NAME.match(name.replace("_", " ")):
            phrases[index] = get_negated_phrase(name)
    if not any(phrases.values()):
        return list(definitions)

    positives = [definition for index, definition in enumerate(definitions) if not phrases[index]]
    name_by_key = {
        _compute_key(synonym): definition.name for definition in positives for synonym in definition.synonyms
    }
    name_by_key |= {_compute_key(definition.name): definition.name for definition in positives}
    name_by_spelling = {normalize_spelling(definition.name): definition.name for definition in positives}
    resolved = list(definitions)
    for index, phrase in phrases.items():
        if phrase:
            definition = definitions[index]
            positive_name = name_by_key.get(_compute_key(phrase))
            positive_name = name_by_spelling.get(normalize_spelling(phrase), positive_name)
            if positive_name or definition.negates or not _is_ambiguous(definition.name):
                resolved[index] = replace(definition, negates=positive_name or phrase)
    return resolved


def _is_ambiguous(name: str) -> bool:
    """Return whether `name` is a negation only beside its positive class, like "non-stick pan"."""
    match = NEGATED_NAME.fullmatch(name.replace("_", " "))
    assert match
    prefix, phrase = match["prefix"].lower(), match["phrase"]
    is_compound_modifier = match["separator"] == "-" and " " in phrase  # as in "no-sew blanket"
    is_sign = prefix == "no" and AMBIGUOUS_PHRASE.fullmatch(phrase) is not None
    return prefix == "non" or is_compound_modifier or is_sign


def _compute_key(phrase: str) -> str:
    """Return a key that "people", "a person" and "with people" share."""
    from pipeline_lib.vocabulary.words import singularize, tokenize  # slow to import

    *first_words, last_word = tokenize(ARTICLE.sub("", phrase.replace("_", " "))) or [phrase]
    return normalize_spelling(" ".join([*first_words, singularize(last_word)]))
