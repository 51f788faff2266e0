"""A machine's symmetries, and a plan for one fault carried over to another that a symmetry maps it to."""

from dataclasses import replace

import numpy as np

from synth.model.arrays import Ints
from synth.model.collective import NONE, Demand
from synth.model.machine_symmetry import moved_resources
from synth.model.plan import Plan
from synth.model.router import Router
from synth.model.routes import RoutePolicy
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.topology import Topology
from synth.model.workload import Workload
from synth.solvers.backends.graph import Digraph
from synth.solvers.symmetry.colouring import ColouredGraph

Cable = tuple[int, int]  # two linked vertices, the lower first


def cable_of(one_end: int, other_end: int) -> Cable:
    return (one_end, other_end) if one_end < other_end else (other_end, one_end)


class CableClasses:
    """Each cable's class, named by its first member, and a symmetry that takes that member to it."""

    def __init__(self, topology: Topology, policy: RoutePolicy, work: Demand | Workload) -> None:
        """The symmetries keep even the links that no route takes, since one may after a fault."""
        self._vertices = len(topology.vertices)
        self._generators = _automorphisms(topology, policy, work)
        self.first: dict[Cable, Cable] = {}
        self._reached_by: dict[Cable, tuple[Cable, int]] = {}
        tables = [generator.tolist() for generator in self._generators]
        for start in sorted({cable_of(link.src, link.dst) for link in topology.links}):
            if start in self.first:
                continue
            self.first[start], queue = start, [start]
            for cable in queue:
                for position, table in enumerate(tables):
                    if (image := cable_of(table[cable[0]], table[cable[1]])) not in self.first:
                        self.first[image], self._reached_by[image] = start, (cable, position)
                        queue.append(image)

    @staticmethod
    def of(plan: Plan) -> "CableClasses":
        return CableClasses(plan.topology, plan.certificate.route_policy, plan.demand)

    def symmetry_to(self, cable: Cable) -> Ints:
        permutation = np.arange(self._vertices)
        while cable in self._reached_by:
            cable, position = self._reached_by[cable]
            permutation = permutation[self._generators[position]]
        return permutation


def _automorphisms(topology: Topology, policy: RoutePolicy, work: Demand | Workload) -> list[Ints]:
    """Generators of the permutations that keep the machine, each GPU's NICs, and who exchanges what."""
    graph = ColouredGraph.of(topology, np.arange(len(topology.links)), Router(topology, policy).own_nics)
    if isinstance(work, Demand):
        graph = graph.marked(np.arange(topology.gpus) == work.root)
    colours, arcs = graph.colours.tolist(), []
    palette: dict[object, int] = {}

    def vertex(colour: object) -> int:
        colours.append(palette.setdefault(colour, len(graph.colours) + len(palette)))
        return len(colours) - 1

    calls = work.calls if isinstance(work, Workload) else ()
    for call in calls:
        group = vertex((call.name, call.size_bytes, None if call.matrix is None else call.matrix.tobytes()))
        for position, rank in enumerate(call.group):
            member = vertex(position == call.demand.root if call.matrix is None else f"row {position}")
            arcs += [(group, member), (member, rank)]
    tail, head = np.hstack([[graph.tail, graph.head], np.array(arcs, dtype=np.int64).reshape(-1, 2).T])
    return [
        each[: len(topology.vertices)] for each in Digraph(len(colours), tail, head).automorphisms(colours)
    ]


def relabelled(plan: Plan, target: Topology, permutation: Ints) -> Plan | None:
    """The plan with vertex v renamed `permutation[v]`. None unless that makes its machine into `target`."""
    moved = moved_resources(plan.topology, target, permutation)
    if moved is None:
        return None
    weights = np.bincount(moved, plan.certificate.weights, len(moved)).astype(float)
    schedules = (replace(entry, schedule=_renamed(entry.schedule, permutation)) for entry in plan.schedules)
    group = plan.certificate.symmetry and _conjugated(plan.certificate.symmetry, permutation)
    parts = plan.certificate.partition
    parts = parts and replace(parts, part=parts.part[np.argsort(permutation)])
    proof = replace(plan.certificate, topology=target, weights=weights, symmetry=group, partition=parts)
    return Plan(proof, tuple(schedules))


def _renamed(schedule: Schedule, permutation: Ints) -> Schedule:
    staged, rank = schedule.staged, permutation[: schedule.demand.ranks]
    table = schedule.table.relabelled(np.append(rank, NONE).take) if staged is None else staged.renamed(rank)
    shares = np.empty(schedule.demand.ranks, dtype=np.int64)
    shares[permutation[: len(shares)]] = schedule.shares
    symmetry = _conjugated(schedule.symmetry, permutation)
    return Schedule(schedule.demand, tuple(shares.tolist()), symmetry, table)


def _conjugated(symmetry: Symmetry, permutation: Ints) -> Symmetry:
    inverse = np.argsort(permutation)
    return replace(
        symmetry, generators=tuple(tuple(permutation[g[inverse]].tolist()) for g in symmetry.permutations)
    )
