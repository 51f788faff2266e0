"""Plans for a running job's machine as the controller believes it to be."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Bools, Floats
from synth.model.errors import FaultyFileError, InputError
from synth.model.pair_loads import PairLoads
from synth.model.plan import Plan
from synth.model.plan_document import plan_to_json
from synth.model.problem import Initial
from synth.model.units import MIN_BYTES_PER_S
from synth.repairs.job import Job
from synth.repairs.library import Library
from synth.repairs.repairing import repaired
from synth.runtime.adaptive.localisation import LinkMap, Pair
from synth.solvers.deadline import Deadline
from synth.topologies.edits import edited

SOLVING_S = 20.0  # for each plan, while the job runs slowly or not at all
NEAR_ENOUGH = 1.25  # a library's factor serves if it is within this ratio of the measured one

log = logging.getLogger(__name__)


class Damage(NamedTuple):
    factors: Mapping[int, float]  # by cable; zero if it is dead
    dead_pairs: frozenset[Pair]


def describe(link_map: LinkMap, damage: Damage) -> str:
    """The damage in words, for the job's log."""
    cables = [
        ":".join(link_map.names[cable]) + (f" at {100 * factor:.2g}%" if factor else " dead")
        for cable, factor in sorted(damage.factors.items())
    ]
    dead = [f"no connection between ranks {a} and {b}" for a, b in sorted(damage.dead_pairs)]
    return ", ".join(cables or dead) or "every link healthy"


class Replanner:
    """A running job's connections keep their routes, so a pair whose route is dead cannot be used at all."""

    def __init__(self, job: Job, link_map: LinkMap) -> None:
        self._job, self._link_map, self._libraries = job, link_map, dict[int, Library]()
        for position, plan in enumerate(job.plans):
            try:
                if job.library is not None:
                    self._libraries[position] = Library.open(plan, Path(job.library))
            except InputError as error:
                log.warning("%s", error)

    def _rates(self, damage: Damage) -> dict[int, float]:
        """Of the links that have changed."""
        link_map = self._link_map
        return {
            link: factor and max(factor * float(link_map.nominal[link]), MIN_BYTES_PER_S)
            for cable, factor in damage.factors.items()
            for link in np.flatnonzero(link_map.cable_of == cable).tolist()
        }

    def capacity(self, damage: Damage) -> Floats:
        """Of each resource. A dead link keeps its own, since nothing is measured on it."""
        capacity = self._link_map.topology.capacity.copy()
        for link, rate in self._rates(damage).items():
            capacity[link] = rate or capacity[link]
        return capacity

    def _usable(self, damage: Damage) -> Bools:
        """Senders by receivers. A connection needs both directions."""
        link_map, ranks = self._link_map, self._link_map.topology.gpus
        dead = np.array([damage.factors.get(cable) == 0 for cable in range(len(link_map.names))])
        routed, cut = np.zeros((2, ranks, ranks), dtype=bool)
        routed[link_map.routes.src, link_map.routes.dst] = True
        cut[link_map.routes.src, link_map.routes.dst] = link_map.crossings.row_sums(1.0 * dead) > 0
        for pair in damage.dead_pairs:
            cut[pair] = True
        return routed & ~cut & ~cut.T

    def link_time_s(self, plan: Plan, damage: Damage) -> float:
        """For each byte of the largest schedule's buffer, at the busiest resource."""
        usable, loads = self._usable(damage), [PairLoads.of(entry.schedule) for entry in plan.schedules]
        if not all(usable[each.src, each.dst].all() for each in loads):
            return math.inf
        return loads[-1].time_s(self._link_map.routes, self._link_map.topology, self.capacity(damage))

    def plans_for(self, damage: Damage) -> tuple[list[Plan], list[str]]:
        """The healthy plans repaired, and their texts. Raises `NoScheduleError` if no route is left."""
        topology, plans = edited(self._link_map.topology, rates=self._rates(damage)).build(), []
        for position, old in enumerate(self._job.plans):
            if (plan := self._looked_up(position, damage)) is None:
                initial = Initial(plan=old, usable=self._usable(damage))
                plan = repaired(initial, topology, Deadline(SOLVING_S)).plan
            plans.append(plan)
        return plans, list(map(plan_to_json, plans))

    def _looked_up(self, position: int, damage: Damage) -> Plan | None:
        if position not in self._libraries or len(damage.factors) != 1:
            return None
        ((cable, factor),) = damage.factors.items()
        try:
            plan = self._libraries[position].lookup(*self._link_map.names[cable], factor, NEAR_ENOUGH)
        except (InputError, FaultyFileError) as error:
            log.warning("the library is of no use: %s", error)
            return None
        return plan if plan and self.link_time_s(plan, damage) < math.inf else None
