"""The target nccl: its predicted speed-up over stock, and what the engine `staged` costs the host."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import torch
import torch.distributed as dist
from tables import Row, Table
from torch.testing._internal.distributed import fake_pg  # noqa: F401  # which registers the backend

import synth
from sections import MAIN_COLLECTIVES, Options
from synth.model.plan import Plan, StockCalls, Way
from synth.model.units import format_size
from synth.runtime.executor.call_queue import CallQueue
from synth.runtime.executor.request import Request
from synth.runtime.executor.stock_groups import StockGroups
from synth.runtime.lowering.operations import buffer_parts
from synth.runtime.staged.engine import StagedEngine
from synth.runtime.staged.steps import outline, steps_of
from synth.tuning.calls.timing import HOST_COSTS_S

MACHINE, KIB, MIB, GIB = "dgx-h100", 2**10, 2**20, 2**30
MIDDLE_SIZES, LARGE_SIZES = [64 * KIB << k for k in range(9)], [128 * MIB, GIB]
SLOW_NIC = "n1.nic2:rail2=0.1"
REPEATS, CALLS = 40, 50


def tables(options: Options) -> Iterator[Table]:
    yield Table(
        caption=f"**Predicted speed-up over stock** on healthy `{MACHINE}` hosts at their achieved rates."
        " The mean is the geometric one, of the powers of two from 64KiB to 16MiB.",
        labels=["Collective"],
        figures=["Hosts", "Mean", "Least", *map(format_size, LARGE_SIZES)],
        rows=(_healthy_row(*case) for case in options.cases(product((2, 16, 128), MAIN_COLLECTIVES))),
    )
    yield Table(
        caption=f"**One NIC silently at 10%** (`--slow {SLOW_NIC}`), predicted at 1GiB.",
        labels=["Collective"],
        figures=["Hosts", "Stock µs", "Ours µs", "Speed-up", "Slices"],
        rows=(_slow_row(*case) for case in options.cases(product((4, 16, 128), MAIN_COLLECTIVES))),
    )
    torch.set_num_threads(1)
    yield Table(
        caption="**The host's time for a call** of 16 bytes a rank, from its tensors to its return, on a"
        " backend that does nothing. The CPU's own reordering copies are in it.",
        labels=["Collective"],
        figures=["Ranks", "Stock calls", "Measured µs", "In the model, µs"],
        rows=(_host_row(*case) for case in options.cases(product((16, 128), MAIN_COLLECTIVES))),
    )


def _solved(hosts: int, collective: str, **options: object) -> synth.Solution:
    return synth.solve(MACHINE, collective, nodes=hosts, target="nccl", **options)


def _healthy_row(hosts: int, collective: str) -> Row:
    found = [_solved(hosts, collective, size=size).speedup for size in MIDDLE_SIZES + LARGE_SIZES]
    middle, large = found[: len(MIDDLE_SIZES)], found[len(MIDDLE_SIZES) :]
    return [collective, hosts, *(f"{x:.2f}" for x in (np.exp(np.log(middle).mean()), min(middle), *large))]


def _slow_row(hosts: int, collective: str) -> Row:
    found = _solved(hosts, collective, size=GIB, slow=SLOW_NIC)
    times = (f"{each:,.0f}" for each in (found.stock_time_us, found.time_us))
    return [collective, hosts, *times, f"{found.speedup:.2f}", found.plan.schedules[0].slices]


def _host_row(hosts: int, collective: str) -> Row:
    """The least process time of a call of the stages for 1MiB, even where stock wins."""
    plan = _solved(hosts, collective, size=MIB).plan
    plan = replace(plan, schedules=(replace(plan.schedules[0], calls=StockCalls(Way.STAGES)),))
    dist.init_process_group("fake", rank=1, world_size=plan.demand.ranks, store=dist.HashStore())
    call, least_s = _caller(plan, 1), np.inf
    for _ in range(REPEATS):
        started = time.process_time()
        for _ in range(CALLS):
            call()
        least_s = min(least_s, (time.process_time() - started) / CALLS)
    dist.destroy_process_group()
    steps = steps_of(plan.schedules[0].schedule.staged)
    modelled_s = HOST_COSTS_S.call + HOST_COSTS_S.launch * len(steps)
    return [
        collective,
        plan.demand.ranks,
        len(outline(steps)),
        f"{least_s * 1e6:.0f}",
        f"{modelled_s * 1e6:.0f}",
    ]


def _caller(plan: Plan, rank: int) -> Callable[[], object]:
    engine, queue = StagedEngine(plan, rank), CallQueue()
    engine.connect(StockGroups(dist.group.WORLD), torch.device("cpu"))
    elements = 4 * plan.demand.ranks // plan.demand.parts
    source, target = (torch.zeros(elements * parts) for parts in buffer_parts(plan.demand, rank))

    def call() -> object:
        request = Request.of(engine.part, target, source, "sum")
        return queue.submit(lambda workspace: engine.run(request, workspace), [request], False)

    return call
