"""CP-SAT improves a job shop's schedule by large neighbourhood search, one window of time after another.

The hops of a window are free. Those before it keep their times, and those after it their order on every
machine, so each free hop has a release time and a tail, and the window's optimum is exact for the whole.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from synth.solvers.backends.mip import CpSat, IntegerProgram
from synth.solvers.deadline import Deadline
from synth.solvers.scheduling.job_shop import Jobs

_CLOSE = 1.002  # times the lower bound: such a schedule is left as it is
_WINDOW_HOPS = 96
_MOST_WINDOWS, _PATIENCE = 12, 3  # in all, and in a row without a gain
_EFFORT = 0.01  # of one window, in CP-SAT's deterministic seconds
_TICKS = 20_000  # in a window's own span of time


def optimised(jobs: Jobs, starts: list[float], deadline: Deadline) -> list[float]:
    """A schedule that ends no later. In `starts`, no two hops may hold a machine at once."""
    order, failures = sorted(range(len(starts)), key=starts.__getitem__), 0
    for first in _window_starts(len(order)):
        if jobs.finish(starts) <= _CLOSE * jobs.lower_bound or failures == _PATIENCE or deadline.passed():
            break
        end = first + _WINDOW_HOPS
        window = _best_order(
            jobs, starts, order[:first], order[first:end], order[end:], CpSat(_EFFORT, deadline)
        )
        other = _earliest(jobs, [*order[:first], *window, *order[end:]])
        failures = 0 if jobs.finish(other) < jobs.finish(starts) * (1 - 1e-4) else failures + 1
        if jobs.finish(other) <= jobs.finish(starts):
            starts = other
            order.sort(key=starts.__getitem__)
    return starts


def _window_starts(hops: int) -> list[int]:
    """Windows overlap by half. A repeating schedule is idle at its two ends, so those come first."""
    last = max(0, hops - _WINDOW_HOPS)
    steps = range(0, last + 1, _WINDOW_HOPS // 2)
    return list(dict.fromkeys(first for step in steps for first in (last - step, step)))[:_MOST_WINDOWS]


def _earliest(jobs: Jobs, order: Sequence[int]) -> list[float]:
    """Each hop as early as it can start, if every machine serves its hops in this order."""
    starts, free, length = [0.0] * len(order), [0.0] * jobs.machines, jobs.length
    for job in order:
        start, held = 0.0, jobs.holds[job]
        for earlier in jobs.after[job]:
            start = max(start, starts[earlier] + length[earlier])
        for machine, _ in held:
            start = max(start, free[machine])
        for machine, time in held:
            free[machine] = start + time
        starts[job] = start
    return starts


def _tails(jobs: Jobs, later: Sequence[int]) -> tuple[list[float], list[float]]:
    """From the start of each of the `later` hops to the finish, and likewise from each machine's first."""
    tails, behind = [0.0] * len(jobs.length), [0.0] * jobs.machines
    for job in reversed(later):
        tails[job] = tail = _tail(jobs, job, tails, behind)
        for machine, _ in jobs.holds[job]:
            behind[machine] = tail
    return tails, behind


def _tail(jobs: Jobs, job: int, tails: list[float], behind: list[float]) -> float:
    tail = jobs.length[job] + max((tails[follower] for follower in jobs.followers[job]), default=0.0)
    return max([tail, *(time + behind[machine] for machine, time in jobs.holds[job])])


def _best_order(
    jobs: Jobs, starts: list[float], before: list[int], window: list[int], later: list[int], solver: CpSat
) -> list[int]:
    """Minimise max(start + tail), with no two hops on a machine at once and each after those it waits for.

    The tails are those of the later hops, so a window that holds none of the longest chain still gains slack.
    """
    free, inside = [0.0] * jobs.machines, set(window)
    for job in before:
        for machine, time in jobs.holds[job]:
            free[machine] = starts[job] + time
    tails, behind = _tails(jobs, later)
    release = {
        job: max(
            [
                *(free[machine] for machine, _ in jobs.holds[job]),
                *(
                    starts[earlier] + jobs.length[earlier]
                    for earlier in jobs.after[job]
                    if earlier not in inside
                ),
            ],
            default=0.0,
        )
        for job in window
    }
    tail = {job: _tail(jobs, job, tails, behind) for job in window}
    origin, least_tail = min(release.values()), min(tail.values())
    tick = (
        max(starts[job] + tail[job] for job in window) - origin - least_tail or jobs.finish(starts)
    ) / _TICKS

    # Times are rounded so that the known schedule stays a solution.
    def ticks(time: float) -> int:
        return math.floor(time / tick)

    known = {job: ticks(starts[job] - origin) for job in window}
    longest = max(known[job] + ticks(tail[job] - least_tail) for job in window)
    program, intervals = IntegerProgram(), defaultdict(list)
    start = {
        job: program.add_variable(min(ticks(release[job] - origin), known[job]), longest, known[job])
        for job in window
    }
    finish = program.add_variable(0, longest, longest)
    for job in window:
        program.add_row([(finish, 1), (start[job], -1)], low=ticks(tail[job] - least_tail))
        for earlier in inside.intersection(jobs.after[job]):
            program.add_row(
                [(start[job], 1), (start[earlier], -1)], low=ticks(jobs.length[earlier] * (1 - 1e-9))
            )
        for machine, time in jobs.holds[job]:
            intervals[machine].append((start[job], ticks(time * (1 - 1e-9))))
    for held in intervals.values():
        program.add_no_overlap(held)
    values = solver.minimise(program, [(finish, 1)]).values
    return sorted(window, key=lambda job: (values[start[job]], job)) if values else window
