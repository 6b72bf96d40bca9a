import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gramtorch
from gramtorch.analysis.selection import greedy
from tests.support.layers import error
from tests.support.models import documents, loop_gram, lora_model
from tests.support.tracing import trace_gram

DOCS, QUERIES = documents([9, 30, 2, 17, 24, 17, 5, 11, 8, 13]), documents([7, 12, 4], 5)


@pytest.mark.parametrize("memory", [None, "0.1MB"])
def test_plain_ranking_is_by_the_mean_score(memory):
    model = lora_model()
    expected = loop_gram(model, DOCS + QUERIES)[:10, 10:].mean(1).topk(4).indices
    assert gramtorch.select(model, DOCS, QUERIES, 4, memory=memory, score="step").equal(expected)
    expected = trace_gram(model, DOCS, QUERIES)[:10, 10:].mean(1).topk(4).indices
    assert gramtorch.select(model, DOCS, QUERIES, 4, memory=memory).equal(expected)


def test_the_ridge_passes_over_repeats():
    model, docs = lora_model(), DOCS + QUERIES * 3
    for lambda0, distinct in (None, 1), (1e6, 1), (0.1, 3):
        chosen = gramtorch.select(model, docs, QUERIES, 3, lambda0=lambda0).tolist()
        assert min(chosen) >= 10
        assert len({i % 3 for i in chosen}) == distinct


@given(st.integers(0, 99), st.sampled_from([0.01, 1.0, 40.0]))
def test_each_choice_explains_most_of_the_query(seed, lambda0):
    features = torch.randn(
        31, 20, generator=torch.Generator().manual_seed(seed), device="cpu"
    ).double()
    gram, scores = features[1:] @ features[1:].T, features[1:] @ features[0]
    system = gram + lambda0 * gram.diagonal().mean() * torch.eye(30, device="cpu")
    chosen = greedy(gram, scores, 4, lambda0)

    def explained(rows):
        weights = torch.linalg.solve(system[rows][:, rows], scores[rows])
        return float(weights @ scores[rows]) if weights[-1] > 0 else -1

    for step in range(4):
        rest = set(range(30)) - set(chosen[:step])
        assert chosen[step] == max(rest, key=lambda i: explained([*chosen[:step], i]))


@pytest.mark.parametrize(("k", "lambda0"), [(0, None), (11, None), (11, 1), (2.5, None), (2, 0)])
def test_bad_arguments(k, lambda0):
    with pytest.raises(ValueError, match=r"^(k|lambda0): expected"):
        gramtorch.select(lora_model(), DOCS, QUERIES, k, lambda0=lambda0)


@pytest.mark.parametrize("precond", ["identity", "adam"])
def test_ridge_scores_for_queries(precond):
    model, subsets, lambdas = lora_model(), [[0, 3, 5], [7, 7]], [0.5, 40.0]
    frozen = gramtorch.fit_preconditioner(model, DOCS, precond)
    whole = gramtorch.gram(model, DOCS + QUERIES, precond=frozen)
    path = gramtorch.RidgePath(lambdas)
    expected = path(whole, subsets)[:, :, 10:]
    assert error(path(whole[:10, :10], subsets, whole[:10, 10:]), expected) < 1e-5
    found = gramtorch.ridge_scores(model, DOCS, subsets, lambdas, queries=QUERIES, precond=precond)
    assert error(found, expected) < 1e-4
    with pytest.raises(ValueError, match=r"document 7 \(docs\[7\]\)"):
        gramtorch.ridge_scores(model, [*DOCS[:7], {"input_ids": [999]}], subsets, queries=QUERIES)
