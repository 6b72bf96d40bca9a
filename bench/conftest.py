"""Times each way of computing a result, and ends with a table of ratios to `gramkernels`."""

import statistics
from collections import defaultdict

import pytest
import torch

from bench.measure import Ceilings, extra_bytes, relative_error, save, seconds

OURS = "gramkernels"
# suite: case: way: (seconds, extra bytes)
_results = defaultdict(lambda: defaultdict(dict))
_floors = {}


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="draws the grids of shapes")
    parser.addoption("--save", action="store_true", help="write the times to bench/results")
    parser.addoption("--threads", type=int, help="torch's thread count")


def pytest_configure(config):
    config.option.benchmark_quiet = True
    if threads := config.getoption("threads"):
        torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def ceilings():
    return Ceilings.measure("cpu", torch.float32, 2048, 1 << 28)


@pytest.fixture
def compare(benchmark):
    """compare(suite, case, ours, {way: function}): checks that they agree, and times them all.

    Ours must also be within `tolerance` of the float64 result `exact`.

    pytest-benchmark records ours. For the ratios the ways take turns, and each keeps its best
    median, so that a slow spell of the machine does not fall on one alone.
    """

    def run(suite, case, ours, others, *, exact=None, tolerance=1e-5, floor=None):
        benchmark.group = suite
        result = benchmark.pedantic(ours, rounds=3, warmup_rounds=1)
        assert exact is None or relative_error(result, exact) < tolerance
        # Plain float32 sums over millions of columns err by up to 4e-3.
        ways, memory = {OURS: ours, **others}, {}
        for way, function in ways.items():
            memory[way], own = extra_bytes(function)
            assert relative_error(own, result) < 2e-2
        turns = [{way: seconds(f, 0.1, 1) for way, f in ways.items()} for _ in range(2)]
        for way in ways:
            measured = min(turn[way] for turn in turns), memory[way]
            _results[suite][str(case)][way] = benchmark.extra_info[way] = measured
        _floors[suite, str(case)] = floor

    return run


def pytest_terminal_summary(terminalreporter):
    def line(*cells):
        terminalreporter.write_line("| " + " | ".join(cells) + " |")

    for suite, cases in _results.items():
        if terminalreporter.config.getoption("save"):
            times = {
                c: {w: float(f"{own[0]:.4g}") for w, own in o.items()} for c, o in cases.items()
            }
            save("ops", suite, times)
        others = [way for way in next(iter(cases.values())) if way != OURS]
        header = [suite, "ms", *(f"× {way}" for way in others), "× best", "floor ms", "MiB"]
        terminalreporter.write_line("")
        line(*header, f"MiB {others[0]}")
        line(*["---"] * (len(header) + 1))
        ratios = []
        for case, ways in cases.items():
            (took, memory), floor = ways[OURS], _floors[suite, case]
            own = [ways[way][0] / took for way in others]
            ratios.append([*own, min(own)])
            sizes = (f"{size / 2**20:.0f}" for size in (memory, ways[others[0]][1]))
            shown = (f"{ratio:.1f}" for ratio in ratios[-1])
            line(case, f"{1e3 * took:.4g}", *shown, f"{1e3 * floor:.3g}" if floor else "", *sizes)
        for name, summary in ("geometric mean", statistics.geometric_mean), ("worst", min):
            line(
                name,
                "",
                *(f"{summary(column):.1f}" for column in zip(*ratios, strict=True)),
                "",
                "",
                "",
            )
