"""The route that a runtime takes from one GPU to another without passing through a third.

A schedule names ranks, never links, so each ordered pair has one route. It is the first that exists of:

1. fabric links alone (NVLink, xGMI). GPUs that the fabric joins through other GPUs get no other route;
2. any links but the network's, avoiding host memory;
3. the same through host memory, which is the runtime's shared-memory transport;
4. the sender's own NICs, the network, and the receiver's own NICs.

A GPU's own NICs are its nearest. Where those leave two hosts apart although a cable joins them NIC to NIC,
the GPUs of both also own an end of that cable.

Within each step, `synth.model.widest_paths` chooses.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np

from synth.model.arrays import Bools, Ints, Sparse, components, join
from synth.model.certificate import Certificate
from synth.model.collective import NONE
from synth.model.machine_symmetry import MachineSymmetry
from synth.model.routes import RoutePolicy, Routes, require_listable
from synth.model.symmetry import Symmetry
from synth.model.topology import LinkKind, Topology, VertexKind
from synth.model.widest_paths import WidestPaths


def runtime_routes(topology: Topology, route_policy: RoutePolicy, symmetry: Symmetry | None = None) -> Routes:
    """The one route of each GPU pair that has any, sorted by pair. A `symmetry` spares most senders."""
    return Router(topology, route_policy).routes(symmetry)


def routes_of(proof: Certificate) -> "Routes | Router":
    """Those of a certificate's machine. They are listed only if its proof needs them all."""
    router = Router(proof.topology, proof.route_policy)
    return router if proof.partition else router.routes(proof.symmetry)


def switch_legs(topology: Topology, route_policy: RoutePolicy) -> Routes:
    """Routes from GPUs to the switches that multicast or reduce, and back: once for each of the two."""
    search = WidestPaths(topology, list(LinkKind) if route_policy is RoutePolicy.ALL else [LinkKind.FABRIC])
    gpus = np.arange(topology.gpus)
    found, total = [replace(search.among(gpus[:0], gpus[:0]), switches=np.zeros((3, 0), np.int64))], 0
    for switch, vertex in enumerate(topology.vertices if route_policy.uses_switches else ()):
        for reduces in np.flatnonzero([vertex.multicast, vertex.reduce]).tolist():
            legs = search.among(np.array([switch]), gpus).stack(search.among(gpus, np.array([switch])))
            found.append(replace(legs, switches=np.repeat([[switch], [1], [reduces]], len(legs), axis=1)))
            require_listable(total := total + len(legs))
    return reduce(Routes.stack, found)


