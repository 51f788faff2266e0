"""The route that a runtime takes from one GPU to another without passing through a third.

A schedule names ranks, never links, so each ordered pair has one route. It is the first that exists of:

1. fabric links alone (NVLink, xGMI). GPUs that the fabric joins through other GPUs get no other route;
2. any links but the network's, avoiding host memory;
3. the same through host memory, which is the runtime's shared-memory transport;
4. the sender's own NICs, the network, and the receiver's own NICs.

Within a step the widest path wins, then the shortest. Traffic is striped over the paths of that
length that are more than half as wide, as hardware does over NVSwitch planes and spines.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Floats, Ints, Sparse
from synth.model.topology import LinkKind, Topology, VertexKind


class Routing(StrEnum):
    """Which routes a schedule and its bound may count on."""

    ONE_NIC = "one-nic"  # the runtime's routes, each GPU using one NIC
    NEAR_NICS = "near-nics"  # the runtime's routes, each GPU using its part of the nearest NICs
    ALL = "all"  # any path, chosen per transfer: for study


class Route(NamedTuple):
    latency_s: float
    shares: dict[int, float]  # the part of the traffic on each link


@dataclass(frozen=True, eq=False)
class Routes:
    """Routes between GPUs as arrays. The solver calls them arcs."""

    src: Ints
    dst: Ints
    latency_s: Floats
    links: Sparse  # routes by links: the part of the route's traffic on the link
    own_nics: tuple[tuple[int, int], ...] = ()  # (GPU, NIC) choices that the graph alone does not show

    @staticmethod
    def of(
        found: Iterable[tuple[int, int, Route]], links: int, own_nics: tuple[tuple[int, int], ...] = ()
    ) -> "Routes":
        rows = list(found)
        shares = [route.shares for _, _, route in rows]
        matrix = Sparse(
            np.cumsum([0] + [len(share) for share in shares]),
            np.fromiter(chain.from_iterable(shares), np.int64),
            np.fromiter(chain.from_iterable(share.values() for share in shares), float),
            links,
        )
        src, dst = (np.array([row[end] for row in rows], dtype=np.int64) for end in (0, 1))
        return Routes(src, dst, np.array([route.latency_s for _, _, route in rows]), matrix, own_nics)

    def __len__(self) -> int:
        return len(self.src)

    def take(self, rows: Ints) -> "Routes":
        return Routes(
            self.src[rows], self.dst[rows], self.latency_s[rows], self.links.take(rows), self.own_nics
        )

    @cached_property
    def between(self) -> dict[tuple[int, int], int]:
        """The route of each pair that has one."""
        return {pair: k for k, pair in enumerate(zip(self.src.tolist(), self.dst.tolist(), strict=True))}


def blend(parts: list[tuple[float, Route]]) -> Route:
    """One route that splits its traffic over several, in proportion to their weights."""
    if len(parts) == 1:
        return parts[0][1]
    total = sum(weight for weight, _ in parts)
    shares: dict[int, float] = defaultdict(float)
    for weight, route in parts:
        for link, share in route.shares.items():
            shares[link] += share * weight / total
    return Route(max(route.latency_s for _, route in parts), dict(shares))


def runtime_routes(topology: Topology, routing: Routing) -> Routes:
    """The one route of each GPU pair that has any, sorted by pair."""
    gpus = topology.gpus
    local = set(LinkKind) - {LinkKind.NETWORK}
    fabric = _Search(topology, {LinkKind.FABRIC}, set())
    host = _Search(topology, local, set())
    searches = [_Search(topology, local, {VertexKind.MEMORY}), host]
    if not any(vertex.kind is VertexKind.MEMORY for vertex in topology.vertices):
        del searches[0]
    over_fabric = [fabric.routes_from(gpu) for gpu in range(gpus)]
    island = _islands([[v for v in routes if v < gpus] for routes in over_fabric])
    nics = _own_nics(topology, host, routing)
    network = _Network(topology, host, nics)

    found: list[tuple[int, int, Route]] = []
    for src in range(gpus):
        routes = network.routes_from(src)
        for search in reversed(searches):
            routes |= search.routes_from(src)
        routes = {v: route for v, route in routes.items() if v < gpus and island[v] != island[src]}
        routes |= over_fabric[src]
        found += [(src, dst, routes[dst]) for dst in sorted(routes) if dst < gpus and dst != src]
    ties = tuple((gpu, nic) for gpu in range(gpus) for nic in nics[gpu] if nic != gpu)
    return Routes.of(found, len(topology.links), ties)


class _Search:
    """Widest paths over some kinds of link. GPUs and the `closed` kinds of vertex end a path."""

    def __init__(self, topology: Topology, kinds: set[LinkKind], closed: set[VertexKind]) -> None:
        self.forwards = [v.kind is not VertexKind.GPU and v.kind not in closed for v in topology.vertices]
        self.out: list[list[tuple[int, int, float, float]]] = [[] for _ in topology.vertices]
        width = np.minimum(topology.capacity[: len(topology.links)], 1e30)
        for shared in topology.shared:
            width[list(shared.links)] = np.minimum(width[list(shared.links)], shared.bytes_per_s)
        for index, (link, rate) in enumerate(zip(topology.links, width.tolist(), strict=True)):
            if link.kind in kinds:
                self.out[link.src].append((index, link.dst, rate, link.latency_s))
        self._routes: dict[int, dict[int, Route]] = {}

    def routes_from(self, source: int) -> dict[int, Route]:
        """Grow paths one hop at a time, keeping a vertex again only when the longer path is wider."""
        if source in self._routes:
            return self._routes[source]
        routes = self._routes[source] = {source: Route(0.0, {})}
        widest = {source: math.inf}
        frontier = [(source, math.inf, routes[source])]
        while frontier:
            offers = defaultdict(list)
            for vertex, width, route in frontier:
                for link, head, rate, latency_s in self.out[vertex]:
                    offers[head].append((min(width, rate), route, link, latency_s))
            frontier = []
            for head, ways in offers.items():
                best = max(way[0] for way in ways)
                if best > widest.get(head, 0.0):
                    widest[head] = best
                    routes[head] = blend(
                        [
                            (width, Route(route.latency_s + latency_s, route.shares | {link: 1.0}))
                            for width, route, link, latency_s in ways
                            if width > best / 2
                        ]
                    )
                    if self.forwards[head]:
                        frontier.append((head, best, routes[head]))
        return routes

    def nearest(self, source: int, wanted: set[int]) -> tuple[int, ...]:
        """The wanted vertices that are the fewest hops away."""
        seen, level = {source}, {source}
        while level and not level & wanted:
            level = {way[1] for v in level if v == source or self.forwards[v] for way in self.out[v]} - seen
            level = {v for v in level if self.forwards[v]}
            seen |= level
        return tuple(sorted(level & wanted))


def _islands(neighbours: list[list[int]]) -> list[int]:
    """Label GPUs so that those joined by the fabric, directly or not, share a label."""
    label = np.arange(len(neighbours))
    for near in neighbours:
        label[np.isin(label, label[near])] = label[near].min()
    return label.tolist()


def _own_nics(topology: Topology, host: _Search, routing: Routing) -> list[tuple[int, ...]]:
    """Each GPU's NICs. GPUs with the same nearest NICs divide them by device number, as the runtimes do."""
    cabled = {end for link in topology.links if link.kind is LinkKind.NETWORK for end in (link.src, link.dst)}
    sharers = defaultdict(list)
    for gpu in range(topology.gpus):
        sharers[host.nearest(gpu, cabled) if cabled else ()].append(gpu)
    own: list[tuple[int, ...]] = [()] * topology.gpus
    for near, group in sharers.items():
        each = min(len(near), 1) if routing is Routing.ONE_NIC else math.ceil(len(near) / len(group))
        for position, gpu in enumerate(group):
            device = topology.vertices[gpu].device
            first = (position if device is None else device) * each
            own[gpu] = tuple(near[(first + k) % len(near)] for k in range(each))
    return own


class _Network:
    """Routes that leave by a GPU's own NICs and enter by the receiver's."""

    def __init__(self, topology: Topology, host: _Search, nics: list[tuple[int, ...]]) -> None:
        self.host, self.nics = host, nics
        self.wire = _Search(topology, {LinkKind.NETWORK}, {VertexKind.NIC})
        self.deliveries: dict[int, list[tuple[int, Route]]] = defaultdict(list)
        for gpu, own in enumerate(nics):
            for nic in own:
                if last := host.routes_from(nic).get(gpu):
                    self.deliveries[nic].append((gpu, last))

    def routes_from(self, src: int) -> dict[int, Route]:
        ways = defaultdict(list)
        for nic in self.nics[src]:
            first = self.host.routes_from(src)[nic]
            for far_nic, middle in self.wire.routes_from(nic).items():
                for dst, last in self.deliveries.get(far_nic, ()) if far_nic != nic else ():
                    latency_s = first.latency_s + middle.latency_s + last.latency_s
                    ways[dst].append((1.0, Route(latency_s, first.shares | middle.shares | last.shares)))
        return {dst: blend(parts) for dst, parts in ways.items()}
