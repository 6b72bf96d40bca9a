"""Inputs on which the index, a prediction or a route could go wrong with no sign of it."""

import copy
import json
import random
import threading
import warnings

import datasets
import numpy
import peft
import pytest
import torch
import transformers
import trl
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

import gramtorch
from gramkernels.layers import linear
from gramtorch.cli import app
from tests.support.layers import error
from tests.support.texts import VOCABULARY, byte_tokenizer, jsonl

pytestmark = pytest.mark.cpu_default
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes)).eval()


def adapted(model, fresh=False, **settings):
    config = {"r": 4, "lora_alpha": 4, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**config))
    for name, param in model.named_parameters():
        if "lora_B" in name and not fresh:
            torch.nn.init.normal_(param, std=0.1)
    return model.eval()


def texts(count, length=12, seed=0):
    draw = random.Random(seed)
    rows = [[draw.randrange(3, VOCABULARY) for _ in range(length)] for _ in range(count)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def loss(model, doc):
    return model(**{key: torch.tensor([doc[key]]) for key in ("input_ids", "labels")}).loss


def autograd_gram(model, docs):
    model = copy.deepcopy(model).double()
    params = [p for p in model.parameters() if p.requires_grad]
    grads = (torch.autograd.grad(loss(model, doc), params) for doc in docs)
    rows = torch.stack([torch.cat([g.flatten() for g in own]) for own in grads])
    return rows @ rows.T


def trainers_changes(model, args, docs):
    """What the real Trainer does to each loss. The losses are measured in float32."""
    trained = copy.deepcopy(model)
    run = transformers.Trainer(trained, args, train_dataset=docs)
    run.train()
    trained = run.accelerator.unwrap_model(trained, keep_fp32_wrapper=False).float().eval()
    start = copy.deepcopy(model).float()
    with torch.no_grad():
        return torch.stack([loss(trained, doc) - loss(start, doc) for doc in docs])


def command(line):
    return CliRunner().invoke(app, line.split())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a model in `m` and a query in `q.txt`."""
    monkeypatch.chdir(tmp_path)
    llama().save_pretrained("m")
    byte_tokenizer().save_pretrained("m")
    (tmp_path / "q.txt").write_text("tides\n")
    return tmp_path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


QUESTIONS = [{"prompt": f"Why is {i} so?", "completion": f" Ask {7 * i}."} for i in range(4)]


# Silent wrong results


def test_a_trainers_data_set_scores_the_prompt_if_the_trainer_does(tmp_path):
    """SFTTrainer keeps `completion_mask` as an unused column, and trains on `labels`."""
    model = adapted(llama())
    config = trl.SFTConfig(tmp_path, completion_only_loss=False, bf16=False, **QUIET)
    run = trl.SFTTrainer(
        copy.deepcopy(model),
        args=config,
        train_dataset=datasets.Dataset.from_list(QUESTIONS),
        processing_class=byte_tokenizer(),
    )
    batches = [run.data_collator([row]) for row in run.train_dataset]
    seen = [{key: own[key][0].tolist() for key in ("input_ids", "labels")} for own in batches]
    assert error(gramtorch.gram(model, run.train_dataset), autograd_gram(model, seen)) < 1e-4


def test_the_command_follows_the_loss_that_its_args_file_names(folder):
    jsonl(folder / "d.jsonl", QUESTIONS)
    (folder / "run.yaml").write_text("learning_rate: 0.0001\ncompletion_only_loss: false\n")
    start, found = "predict m d.jsonl --subset 0,1 --args run.yaml --queries q.txt", []
    for name, more in ("told.json", "--loss-on all"), ("plain.json", ""):
        assert command(f"{start} --out {name} {more}").exit_code == 0
        found.append(torch.tensor(json.loads((folder / name).read_text())[0]["change"]))
    assert error(found[1], found[0]) < 0.01


def test_a_run_on_bfloat16_weights_is_refused(tmp_path):
    """Trainer rounds most small steps away."""
    model, docs = llama(initializer_range=0.05).bfloat16(), texts(16)
    args = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=2, **QUIET)
    with pytest.raises(ValueError, match="trainable weights in float32"):
        gramtorch.predict(model, docs, [range(16)], args=args)


@pytest.mark.parametrize("base", [torch.float32, torch.bfloat16])
def test_a_mixed_precision_prediction_is_not_rounding_noise(tmp_path, base):
    """The rate and `bf16` are SFTConfig's defaults."""
    model, docs = adapted(llama().to(base), fresh=True), texts(16)
    args = transformers.TrainingArguments(tmp_path, learning_rate=2e-5, bf16=True, **QUIET)
    found = gramtorch.predict(model, docs, [range(16)], args=args)
    assert error(found[0], trainers_changes(model, args, docs)) < 0.1


def test_a_poor_extrapolated_prediction_gets_a_warning():
    model, docs = adapted(llama(hidden_size=64), fresh=True, lora_alpha=0.25), texts(24, 16)
    args = {"learning_rate": 0.03, "per_device_train_batch_size": 2, "num_train_epochs": 3}
    run = {"queries": texts(12, 16, seed=1), "args": args}
    with pytest.warns(gramtorch.UnreliableWarning):
        gramtorch.predict(model, docs, [range(24)], **run)


def test_retrain_gives_trainers_result_on_gpt2(tmp_path):
    """For GPT-2, Trainer divides by the number of labels before they are shifted."""
    torch.manual_seed(0)
    steady = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=2, **steady
    )
    model, docs = transformers.GPT2LMHeadModel(config).eval(), texts(8, 8)
    settings = {"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0}
    args = transformers.TrainingArguments(tmp_path, **settings, **QUIET)
    found = gramtorch.retrain(model, docs, [range(8)], args=args)[0]
    assert error(found, trainers_changes(model, args, docs)) < 5e-3


def test_linear_takes_a_bias_with_gaps():
    """This fails only where oneDNN runs the product, which is with AVX-512."""
    torch.manual_seed(0)
    x, weight, bias = torch.randn(8, 16), torch.randn(32, 16), torch.randn(32, 2)[:, 0]
    assert error(linear(x, weight, bias), x @ weight.T + bias) < 1e-5


# Lost data


@pytest.mark.parametrize(
    ("old", "new"),
    [("ab", "bc"), ("abc", "a"), ("a", "bac")],
    ids=["starts like the last", "all texts known", "holds all old texts"],
)
def test_rows_with_new_ids_are_added_whatever_their_text(tmp_path, old, new):
    """Each letter is a text. A row with an id of its own is no repeat of an earlier call."""
    model, by_letter = adapted(llama()), dict(zip("abc", texts(3), strict=True))
    first = [by_letter[letter] | {"id": f"january {letter}"} for letter in old]
    second = [by_letter[letter] | {"id": f"february {letter}"} for letter in new]
    gramtorch.build_index(tmp_path / "index", model, first)
    index = gramtorch.build_index(tmp_path / "index", model, second)
    assert [doc["id"] for doc in index] == [doc["id"] for doc in first + second]


@pytest.mark.parametrize("option", ["--loss-on all", "--no-eos"])
def test_an_index_keeps_the_way_its_texts_were_encoded(folder, option):
    jsonl(folder / "d.jsonl", QUESTIONS)
    assert command(f"index m d.jsonl --out index {option}").exit_code == 0
    assert command("index m d.jsonl --out index").exit_code == 0
    assert "the index's own loss_on" in command("index m d.jsonl --out index --loss-on last").output
    assert len(gramtorch.Index("index")) == len(QUESTIONS)


def test_truncating_an_addition_leaves_the_index_usable(tmp_path):
    model = adapted(llama(max_position_embeddings=32))
    gramtorch.build_index(tmp_path / "index", model, texts(3))
    gramtorch.build_index(tmp_path / "index", model, texts(1, 50), truncate=True)
    assert len(gramtorch.top_k(model, gramtorch.Index(tmp_path / "index"), texts(1), 2).values)


@pytest.mark.parametrize("source", ["d.csv", "saved"])
def test_select_writes_all_of_a_rows_columns(folder, source):
    (folder / "d.csv").write_text("text,licence\nTides rise.,cc-by\n")
    datasets.Dataset.from_list([{"text": "Tides rise.", "licence": "cc-by"}]).save_to_disk("saved")
    assert command(f"select m {source} --queries q.txt --top 1 --out o.jsonl").exit_code == 0
    assert read_rows(folder / "o.jsonl") == [{"text": "Tides rise.", "licence": "cc-by"}]


# Crashes and wrong refusals


def test_dora_with_a_shared_prefix_and_a_last_batch_of_one():
    model, prefix = adapted(llama(), use_dora=True), texts(1, 100, seed=1)[0]["input_ids"]
    docs = [{key: prefix + ids for key, ids in doc.items()} for doc in texts(5, 150)]
    assert error(gramtorch.gram(model, docs), autograd_gram(model, docs)) < 1e-4


PAIRS = [{"prompt_ids": [5, 6], "chosen_ids": [7, i], "rejected_ids": [8, 9]} for i in (10, 11)]


@pytest.mark.parametrize("call", ["explain", "select", "ridge_scores", "reduction", "append"])
def test_an_option_that_suits_the_whole_job_suits_its_parts(tmp_path, call):
    """`gram` takes each of these, but a job on only some of the documents refuses the option."""
    model, docs, words = adapted(llama()), texts(4), byte_tokenizer()
    if call == "explain":
        assert "Query" in gramtorch.explain(model, docs, PAIRS, words, k=1, beta=0.5).html
    elif call == "select":
        assert len(gramtorch.select(model, docs, PAIRS, 2, lambda0=1, beta=0.5)) == 2
    elif call == "ridge_scores":
        assert gramtorch.ridge_scores(model, docs, [[0, 1]], queries=PAIRS, beta=0.5).all()
    elif call == "reduction":
        assert "Query" in gramtorch.explain(model, PAIRS, docs[:1], words, 1, reduction="sum").html
    else:
        gramtorch.build_index(tmp_path / "index", model, PAIRS + docs[:2], beta=0.5)
        assert len(gramtorch.build_index(tmp_path / "index", model, docs[2:])) == 6


def test_a_default_dpo_config_is_taken(tmp_path):
    args = trl.DPOConfig(tmp_path, bf16=False, **QUIET)
    assert gramtorch.retrain(adapted(llama()), PAIRS, [[0, 1]], args=args).isfinite().all()


def test_the_json_of_a_default_sft_config_is_taken(tmp_path):
    args = json.loads(trl.SFTConfig(tmp_path, bf16=False, **QUIET).to_json_string())
    assert gramtorch.retrain(adapted(llama()), texts(2), [[0, 1]], args=args).isfinite().all()


def test_yaml_exponents_in_the_schedules_settings_are_numbers(folder):
    jsonl(folder / "d.jsonl", QUESTIONS)
    lines = "lr_scheduler_type: cosine_with_min_lr", "lr_scheduler_kwargs: {min_lr_rate: 1e-1}"
    (folder / "run.yaml").write_text("\n".join([*lines, "warmup_steps: 1"]))
    result = command("predict m d.jsonl --subset 0,1 --args run.yaml")
    assert result.exit_code == 0, repr(result.exception)


def test_tokens_may_be_unsigned_16_bit_integers():
    model, docs = adapted(llama()), texts(2)
    narrow = [{"input_ids": numpy.array(doc["input_ids"], numpy.uint16)} for doc in docs]
    assert error(gramtorch.gram(model, narrow), autograd_gram(model, docs)) < 1e-4


# Memory and time


def first_output(model, batch):
    return model(batch["x"])[:, 0]


def test_select_with_a_ridge_stays_within_its_memory():
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_contiguous():
                self.nbytes = max(self.nbytes, result.nbytes)
            return result

    torch.manual_seed(0)
    model, docs = torch.nn.Linear(8, 1), [{"x": x} for x in torch.randn(4000, 8)]
    options = {"lambda0": 1, "loss_fn": first_output, "memory": 80_000_000}
    with pytest.raises(MemoryError, match="4000 candidates"):
        gramtorch.select(model, docs, docs[:2], 1000, **options)
    with Largest() as largest:
        assert len(gramtorch.select(model, docs, docs[:2], 300, **options)) == 300
    assert largest.nbytes <= 1.25 * options["memory"]


def test_a_pass_over_an_indexs_documents_reads_each_file_a_few_times(tmp_path, monkeypatch):
    """Small files and no kept documents stand in for a corpus of over 10,000."""
    from gramtorch.data import archive

    monkeypatch.setattr("gramtorch.data.archive._MOST_DOCS", 16)
    monkeypatch.setattr("gramtorch.data.documents._KEPT_BYTES", 0)
    model, draw = adapted(llama(num_hidden_layers=1)), random.Random(0)
    docs = [texts(1, draw.randint(3, 40), seed)[0] for seed in range(640)]
    index, reads, unpack = (
        gramtorch.build_index(tmp_path / "index", model, docs),
        [],
        archive.unpack,
    )
    monkeypatch.setattr(archive, "unpack", lambda tensors: reads.append(1) or unpack(tensors))
    gramtorch.self_influence(model, index, details=True)
    assert len(reads) <= 4 * len(index.files)


# A trained chat model, and the rest of the process


def test_a_memorised_opening_does_not_fail_the_self_check():
    """SFTTrainer's default loss learns the system prompt by heart, and the probe is cut from it."""
    model, opening = llama(hidden_size=64), texts(1, 16, seed=1)[0]["input_ids"]
    ids, optimizer = torch.tensor([opening]), torch.optim.Adam(model.parameters(), 2e-2, (0.9, 0.9))
    for _ in range(400):
        optimizer.zero_grad()
        (own := model(input_ids=ids, labels=ids).loss).backward()
        if own < 2e-6:
            break
        optimizer.step()
    model = adapted(model.requires_grad_(False), fresh=True)
    docs = [{key: opening + ids for key, ids in doc.items()} for doc in texts(4)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", gramtorch.SlowPathWarning)
        assert error(gramtorch.gram(model, docs), autograd_gram(model, docs)) < 1e-4


def test_a_chat_query_is_scored_as_it_is_written():
    """A reply that `max_new_tokens` cut short never had an end token."""
    words = byte_tokenizer()
    words.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    turns = [{"role": "user", "content": "Help?"}, {"role": "assistant", "content": "Buy Za"}]
    (query,) = gramtorch.encode(words, [{"messages": turns}], eos=False)
    assert words.decode([token for token in query["labels"] if token != -100]) == "Buy Za"


def test_a_job_leaves_another_model_with_the_same_config_alone():
    model = llama()
    other, ids, raised = type(model)(model.config).eval(), torch.tensor([[5, 6, 7]]), []

    def infer():
        try:
            other(input_ids=ids)
        except Exception as problem:
            raised.append(problem)

    def in_a_thread(*_):
        thread = threading.Thread(target=infer)
        thread.start()
        thread.join()

    model.model.embed_tokens.register_forward_pre_hook(in_a_thread)
    gramtorch.gram(adapted(model), texts(4))
    assert not raised


def test_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match="logit_penalty"):
        gramtorch.retrain(adapted(llama()), texts(2), [[0, 1]], args={"logit_penalty": 0.5})


@pytest.mark.parametrize("weight", ["0,5", "NaN", float("inf")])
def test_a_weight_that_is_a_broken_number_is_refused(weight):
    with pytest.raises(ValueError, match="'weight' to be one finite number"):
        gramtorch.encode(byte_tokenizer(), [{"text": "Tides rise.", "weight": weight}])