class Router:
    """Finds the routes of the pairs that it is asked for, so it serves machines whose pairs are too many."""

    def __init__(self, topology: Topology, route_policy: RoutePolicy) -> None:
        self.topology, local = topology, set(LinkKind) - {LinkKind.NETWORK}
        self.route_policy = route_policy
        self._last: tuple[Ints, Routes] | None = None  # a schedule's pairs are asked for again and again
        self._fabric, self._host = WidestPaths(topology, [LinkKind.FABRIC]), WidestPaths(topology, local)
        self._wire = WidestPaths(topology, [LinkKind.NETWORK], [VertexKind.NIC])
        self._searches = [self._host]
        if topology.vertices_of(VertexKind.MEMORY).any():
            self._searches.insert(0, WidestPaths(topology, local, [VertexKind.MEMORY]))
        self._domain = _nvlink_domains(topology)
        nics = _with_cable_ends(topology, self._host, _own_nics(topology, self._host, route_policy))
        owned = [(gpu, nic) for gpu, own in enumerate(nics) for nic in own]
        self.nics: Ints = np.array(owned, dtype=np.int64).reshape(-1, 2).T
        """Two rows: a GPU, and a vertex by which it enters the network."""
        self.own_nics = tuple((gpu, nic) for gpu, nic in owned if nic != gpu)

    def routes(self, symmetry: Symmetry | None = None) -> Routes:
        topology, gpus = self.topology, self.topology.gpus
        checked = (
            MachineSymmetry.of(topology, symmetry, self.own_nics) if symmetry and symmetry.orders else None
        )
        senders = np.array(checked.group.representatives if checked else range(gpus))
        require_listable(len(senders) * (gpus - 1))
        return replace(
            self.between(senders.repeat(gpus), np.tile(np.arange(gpus), len(senders))), symmetry=checked
        )

    def between(self, src: Ints, dst: Ints) -> Routes:
        """The routes of those of these pairs that have one, each once, sorted by pair."""
        keys = np.unique((src * self.topology.gpus + dst)[src != dst])
        if self._last is None or not np.array_equal(self._last[0], keys):
            self._last = keys, self._between(*np.divmod(keys, self.topology.gpus))
        return self._last[1]

    def _between(self, src: Ints, dst: Ints) -> Routes:
        pairs, routes = self._fabric.between(src, dst)
        found, parts, open_ = [pairs], [routes], self._domain[src] != self._domain[dst]
        open_[pairs] = False
        for find in (*(search.between for search in self._searches), self._across_network):
            if len(asked := np.flatnonzero(open_)):
                pairs, routes = find(src[asked], dst[asked])
                found.append(asked[pairs])
                parts.append(routes)
                open_[asked[pairs]] = False
        routes = reduce(Routes.stack, parts).take(np.argsort(np.concatenate(found), kind="stable"))
        return replace(routes, own_nics=self.own_nics)

    @cached_property
    def usable_links(self) -> Bools:
        """All but the cables of NICs that no GPU owns, unless the policy allows any path."""
        topology = self.topology
        idle = topology.vertices_of(VertexKind.NIC) & (self.route_policy is not RoutePolicy.ALL)
        idle[self.nics[1]] = False
        return ~(topology.network_links & idle[topology.link_ends].any(axis=0))

    @cached_property
    def nic_legs(self) -> tuple[Routes, Routes]:
        """From each GPU to its own NICs, and from those to it."""
        return self._host.between(*self.nics)[1], self._host.between(*self.nics[::-1])[1]

    def _across_network(self, src: Ints, dst: Ints) -> tuple[Ints, Routes]:
        """Traffic is spread evenly over each of the sender's NICs with each of the receiver's."""
        leaving, entering = self.nic_legs
        pair, first = join(src, leaving.src)
        way, last = join(dst[pair], entering.dst)
        way, last = (each[leaving.dst[first[way]] != entering.src[last]] for each in (way, last))
        cabled, middle = self._wire.between(leaving.dst[first[way]], entering.src[last])
        pair, first, last = pair[way[cabled]], first[way[cabled]], last[cabled]
        links = Sparse.beside([leaving.links.take(first), middle.links, entering.links.take(last)])
        pairs, row, count = np.unique(pair, return_inverse=True, return_counts=True)
        latency_s = np.zeros(len(pairs))
        np.maximum.at(latency_s, row, leaving.latency_s[first] + middle.latency_s + entering.latency_s[last])
        if len(pairs) < len(pair):
            row = row[links.row]
            links = Sparse.of(row, links.column, links.value / count[row], len(pairs), links.width)
        return pairs, Routes(src[pairs], dst[pairs], latency_s, links)


def _nvlink_domains(topology: Topology) -> Ints:
    """Label GPUs so that those joined by the fabric, directly or not, share a label."""
    ends = topology.link_ends[:, topology.fabric_links]
    for near, far in (ends, ends[::-1]):  # only links on some way from a GPU to a GPU join anything
        reached = np.arange(len(topology.vertices)) < topology.gpus
        while (grows := reached[near] & ~reached[far]).any():
            reached[far[grows]] = True
        ends = ends[:, reached[ends].all(axis=0)]
    return components(len(topology.vertices), *ends)


