"""Step 2 of the default algorithm: text embeddings of the classes.

Input: the vocabulary, and the reference embeddings of step 1 (reference_embeddings.py).
Output: `ClassEmbeddings`, for step 3 (class_matching.py) and step 5 (calibration/calibration_features.py).

The reference concepts are English and unambiguous. To make the classes comparable with them, this step
removes the language direction from names in other languages, and resolves English names with two senses.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline_lib.backbones.features import unit
from pipeline_lib.captions.templates import LANGUAGES, Language, format_class_sentence, get_language
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from pipeline_lib.vocabulary.reference_concepts import REFERENCE_CONCEPTS
from pipeline_lib.vocabulary.vocabulary import Vocabulary

LANGUAGE_TEMPLATE_COUNT = 3  # the templates that estimate a language's mean embedding
# Cosines of whitened embeddings.
MIN_SENSE_SIMILARITY = 0.6  # between a name and a concept that is one of its senses
MAX_SENSE_OVERLAP = 0.5  # between two concepts that are distinct senses
MIN_SENSE_MARGIN = 0.15  # by which a sentence must be more similar to one sense than to the other

type EmbedFunction = Callable[[Sequence[str]], Tensor]


class SensePair(NamedTuple):
    """The two senses of an ambiguous class name, as indices of reference concepts."""

    intended: int
    other: int


class ClassEmbeddings:
    """The classes of a vocabulary in the text encoder's embedding space.

    Attributes:
        reference: The reference embeddings.
        sentences: [C, D], the embedding of the one sentence that defines each class.
        prompts: [C, D], the mean embedding of each class's templates. A description has half of the weight.
        senses: By class index, the senses of each ambiguous name that was resolved.
    """

    def __init__(self, vocabulary: Vocabulary, reference: ReferenceEmbeddings, embed: EmbedFunction) -> None:
        self.reference = reference
        self._embed = embed
        self._language = get_language(vocabulary.language)
        self._is_english = self._language is LANGUAGES["en"]
        if not self._is_english:
            language_mean = self._compute_language_mean(self._language)
            self._english_mean = self._compute_language_mean(LANGUAGES["en"])
            self._language_direction = unit(language_mean - self._english_mean)

        sentences = [format_class_sentence(definition, vocabulary.language) for definition in vocabulary]
        self.sentences = self.remove_language_direction(embed(sentences))
        has_description = torch.tensor([bool(definition.description) for definition in vocabulary])
        template_means = self._embed_templates([definition.phrase for definition in vocabulary])
        self.prompts = template_means.lerp(self.sentences, has_description[:, None] / 2)
        self.senses: dict[int, SensePair] = {}
        if self._is_english:
            self._resolve_senses(vocabulary)

    def remove_language_direction(self, vectors: Tensor) -> Tensor:
        """Remove from embeddings [N, D] the component that only encodes their language.

        Whitening would amplify that component as if it were semantic.
        """
        if self._is_english:
            return vectors
        vectors = vectors.float()
        coordinates = (vectors - self._english_mean) @ self._language_direction
        return self.reference.project(vectors - coordinates[:, None] * self._language_direction)

    def has_intended_sense(self, class_index: int, vectors: Tensor) -> Tensor:
        """Return a mask [N] of the sentences [N, D] that clearly use an ambiguous class's intended sense."""
        intended, other = self.reference.whitened[list(self.senses[class_index])]
        return self.reference.whiten(vectors) @ (intended - other) > MIN_SENSE_MARGIN

    def _compute_language_mean(self, language: Language) -> Tensor:
        templates = language.templates[:LANGUAGE_TEMPLATE_COUNT]
        sentences = [template.format(word) for template in templates for word in language.words]
        return self._embed(sentences).mean(0)

    def _embed_templates(self, phrases: Sequence[str]) -> Tensor:
        """Return each phrase's mean embedding [N, D] over the language's templates."""
        total = torch.zeros(())
        for template in self._language.templates:
            vectors = self._embed([template.format(phrase) for phrase in phrases])
            total = total + self.remove_language_direction(vectors)
        return total / len(self._language.templates)

    def _resolve_senses(self, vocabulary: Vocabulary) -> None:
        """Replace the embeddings of each ambiguous name by those of its intended sense.

        The reference concepts list an ambiguous word as compounds, such as "fruit bat" and "baseball bat".
        The class's description selects one of them. Without a description, the other classes do.
        """
        concepts_by_last_word = defaultdict(list)
        for concept_index, concept in enumerate(REFERENCE_CONCEPTS):
            concepts_by_last_word[concept.split()[-1]].append(concept_index)
        classes = self.reference.whiten(self.sentences)
        for index, definition in enumerate(vocabulary):
            candidates = concepts_by_last_word.get(definition.phrase, [])
            if len(candidates) < 2 or definition.phrase in REFERENCE_CONCEPTS:
                continue
            is_this_class = torch.arange(len(classes)) == index
            context = classes[is_this_class if definition.description else ~is_this_class]
            senses = self._select_sense(definition.phrase, candidates, context)
            if senses is not None:
                self.senses[index] = senses
                self.sentences[index] = self.reference.vectors[senses.intended]
                self.prompts[index] = self._embed_templates([REFERENCE_CONCEPTS[senses.intended]])[0]

    def _select_sense(self, phrase: str, candidates: list[int], context: Tensor) -> SensePair | None:
        """Return the senses of `phrase` if the whitened sentences `context` [N, D] support exactly one."""
        concepts = self.reference.whitened
        name = self.reference.whiten(self._embed([self._language.templates[0].format(phrase)]))[0]
        similarities, nearest = (concepts[candidates] @ name).topk(2)
        pair = torch.tensor(candidates)[nearest]
        overlap = concepts[pair].prod(0).sum()
        if not len(context) or similarities[1] < MIN_SENSE_SIMILARITY or overlap > MAX_SENSE_OVERLAP:
            return None
        margins = context @ (concepts[pair[0]] - concepts[pair[1]])
        support, order = torch.stack([margins.max(), -margins.min()]).sort(descending=True)
        if support[0] >= MIN_SENSE_MARGIN > support[1]:
            return SensePair(*pair[order].tolist())
        return None
