import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gramtorch
from gramtorch import Index, build_index
from gramtorch.files import space
from gramtorch.files.folder import Folder
from gramtorch.job import indexing
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model

DOCS, QUERIES = documents([9, 30, 2, 17, 24, 17, 5, 11, 8, 13]), documents([7, 12, 4], 5)
SAMPLES = Path(__file__).parents[2] / "samples"


def cross(model, docs=DOCS):
    return loop_gram(model, docs + QUERIES)[: len(docs), len(docs) :]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".lock"}


@pytest.mark.parametrize("make", [lora_model, base_model])
@pytest.mark.parametrize("memory", [None, "0.6MB"])
def test_only_the_queries_pass_through_the_model(make, memory, tmp_path):
    model, lengths = make(), []
    expected, square = cross(model), loop_gram(model, DOCS)
    build_index(tmp_path, model, DOCS * 8)
    model = make()
    embedding, index = model.get_input_embeddings(), Index(tmp_path)
    embedding.register_forward_pre_hook(lambda module, args: lengths.append(args[0].numel()))
    assert error(gramtorch.gram(model, index, QUERIES, memory=memory), expected.repeat(8, 1)) < 1e-5
    assert sum(lengths) < 250  # The documents have 1,088 tokens.
    assert error(gramtorch.gram(model, index, memory=memory), square.repeat(8, 8)) < 1e-5
    assert gramtorch.plan(model, index, QUERIES)[:2] == ("index", 0)


@pytest.mark.parametrize(
    "options",
    [
        {"precond": "ekfac"},
        {"precond": "muon", "cosine": True},
        {"reduction": "sum"},
        {"project": 50, "seed": 3},
    ],
    ids=str,
)
def test_an_index_stands_for_its_documents_and_options(options, tmp_path):
    model = lora_model()
    index = build_index(tmp_path, model, DOCS, **options)
    exact = {name: value for name, value in options.items() if name not in ("project", "seed")}
    plain = {name: value for name, value in exact.items() if name != "cosine"}
    for call, own in [
        (lambda docs, **o: gramtorch.gram(model, docs, QUERIES, **o), options),
        (lambda docs, **o: gramtorch.ridge_scores(model, docs, [[1, 4]], **o), options),
        (
            lambda docs, **o: gramtorch.ridge_scores(model, docs, [[1, 4]], queries=QUERIES, **o),
            exact,
        ),
        (lambda docs, **o: gramtorch.top_k(model, docs, QUERIES, 3, **o).values, exact),
        (
            lambda docs, **o: gramtorch.select(
                model, docs, QUERIES, 4, lambda0=1, score="step", **o
            ).float(),
            exact,
        ),
        (lambda docs, **o: gramtorch.self_influence(model, docs, **o), plain),
        (lambda docs, **o: torch.cat(gramtorch.token_scores(model, docs, QUERIES[0], **o)), plain),
    ]:
        expected = call(DOCS, **own)
        assert error(call(index), expected) < 1e-4
    assert (
        error(gramtorch.gram(model, index, **options), gramtorch.gram(model, DOCS, **options))
        < 1e-4
    )


def as_plain_data(doc):
    return {key: own.tolist() if torch.is_tensor(own) else own for key, own in doc.items()}


COLUMNS = st.dictionaries(
    st.sampled_from(["source", "day", "meta"]),
    st.recursive(
        st.text(max_size=3)
        | st.integers()
        | st.dates()
        | st.binary(max_size=3)
        | st.decimals(0, 1),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
        max_leaves=3,
    )
    | st.floats(allow_nan=False),
)


@settings(max_examples=12)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 2), COLUMNS), min_size=1, max_size=3),
        min_size=1,
        max_size=3,
    )
)
def test_every_row_and_column_comes_back(tmp_path_factory, batches):
    """Texts repeat within and between the calls, and each call is made twice."""
    folder, model, expected = tmp_path_factory.mktemp("index"), lora_model(), []
    for batch in batches:
        docs = [DOCS[i] | own | {"id": f"{len(expected)}.{j}"} for j, (i, own) in enumerate(batch)]
        expected += docs
        for _ in range(2):
            assert list(map(as_plain_data, build_index(folder, model, docs))) == expected


def test_documents_come_back_as_they_were_given(tmp_path, monkeypatch):
    monkeypatch.setattr("gramtorch.data.archive._MOST_DOCS", 3)
    docs = [doc | {"id": f"é{i}\ud800", "tags": [{}]} for i, doc in enumerate(DOCS)]
    index = pickle.loads(pickle.dumps(build_index(tmp_path, lora_model(), iter(docs))))
    assert list(map(as_plain_data, index)) == docs
    assert index[-1]["id"] == index[8:][1]["id"] == docs[-1]["id"]


