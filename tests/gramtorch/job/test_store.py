import itertools
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import gramtorch
from gramtorch.files.folder import Folder
from gramtorch.files.tensorfile import Format
from gramtorch.job.store import FORMAT
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model, with_lora

DOCS, QUERIES = documents([9, 30, 2, 17, 24, 17, 5, 11, 8, 13]), documents([7, 12], 5)
SAMPLE = Path(__file__).parents[2] / "samples" / "store-v1"
pytestmark = pytest.mark.usefixtures("force")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("queries", "precond"), [(None, "identity"), (QUERIES, "identity"), (None, "ekfac")]
)
def test_a_job_resumes_after_each_write(tmp_path, monkeypatch, queries, precond):
    """Each attempt dies at its second write, so it moves on by one file."""
    model, write, done = lora_model(), Format.write, []
    monkeypatch.setattr("gramtorch.preconditioners.sample._SAVING_SHARE", torch.inf)
    options = {"precond": precond, "memory": "0.6MB" if queries else "1.5MB"}
    expected = gramtorch.gram(model, DOCS, queries, store=tmp_path / "whole", **options)
    assert error(expected, gramtorch.gram(model, DOCS, queries, precond=precond)) < 1e-4

    def mortal(*arguments):
        if next(writes):
            raise KeyboardInterrupt
        write(*arguments)

    monkeypatch.setattr(Format, "write", mortal)
    for attempt in itertools.count():
        assert attempt < 60
        writes = itertools.count()
        try:
            found = gramtorch.gram(model, DOCS, queries, store=tmp_path / "cut", **options)
            break
        except KeyboardInterrupt:
            continue
    assert attempt >= 3
    assert torch.equal(found, expected)
    again = gramtorch.gram(
        model, DOCS, queries, store=tmp_path / "cut", progress=done.append, **options
    )
    assert torch.equal(again, expected)
    assert done == []


@pytest.mark.parametrize("make", [lora_model, base_model])
@pytest.mark.parametrize("queries", [None, QUERIES])
def test_new_documents_cost_only_their_own_rows(tmp_path, make, queries):
    model, done = make(), []
    frozen = gramtorch.fit_preconditioner(model, DOCS, "adam")
    gramtorch.gram(model, DOCS[2:7], queries, precond=frozen, store=tmp_path)
    before, docs = contents(tmp_path), [*DOCS, DOCS[3], *documents([60] * 4)]
    found = gramtorch.gram(
        model, docs, queries, precond=frozen, store=tmp_path, progress=done.append
    )
    assert sum(done) == len(docs) - 5 + len(queries or ())
    assert error(found, gramtorch.gram(model, docs, queries, precond=frozen)) < 1e-5
    assert before.items() <= contents(tmp_path).items()


def nudged():
    model = lora_model()
    model.get_input_embeddings().weight.data[0, 0] += 1e-6
    return model


def rescaled():
    model = lora_model()
    model.base_model.model.model.layers[0].self_attn.scaling *= 2
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nudged}, "weights changed"),
        ({"model": lambda: lora_model(lora_alpha=7)}, "weights changed"),
        ({"model": rescaled}, "the loss or the model's configuration changed"),
        ({"docs": DOCS[1:]}, "some of its documents are missing or changed"),
        ({"docs": DOCS[:-1] + QUERIES}, "some of its documents are missing or changed"),
        ({"queries": QUERIES}, "queries changed"),
        ({"precond": "adam"}, "precond was 'identity', and is now 'adam'"),
        ({"reduction": "sum"}, "reduction was 'mean'"),
        ({"storage": "bfloat16"}, "storage was None"),
    ],
)
def test_other_inputs_are_refused(tmp_path, change, message):
    gramtorch.gram(lora_model(), DOCS, store=tmp_path)
    before, arguments = contents(tmp_path), {"model": lora_model, "docs": DOCS} | change
    with pytest.raises(ValueError, match=f"was made from other inputs: {message}"):
        gramtorch.gram(arguments.pop("model")(), store=tmp_path, **arguments)
    assert contents(tmp_path) == before


def test_an_estimate_binds_the_documents(tmp_path):
    gramtorch.gram(lora_model(), DOCS[:5], precond="adam", store=tmp_path)
    with pytest.raises(ValueError, match="the preconditioner's documents changed"):
        gramtorch.gram(lora_model(), DOCS, precond="adam", store=tmp_path)


@pytest.mark.parametrize("prefix", ["features", "tile"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: b"",
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b"-0", b"-1", 1),
    ],
)
def test_a_damaged_file_is_named_and_can_be_deleted(tmp_path, prefix, damage):
    model = lora_model()
    gramtorch.gram(model, DOCS[:8], store=tmp_path)
    file = min(tmp_path.glob(f"{prefix}-*"))
    file.write_bytes(damage(file.read_bytes()))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        gramtorch.gram(model, DOCS, store=tmp_path)
    assert contents(tmp_path) == before
    file.unlink()
    assert error(gramtorch.gram(model, DOCS, store=tmp_path), gramtorch.gram(model, DOCS)) < 1e-5


