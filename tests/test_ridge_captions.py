"""How captions change the ridge head of a tagger from class names."""

import torch

from pipeline_lib.backbones.features import unit
from pipeline_lib.captions.templates import build_template_captions
from pipeline_lib.methods import ridge
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.recipes import load_recipe_params
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.store.shards import MemoryShards
from pipeline_lib.training.corpus import Corpus, get_text_encoder
from pipeline_lib.vocabulary.vocabulary import Vocabulary

VOCABULARY = Vocabulary.from_names(["goat", "ladder", "kettle"])
CAPTIONS = [
    ("A goat stands next to a ladder in a muddy yard.", [0, 1]),
    ("Two children feed a goat through a wire fence.", [0]),
    ("A painter climbs a ladder outside a shop.", [1]),
    ("Steam rises from a copper kettle on the stove.", [2]),
    ("Cyclists cross an old stone bridge in thick fog.", []),
]


def learn_class_heads(backbone, captions):
    """Return the classes' vectors, and their prompts less the mean reference concept."""
    encoder, cache = get_text_encoder(backbone), get_cache_directory()
    captions = captions + build_template_captions(VOCABULARY)
    rows = encoder.encode_cached([text for text, _ in captions], cache)
    records = ({"labels": labels, "vectors": row} for (_, labels), row in zip(captions, rows, strict=True))
    corpus = Corpus(MemoryShards(records, encoder.dim), len(VOCABULARY))
    data = TrainingData(backbone, VOCABULARY, corpus, 0, cache)
    tensors = ridge.learn(data, ridge.Params(**load_recipe_params("fast")["ridge"]))
    return tensors["head"][: len(VOCABULARY)], data.class_embeddings.prompts - data.reference_embeddings.mean


def test_captions_change_direction_but_not_prompt_margin(backbones):
    template_heads, prompts = learn_class_heads(backbones["vit"], [])
    caption_heads, _ = learn_class_heads(backbones["vit"], CAPTIONS)
    assert ((unit(caption_heads) - template_heads).norm(dim=1) > 0.01).all()
    torch.testing.assert_close((caption_heads * prompts).sum(1), (template_heads * prompts).sum(1))


def test_heads_without_captions_have_unit_length(backbones):
    heads, _ = learn_class_heads(backbones["vit"], [])
    torch.testing.assert_close(heads.norm(dim=1), torch.ones(len(VOCABULARY)))
