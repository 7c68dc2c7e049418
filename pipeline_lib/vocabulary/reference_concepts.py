"""The hierarchy of concepts that images commonly show, from reference_concepts.yaml."""

from pathlib import Path

import yaml

_CONTENT = yaml.load(
    Path(__file__).with_suffix(".yaml").read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
)
HYPONYMS: dict[str, list[str]] = {hypernym: hyponyms.split(", ") for hypernym, hyponyms in _CONTENT.items()}
REFERENCE_CONCEPTS = list(
    dict.fromkeys(concept for hypernym, hyponyms in HYPONYMS.items() for concept in [hypernym, *hyponyms])
)


def get_hyponyms(hypernym: str) -> list[str]:
    """Return all concepts below `hypernym`, such as seating, chair and couch for "furniture"."""
    descendants = (
        concept for child in HYPONYMS.get(hypernym, []) for concept in [child, *get_hyponyms(child)]
    )
    return list(dict.fromkeys(descendants))
