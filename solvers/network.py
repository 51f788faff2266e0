"""The problem as the solver sees it: arcs between GPUs, each of which keeps some resources busy."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from synth.model.arrays import Floats, Index, Ints, Sparse
from synth.model.collective import NONE, Demand, Phase
from synth.model.errors import NoScheduleError
from synth.model.routes import RoutePolicy, Routes
from synth.model.topology import Topology
from synth.solvers.backends.graph import Digraph

DOMAIN_SPEED = 3.0


@dataclass(frozen=True, eq=False)
class Network:
    """A pair of GPUs has one arc at most in each `family`. `RoutePolicy.ALL` and a codec add families."""

    topology: Topology
    route_policy: RoutePolicy
    arcs: Routes
    family: Ints

    @staticmethod
    def of(topology: Topology, route_policy: RoutePolicy, arcs: Routes) -> "Network":
        return Network(topology, route_policy, arcs, np.zeros(len(arcs), dtype=np.int64))

    @cached_property
    def unit_bytes_per_s(self) -> float:
        """A typical rate. Times inside the solver are in units of one shard at this rate."""
        finite = self.topology.capacity[np.isfinite(self.topology.capacity)]
        return float(np.median(finite)) if len(finite) else 1.0

    @cached_property
    def busy(self) -> Sparse:
        """Arcs by resources: how long the resource is busy when one shard takes the arc."""
        shares = self.arcs.loads(self.topology)
        return replace(
            shares, value=shares.value * self.unit_bytes_per_s / self.topology.capacity[shares.column]
        )

    @cached_property
    def slowest(self) -> Floats:
        """For each arc, the time of its busiest resource."""
        times = np.zeros(len(self.arcs))
        np.maximum.at(times, self.busy.row, self.busy.value)
        return times

    @cached_property
    def domains(self) -> Ints:
        """Each GPU's *domain*, such as its NVLink domain, found from the rates alone.

        The arcs within a domain are much faster than some that the machine depends on.
        """
        gpus, src, dst = self.topology.gpus, self.arcs.src, self.arcs.dst
        speeds = np.unique(self.slowest)

        def joined(time: float) -> Ints:
            return Digraph(gpus, src[self.slowest <= time], dst[self.slowest <= time]).strong_components()

        needed = bisect_left(speeds, True, key=lambda time: not joined(time).any())
        return joined(speeds[min(needed, len(speeds) - 1)] / DOMAIN_SPEED)

    @cached_property
    def _index(self) -> Index:
        return Index(self._keys(self.arcs.src, self.arcs.dst))

    def _keys(self, src: Ints, dst: Ints) -> Ints:
        return (self.family * self.topology.gpus + src) * self.topology.gpus + dst

    def moved_arcs(self, permutation: Ints) -> Ints | None:
        """Where a permutation of the GPUs takes each arc, or None if some arc has no image."""
        moved = self._index.find(self._keys(permutation[self.arcs.src], permutation[self.arcs.dst]))
        return None if (moved < 0).any() else moved

    def keeps_routes(self, permutation: Ints) -> bool:
        """Whether each arc's image loads the images of its resources, as random weights show."""
        busy, vertices, moved = self.busy, len(self.topology.vertices), self.moved_arcs(permutation)
        weights = np.random.default_rng(0).random(busy.width)
        expected = busy.row_sums(weights[permutation[vertices:] - vertices])
        return moved is not None and np.allclose(busy.row_sums(weights)[moved], expected, rtol=1e-9, atol=0)

    def take(self, arcs: Ints) -> "Network":
        return replace(self, arcs=self.arcs.take(arcs), family=self.family[arcs])

    def ends(self, phase: Phase) -> tuple[Ints, Ints]:
        """Each arc's end nearer the owner, and its farther end. A reduction is a broadcast in reverse."""
        return (self.arcs.dst, self.arcs.src) if phase is Phase.REDUCE else (self.arcs.src, self.arcs.dst)

    def unreachable_pair(self, demand: Demand) -> tuple[int, int] | None:
        """Two ranks between which data must travel and cannot."""
        everyone = set(range(demand.ranks))
        if not Digraph(demand.ranks, self.arcs.src, self.arcs.dst).strong_components().any():
            return None
        peers = demand.members(demand.collective.peers)
        for phase in demand.collective.phases:
            graph = Digraph(demand.ranks, *self.ends(phase))
            for owner in demand.members(demand.collective.owners):
                if missing := (everyone if peers == [NONE] else set(peers)) - graph.reachable(owner):
                    return (min(missing), owner) if phase is Phase.REDUCE else (owner, min(missing))
        return None

    def require_reachable(self, demand: Demand) -> None:
        if pair := self.unreachable_pair(demand):
            src, dst = (f"{self.topology.vertices[rank].name} (rank {rank})" for rank in pair)
            raise NoScheduleError(f"{src} cannot reach {dst}: add a link between them, or leave one out")
