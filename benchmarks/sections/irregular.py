"""Irregular machines against their bounds, and what each step of link scheduling earns on them."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

from random_cases import random_graph
from tables import Row, Table

import synth
from sections import Options
from synth.solvers.scheduling import links


class Machine(NamedTuple):
    label: str
    topo: Any
    options: dict[str, Any]

    def solve(self, collective: str, **more: Any) -> synth.Solution:
        return synth.solve(self.topo, collective, **self.options, **more)


def _random(gpus: int, switches: int = 0) -> Machine:
    label = f"Random, {gpus} GPUs" + (f" and {switches} switches" if switches else "")
    return Machine(label, random_graph(gpus, gpus, switches), {"gpu_model": "a100"})


def _built_in(topo: str, **change: str) -> Machine:
    label = " ".join([topo, *(f"--{option} {value}" for option, value in change.items())])
    return Machine(f"`{label}`", topo, {"nominal": True, **change})


SMALL, MESH = _random(8), _built_in("mesh:4x5")
MACHINES = (
    SMALL,
    _random(24, 3),
    _random(64),
    MESH,
    _built_in("dgx-1", fail="gpu0:gpu1"),
    _built_in("dgx-h100", slow="gpu3:nvswitch=0.6"),
    _built_in("mi250"),
)
EXPORTED, ROOTED = ("allgather", "reducescatter", "allreduce", "alltoall"), ("broadcast", "reduce")
ORDERED = [
    (machine, collective, size)
    for machine in (SMALL, MESH)
    for collective, size in [
        ("reducescatter", "1MiB"),
        ("alltoall", "32MiB"),
        ("allreduce", "32MiB"),
        ("allreduce", "1GiB"),
    ]
]


def tables(options: Options) -> Iterator[Table]:
    yield Table(
        labels=["Machine"],
        figures=[*EXPORTED, *ROOTED],
        rows=map(_shares, options.cases(MACHINES)),
    )


def _shares(machine: Machine) -> Row:
    """The default target's and the plan's. For a rooted collective the two are the same."""
    cells = []
    for collective in (*EXPORTED, *ROOTED):
        targets = ["plan"] if collective in ROOTED else [None, "plan"]
        found = (machine.solve(collective, target=target) for target in targets)
        cells.append(" / ".join(f"{each.algbw_GBps / each.bound.algbw_GBps:.1%}" for each in found))
    return [machine.label, *cells]


def ablation_tables(options: Options) -> Iterator[Table]:
    yield Table(
        labels=["Machine", "Collective", "Size"],
        figures=["List scheduling alone, us", "With forward-backward", "With CP-SAT too"],
        rows=(_ablated(*case) for case in options.cases(ORDERED)),
    )


def _ablated(machine: Machine, collective: str, size: str) -> Row:
    times_us = []
    for left_out in (["justified", "optimised"], ["optimised"], []):
        with ExitStack() as stack:
            for step in left_out:
                stack.enter_context(patch.object(links, step, lambda jobs, starts, *_: starts))
            times_us.append(machine.solve(collective, size=size).time_us)
    changes = (f"{each / times_us[0] - 1:+.1%}" for each in times_us[1:])
    return [machine.label, collective, size, f"{times_us[0]:,.1f}", *changes]
