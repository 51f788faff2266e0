"""The predicted time of stages on the engine `staged`. docs/how-it-works/stock.md states the model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Floats
from synth.model.costs import costs_on, memory_bytes_per_s
from synth.model.schedule import Schedule
from synth.model.targets import PLAN
from synth.runtime.staged.slices import MOST_STREAMS, Slice, cut, launch_order
from synth.runtime.staged.steps import Calls, Copy, Sends, Step, Sums, steps_of
from synth.simulate.prediction import Prediction
from synth.stock import StockModel
from synth.tuning.calls.step_costs import CallsCost, SendsCost, Timed


class HostCosts(NamedTuple):
    """The seconds of Python that each takes."""

    call: float
    launch: float  # a collective, a message, a copy or a sum


# Measured on a backend that does nothing, by `python benchmarks/results.py stock-calls`.
HOST_COSTS_S = HostCosts(call=20e-6, launch=3e-6)


class _Task(NamedTuple):
    """One step of one slice."""

    step: int
    cost: Timed
    chunk_bytes: int
    launched_s: float
    after: set[int]  # earlier tasks, on its stream and its communicators


class StagesTiming:
    """A step lasts until its slowest rank is done.

    Raises:
        CannotRunError: If stock cannot run on one of the subgroups.
    """

    def __init__(self, schedule: Schedule, stock: StockModel) -> None:
        assert schedule.staged is not None
        self._demand, self._steps = schedule.demand, steps_of(schedule.staged)
        self._part_chunks, topology = schedule.chunks // schedule.demand.parts, stock.topology
        self._launch_s = costs_on(topology, PLAN.protocols[0]).launch_s
        self._memory_bytes_per_s = memory_bytes_per_s(topology)
        self._costs = {
            number: CallsCost(step, stock) if isinstance(step, Calls) else SendsCost(step, stock)
            for number, step in enumerate(self._steps)
            if isinstance(step, Calls | Sends)
        }
        busy_s = np.zeros((len(self._steps), len(topology.capacity)))
        for number, cost in self._costs.items():
            busy_s[number] = cost.busy_s
        self._busy_s: Floats = np.unique(busy_s, axis=1)
        self._launches = list(map(_launches, self._steps))
        self._shares_with = _sharing_communicators(self._steps, self._demand.ranks)
        self._timed, self._rates = cache(self._timed_at), cache(self._rates_of)

    def predict(self, size_bytes: int, slices: int) -> Prediction:
        pieces = cut(-(-size_bytes // self._demand.parts), 1, self._part_chunks, slices)
        tasks = self._tasks(pieces)
        link_s = float(self._busy_s.sum(axis=0).max()) * size_bytes / self._demand.parts / self._part_chunks
        return Prediction(size_bytes, self._finish_s(tasks), link_s, len(tasks))

    def _tasks(self, pieces: list[Slice]) -> list[_Task]:
        tasks, host_s, streams = list[_Task](), HOST_COSTS_S.call, min(len(self._steps), MOST_STREAMS)
        on_stream, of_step = dict[int, int](), dict[int, int]()
        for number, step in launch_order(len(pieces), len(self._steps)):
            _, length, width = pieces[number]
            if cost := self._timed(step, width, length < width * self._part_chunks):
                host_s += HOST_COSTS_S.launch * self._launches[step]
                after = {of_step[other] for other in self._shares_with[step] if other in of_step}
                after |= {on_stream[number % streams]} if number % streams in on_stream else set()
                on_stream[number % streams] = of_step[step] = len(tasks)
                tasks.append(_Task(step, cost, width, host_s, after))
        return tasks

    def _timed_at(self, number: int, chunk_bytes: int, padded: bool) -> Timed | None:
        """None for a copy that is not needed. A call without equal shards is taken to be in place."""
        step, demand = self._steps[number], self._demand
        if isinstance(step, Sums):
            chunks = int(np.bincount(step.sends.dst, step.sends.chunks).max())
            passes, kernels = 3, self._launches[number]
        elif isinstance(step, Copy):
            in_output = not (demand.collective.sharded or padded or demand.collective.name == "reduce")
            if in_output and not any(isinstance(each, Sums) for each in self._steps):
                return None
            whole = step is Copy.SORT or demand.whole_buffers[step is Copy.STORE]
            chunks, passes, kernels = self._part_chunks * (demand.parts if whole else 1), 2, 1 + padded
        else:
            return self._costs[number].at(chunk_bytes)
        return Timed(kernels * self._launch_s + passes * chunks * chunk_bytes / self._memory_bytes_per_s, 0.0)

    def _rates_of(self, running: tuple[tuple[int, Timed, int], ...]) -> list[float]:
        """Steps that together overfill a link slow down alike. Copies and sums share the GPU's memory."""
        use = np.array(
            [
                np.append(self._busy_s[step] * chunk_bytes * wire / time_s, step not in self._costs)
                for step, (time_s, wire), chunk_bytes in running
            ]
        )
        use /= np.maximum(use.max(axis=1, keepdims=True), 1.0)
        return (1 / np.maximum((use.sum(axis=0) * (use > 0)).max(axis=1), 1.0)).tolist()

    def _finish_s(self, tasks: Sequence[_Task]) -> float:
        followers, waits = defaultdict(list), [len(task.after) for task in tasks]
        for number, task in enumerate(tasks):
            for earlier in task.after:
                followers[earlier].append(number)
        ready, left_s, now_s = [k for k, count in enumerate(waits) if not count], dict[int, float](), 0.0
        while ready or left_s:
            left_s |= {k: tasks[k].cost.time_s for k in ready if tasks[k].launched_s <= now_s}
            ready = [k for k in ready if k not in left_s]
            rates = self._rates(tuple(tasks[k][:3] for k in left_s)) if left_s else []
            ends_s = {k: now_s + each / rate for (k, each), rate in zip(left_s.items(), rates, strict=True)}
            next_s = min([*ends_s.values(), *(tasks[k].launched_s for k in ready)], default=math.inf)
            for (number, end_s), rate in zip(ends_s.items(), rates, strict=True):
                left_s[number] -= rate * (next_s - now_s)
                if end_s <= next_s:
                    del left_s[number]
                    for later in followers[number]:
                        waits[later] -= 1
                        ready += [later] * (not waits[later])
            now_s = next_s
        return now_s


def _launches(step: Step) -> int:
    """Of the busiest rank."""
    if isinstance(step, Calls):
        return max(len(call.pieces) or 1 for call in step.calls)
    if isinstance(step, Sends):
        return int(np.bincount(np.append(step.src, step.dst)).max())
    return int(np.bincount(step.sends.dst).max()) if isinstance(step, Sums) else 1


def _sharing_communicators(steps: Sequence[Step], ranks: int) -> list[list[int]]:
    """For each step, those that take turns with it on some communicator, itself among them."""
    groups = [
        {call.members for call in step.calls}
        if isinstance(step, Calls)
        else {tuple(range(ranks))}
        if isinstance(step, Sends)
        else set()
        for step in steps
    ]
    return [[k for k, other in enumerate(groups) if own & other] for own in groups]
