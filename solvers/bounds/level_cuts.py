"""A bound that needs no routes: the minimum cuts around each GPU, host, leaf, pod and site."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Bools, Floats, Ints
from synth.model.certificate import Certificate, Partition
from synth.model.collective import NONE, Demand, Participants, Phase
from synth.model.routes import RoutePolicy
from synth.model.topology import Topology
from synth.solvers.backends.graph import sink_side
from synth.solvers.levels import Levels
from synth.solvers.relaxation.prices import unlimited

_TIED = 1 - 1e-9


class _Cuts(NamedTuple):
    """One around each group of a level, in one direction."""

    side: Ints  # of each vertex: the group whose cut it lies within, or NONE
    rate: Floats  # of each cut


def level_bound(
    topology: Topology, demand: Demand, policy: RoutePolicy, levels: Levels, usable: Bools
) -> Certificate:
    """The best that these cuts prove. It holds on any path over the `usable` links, and if switches help."""
    in_switch = policy.uses_switches and any(each.multicast or each.reduce for each in topology.vertices)
    ranks, offers = np.arange(len(topology.vertices)), []
    for inward in (True, False):
        graph = _Graph(topology, usable, inward)
        sides = [np.where(ranks < demand.ranks, ranks, NONE), *map(graph.narrowest, levels.groups)]
        cuts = [_Cuts(side, graph.rates(side)) for side in sides]
        for time, part in _offers(cuts, topology, demand, inward, in_switch):
            offers.append((time, part, graph))
    best = max(time for time, _, _ in offers)
    if not best:
        raise unlimited()
    _, part, graph = next(offer for offer in offers if offer[0] >= best * _TIED)
    priced = np.unique(graph.resources(part)[1])
    weights = np.bincount(priced, topology.capacity[priced], len(topology.capacity))
    time = best * graph.rates(part)[np.unique(part[part != NONE])].sum() / weights.sum()  # parts may share
    return Certificate(
        topology=topology,
        demands=(demand,),
        route_policy=policy,
        weights=weights / weights.sum(),
        bytes_per_s=1 / time,
        in_switch=in_switch,
        partition=Partition(part, graph.inward),
    )


def level_latency_s(certificate: Certificate, size_bytes: int) -> float:
    """A bound for long links: what must cross the boundary of a group arrives only after their latency.

    In an allreduce by trees, a sum leaves all groups but one, and the result then enters another.
    """
    topology, demand, best = certificate.topology, certificate.demand, 0.0
    levels = Levels.of(topology)
    for inward in (True, False):
        graph = _Graph(topology, np.ones(len(topology.links), dtype=bool), inward)
        for group in levels.groups:
            rate, latency_s = graph.rates(group), graph.latencies_s(group)
            if len(rate) > 1 and rate.all():
                size = size_bytes * _crossing(group[: demand.ranks], demand, inward)
                best = max(best, float(np.where(size > 0, size / rate + latency_s, 0.0).max()))
                if demand.collective.variable_shares and not (inward or certificate.in_switch):
                    best = max(best, float((len(rate) - 1) * size_bytes / rate.sum() + 2 * latency_s.min()))
    return best


class _Graph:
    """The usable links, reversed unless the cuts are of what enters."""

    def __init__(self, topology: Topology, usable: Bools, inward: bool) -> None:
        self._topology, self._links, self.inward = topology, np.flatnonzero(usable), inward
        self._tail, self._head = topology.link_ends[:: 1 if inward else -1, self._links]

    def narrowest(self, group: Ints) -> Ints:
        """The groups share no vertex, so one max-flow from outside them into all GPUs cuts each."""
        topology, inside = self._topology, group[self._head] != NONE
        source, sink, width = len(group), len(group) + 1, topology.link_width
        tail = np.where(group[self._tail] == group[self._head], self._tail, source)
        head = np.where(self._head < topology.gpus, sink, self._head)
        near = sink_side(tail[inside], head[inside], width[self._links[inside]], source, sink)[:source]
        return np.where(near | (np.arange(source) < topology.gpus), group, NONE)

    def resources(self, side: Ints) -> Ints:
        """Two rows: a cut, and a resource in it. A shared capacity stands for links that could carry more."""
        topology, cut = self._topology, side[self._head]
        crosses = (cut != NONE) & (cut != side[self._tail])
        cut, link = cut[crosses], self._links[crosses]
        members, capacity = topology.link_resources.take(link), topology.capacity
        which = np.unique(cut[members.row] * len(capacity) + members.column, return_inverse=True)[1]
        with np.errstate(invalid="ignore"):
            excess = np.bincount(which, capacity[link[members.row]])[which] / capacity[members.column]
        order = np.lexsort((-np.nan_to_num(excess, nan=1.0), members.row))
        return np.unique(np.array([cut, members.column[order[members.start[:-1]]]]), axis=1)

    def latencies_s(self, side: Ints) -> Floats:
        """The least of each cut."""
        cut, least = side[self._head], np.full(side.max() + 1, np.inf)
        crosses = (cut != NONE) & (cut != side[self._tail])
        np.minimum.at(least, cut[crosses], self._topology.link_latency_s[self._links[crosses]])
        return least

    def rates(self, side: Ints) -> Floats:
        cut, resource = self.resources(side)
        return np.bincount(cut, self._topology.capacity[resource], side.max() + 1).astype(float)


def _offers(
    levels: list[_Cuts], topology: Topology, demand: Demand, inward: bool, in_switch: bool
) -> Iterator[tuple[float, Ints]]:
    """The seconds that a byte of the buffer takes, and the parts that prove it."""
    for side, rate in levels:
        if len(rate) > 1 and rate.all():
            time = _crossing(side[: demand.ranks], demand, inward) / rate
            yield float(time.max()), np.where(np.append(time >= time.max() * _TIED, False)[side], side, NONE)
    if demand.collective.variable_shares and not in_switch:
        yield _best_partition(levels, demand.ranks)
    elif demand.collective.variable_shares:
        able = np.array([each.multicast or each.reduce for each in topology.vertices])
        if holding := [each for each in levels if (each.side[able] != NONE).all()]:
            yield _best_partition(holding, demand.ranks)


def _crossing(group: Ints, demand: Demand, inward: bool) -> Floats:
    """The part of the buffer that must enter each group, or leave it."""
    collective, every = demand.collective, np.bincount(group).astype(float)
    root = np.bincount([group[demand.root or 0]], minlength=len(every)).astype(float)
    if collective.variable_shares:
        return np.ones(len(every))
    owners = every if collective.owners is Participants.EVERY else root
    if Phase.UNICAST in collective.phases:
        peers = every if collective.peers is Participants.EVERY else root
        near, far = (peers, owners) if inward else (owners, peers)
        return near * (far.sum() - far) / demand.parts
    from_outside = inward == (Phase.BROADCAST in collective.phases)
    return (owners.sum() - owners if from_outside else owners) / demand.parts


def _best_partition(levels: list[_Cuts], ranks: int) -> tuple[float, Ints]:
    """An allreduce's two trees each join P parts by P - 1 arcs. Each group is one part, or is divided.

    Dinkelbach's method finds the best ratio of arcs to rate.
    """
    best = 0.0, levels[0].side
    while True:
        time, gain, whole = best[0], np.zeros(0), []
        for finer, (side, rate) in zip([None, *levels], levels, strict=False):
            own = np.where(
                np.isfinite(rate) & (len(rate) > 1), 2 - time * np.nan_to_num(rate, posinf=0), -np.inf
            )
            divided = own
            if finer is not None:
                lowest = np.unique(finer.side[:ranks], return_index=True)[1]
                divided = np.bincount(side[lowest], gain, len(rate))
            whole.append(own >= divided)
            gain = np.maximum(own, divided)
        part, parts, total = np.full(len(levels[0].side), NONE), 0, 0.0
        for (side, rate), kept in zip(levels[::-1], whole[::-1], strict=True):
            taken = kept & (np.bincount(side[:ranks], part[:ranks] != NONE) == 0)
            part = np.where(np.append(taken, False)[side], parts + (np.cumsum(taken) - 1)[side], part)
            parts, total = parts + int(taken.sum()), total + float(rate[taken].sum())
        if not total or 2 * (parts - 1) / total * _TIED <= time:
            return best
        best = 2 * (parts - 1) / total, part
