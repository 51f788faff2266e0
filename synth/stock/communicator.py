"""One group of ranks: the loads of its rings, trees and sends, and the algorithm that each call gets."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Floats, Ints, distinct_columns
from synth.model.collective import Demand, Phase
from synth.model.routes import Route
from synth.stock import costs
from synth.stock.cluster import Cluster, Load
from synth.stock.costs import Terms
from synth.stock.host import NETWORK, CannotRunError, Host, combined
from synth.stock.tuning import LL128, NVLS, NVLS_TREE, PAT, RING, SENDS, SIMPLE, TREE, Shape, estimates

Gpus = tuple[int, ...]


class Run(NamedTuple):
    """How stock makes one call."""

    algorithm: str
    protocol: str
    load: Load
    terms: Terms
    constants: dict[str, str]  # see `costs.constant_names`

    @property
    def time_us(self) -> float:
        return float(costs.time_us(self.terms, costs.costs_of(self.constants)))

    @property
    def links_us(self) -> float:
        return float(costs.links_us(self.terms, costs.costs_of(self.constants)))


class Communicator:
    def __init__(self, cluster: Cluster, group: Sequence[int]) -> None:
        self.cluster, self.group, self.ranks = cluster, np.array(group), len(group)
        members = defaultdict(list)
        for host, gpu in zip(
            cluster.host_of[self.group].tolist(), cluster.local[self.group].tolist(), strict=True
        ):
            members[host].append(gpu)
        self._members = {host: tuple(sorted(gpus)) for host, gpus in members.items()}  # in the ring's order
        self.nodes, alike = len(members), defaultdict(list)
        for host, gpus in self._members.items():
            alike[cluster.kind_of[host], gpus].append(host)
        self._alike = [(cluster.host(kind), gpus, np.array(hosts)) for (kind, gpus), hosts in alike.items()]
        self.is_rccl = costs.is_rccl(cluster.topology.gpu_types)
        self._per_byte: dict[tuple[str, str], tuple[Load, Floats]] = {}

    def _in_hosts(
        self, load: Callable[[Host, Gpus], Route | None], weight: Callable[[int], float] = lambda _: 1.0
    ) -> tuple[Load, float]:
        """A load in every host, times the `weight` for its number of ranks, and the highest latency."""
        found = [(load(host, gpus) or Route(0.0, {}), len(gpus), hosts) for host, gpus, hosts in self._alike]
        parts = [(weight(count), self.cluster.in_hosts(hosts, route)) for route, count, hosts in found]
        return Load.sum(parts), 1e6 * max(route.latency_s for route, _, _ in found)

    def _nics(self, sharers: int) -> dict[int, tuple[int, ...]]:
        """Each host's nearest NICs on rails that so many hosts are near, or else on any host's rails."""
        rails = self.cluster.rails
        near = {k: host.users(gpus) for host, gpus, hosts in self._alike for k in hosts.tolist()}
        wanted = Counter(rail for k, nics in near.items() for rail in {rails[k][nic] for nic in nics})
        cabled = Counter(rail for k in near for rail in set(rails[k].values()) if rail in wanted)
        found = {
            k: tuple(nic for nic in nics if wanted[rails[k][nic]] >= sharers)
            or tuple(nic for nic, rail in rails[k].items() if cabled[rail] >= sharers)
            for k, nics in near.items()
        }
        if not all(found.values()):
            raise CannotRunError("no rail joins the hosts")
        return found

    def _through_nics(
        self, beyond: tuple[Load, float], sharers: int, relayed: bool, weight: Callable[[int], float]
    ) -> tuple[Load, float]:
        cluster, alike = self.cluster, defaultdict(list)
        for host, nics in self._nics(sharers).items():
            alike[cluster.kind_of[host], self._members[host], nics].append(host)
        parts, latency_s = [(1.0, beyond[0])], beyond[1]
        for side in (0, 1):
            found = [
                (cluster.host(key[0]).ports(*key[1:], side, relayed), key[1], hosts)
                for key, hosts in alike.items()
            ]
            parts += [(weight(len(gpus)), cluster.in_hosts(np.array(hosts), r)) for r, gpus, hosts in found]
            latency_s += max(route.latency_s for route, _, _ in found)
        return Load.sum(parts), 1e6 * latency_s

    @cached_property
    def _inside(self) -> tuple[Load, float]:
        return self._in_hosts(lambda host, gpus: host.ring(gpus, self.nodes == 1))

    @cached_property
    def _between(self) -> tuple[Load, float]:
        if self.nodes == 1:
            return Load.sum([]), 0.0
        hosts = np.array(list(self._members))
        beyond = self.cluster.across(hosts, np.roll(hosts, -1), np.ones(self.nodes))
        return self._through_nics(beyond, self.nodes, True, lambda _: 1)

    @cached_property
    def _farthest_us(self) -> float:
        """Every phase passes the ring's longest hop, however few steps it has."""
        hosts = np.array(list(self._members))
        return 1e6 * self.cluster.farthest_s(hosts, np.roll(hosts, -1)) if self.nodes > 1 else 0.0

    @cached_property
    def _switch(self) -> tuple[Load, float]:
        able = all(host.switch_load(gpus) for host, gpus, _ in self._alike)
        return self._in_hosts(Host.switch_load) if able and not self.is_rccl else (Load.sum([]), 0.0)

    @cached_property
    def shape(self) -> Shape:
        def rate(*loads: Load) -> float:
            seconds = self.cluster.seconds(Load.sum((1, load) for load in loads), described=True)
            return 1e-9 / max(float(seconds.max()), 1e-18)

        switched = self._switch[0].links
        return Shape(
            ranks=self.ranks,
            nodes=self.nodes,
            capability=costs.capability(self.cluster.topology.gpu_types),
            ring_rate=rate(self._inside[0], self._between[0]),
            host_rate=rate(self._inside[0]),
            nics=min(map(len, self._nics(self.nodes).values())) if self.nodes > 1 else 0,
            nvlink=all(
                host.over_gpu_links(host.ring(gpus, self.nodes == 1)) for host, gpus, _ in self._alike
            ),
            switch_rate=float(self.cluster.described[switched].min()) / 1e9 if len(switched) else 0.0,
            trees=self.nodes <= 3 or not self.cluster.is_cable.any(),
        )

    def run(self, demand: Demand, size_bytes: float, matrix: Ints | None = None) -> Run:
        """NCCL takes what it estimates best. RCCL, tuned for each board, takes the fastest."""
        name = demand.collective.name
        if Phase.UNICAST in demand.collective.phases:
            return self._sends(demand, size_bytes, matrix)
        expected = estimates(self.shape, name, size_bytes)
        if not self.is_rccl:
            return self.forced(name, size_bytes, *min(expected, key=expected.__getitem__))
        runs = (
            self.forced(name, size_bytes, *each) for each in expected if each[1] != LL128 and each[0] != PAT
        )
        return min(runs, key=self._described_us)

    def _described_us(self, run: Run) -> float:
        busy = _busy(self.cluster.seconds(run.load, described=True))
        return run._replace(terms=run.terms._replace(**busy)).time_us

    def forced(self, collective: str, size_bytes: float, algorithm: str, protocol: str) -> Run:
        """The call with this algorithm and protocol."""
        ranks, nodes, passes = self.ranks, self.nodes, 2 if collective == "allreduce" else 1
        per_node, depth = math.ceil(ranks / nodes), math.ceil(math.log2(nodes))
        sent = 1.0 if collective in ("broadcast", "reduce") else passes * (ranks - 1) / ranks
        inside, near_us = self._switch if algorithm in (NVLS, NVLS_TREE) else self._inside
        within = crossing = sent
        near, far = (
            float(passes * steps) for steps in ((ranks - nodes, nodes) if nodes > 1 else (ranks - 1, 0))
        )
        if algorithm == RING and nodes > 1:  # a chunk makes one step less than a whole round
            near, far = near * (1 - 1 / ranks), far * (1 - 1 / ranks)
        elif algorithm == PAT:
            near, far = ranks, depth
        elif algorithm != RING:  # in a double binary tree a node sends all twice, unless there are just two
            crossing, far = min(nodes - 1, 2), 2 * depth
            if algorithm == TREE:
                within, near = 2 * (1 - 1 / ranks if nodes == 1 else 1), 2 * (per_node - 1)
                sent = min(ranks - 1, 2)
            else:
                within, near, sent = 1, passes, 1 + 1 / per_node
        if (collective, algorithm) not in self._per_byte:
            load = Load.sum([(within, inside), (crossing, self._between[0])])
            self._per_byte[collective, algorithm] = load, self.cluster.seconds(load)
        load, seconds = self._per_byte[collective, algorithm]
        terms = Terms(
            **_busy(seconds * size_bytes),
            host_latency_us=0.0 if algorithm == PAT else near * near_us,
            network_latency_us=max(far * self._between[1], passes * self._farthest_us),
            host_steps=near,
            network_steps=far,
            sent_bytes=sent * size_bytes,
            copied_bytes=size_bytes / ranks if algorithm == RING else 0.0,
        )
        return Run(
            algorithm, protocol, Load.sum([(size_bytes, load)]), terms, self._constants(algorithm, protocol)
        )

    def _constants(self, algorithm: str, protocol: str) -> dict[str, str]:
        family = costs.family(self.cluster.topology.gpu_types) if self.shape.nvlink else "other"
        return costs.constant_names(family, algorithm, protocol, self.nodes > 1)

    def _changes_rail(self, host: Host, gpus: Gpus, hosts: Ints) -> bool:
        """Whether data crosses its host to the receiver's rail: by PXN, or over PCIe for want of a spine."""
        return not self.is_rccl and (
            host.over_gpu_links(host.route(gpus[0], gpus[-1]))
            or len({self.cluster.rails[hosts[0]][nic] for nic in host.users(gpus)}) > 1
        )

    @cached_property
    def _alltoall(self) -> tuple[Load, float, float]:
        """The load of one byte between all pairs, and the latency within and between hosts."""
        pxn = self.nodes > 1 and all(self._changes_rail(*each) for each in self._alike)
        inside, near_us = self._in_hosts(
            lambda host, gpus: host.all_pairs(gpus), lambda own: self.ranks / own if pxn else 1
        )
        if self.nodes == 1:
            return inside, near_us, 0.0
        counts = np.array([len(gpus) for gpus in self._members.values()])
        beyond = self.cluster.across_all(np.array(list(self._members)), counts)
        between, far_us = self._through_nics(beyond, 2, pxn, lambda own: own * (self.ranks - own))
        return Load.sum([(1, inside), (1, between)]), near_us, far_us

    def _flows(self, src: Ints, dst: Ints, size: Floats) -> tuple[Load, float, float]:
        """As `_alltoall`, for any sends between ranks of the machine."""
        cluster = self.cluster
        (near, far), (first, last) = cluster.host_of[[src, dst]], cluster.local[[src, dst]]
        leaves, proxy = near != far, first.copy()
        for host, gpus, hosts in self._alike if self.nodes > 1 else ():
            own = np.isin(near, hosts)
            cabled = np.array([gpu for gpu in gpus if host.nics(gpu)[1]] or gpus)
            moved = own if self._changes_rail(host, gpus, hosts) else own & ~np.isin(first, cabled)
            proxy[moved] = np.where(
                np.isin(last[moved], cabled), last[moved], cabled[last[moved] % len(cabled)]
            )
        outside = np.full(int(leaves.sum()), NETWORK)
        legs = np.hstack(
            [
                [near, first, np.where(leaves, proxy, last)],
                [near[leaves], proxy[leaves], outside],
                [far[leaves], outside, last[leaves]],
            ]
        )
        legs, which = distinct_columns(legs)
        sizes = np.bincount(which, np.concatenate([size, size[leaves], size[leaves]]))
        beyond, far_s = cluster.across(near[leaves], far[leaves], size[leaves])
        routes = defaultdict(list)
        for (number, a, b), each in zip(legs.T.tolist(), sizes.tolist(), strict=True):
            routes[number].append((each, cluster.host(number).route(a, b)))
        loads = {number: combined(parts) for number, parts in routes.items()}
        parts = [(1.0, cluster.in_hosts(np.array([number]), load)) for number, load in loads.items()]
        latency_us = 1e6 * max((load.latency_s for load in loads.values()), default=0.0)
        return Load.sum([(1.0, beyond), *parts]), latency_us, (latency_us + 1e6 * far_s) * leaves.any()

    def _sends(self, demand: Demand, size_bytes: float, matrix: Ints | None) -> Run:
        each, ranks = size_bytes / self.ranks, self.ranks
        if demand.collective.name == "alltoall":
            (load, *latency_us), own = self._alltoall, min(map(len, self._members.values()))
            steps = own - 1.0, float(ranks - own)
            return self._batch(Load.sum([(each, load)]), latency_us, steps, size_bytes - each, each)
        if matrix is None:
            src, dst = np.array(demand.shards()).T
            return self.sends(src, dst, np.full(len(src), each), each)
        src, dst = np.nonzero((matrix > 0) & ~np.eye(ranks, dtype=bool))
        return self.sends(src, dst, matrix[src, dst].astype(float), float(matrix.diagonal().max()))

    def sends(self, src: Ints, dst: Ints, size: Floats, copied: float = 0.0) -> Run:
        """One group of sends and receives. The rank with the most peers sets the number of steps."""
        load, *latency_us = self._flows(self.group[src], self.group[dst], size)
        leaves = self.cluster.host_of[self.group[src]] != self.cluster.host_of[self.group[dst]]
        sent, *steps = (
            max(float(np.bincount(end, weights, 1).max()) for end in (src, dst))
            for weights in (size, ~leaves, leaves)
        )
        return self._batch(load, latency_us, steps, sent, copied)

    def _batch(
        self, load: Load, latency_us: Sequence[float], steps: Sequence[float], sent: float, copied: float
    ) -> Run:
        """Latencies and steps are those within hosts, and those between them."""
        (near_us, far_us), (near, far) = latency_us, steps
        terms = Terms(
            **_busy(self.cluster.seconds(load)),
            host_latency_us=near_us,
            network_latency_us=far_us,
            host_steps=near,
            network_steps=far,
            sent_bytes=sent,
            copied_bytes=copied,
        )
        return Run(SENDS, SIMPLE, load, terms, self._constants(SENDS, SIMPLE))


def _busy(seconds: Floats) -> dict[str, float]:
    return dict(zip(Terms._fields, seconds * 1e6, strict=False))
