"""Compares the optimized implementations with direct transcriptions of the papers' equations."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline_lib.backbones.features import Features, unit
from pipeline_lib.backbones.low_rank import quantize_vectors
from pipeline_lib.methods import calip, concept, tai_pp, tip_adapter
from pipeline_lib.training.corpus import Captions
from pipeline_lib.training.losses import RankingParams, asymmetric_loss, contrastive_loss, ranking_loss

RANKING = RankingParams(scale=4, margin=1, centre=True)
seeds = st.integers(0, 1000).map(torch.manual_seed)
pytestmark = pytest.mark.usefixtures("full_precision")


@pytest.fixture(scope="module")
def full_precision():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORDSIGHT_PRECISION", "fp32")
        yield


def random_vectors(*shape):
    return unit(torch.randn(*shape, 8))


@given(seeds, st.integers(1, 5), st.integers(1, 5))
def test_ranking_loss_matches_equation_3(_, batch, classes):
    s, positive = torch.randn(batch, classes) / 4, torch.rand(batch, classes) < 0.4
    triples = product(range(batch), range(classes), range(classes))
    pairs = [
        max(0, 1 - 4 * s[k, i] + 4 * s[k, j]) for k, i, j in triples if positive[k, i] and not positive[k, j]
    ]
    assert ranking_loss(s, positive, RANKING).item() == pytest.approx(float(sum(pairs)) / batch, abs=1e-4)


@given(seeds)
def test_contrastive_loss_averages_both_directions(_):
    u, e = random_vectors(2, 4)
    exp = (u @ e.T / 0.2).exp()
    v2t = -sum(math.log(exp[i, i] / exp[i].sum()) for i in range(4)) / 4
    t2v = -sum(math.log(exp[i, i] / exp[:, i].sum()) for i in range(4)) / 4
    assert contrastive_loss("cross_entropy", u, e, RANKING, 0.2).item() == pytest.approx(
        (v2t + t2v) / 2, abs=1e-4
    )


def test_asymmetric_loss_ignores_unknown_labels():
    logits = torch.tensor([[0.8, 0.3, 0.04, 0.9]]).logit()
    expected = -0.2 * math.log(0.8) - 0.25**2 * math.log(0.75)
    assert asymmetric_loss(logits, torch.tensor([[1, 0, 0, -1]])).item() == pytest.approx(expected, abs=1e-5)


@given(seeds, st.floats(0, 1))
def test_adapter_matches_equation_4(_, lambda_):
    x, (first, second) = random_vectors(3), torch.randn(2, 8, 8)
    expected = unit((1 - lambda_) * (x @ first.T).relu() @ second.T + lambda_ * x)
    assert_close(tai_pp.apply_adapter(x, torch.stack([first, second]), lambda_), expected, atol=1e-4, rtol=0)


@given(seeds, st.lists(st.integers(1, 6), min_size=2, max_size=5))
def test_local_similarity_pools_tokens_per_caption(_, counts):
    tokens, prompts, order = (
        quantize_vectors(random_vectors(sum(counts))),
        random_vectors(3),
        torch.randperm(len(counts)),
    )
    captions = Captions(
        random_vectors(len(counts)), torch.zeros(len(counts), 3).to_sparse(), tokens, torch.tensor(counts)
    )
    similarities = [unit(caption_tokens) @ prompts.T for caption_tokens in tokens.split(counts)]
    expected = torch.stack([((40 * s).softmax(0) * s).sum(0) for s in similarities])[order]
    assert_close(captions.select(order, torch.device("cpu")).local_similarity(prompts, 40), expected)


@given(seeds, st.integers(1, 70), st.integers(1, 4))
def test_sequential_attention_matches_equation_2_for_any_text_count(_, count, levels):
    texts, queries = random_vectors(count), random_vectors(3)
    sizes = concept.compute_group_sizes(count, levels)
    assert len(sizes) == levels and math.prod(sizes) >= count
    expected = []
    for query in queries:  # Eq. 2 on vectors, with the last groups simply shorter
        v = list(texts)
        for level in range(1, levels + 1):
            stride = math.prod(sizes[level:])
            groups = [torch.stack(v[start::stride]) for start in range(min(stride, len(v)))]
            v = [(10 * group @ query).softmax(0) @ group for group in groups]
        expected += v
    tensors = {"mean": texts.mean(0), "axes": torch.eye(8), "bank": texts - texts.mean(0)}
    assert_close(
        concept.compute_guided_features(tensors, 10 * queries, levels),
        unit(torch.stack(expected)),
        atol=1e-4,
        rtol=0,
    )


@given(seeds)
def test_calip_and_tip_adapter_match_their_equations(_):
    features, T = Features.from_vectors(random_vectors(1), random_vectors(1, 6)), random_vectors(4)
    f, F = features.pooled[0], features.regions[0]
    updated_F, updated_T = (2 * F @ T.T).softmax(1) @ T, (3 * T @ F.T).softmax(1) @ F
    params = calip.Params(text_scale=2, visual_scale=3, beta2=0.5, beta3=0.25)
    expected = f @ T.T + 0.5 * f @ updated_T.T + 0.25 * updated_F.mean(0) @ T.T
    assert_close(calip.score({"prompts": T}, params, features).total[0], expected)

    keys, values = random_vectors(5), (torch.rand(5, 4) < 0.5).float()
    votes = sum(math.exp(-5 * (1 - f @ key)) * value for key, value in zip(keys, values, strict=True))
    scores = tip_adapter.score(
        {"prompts": T, "keys": keys, "values": values}, tip_adapter.Params(alpha=2, beta=5), features
    )
    assert_close(scores.total[0], 100 * f @ T.T + 2 * votes, atol=1e-4, rtol=0)