@pytest.mark.parametrize("second", [DOCS, DOCS[6:], DOCS[4:]], ids=["all", "new", "overlap"])
def test_more_documents_take_the_frozen_preconditioner(second, tmp_path):
    model, done = lora_model(), []
    first = build_index(tmp_path, model, DOCS[:6], precond="adam")
    index = build_index(tmp_path, model, second, progress=done.append)
    assert (len(first), len(index), sum(done)) == (6, 10, 4)
    frozen = gramtorch.fit_preconditioner(model, DOCS[:6], "adam")
    expected = gramtorch.gram(model, DOCS, QUERIES, precond=frozen)
    assert error(gramtorch.gram(model, index, QUERIES), expected) < 1e-5
    assert error(gramtorch.gram(model, first, QUERIES, precond="adam"), expected[:6]) < 1e-5
    assert len(build_index(tmp_path, model, second, precond="adam")) == 10


@given(st.lists(st.sampled_from("abcd"), max_size=6), st.lists(st.sampled_from("abcd"), max_size=4))
def test_repeats_within_the_corpus_keep_their_places(old, new):
    old, new = ["first", *old, "last"], ["new", *new]
    for offered in new, old + new:
        assert [offered[i] for i in indexing._additions(old, offered)] == new
        assert not indexing._additions(old + new, offered)


@pytest.mark.parametrize("writes", range(1, 12, 2))
@pytest.mark.parametrize("adding", [False, True])
def test_a_killed_build_goes_on(writes, adding, tmp_path, monkeypatch):
    model, put, left = lora_model(), Folder.put, iter(range(writes))
    options = {"precond": "adam", "memory": "0.15MB"}
    if adding:
        build_index(tmp_path, model, DOCS[:2], **options)

    def dying(*arguments):
        if next(left, None) is None or arguments[1] == "contents":
            raise KeyboardInterrupt
        put(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "put", dying) or build_index(tmp_path, model, DOCS, **options)
    if adding:
        assert len(gramtorch.gram(model, Index(tmp_path), QUERIES)) == 2
    else:
        with pytest.raises(ValueError, match="only half built"):
            Index(tmp_path)
        with pytest.raises(ValueError, match="made from other inputs"):
            build_index(tmp_path, model, DOCS[:-1], **options)
    stored, done = len(indexing.places_in(Folder(tmp_path, indexing.FORMAT))), []
    index = build_index(tmp_path, model, DOCS, progress=done.append, **options)
    assert not stored or sum(done) == 10 - stored
    frozen = gramtorch.fit_preconditioner(model, DOCS[: 2 if adding else 10], "adam")
    assert error(gramtorch.gram(model, index), gramtorch.gram(model, DOCS, precond=frozen)) < 1e-4


@pytest.mark.cpu_default
def test_readers_write_nothing_and_need_no_lock(tmp_path):
    tmp_path.chmod(0o750)
    build_index(tmp_path, lora_model(), DOCS)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("*.safetensors")} == {0o640}
    models, before = [lora_model() for _ in range(3)], contents(tmp_path)
    with Folder(tmp_path, indexing.FORMAT).writing(), ThreadPoolExecutor(3) as pool:
        grams = list(pool.map(lambda own: gramtorch.gram(own, Index(tmp_path), QUERIES), models))
        with pytest.raises(OSError, match="another job is writing"):
            build_index(tmp_path, models[0], QUERIES)
    assert max(error(gram, cross(models[0])) for gram in grams) < 1e-5
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda m: next(gramtorch.lora_pairs(m)).b.data.add_(1e-3), {}, "weights changed"),
        (
            lambda m: setattr(m.base_model.model.model.norm, "variance_epsilon", 1e-7),
            {},
            "configuration",
        ),
        (None, {"precond": "muon"}, "precond was 'identity', and is now 'muon'"),
        (None, {"cosine": True}, "cosine was False"),
        (None, {"project": 8}, "project was None"),
        (None, {"loss_fn": lambda m, b: m(b["input_ids"]).logits[:, 0, 0]}, "reduction was"),
    ],
)
def test_other_inputs_are_refused_and_nothing_is_lost(change, options, message, tmp_path):
    model = lora_model()
    index, before = build_index(tmp_path, model, DOCS), contents(tmp_path)
    if change:
        change(model)
    with pytest.raises(ValueError, match=f"index: .* other inputs: .*{message}"):
        gramtorch.gram(model, index, QUERIES, **options)
    with pytest.raises(ValueError, match=f"index: .* other inputs: .*{message}"):
        build_index(tmp_path, model, QUERIES, **options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["manifest", "contents", "frozen", "documents", "features"])