def _own_nics(topology: Topology, host: WidestPaths, route_policy: RoutePolicy) -> list[tuple[int, ...]]:
    """Each GPU's NICs. GPUs with the same nearest NICs divide them by device number, as the runtimes do."""
    sharers = defaultdict(list)
    for gpu, near in enumerate(_nearest_nics(topology, host)):
        sharers[near].append(gpu)
    own: list[tuple[int, ...]] = [()] * topology.gpus
    for near, group in sharers.items():
        each = (
            min(len(near), 1)
            if route_policy in (RoutePolicy.ONE_NIC, RoutePolicy.NVLS)
            else math.ceil(len(near) / len(group))
        )
        for position, gpu in enumerate(group):
            device = topology.vertices[gpu].device
            first = (position if device is None else device) * each
            own[gpu] = tuple(near[(first + k) % len(near)] for k in range(each))
    return own


def _nearest_nics(topology: Topology, host: WidestPaths) -> list[tuple[int, ...]]:
    """For each GPU, the ends of network links that are the fewest hops away."""
    vertices, (tail, head) = len(topology.vertices), topology.link_ends[:, host.used]
    cabled = np.isin(np.arange(vertices), topology.link_ends[:, topology.network_links])
    tail, head = tail[host.forwards[head]], head[host.forwards[head]]
    nearest: list[tuple[int, ...]] = [()] * topology.gpus
    seen = level = np.arange(topology.gpus if cabled.any() else 0) * (vertices + 1)
    while len(level):
        gpu, vertex = np.divmod(level, vertices)
        for own, nic in zip(gpu[cabled[vertex]].tolist(), vertex[cabled[vertex]].tolist(), strict=True):
            nearest[own] += (nic,)
        going = ~np.isin(gpu, gpu[cabled[vertex]])
        way, link = join(vertex[going], tail)
        level = np.setdiff1d(gpu[going][way] * vertices + head[link], seen)
        seen = np.concatenate([seen, level])
    return nearest


def _with_cable_ends(
    topology: Topology, host: WidestPaths, nics: list[tuple[int, ...]]
) -> list[tuple[int, ...]]:
    """The GPUs of two hosts that `nics` leave apart divide the cables between them, the nearest first.

    A GPU takes one cable to each such host, as a routing table or NCCL's choice by subnet gives it.
    """
    ends, network = topology.link_ends, topology.network_links
    in_host = np.zeros(len(topology.vertices), bool)
    in_host[ends[:, ~network]] = True
    in_host[: topology.gpus] = False
    cables = network & in_host[ends].all(axis=0)
    if not cables.any():
        return nics
    unused = in_host.copy()
    unused[[nic for own in nics for nic in own]] = False
    part = components(len(topology.vertices), *ends[:, ~(network & unused[ends].any(axis=0))])

    gpus, cable_ends = np.arange(topology.gpus), np.unique(ends[:, cables])
    there, back = host.among(gpus, cable_ends), host.among(cable_ends, gpus)
    there = there.take(np.flatnonzero(back.find(there.dst, there.src) != NONE))
    served, hops = defaultdict[int, tuple[int, ...]](tuple), dict[int, int]()
    for gpu, nic, links in np.array([there.src, there.dst, np.diff(there.links.start)]).T.tolist():
        served[nic] += (gpu,)
        hops[nic] = min(hops.get(nic, links), links)

    between = defaultdict(list)
    for a, b in np.unique(
        np.sort(ends[:, cables & (part[ends[0]] != part[ends[1]])], axis=0), axis=1
    ).T.tolist():
        if served[a] and served[b]:
            near, far = sorted((a, b), key=served.__getitem__)
            between[served[near], served[far]].append((hops[a] + hops[b], near, far))
    own = list(nics)
    for sides, choices in between.items():
        choices.sort()
        for side, sharers in enumerate(sides, start=1):
            for position, gpu in enumerate(sharers):
                nic = choices[position % min(len(choices), *map(len, sides))][side]
                own[gpu] = tuple(dict.fromkeys((*own[gpu], nic)))
    return own
