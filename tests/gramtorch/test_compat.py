"""A library that has changed or is missing gives a slower route or an error."""

import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
import trl.chat_template_utils
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster import hierarchy

import gramtorch
from gramtorch.analysis import reports
from gramtorch.compat import stock
from gramtorch.shortcuts import SHORTCUTS
from gramtorch.shortcuts.interface import Shortcut
from tests.support.layers import error
from tests.support.models import documents, loop_gram, lora_model
from tests.support.texts import byte_tokenizer, chat, jsonl, saved_base

DOCS = documents()


@pytest.mark.parametrize(
    "name",
    [
        "transformers.models.olmo2.modeling_olmo2.Olmo2RMSNorm",
        "transformers.models.llama.modeling_llama.LlamaRMSNorm",
        "transformers.models.phi3.modeling_phi3.Phi3MLP",
        "transformers.models.gemma2.modeling_gemma2.eager_attention_forward",
    ],
)
def test_a_renamed_class_of_another_family(name, monkeypatch, routes, request):
    model = lora_model("gemma3_text")
    model.set_attn_implementation("eager")
    monkeypatch.delattr(name)
    for cached in stock._is_like, stock.is_plain_eager:
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    assert error(gramtorch.gram(model, DOCS), loop_gram(model, DOCS)) < 1e-5
    assert routes[0].name == "packed"


def test_attention_that_cannot_be_redirected(monkeypatch, routes):
    model = lora_model()
    monkeypatch.delattr(transformers.PreTrainedModel, "is_backend_compatible")
    assert error(gramtorch.gram(model, DOCS), loop_gram(model, DOCS)) < 1e-5
    assert routes[0].name == "padded"


@pytest.mark.parametrize("kind", SHORTCUTS, ids=lambda kind: kind.name)
def test_any_one_shortcut_may_fail_to_be_set_up(kind, monkeypatch, routes):
    model, system = lora_model(), DOCS[1]["input_ids"]
    docs = [{"input_ids": system + doc["input_ids"]} for doc in DOCS * 2]
    monkeypatch.setattr(kind, "applying", lambda scope: scope.a_name_that_has_gone)
    with pytest.warns(gramtorch.SlowPathWarning, match=f"{kind.name}' cannot be set up"):
        assert error(gramtorch.gram(model, docs), loop_gram(model, docs)) < 1e-5
    assert routes[0].batched
    assert not routes[0].takes(kind.name)


def test_a_new_shortcut_is_installed_and_checked(monkeypatch, routes):
    class Wrong(Shortcut):
        name = "wrong"

        @classmethod
        def applying(cls, scope):
            return cls() if scope.fast else None

        def install(self, setup, stack):
            attend = setup.attention
            return setup._replace(attention=lambda m: lambda *a, **k: 2 * attend(m)(*a, **k))

    model = lora_model()
    monkeypatch.setattr("gramtorch.passes.route.SHORTCUTS", [Wrong, *SHORTCUTS])
    with pytest.warns(gramtorch.SlowPathWarning, match="away from autograd"):
        assert error(gramtorch.gram(model, DOCS), loop_gram(model, DOCS)) < 1e-5
    assert (routes[0].name, routes[0].takes("wrong")) == ("packed", False)


def test_a_changed_keyword_of_trl_is_an_error(monkeypatch):
    monkeypatch.setattr(trl.chat_template_utils, "get_training_chat_template", lambda own: None)
    with pytest.raises(ImportError, match="get_training_chat_template, which has changed in TRL"):
        gramtorch.encode(byte_tokenizer(), [{"messages": chat("Why?", "So.")}])


WITHOUT_THE_EXTRA = """
import importlib.util, sys
sys.modules.update(dict.fromkeys(["trl", "datasets", "pyarrow", "scipy", "sklearn"]))
from typer.testing import CliRunner
from gramtorch.cli import app

for command in sys.argv[1:]:
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    print(result.exit_code, 'pip install "gramkernels[data]"' in result.output)
"""


@pytest.mark.long
def test_a_plain_install_runs_the_job_and_names_the_extra(tmp_path):
    saved_base(tmp_path / "base")
    (tmp_path / "d.csv").write_text("text\nTides rise.\nBread falls.\nOwls hunt.\n")
    (tmp_path / "d.parquet").touch()
    jsonl(tmp_path / "chats.jsonl", [{"messages": chat("Why?", "So.")}])
    work = ["query base d.csv --queries d.csv --report r.html", "gram base d.csv --out g"]
    work += ["gram base chats.jsonl --loss-on all --out c"]
    refused = ["gram base d.parquet --out p", "gram base chats.jsonl --out e"]
    refused += ["select base d.csv --queries d.csv --top 1 --out s.parquet"]
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, *work, *refused]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert lines == ["0 False"] * 3 + ["1 True"] * 3
    assert Path(tmp_path, "r.html").exists()


@given(st.integers(2, 40), st.integers(0, 1000))
def test_a_heat_map_keeps_each_of_scipys_clusters_together(count, seed):
    generator = torch.Generator().manual_seed(seed)
    units = torch.nn.functional.normalize(torch.randn(count, 5, generator=generator, device="cpu"))
    cosines = units.double() @ units.double().T
    order = reports._order(cosines)
    tree = hierarchy.linkage(units.double().numpy(), "average", "cosine")
    assert sorted(order) == list(range(count))
    for node in hierarchy.to_tree(tree, rd=True)[1]:
        places = [order.index(leaf) for leaf in node.pre_order()]
        assert max(places) - min(places) == len(places) - 1


def test_a_timeout_of_decades_is_cut_to_one_that_can_be_waited_for(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    gramtorch.load_checkpoint(saved_base(tmp_path))
    assert 86_400 < huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT < 2**31 / 1000
