"""Link scheduling alone, on job shops whose optimum is known by hand or by trying every order."""

import random
from functools import partial
from itertools import pairwise, permutations

import pytest
from pytest import approx

from synth.solvers.deadline import Deadline
from synth.solvers.scheduling.job_shop import Jobs, justified, list_schedule
from synth.solvers.scheduling.windows import optimised


def flow_shop(times):
    """Each row is a chunk, which crosses the links in turn and holds each for the time given."""
    links = len(times[0])
    cells = [(link, float(time)) for row in times for link, time in enumerate(row)]
    return Jobs(
        holds=[[cell] for cell in cells],
        length=[time for _, time in cells],
        after=[(job - 1,) if link else () for job, (link, _) in enumerate(cells)],
        rows=links,
        machines=links,
    )


def makespan(times):
    ends = [0] * len(times[0])
    for row in times:
        for link, time in enumerate(row):
            ends[link] = max(ends[link], ends[link - 1] if link else 0) + time
    return ends[-1]


def listed(jobs):
    return list_schedule(jobs, [-tail for tail in jobs.tails], queue_depth=0.0)


def assert_feasible(jobs, starts):
    ends = [start + length for start, length in zip(starts, jobs.length, strict=True)]
    for job, after in enumerate(jobs.after):
        assert all(ends[earlier] <= starts[job] + 1e-9 for earlier in after)
        rivals = [other for other in range(job) if jobs.holds[other][0][0] == jobs.holds[job][0][0]]
        assert all(min(ends[job], ends[k]) <= max(starts[job], starts[k]) + 1e-9 for k in rivals)


@pytest.mark.parametrize(("chunks", "links"), [(1, 4), (5, 1), (6, 3)])
def test_equal_chunks_along_a_chain_form_a_pipeline(chunks, links):
    jobs = flow_shop([[1] * links] * chunks)
    assert jobs.finish(listed(jobs)) == approx(chunks + links - 1) == jobs.lower_bound


@pytest.mark.parametrize("seed", range(8))
def test_the_exact_order_is_the_best_of_all_orders(seed):
    """On up to three links, some best schedule keeps one order of the chunks throughout."""
    draw = random.Random(seed)
    times = [[draw.randint(1, 9) for _ in range(3)] for _ in range(4)]
    jobs, optimum = flow_shop(times), min(map(makespan, permutations(times)))
    greedy = listed(jobs)
    exact = optimised(jobs, greedy, Deadline())
    assert_feasible(jobs, greedy)
    assert_feasible(jobs, exact)
    assert jobs.lower_bound <= optimum <= jobs.finish(greedy)
    assert jobs.finish(exact) == approx(optimum, rel=1e-3)


def random_shop(seed, chunks, links):
    """Each chunk crosses three of the links, in an order of its own."""
    draw = random.Random(seed)
    cells = [
        (link, float(draw.randint(1, 9))) for _ in range(chunks) for link in draw.sample(range(links), 3)
    ]
    return Jobs(
        holds=[[cell] for cell in cells],
        length=[time + 4 for _, time in cells],
        after=[(job - 1,) if job % 3 else () for job in range(len(cells))],
        rows=links,
        machines=links,
    )


def assert_keeps_holds(jobs, starts):
    for job, after in enumerate(jobs.after):
        assert all(starts[earlier] + jobs.length[earlier] <= starts[job] + 1e-9 for earlier in after)
    for link in range(jobs.machines):
        held = sorted(
            (start, time) for start, ((own, time),) in zip(starts, jobs.holds, strict=True) if own == link
        )
        assert all(start + time <= later + 1e-9 for (start, time), (later, _) in pairwise(held))


@pytest.mark.parametrize("improved", [justified, partial(optimised, deadline=Deadline())])
@pytest.mark.parametrize("seed", range(2))
def test_a_poor_order_of_several_windows_is_improved(improved, seed):
    jobs = random_shop(seed, chunks=60, links=12)
    first = list_schedule(jobs, [float(job) for job in range(len(jobs.length))], queue_depth=0.0)
    starts = improved(jobs, first)
    assert_keeps_holds(jobs, starts)
    assert jobs.lower_bound <= jobs.finish(starts) < jobs.finish(first)
