"""Two gloo processes, with a document each, against one process with both."""

import subprocess
import sys

import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import gramtorch
from gramtorch.optim.working import whole
from tests.support.layers import error
from tests.support.models import documents, lora_model

BATCH = torch.tensor([doc["input_ids"] for doc in documents([20, 20])])


def build(wrap=lambda model: model):
    model = wrap(lora_model(r=3, modules_to_save=["norm"]).double())
    return model, gramtorch.Riemannion(model, 1e-2, weight_decay=0.1)


def train(model, optimizer, ids, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(input_ids=ids).logits.square().mean().backward()
        optimizer.step()


def result(model):
    with torch.no_grad():
        products = [(whole(b) @ whole(a)).flatten() for a, b, _ in gramtorch.lora_pairs(model)]
        return torch.cat([*products, model(input_ids=BATCH).logits.flatten()])


def shard(model):
    for layer in model.base_model.model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def worker(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    ids, results = BATCH[rank : rank + 1], {}
    for name, wrap in ("ddp", torch.nn.parallel.DistributedDataParallel), ("fsdp", shard):
        model, optimizer = build(wrap)
        train(model, optimizer, ids, 2)
        weights, state = get_state_dict(model, optimizer)
        model, optimizer = build(wrap)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        train(model, optimizer, ids, 2)
        results[name] = result(model)
    torch.save(results, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


def test_ddp_and_fsdp2_with_a_resume(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", f"{pytestconfig.rootpath}:{pytestconfig.rootpath / 'python'}")
    workers = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in (0, 1)]
    try:
        assert [process.wait(240) for process in workers] == [0, 0]
    finally:
        for process in workers:
            process.kill()
    model, optimizer = build()
    train(model, optimizer, BATCH, 4)
    for rank in 0, 1:
        for found in torch.load(tmp_path / f"{rank}.pt", weights_only=True).values():
            assert error(found, result(model)) < 1e-5


if __name__ == "__main__":
    worker(int(sys.argv[1]), sys.argv[2])
