"""The controller of one of the backend's groups: it solves and surveys when the group's rank 0 asks."""

import time
from functools import cached_property
from typing import Any

from synth.api import solve
from synth.model.errors import InputError, SynthError
from synth.model.targets import PLAN
from synth.model.topology import Topology
from synth.repairs.damping import FaultTable
from synth.repairs.job import Job
from synth.repairs.monitor import Monitor
from synth.repairs.replanning import describe
from synth.runtime.adaptive.localisation import LinkMap
from synth.runtime.adaptive.settings import MAX_GPUS
from synth.runtime.errors import first_line
from synth.topologies import load_topology
from synth.topologies.detect import detect_job
from synth.topologies.hosts.nics import ports

REST_PER_PROBE = 100  # a link that stays slow is probed for a hundredth of the job's time


def serve(job: Job, machine: dict[str, Any]) -> None:
    """Answer requests until the job ends. An error in one is its answer."""
    try:
        planner = Planner(job, machine)
    except SynthError as error:
        job.answer({"error": f"{'SYNTH_TOPO' if machine['topo'] else 'detecting the machine'}: {error}"})
        return
    answer: dict[str, Any] = {}
    while True:
        request = job.answer(answer)
        try:
            kind = request.pop("do")
            answer = planner.solve(**request) if kind == "solve" else planner.inspect(kind == "survey")
        except (EOFError, BrokenPipeError):
            raise
        except Exception as error:  # the job logs one line, and goes on
            answer = {"error": first_line(error)}


def group_topology(topo: str | None, ranks: list[int], places: list[list[Any]]) -> Topology:
    """The part of the machine that has these global `ranks`. Other GPUs do not relay for the group."""
    if topo is None:
        return detect_job([(host, gpu) for host, gpu in places])
    machine = load_topology(topo)
    if max(ranks) >= machine.gpus and ports(machine):  # one host, whose NICs are still to be cabled
        machine = load_topology(machine, nodes=max(ranks) // machine.gpus + 1)
    if max(ranks) >= machine.gpus:
        raise InputError(f"the machine has {machine.gpus} GPUs, and the job has more ranks")
    return machine if ranks == list(range(machine.gpus)) else load_topology(machine, gpus=ranks)


class Planner:
    def __init__(self, job: Job, machine: dict[str, Any]) -> None:
        self._job, self._topology = job, group_topology(**machine)
        self._slow: list[str] = []
        # Between processes of one host, there is no link to find.
        hosts, gpus = zip(*machine["places"], strict=True)
        has_links = bool(machine["topo"]) or gpus[0] is not None or len(set(hosts)) > 1
        self._watches = has_links and self._topology.gpus <= MAX_GPUS

    @cached_property
    def _link_map(self) -> LinkMap:
        return LinkMap(self._topology, PLAN.route_policy)

    @cached_property
    def _monitor(self) -> Monitor:
        return Monitor(self._job, self._link_map, FaultTable(REST_PER_PROBE), time.monotonic)

    def solve(self, collective: str, only_if_faster: bool, **options: Any) -> dict[str, Any]:
        """For the machine as it is believed to be. `only_if_faster` drops a plan that should lose."""
        solution = solve(self._topology, collective, slow=self._slow or None, **options)
        time_us = solution.executor_time_us if options["target"] == PLAN.name else solution.time_us
        stock_us = solution.stock_time_us
        hopeless = only_if_faster and time_us and stock_us and time_us >= stock_us
        return {} if hopeless else {"plan": solution.plan_json}

    def inspect(self, everything: bool) -> dict[str, Any]:
        """Probe all links, or the slow one that is due, and say what is believed now."""
        if not self._watches:
            return {"watches": False, "slow": [], "recheck_s": None, "cost_s": 0.0}
        monitor, before_s, names = self._monitor, self._job.total_probing_s, self._link_map.names
        (monitor.survey if everything else monitor.recheck)()
        # One digit is as much as a probe can tell, and lets a later job find the same plan.
        factors = sorted(monitor.faults.factors.items())
        self._slow = [f"{':'.join(names[cable])}={min(factor, 1):.1g}" for cable, factor in factors]
        due_s = [max(fault.due_s - time.monotonic(), 1e-3) for fault in monitor.faults.entries]
        return {
            "watches": True,
            "slow": self._slow,
            "why": describe(self._link_map, monitor.damage),
            "recheck_s": min(due_s, default=None),
            "cost_s": self._job.total_probing_s - before_s,
        }
