"""Irregular graphs come close to their bound, and a small change to a request makes no cliff."""

from pathlib import Path

import pytest
from machines import load_nominal, shuffled

import synth

CASES = Path(__file__).parents[1] / "fixtures" / "cases"


def test_allreduce_on_13_gpus_with_slow_links():
    found = synth.solve(CASES / "allreduce-13gpu.json", "allreduce", layout="in-place")
    assert found.algbw_GBps >= 0.9 * found.bound.algbw_GBps
    assert found.link_algbw_GBps >= 0.99 * found.bound.algbw_GBps


def test_a_larger_broadcast_is_no_slower_for_each_byte():
    smaller, larger = (
        synth.solve(CASES / "broadcast-5gpu.json", "broadcast", root=3, size=size)
        for size in ("1023MiB", "1GiB")
    )
    assert larger.algbw_GBps >= max(0.97 * smaller.algbw_GBps, 0.9 * larger.bound.algbw_GBps)


def test_a_slower_link_gives_no_better_broadcast():
    healthy, slowed = (
        synth.solve(CASES / "broadcast-slow-faster.json", "broadcast", root=5, size="512MiB", slow=slow)
        for slow in ((), "v0:v1=0.7")
    )
    assert healthy.algbw_GBps >= 0.97 * slowed.algbw_GBps


def test_the_top_of_a_range_fills_the_links_of_a_shuffled_dgx_1():
    """With two files, a schedule of few hops on 93% of the links would serve the middle sizes better."""
    links = [(k.src, k.dst, k.bytes_per_s / 1e9) for k in load_nominal("dgx-1").links if k.src < k.dst < 8]
    found = synth.solve(shuffled(links), "allgather", sizes="1KiB..4GiB")
    assert found.link_algbw_GBps >= 0.975 * found.bound.algbw_GBps


@pytest.mark.parametrize("seed", range(3))
def test_no_change_for_the_better_makes_a_cliff(seed, monkeypatch):
    """benchmarks/cliffs.py does the same for many more requests, and larger ones."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from random_cases import Case, cost_of_change

    case = Case.drawn(seed, most_gpus=6)
    before = case.solve()
    for change, other in case.changes(seed):
        assert cost_of_change(before, other.solve()) <= 0.03, f"{case}: {change}"
