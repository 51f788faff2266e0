"""A cluster's hosts and rails. A *rail* has one GPU in each host that it serves, which is its *gateway*."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.model.arrays import Bools, Floats, Ints, Sparse, fingerprints, first_alike, join
from synth.model.collective import NONE
from synth.model.router import Router
from synth.model.routes import MAX_ROUTES, Routes
from synth.model.topology import Topology
from synth.solvers.baselines.cluster import NotApplicableError
from synth.solvers.levels import Levels
from synth.solvers.rate_groups import lowest_of_group


@dataclass(frozen=True, eq=False)
class Rails:
    router: Router
    levels: Levels

    def __post_init__(self) -> None:
        if self.hosts < 2 or (np.bincount(self.host) ** 2).sum() > 2 * MAX_ROUTES:
            raise NotApplicableError("it needs a network of hosts")
        if not len(self.gateway) or (self.gateway == NONE).all(axis=0).any():
            raise NotApplicableError("it needs rails on which every host reaches every other")

    @property
    def topology(self) -> Topology:
        return self.router.topology

    @cached_property
    def host(self) -> Ints:
        """Of each rank."""
        return self.levels.groups[0][: self.topology.gpus]

    @cached_property
    def hosts(self) -> int:
        return int(self.host.max()) + 1

    @cached_property
    def groups(self) -> Ints:
        """The levels above the hosts, by hosts: each one's group."""
        lowest = np.unique(self.host, return_index=True)[1]
        return np.array(self.levels.groups)[1:, lowest]

    @cached_property
    def behind_slow_uplink(self) -> Bools:
        """The hosts in a group whose slowest link upwards is slower than most of its level's."""
        slow, (tail, head) = np.zeros(self.hosts, dtype=bool), self.topology.link_ends
        for group, of_host in zip(self.levels.groups[1:], self.groups, strict=True):
            crosses, least = np.flatnonzero(group[tail] != group[head]), np.full(of_host.max() + 2, np.inf)
            for end in (tail, head):
                np.minimum.at(least, group[end[crosses]], self.capacity[crosses])
            slow |= least[of_host] < np.sort(least[:-1])[(len(least) - 1) // 2]
        return slow

    @cached_property
    def resource_host(self) -> Ints:
        """The host that has an end of each resource, or NONE."""
        topology, members = self.topology, self.topology.link_resources
        host = np.full(len(topology.capacity), NONE)
        np.maximum.at(
            host, members.column, self.levels.groups[0][topology.link_ends].max(axis=0)[members.row]
        )
        return host

    @cached_property
    def capacity(self) -> Floats:
        """Of each resource. Measured rates all differ a little, and are then grouped."""
        exact = self.topology.capacity
        return exact if 2 * self._usual(exact).sum() >= self.hosts else lowest_of_group(exact)

    @cached_property
    def healthy(self) -> Bools:
        """The hosts with the commonest rates. The others are *odd*."""
        return self._usual(self.capacity)

    def _usual(self, capacity: Floats) -> Bools:
        own = self.resource_host != NONE
        host, rates = self.resource_host[own], capacity[own]
        alike = first_alike(fingerprints(host, self.hosts, rates), np.bincount(self.host))
        total = np.bincount(host, np.nan_to_num(rates, posinf=0.0), self.hosts)
        return alike == alike[np.lexsort((total, np.bincount(alike)[alike]))[-1]]

    @cached_property
    def rail(self) -> Ints:
        """Of each rank, or else the number of rails."""
        rail = np.full(len(self.host) + 1, len(self.gateway))
        rail[self.gateway] = np.arange(len(self.gateway))[:, None]
        return rail[:-1]

    @cached_property
    def gateway(self) -> Ints:
        """Rails by hosts. A rail starts at a healthy host's GPU, and takes each other host's nearest.

        Hosts under one leaf go by one of their own, so that a rail stays on one of the leaf's switches.
        """
        hosts, first = np.arange(self.hosts), int(self.healthy.argmax())
        gateway = np.full((np.count_nonzero(self.host == first), self.hosts), NONE)
        gateway[:, first] = np.flatnonzero(self.host == first)
        group = self.groups[0] if len(self.groups) else 0 * hosts
        leader = np.full(group.max() + 1, first)
        leader[group[self.healthy][::-1]] = hosts[self.healthy][::-1]
        leading = np.isin(hosts, leader)
        for chosen, model in (
            (leading & (hosts != first), np.full(self.hosts, first)),
            (~leading, leader[group]),
        ):
            rail, rank = self._nearest(gateway, np.flatnonzero(chosen[self.host]), model)
            kept = np.sort(np.unique(rail * self.hosts + self.host[rank], return_index=True)[1])
            kept = kept[np.unique(rank[kept], return_index=True)[1]]
            gateway[rail[kept], self.host[rank[kept]]] = rank[kept]
        return gateway[(gateway != NONE).sum(axis=1) > 1]

    def _nearest(self, gateway: Ints, ranks: Ints, model: Ints) -> tuple[Ints, Ints]:
        """Each rail with each rank that its gateway in the host's `model` reaches, the nearest first.

        Among equally near GPUs, rail k prefers a host's GPU k, and then the next.
        """
        rail, rank = np.arange(len(gateway)).repeat(len(ranks)), np.tile(ranks, len(gateway))
        source = gateway[rail, model[self.host[rank]]]
        rail, rank, source = (each[source != NONE] for each in (rail, rank, source))
        routes = self.router.between(np.append(source, rank), np.append(rank, source))
        there, back = routes.find(source, rank), routes.find(rank, source)
        hops = np.append(np.round(routes.links.row_sums(np.ones(routes.links.width))), 0.0)[there]
        place = np.argsort(np.argsort(self.host, kind="stable"))
        turn = (place[rank] - np.searchsorted(np.sort(self.host), self.host[rank]) - rail) % len(gateway)
        order = np.lexsort((turn, hops))
        order = order[(there != NONE)[order] & (back != NONE)[order]]
        return rail[order], rank[order]

    @cached_property
    def local_routes(self) -> Routes:
        """Between the GPUs of each host."""
        return self.router.between(*join(self.host, self.host))

    @cached_property
    def ports(self) -> tuple[Sparse, Sparse]:
        """Gateways, rail by rail, by their own host's resources: what a byte out takes, and a byte in."""
        served = self.gateway != NONE
        two = np.argsort(~served * 2 + ~self.healthy, axis=1, kind="stable")[:, :2]
        rail, host = np.nonzero(served)
        own, other = self.gateway[rail, host], self.gateway[rail, two[rail, (two[rail, 0] == host) * 1]]
        sides = []
        for loads in (self.loads(own, other), self.loads(other, own)):
            private = self.resource_host[loads.column] == host[loads.row]
            row = (rail * self.hosts + host)[loads.row[private]]
            sides.append(
                Sparse.of(row, loads.column[private], loads.value[private], served.size, loads.width)
            )
        return sides[0], sides[1]

    def loads(self, src: Ints, dst: Ints) -> Sparse:
        """Pairs by resources: how much of the resource a byte takes."""
        routes = self.router.between(src, dst)
        if ((rows := routes.find(src, dst)) == NONE).any():
            raise NotApplicableError("it needs rails on which every host reaches every other")
        return routes.loads(self.topology).take(rows)
