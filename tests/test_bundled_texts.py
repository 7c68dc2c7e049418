"""The bundled sentence embeddings. Run this file as a script to write them again."""

import pytest
import torch

from pipeline_lib.backbones import bundled_texts, text_encoder
from pipeline_lib.backbones.bundled_texts import get_bundle_path, load_bundle, save_bundle
from pipeline_lib.backbones.features import unit, unpack_plain_rows
from pipeline_lib.backbones.text_encoder import TextEncoder
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.training.corpus import embed_texts
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from wordsight import Tagger

BACKBONE = "ViT-B-16-SigLIP2"
STALE_MESSAGE = "the bundled sentences are stale: run `python tests/test_bundled_texts.py`"


def collect_starter_sentences(monkeypatch):
    """Return the sorted sentences whose embeddings the tagger of `starter` is built from."""
    sentences, encode_cached = set(), TextEncoder.encode_cached

    def record_texts(encoder, texts, cache_directory):
        sentences.update(texts)
        return encode_cached(encoder, texts, cache_directory)

    monkeypatch.setattr(TextEncoder, "encode_cached", record_texts)
    Tagger.from_classes("starter")
    return sorted(sentences)


def unpack_vectors(rows, dim):
    return unit(unpack_plain_rows(list(rows), dim)[0])


def test_bundle_holds_exactly_the_sentences_of_starter(monkeypatch):
    monkeypatch.setattr(TextEncoder, "encode_rows", lambda *_: pytest.fail(STALE_MESSAGE))
    path = get_bundle_path(BACKBONE)
    assert list(path.parent.iterdir()) == [path], STALE_MESSAGE
    assert list(load_bundle(path)) == collect_starter_sentences(monkeypatch), STALE_MESSAGE


def test_bundled_vectors_match_the_text_encoder():
    encoder = TextEncoder(BACKBONE, tokens=False)
    sentences = list(load_bundle(get_bundle_path(BACKBONE)))[::600]
    (rows,) = encoder.encode_rows(sentences)
    whiten = ReferenceEmbeddings.load(BACKBONE).whiten
    expected = whiten(unpack_vectors(rows, encoder.dim))
    actual = whiten(embed_texts(encoder, sentences, get_cache_directory()))
    assert (expected * actual).sum(1).min() > 0.998, STALE_MESSAGE


def test_bundled_and_encoded_rows_keep_the_order_of_the_texts(backbones, tmp_path, monkeypatch):
    monkeypatch.setattr(bundled_texts, "BUNDLED_DIRECTORY", tmp_path)
    backbone = str(backbones["vit"])
    encoder = TextEncoder(backbone, tokens=False)
    bundled = unit(torch.randn(2, encoder.dim, generator=torch.Generator().manual_seed(0)))
    save_bundle(get_bundle_path(backbone), ["a cat", "ein Bär"], bundled)
    (rows,) = encoder.encode_rows(["a dog", "a car"])
    dog, car = unpack_vectors(rows, encoder.dim)

    actual = embed_texts(encoder, ["a dog", "ein Bär", "a car", "a cat", "a dog"], tmp_path / "cache")
    torch.testing.assert_close(
        actual, torch.stack([dog, bundled[1], car, bundled[0], dog]), atol=2e-3, rtol=0
    )
    # A bundled row has no token vectors, so it cannot replace a row that needs them.
    (row,) = TextEncoder(backbone, tokens=True).encode_cached(["a cat"], tmp_path / "cache")
    assert len(row) > len(rows[0])


def write_bundle():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")
        monkeypatch.setattr(text_encoder, "load_bundle", lambda _: {})
        sentences = collect_starter_sentences(monkeypatch)
        vectors = embed_texts(TextEncoder(BACKBONE, tokens=False), sentences, get_cache_directory())
    path = get_bundle_path(BACKBONE)
    for old_path in path.parent.glob("*.safetensors"):
        old_path.unlink()
    save_bundle(path, sentences, vectors)
    print(f"wrote {len(sentences)} sentences to {path}")


if __name__ == "__main__":
    write_bundle()
