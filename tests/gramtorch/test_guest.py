"""Other threads, other models and torch's flags never notice a job."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import gramtorch
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model, with_lora

pytestmark = pytest.mark.cpu_default
DOCS, IDS = documents((9, 14, 5)), torch.tensor([[5, 6, 7, 8], [9, 10, 11, 12]])
JOBS = {
    "gram": lambda model: gramtorch.gram(model, DOCS),
    "trace": lambda model: gramtorch.trace(model, DOCS, DOCS[:1], 2).values,
    "ekfac": lambda model: gramtorch.gram(model, DOCS, precond="ekfac"),
    "token_scores": lambda model: torch.cat(gramtorch.token_scores(model, DOCS, DOCS[0])),
}


def twin(model):
    """Another model with the same configuration object."""
    torch.manual_seed(1)
    other = transformers.LlamaForCausalLM(model.config).eval()
    assert other.config is model.config
    return other


def inference(model):
    cuda = torch.backends.cuda
    output = model(input_ids=IDS)
    reply = model.generate(input_ids=IDS, max_new_tokens=2, do_sample=False)
    flags = cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    return output.logits.tolist(), output.past_key_values is None, reply.tolist(), flags


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("same", [True, False], ids=["the same model", "its configuration"])
def test_inference_in_another_thread_during_every_pass(job, same):
    model, seen = lora_model(), []
    other = model if same else twin(model)
    expected, alone = inference(other), JOBS[job](model)

    def meanwhile(module, args):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(inference, other).result())

    model.base_model.model.model.layers[1].register_forward_pre_hook(meanwhile)
    assert error(JOBS[job](model), alone) < 1e-6
    assert seen == [expected] * len(seen) != []


def test_two_jobs_overlap_on_models_with_one_configuration():
    base = base_model()
    models = [with_lora(own) for own in (twin(base), base)]
    before, meeting = dict(vars(base.config)), threading.Barrier(2, timeout=60)
    expected = [loop_gram(model, DOCS) for model in models]
    for model in models:
        model.base_model.model.model.norm.register_forward_pre_hook(
            lambda *_: meeting.wait() * 0 or None
        )
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(JOBS["gram"], models))
    assert max(map(error, found, expected)) < 1e-5
    assert vars(base.config) == before
