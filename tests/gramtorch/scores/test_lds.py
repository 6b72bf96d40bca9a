import statistics

import pytest
import torch
from hypothesis import given, strategies

from gramtorch import lds
from gramtorch.scores.subsets import sample


def spearman(first, second):
    def ranks(values):
        return [sum(v < x for v in values) + values.count(x) / 2 for x in values]

    return statistics.correlation(ranks(first), ranks(second))


def tables(seed, runs=12, docs=30, noise=1.0):
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    observed, other = torch.randn(2, runs, docs, generator=generator, dtype=torch.float64)
    return observed + noise * other, observed, sample(docs, runs, 4, seed)


@given(strategies.integers(0, 1000))
def test_both_protocols_against_plain_python(seed):
    predicted, observed, subsets = tables(seed, runs=9)
    p, o = (predicted * 2).round().tolist(), observed.tolist()  # with ties
    free = [[k for k in range(9) if i not in subsets[k]] for i in range(30)]
    across = [spearman(*([t[k][i] for k in free[i]] for t in (p, o))) for i in range(30)]
    found = lds(p, o, subsets, protocol="trak", resamples=2)
    assert found.score == pytest.approx(statistics.mean(across))

    p, early = predicted.tolist(), [[k for k in own if k < 4] for own in free]

    def centred(table, run):
        kept = [i for i in range(30) if early[i] and i not in subsets[run]]
        return [table[run][i] - statistics.mean(table[k][i] for k in early[i]) for i in kept]

    within = [spearman(centred(p, run), centred(o, run)) for run in range(4, 9)]
    assert float(lds(p, o, subsets)) == pytest.approx(statistics.mean(within))


@pytest.mark.parametrize("protocol", ["within", "trak"])
def test_what_all_runs_share_and_the_subsets_own_losses_earn_nothing(protocol):
    predicted, observed, subsets = tables(0, runs=24, docs=100, noise=1e3)
    shared = 1e5 * torch.randn(100)
    for table in predicted, observed:
        table += shared
        for row, members in zip(table, subsets, strict=True):
            row[members] -= 1e6
    score, low, high = lds(predicted, observed, subsets, protocol=protocol)
    assert low < score < high
    assert abs(score) < 0.08


@pytest.mark.parametrize("protocol", ["within", "trak"])
def test_paired_comparison(protocol):
    good, observed, subsets = tables(1, noise=0.8)
    worse = observed + 1.3 * (good - observed)
    first, second = (lds(own, observed, subsets, protocol=protocol) for own in (good, worse))
    gain = lds(good, observed, subsets, protocol=protocol, baseline=worse)
    assert gain.score == pytest.approx(first.score - second.score)
    assert gain.low > 0
    assert gain.high - gain.low < second.high - second.low


def test_a_trak_resample_scores_as_its_runs_would():
    predicted, observed, subsets = tables(3)
    predicted = predicted.round()
    drawn = torch.randint(12, (2, 12), generator=torch.Generator().manual_seed(0), device="cpu")[1]
    again = lds(predicted[drawn], observed[drawn], [subsets[k] for k in drawn], protocol="trak")
    found = lds(predicted, observed, subsets, protocol="trak", resamples=1)
    assert found.low == pytest.approx(again.score)


def test_edges():
    predicted, observed, subsets = tables(2)
    assert lds(observed * 3, observed, subsets) == pytest.approx((1, 1, 1))
    assert lds(torch.zeros_like(observed), observed, subsets).score == 0
    with pytest.raises(ValueError, match="none to rank"):
        lds(predicted, torch.zeros_like(observed), subsets)
    with pytest.raises(ValueError, match=r"predicted: expected shape \(12, 30\)"):
        lds(predicted[:5], observed, subsets)
    with pytest.raises(ValueError, match="subsets: expected 12"):
        lds(predicted, observed, subsets[:3])
    observed[3, 7] = torch.nan
    with pytest.raises(ValueError, match=r"observed: expected finite values, got NaN at \[3, 7\]"):
        lds(predicted, observed, subsets)


def test_a_few_runs_claim_no_interval():
    changes, subsets = torch.randn(4, 9), [[0], [1], [2], [3]]
    assert tuple(lds(changes, changes, subsets)) == pytest.approx((1, -1, 1))
    assert tuple(lds(changes, changes, subsets, baseline=changes)) == (0, -2, 2)
