import pytest
import torch

import gramtorch
from tests.support.layers import error
from tests.support.models import (
    base_model,
    documents,
    inner_products,
    loop_gradients,
    lora_model,
    token_losses,
)

DOCS, (QUERY,) = documents((9, 14, 2, 17)), documents([11], seed=2)


def test_each_token_against_its_own_gradient():
    model = lora_model()
    scores = gramtorch.token_scores(model, DOCS, QUERY, reduction="sum")[1]
    each = loop_gradients(model, range(13), lambda model, t: token_losses(model, DOCS[1])[0][t])
    query = loop_gradients(model, [QUERY], lambda model, doc: token_losses(model, doc)[0].sum())
    assert error(scores[1:], inner_products(each, query)[:, 0]) < 1e-5
    assert not scores[:7].any()


@pytest.mark.parametrize("precond", ["identity", "adam", "muon", "riemannion", "ekfac"])
@pytest.mark.parametrize(
    "make", [lora_model, lambda: base_model("mixtral"), lambda: base_model("gpt2")]
)
def test_scores_add_up(make, precond):
    model = make()
    scores = gramtorch.token_scores(model, DOCS, QUERY, precond=precond)
    assert [len(own) for own in scores] == [9, 14, 2, 17]
    expected = gramtorch.gram(model, DOCS, [QUERY], precond=precond)[:, 0]
    assert error(torch.stack([own.sum() for own in scores]), expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "forward"), [("llama", True), ("gpt2", True), ("mixtral", False)]
)
def test_documents_share_batches(family, forward, monkeypatch):
    """Without forward mode, only those of one length do."""
    if not forward:
        monkeypatch.setattr("gramtorch.analysis.tokens._has_forward_mode", lambda *arguments: False)
    model, docs, done = base_model(family), documents((9, 5, 9, 9, 5)), []
    scores = gramtorch.token_scores(model, docs, QUERY, progress=done.append)
    assert done[1:] == ([5] if forward else [3, 2])
    for doc, own in zip(docs, scores, strict=True):
        assert error(own, gramtorch.token_scores(model, [doc], QUERY)[0]) < 1e-5


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mpt"])
def test_forward_mode_gives_what_two_backward_passes_do(family, monkeypatch):
    model, done = lora_model(family), []
    scores = gramtorch.token_scores(model, DOCS, QUERY, progress=done.append)
    assert max(done) > 1
    monkeypatch.setattr("gramtorch.analysis.tokens._has_forward_mode", lambda *arguments: False)
    assert error(torch.cat(scores), torch.cat(gramtorch.token_scores(model, DOCS, QUERY))) < 1e-5


def test_a_layer_with_no_forward_mode_takes_two_backward_passes():
    """BLOOM's activation is an autograd function that defines only a backward pass."""
    model, done = lora_model("bloom"), []
    scores = gramtorch.token_scores(model, DOCS, QUERY, reduction="sum", progress=done.append)[1]
    assert max(done) == 1
    each = loop_gradients(model, range(13), lambda model, t: token_losses(model, DOCS[1])[0][t])
    query = loop_gradients(model, [QUERY], lambda model, doc: token_losses(model, doc)[0].sum())
    assert error(scores[1:], inner_products(each, query)[:, 0]) < 1e-5


def test_a_non_finite_document_is_named_within_its_batch():
    model = lora_model()
    model.get_input_embeddings().weight.data[0] = torch.nan
    docs = [{"input_ids": ids} for ids in ([3, 4, 5], [3, 0, 5], [5, 4, 3], [5, 4, 3, 6])]
    with pytest.raises(ValueError, match=r"document 1 .* finite loss"):
        gramtorch.token_scores(model, docs, {"input_ids": [4, 5, 6]})


def test_a_layer_with_no_second_derivative_is_refused():
    class FirstOnly(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad.detach() * 2

    model = lora_model()
    attention = model.base_model.model.model.layers[1].self_attn
    attention.o_proj.register_forward_hook(lambda module, args, y: FirstOnly.apply(y))
    with pytest.raises(ValueError, match="token scores that do not add up"):
        gramtorch.token_scores(model, documents(), documents()[0])
