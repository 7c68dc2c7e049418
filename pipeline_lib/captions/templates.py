"""Template sentences, which give every class some training text."""

from pathlib import Path
from typing import NamedTuple

import yaml

from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary


class Language(NamedTuple):
    templates: list[str]  # the first is the base template
    words: list[str]  # the same words in every language, for estimating its direction in embedding space


_TEMPLATES_FILE = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
LANGUAGES = {code: Language(**fields) for code, fields in _TEMPLATES_FILE.items()}


def get_language(code: str | None) -> Language:
    """Return the templates for `code`. A region, as in pt-BR, is ignored, and None means English."""
    base_code = (code or "en").strip().lower().replace("_", "-").partition("-")[0]
    if base_code not in LANGUAGES:
        raise InputError(f"there is no language '{code}': choose from {', '.join(sorted(LANGUAGES))}")
    return LANGUAGES[base_code]


def format_class_sentence(definition: ClassDefinition, language: str | None) -> str:
    """Return the base template filled with the class's phrase and description."""
    subject = (
        f"{definition.phrase}, {definition.description.rstrip('.')}"
        if definition.description
        else definition.phrase
    )
    return get_language(language).templates[0].format(subject)


def build_template_captions(vocabulary: Vocabulary) -> list[tuple[str, list[int]]]:
    """Return pairs of a sentence and its labels: the indices of the class and its ancestors."""
    templates, captions = get_language(vocabulary.language).templates, []
    for index, definition in enumerate(vocabulary):
        texts = [template.format(definition.phrase) for template in templates]
        texts += [templates[0].format(synonym) for synonym in definition.synonyms]
        if definition.description:
            texts.append(format_class_sentence(definition, vocabulary.language))
        captions += [(text, sorted([index, *vocabulary.get_ancestors(index)])) for text in texts]
    return captions
