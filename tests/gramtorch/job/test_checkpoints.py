import copy

import peft
import pytest
import torch
import transformers

import gramtorch
from gramtorch.files.gramfile import GramFile
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gradients, lora_model, with_lora

pytestmark = pytest.mark.cpu_default
DOCS = [doc | {"labels": doc["input_ids"]} for doc in documents([9] * 6)]
QUERIES = documents([7, 12], 5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with three checkpoints, the last at a rate of 0, and its Σ lr · Gram by autograd."""
    folder, quiet = tmp_path_factory.mktemp("run"), {"use_cpu": True, "disable_tqdm": True}
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=6,
        save_steps=2,
        learning_rate=0.03,
        **quiet,
    )
    with torch.device("cpu"):
        transformers.Trainer(lora_model(), args, train_dataset=DOCS).train()
        total = 0
        for step in 2, 4:
            own = folder / f"checkpoint-{step}"
            model = peft.PeftModel.from_pretrained(base_model(), own, is_trainable=True).eval()
            states = torch.load(own / "optimizer.pt")["state"].values()
            for g, state in zip(
                loop_gradients(model, DOCS + QUERIES).values(), states, strict=True
            ):
                root = (state["exp_avg_sq"].double() / (1 - 0.999**step)).sqrt()
                total += 0.03 * (1 - step / 6) * (g / (root + 1e-8)).flatten(1) @ g.flatten(1).T
    return folder, total


def test_every_function_sums_over_a_run(run, tmp_path, caplog):
    (folder, total), model = run, lora_model()
    before, own = copy.deepcopy(model.state_dict()), {"checkpoints": folder}
    square, cross, ridge = total[:6, :6], total[:6, 6:], gramtorch.RidgePath(1.0)
    gramtorch.write_gram(tmp_path / "g", model, DOCS, QUERIES, store=tmp_path / "store", **own)
    by_token = gramtorch.token_scores(model, DOCS, QUERIES[0], **own)
    for found, expected in [
        (gramtorch.gram(model, iter(DOCS), checkpoints=sorted(folder.glob("check*"))), square),
        (sum(gramtorch.gram(model, DOCS, QUERIES, by="layer", **own).values()), cross),
        (GramFile.load(tmp_path / "g").gram, cross),
        (gramtorch.top_k(model, DOCS, QUERIES, 2, **own).values, cross.T.topk(2).values),
        (gramtorch.self_influence(model, DOCS, **own), square.diagonal()),
        (torch.stack([scores.sum() for scores in by_token]), cross[:, 0]),
        (gramtorch.ridge_scores(model, DOCS, [[0, 3]], 1.0, **own), ridge(square, [[0, 3]])),
        (
            gramtorch.ridge_scores(model, DOCS, [[0, 3]], 1.0, queries=QUERIES, **own),
            ridge(square, [[0, 3]], cross),
        ),
    ]:
        assert error(found, expected) < 1e-4
    assert gramtorch.select(model, DOCS, QUERIES, 3, **own).equal(cross.mean(1).topk(3).indices)
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    assert "checkpoint-6 adds nothing, as its rate is 0" in caplog.text


@pytest.mark.parametrize("make", [lora_model, base_model])
def test_rates_and_a_preconditioner_of_ones_own(make, tmp_path):
    rates, expected = {tmp_path / "a": 2.0, tmp_path / "b": 0.5}, 0
    for folder, rate in rates.items():
        model = make()
        with torch.no_grad():
            for param in (param for param in model.parameters() if param.requires_grad):
                param.mul_(rate)
        model.save_pretrained(folder)
        expected += rate * gramtorch.gram(model, DOCS, precond="adam", cosine=True)
    found = gramtorch.gram(make(), DOCS, checkpoints=rates, precond="adam", cosine=True)
    assert error(found, expected) < 1e-5
    with pytest.raises(ValueError, match=r"expected optimizer\.pt"):
        gramtorch.gram(make(), DOCS, checkpoints=list(rates))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lora_model(r=2), "does not fit"),
        (lambda: lora_model(lora_alpha=1), "its lora_alpha is 6, and the model's is 1"),
        (lambda: lora_model(target_modules=["q_proj"]), "does not fit"),
        (lambda: with_lora(base_model(num_hidden_layers=3)), "it has no"),
        (base_model, "does not fit"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(run, make, message):
    with pytest.raises(ValueError, match=f"checkpoints: expected one of this model.*{message}"):
        gramtorch.gram(make(), DOCS, checkpoints=run[0])


def test_bad_lists_are_refused_and_an_error_restores_the_weights(run):
    model, last = lora_model(), run[0] / "checkpoint-6"
    before = copy.deepcopy(model.state_dict())
    for folders, message in [
        ([], "a learning rate above 0"),
        ([last], "a learning rate above 0"),
        ([run[0], last], "each once"),
        ([run[0] / "absent"], "weights in safetensors"),
        ({last: -1}, "a rate >= 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            gramtorch.gram(model, DOCS, checkpoints=folders)
    with pytest.raises(ZeroDivisionError):
        gramtorch.gram(model, DOCS, checkpoints=run[0], progress=lambda done: 1 / 0)
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