def test_a_full_disk_loses_nothing(tmp_path):
    model = lora_model()
    gramtorch.gram(model, DOCS[:4], store=tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be written, and no file changed"):
            gramtorch.gram(model, DOCS, store=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(tmp_path) == before
    assert error(gramtorch.gram(model, DOCS, store=tmp_path), gramtorch.gram(model, DOCS)) < 1e-5


def test_a_second_writer_and_a_folder_in_use_are_refused(tmp_path):
    with Folder(tmp_path, FORMAT).writing(), pytest.raises(OSError, match="another job is writing"):
        gramtorch.gram(lora_model(), DOCS, store=tmp_path)
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(ValueError, match=r"expected a store or an empty folder.*thesis"):
        gramtorch.gram(lora_model(), DOCS, store=tmp_path)


def test_format_version_1(tmp_path):
    model, done = torch.nn.Linear(2, 1, bias=False), []
    torch.nn.init.ones_(model.weight)
    docs = [{"x": x} for x in ([1.0, 2.0], [3.0, -1.0], [0.0, 1.0])]  # It has the first two.
    store = shutil.copytree(SAMPLE, tmp_path / "store")
    found = gramtorch.gram(
        model,
        docs,
        loss_fn=lambda model, batch: model(batch["x"]),
        store=store,
        progress=done.append,
    )
    assert (found.tolist(), done) == ([[5, 1, 2], [1, 10, -1], [2, -1, 1]], [1])


def smoothed(by):
    def loss_fn(model, batch):
        ids = batch["input_ids"]
        logits = model(input_ids=ids).logits[:, :-1].float()
        return cross_entropy(logits.mT, ids[:, 1:], reduction="none", label_smoothing=by).mean(1)

    return loss_fn


@pytest.mark.parametrize("name", ["gram", "retrain"])
def test_a_setting_that_no_witness_feels_is_refused(tmp_path, name):
    run = {"subsets": [[1]], "optimizer": "sgd", "lr": 0.1, "steps": 1} if name == "retrain" else {}
    job = getattr(gramtorch, name)
    old, new = (with_lora(base_model("mistral", sliding_window=size)) for size in (None, 40))
    job(old, DOCS, store=tmp_path, **run)
    job(old.train(), DOCS, store=tmp_path, **run)
    with pytest.raises(ValueError, match=r"the model's configuration \(with .*\) changed"):
        job(new, DOCS, store=tmp_path, **run)


def test_a_change_of_the_loss_within_16_bit_rounding_is_refused(tmp_path):
    model, docs = with_lora(base_model().bfloat16()), documents([12] * 5)[::2]
    gram = gramtorch.gram(model, docs, loss_fn=smoothed(0.0), store=tmp_path)
    assert torch.equal(gramtorch.gram(model, docs, loss_fn=smoothed(0.0), store=tmp_path), gram)
    with pytest.raises(ValueError, match=r"loss_fn \(with .*\) changed"):
        gramtorch.gram(model, docs, loss_fn=smoothed(0.001), store=tmp_path)


class Weighted:
    """It weights only the last document, and counts its calls."""

    def __init__(self, weights):
        self.settings, self.calls, self.log = {"weights": weights}, 0, []

    def __call__(self, model, batch):
        self.calls += 1
        self.log.append(len(batch["x"]))
        return model(batch["x"])[:, 0] * torch.as_tensor(self.settings["weights"])[batch["kind"]]


@pytest.mark.parametrize("form", [list, torch.tensor])
def test_a_losss_settings_count_and_its_state_does_not(tmp_path, form):
    model, loss_fn = torch.nn.Linear(2, 1), Weighted(form([1.0, 2.0]))
    docs = [{"x": torch.randn(2), "kind": i // 4} for i in range(5)]
    run = {"optimizer": "sgd", "lr": 0.1, "steps": 1, "details": True}
    for _ in range(2):
        gramtorch.gram(model, docs, loss_fn=loss_fn, store=tmp_path)
    runs = [gramtorch.retrain(model, docs, [[0]], loss_fn=loss_fn, **run) for _ in range(2)]
    assert len(gramtorch.Runs.pool(runs).subsets) == 2
    loss_fn.settings["weights"][1] = 3.0
    with pytest.raises(ValueError, match="loss_fn"):
        gramtorch.gram(model, docs, loss_fn=loss_fn, store=tmp_path)
    with pytest.raises(ValueError, match="expected runs of one configuration, got loss_fn"):
        gramtorch.Runs.pool([*runs, gramtorch.retrain(model, docs, [[0]], loss_fn=loss_fn, **run)])


@pytest.mark.parametrize("band", [7, 1024])
def test_many_appends_leave_few_files(tmp_path, monkeypatch, band):
    monkeypatch.setattr("gramtorch.job.tiling.BAND_DOCS", band)
    model, x = torch.nn.Linear(3, 1, bias=False), torch.randn(21, 3)
    for count in range(1, 22):
        docs = [{"x": row} for row in x[:count]]
        gram = gramtorch.gram(model, docs, loss_fn=lambda m, b: m(b["x"]), store=tmp_path)
        assert error(gram, x[:count] @ x[:count].T) < 1e-6
    assert len(contents(tmp_path)) <= 21 * (3 if band > 21 else 4)


@pytest.mark.cpu_default
def test_a_torchao_base_takes_a_store(tmp_path):
    config = transformers.TorchAoConfig(
        pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
    )
    base_model().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=config, device_map="cpu"
    )
    model, docs = with_lora(base), documents((9, 13, 17))
    assert error(gramtorch.gram(model, docs, store=tmp_path / "job"), loop_gram(model, docs)) < 1e-4