@pytest.mark.parametrize("harm", ["flipped", "cut", "deleted"])
def test_a_damaged_index_gives_an_error(name, harm, tmp_path):
    model = lora_model()
    build_index(tmp_path, model, DOCS, precond="adam")
    file = next(tmp_path.glob(f"{name}*"))
    data = file.read_bytes()
    file.write_bytes(data[:-9] if harm == "cut" else data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])
    if harm == "deleted":
        file.unlink()
    with pytest.raises(ValueError, match=r"is damaged|half built|a folder from build_index"):
        gramtorch.gram(model, Index(tmp_path), QUERIES)
    if name == "features":
        file.unlink(missing_ok=True)
        index = build_index(tmp_path, model, DOCS[:1])
        assert (
            error(gramtorch.gram(model, index), gramtorch.gram(model, DOCS, precond="adam")) < 1e-5
        )


def test_other_folders_and_a_full_disk_are_refused(tmp_path, monkeypatch):
    model = lora_model()
    gramtorch.gram(model, DOCS, store=tmp_path / "store")
    with pytest.raises(ValueError, match=r"expected the format gramkernels\.index"):
        build_index(tmp_path / "store", model, DOCS)
    with pytest.raises(ValueError, match="expected an index or an empty folder"):
        build_index(tmp_path, model, DOCS)
    index = build_index(tmp_path / "index", model, DOCS)
    monkeypatch.setattr(space, "free_disk", lambda path: 100)
    with pytest.raises(OSError, match="bytes of free disk space"):
        build_index(tmp_path / "index", model, QUERIES)
    assert Index(tmp_path / "index").keys == index.keys


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("storage", [None, "bfloat16"])
def test_a_shortlist_gives_the_exact_extremes(largest, storage, tmp_path):
    model, docs, rescored = lora_model(), documents([6] * 300, seed=7), []
    expected = gramtorch.gram(model, docs, QUERIES).T.topk(5, largest=largest)
    index = build_index(tmp_path, model, docs, project=1024, storage=storage)
    found = gramtorch.top_k(model, index, QUERIES, 5, largest=largest, progress=rescored.append)
    assert found.indices.equal(expected.indices)
    assert error(found.values, expected.values) < 1e-5
    assert sum(rescored) - len(docs) < len(docs) / 2
    assert (
        error(
            gramtorch.gram(model, index, QUERIES).T.topk(5, largest=largest).values, expected.values
        )
        > 1e-2
    )


@pytest.mark.cpu_default
@pytest.mark.parametrize("sample", ["index-v1", "sketched-index-v1"])
def test_format_version_1(sample, tmp_path):
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    options = {"loss_fn": lambda model, batch: model(batch["x"])}
    docs = [{"x": x, "id": name} for name, x in (("a", [1.0, 2.0]), ("b", [3.0, -1.0]))]
    if os.environ.get("WRITE_SAMPLES"):
        build_index(SAMPLES / sample, model, docs, project=8 if "sk" in sample else None, **options)
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "index")
    assert [doc["id"] for doc in Index(folder)] == [doc["id"] for doc in docs]
    index = build_index(folder, model, [{"x": [0.0, 1.0]}], **options)
    assert gramtorch.gram(model, index, **options).tolist() == [[5, 1, 2], [1, 10, -1], [2, -1, 1]]
    assert gramtorch.top_k(model, index, [{"x": [1.0, 0.0]}], 1, **options).indices.tolist() == [
        [1]
    ]


LOSS = """
def loss(model, batch):
    {}
    logits = model(batch["input_ids"]).logits
    return sum(logits[:, 0, i] * {} for i in (3, 4) if i in {{3, 4, 5}})
"""


def test_a_docstring_or_a_comment_leaves_a_loss_as_it_was(tmp_path):
    def loss(line, factor=2.0):
        exec(LOSS.format(line, factor), names := {})
        return names["loss"]

    model = lora_model()
    index = build_index(tmp_path, model, DOCS, loss_fn=loss(""))
    expected = gramtorch.gram(model, DOCS, loss_fn=loss(""))
    for line in '"""Two logits."""', "# Two logits.\n", "pass":
        assert error(gramtorch.gram(model, index, loss_fn=loss(line)), expected) < 1e-5
    with pytest.raises(ValueError, match=r"loss_fn \(with .*\) changed"):
        gramtorch.gram(model, index, loss_fn=loss("", 2.00001))
