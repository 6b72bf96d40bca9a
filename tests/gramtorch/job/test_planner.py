from pathlib import Path

import pytest

from gramtorch.files.space import is_memory
from gramtorch.job.planner import SPEEDS, Load, Room, Side, choose, make_plan
from gramtorch.passes import available
from gramtorch.passes.budget import Budget, Sizes
from gramtorch.passes.footprint import Footprint

GB = 10**9
DOCS = Side(1000, 512_000, 168 * GB)  # an 8B model at rank 16


@pytest.mark.parametrize(
    ("changes", "room", "keep", "passes"),
    [
        ({}, (200, 0, 0), "memory", 1),
        ({"estimates": 1}, (200, 0, 0), "memory", 1),
        ({"ranks": 8}, (30, 0, 0), "device", 1),
        ({"shrinkage": 0.5, "estimates": 1}, (90, 0, 0), "device", 2),
        ({}, (30, 200, 999), "host", 1),
        ({}, (90, 0, 999), "recompute", 1.5),
        ({}, (2, 0, 999), "disk", 1),
        ({}, (2, 0, 100), "recompute", 42.5),
        ({"queries": Side(10, 5120, 2 * GB)}, (3, 0, 0), "queries", 1),
        ({"stored": True}, (200, 0, 999), "disk", 1),
    ],
)
def test_choices(changes, room, keep, passes):
    load = Load(DOCS, None, 8 * GB)._replace(**changes)
    assert choose(load, Room(*(size * GB for size in room)), SPEEDS["cuda"])[:2] == (keep, passes)


@pytest.mark.skipif(not Path("/proc/self/cgroup").exists(), reason="Linux has cgroups")
def test_the_default_budget_respects_a_container(tmp_path, monkeypatch):
    for name, text in [("most", "3000"), ("used", "2500"), ("memory.stat", "anon 7\ncache 1500")]:
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(available, "_CGROUPS", [(tmp_path, "most", "used", "cache")])
    assert available.default_bytes(available.torch.device("cpu"), 2) == 700


@pytest.mark.skipif(not Path("/dev/shm").exists(), reason="Linux has it")
def test_a_folder_in_ram_is_no_disk():
    assert is_memory(Path("/dev/shm/anything"))
    assert not is_memory(Path("/proc"))


@pytest.mark.parametrize(
    ("tokens", "total", "batch"), [(10**5, 10**10, 1200), (2000, 10**10, 600), (10**5, 143e7, 600)]
)
def test_a_long_job_on_a_cpu_doubles_its_batches_if_there_is_room(tokens, total, batch):
    corpus = Sizes(1000, frozenset([100]), 10**6, 10**4, on_cpu=True)
    budget = Budget.of(int(total), corpus, Footprint(10**5, 0, 0, 0, 0))
    plan, divided = make_plan(Load(Side(1000, tokens, 10**9), None, 10**10), budget, 0, 0)
    assert (plan.keep, divided.batch_tokens) == ("memory", batch)
    assert plan.memory <= total


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize(("total", "keep"), [(10**10, "memory"), (3 * 10**8, "disk")])
def test_planning_changes_nothing_and_stays_within_the_budget(on_cpu, total, keep):
    corpus = Sizes(1000, frozenset([100]), 10**6, 10**4, on_cpu)
    budget = Budget.of(total, corpus, Footprint(10**5, 0, 0, 0, 0))
    load = Load(Side(1000, 10**5, 10**9), None, 10**10, result=4 * 10**6)
    plan, divided = make_plan(load, budget, 0, 10**12)
    assert (plan, divided) == make_plan(load, budget, 0, 10**12)
    assert plan.keep == keep
    assert divided.activations < plan.memory <= total
    with pytest.raises(AttributeError):
        divided.batch_tokens = 1
