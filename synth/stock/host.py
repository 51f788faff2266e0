"""The paths, rings and NICs that stock takes inside one host."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from synth.model.routes import Route, blend
from synth.model.topology import Link, LinkKind, Vertex, VertexKind
from synth.stock.rings import pack_rings

NETWORK = -1  # stands for whatever lies outside the host
_GPU_LINKS = (LinkKind.FABRIC, LinkKind.PLAIN)
_SAMPLED_PAIRS = 1024


class CannotRunError(Exception):
    """Stock cannot make the call on this machine. The text says why."""


def combined(parts: Iterable[tuple[float, Route]]) -> Route:
    """Routes with so many bytes each: the bytes on every link, and the mean latency of a byte."""
    shares, total, latency_s = defaultdict[int, float](float), 0.0, 0.0
    for weight, route in parts:
        total, latency_s = total + weight, latency_s + weight * route.latency_s
        for link, share in route.shares.items():
            shares[link] += weight * share
    return Route(latency_s / total if total else 0.0, shares)


def _joined(first: Route, second: Route) -> Route:
    return Route(first.latency_s + second.latency_s, first.shares | second.shares)


class Host:
    """Vertices and links are numbered within the host, so that one object serves all its copies."""

    def __init__(self, vertices: list[Vertex], links: list[Link]) -> None:
        self.vertices, self.links = vertices, links
        self._is_gpu = [vertex.kind is VertexKind.GPU for vertex in vertices]
        # For leaving and for entering each vertex: the link to each neighbour, and the cables.
        self._near: list[list[dict[int, int]]] = [[{} for _ in vertices] for _ in range(2)]
        self._cables: list[dict[int, list[int]]] = [{}, {}]
        for index, link in enumerate(links):
            for side, (here, there) in enumerate(((link.src, link.dst), (link.dst, link.src))):
                if there == NETWORK:
                    self._cables[side].setdefault(here, []).append(index)
                elif here != NETWORK:
                    self._near[side][here][there] = index
        self.route, self.ring, self.nics = cache(self._route), cache(self._ring), cache(self._nics)
        self.all_pairs, self.users, self.ports = (
            cache(self._all_pairs),
            cache(self._users),
            cache(self._ports),
        )

    def _hop(self, link: int) -> Route:
        return Route(self.links[link].latency_s, {link: 1.0})

    def _route(self, src: int, dst: int) -> Route:
        """GPU links, then those through one other GPU, then PCIe, then host memory: NCCL's order."""
        if NETWORK in (src, dst):
            gpu, side = max(src, dst), int(src == NETWORK)
            if not (nics := self.nics(gpu)[1]):
                raise CannotRunError(f"{self.vertices[gpu].name} has no NIC")
            return combined((1 / len(nics), self._leg(gpu, nic, side)) for nic in nics)
        found = self._shortest(src, dst, _GPU_LINKS, memory=False) or self._through_gpu(src, dst)
        for memory in (False, True):
            found = found or self._shortest(src, dst, tuple(LinkKind), memory)
        if found is None:
            raise CannotRunError(
                f"it has no path from {self.vertices[src].name} to {self.vertices[dst].name}"
            )
        return found

    def _through_gpu(self, src: int, dst: int) -> Route | None:
        last = self._near[1][dst]
        ways = [
            _joined(self._hop(link), self._hop(last[gpu]))
            for gpu, link in self._near[0][src].items()
            if gpu in last and self._is_gpu[gpu] and self._is_gpu[src] and self._is_gpu[dst]
        ]
        return ways[(src + dst) % len(ways)] if ways else None

    def _shortest(self, src: int, dst: int, kinds: tuple[LinkKind, ...], memory: bool) -> Route | None:
        """Search from both ends, so that a large switch is never expanded. Equal paths share the data."""
        if (direct := self._near[0][src].get(dst)) is not None and self.links[direct].kind in kinds:
            return self._hop(direct)
        closed = (VertexKind.GPU,) if memory else (VertexKind.GPU, VertexKind.MEMORY)
        fronts = [{end: (math.inf, Route(0.0, {}))} for end in (src, dst)]
        seen = [{src}, {dst}]
        while all(fronts) and not (met := fronts[0].keys() & fronts[1].keys()):
            side = min((0, 1), key=lambda k: sum(len(self._near[k][vertex]) for vertex in fronts[k]))
            offers = defaultdict(list)
            for vertex, (width, route) in fronts[side].items():
                for head, link in self._near[side][vertex].items():
                    passable = head in (src, dst) or self.vertices[head].kind not in closed
                    if passable and head not in seen[side] and self.links[link].kind in kinds:
                        rate = min(width, self.links[link].bytes_per_s, 1e30)
                        offers[head].append((rate, _joined(route, self._hop(link))))
            fronts[side] = {head: _widest(ways) for head, ways in offers.items()}
            seen[side].update(offers)
        if not all(fronts):
            return None
        halves = ((fronts[0][vertex], fronts[1][vertex]) for vertex in sorted(met))
        return _widest([(min(a[0], b[0]), _joined(a[1], b[1])) for a, b in halves])[1]

    def _ring(self, gpus: tuple[int, ...], closed: bool) -> Route:
        """The load of rings through the `gpus` that carry one byte between them."""
        count, members = len(gpus), set(gpus)
        if count == 1:
            return Route(0.0, {})
        direct = {(a, b): link for a in gpus for b, link in self._near[0][a].items() if b in members}
        rates = {pair: min(self.links[link].bytes_per_s, 1e30) for pair, link in direct.items()}
        part = 1.0 if closed else (count - 1) / count  # the rings leave the host at different GPUs
        found = []
        if shares := pack_rings(list(gpus), rates, closed=True):
            found.append(combined((part * share, self._hop(direct[pair])) for pair, share in shares.items()))
        elif not closed and (shares := pack_rings(list(gpus), rates, closed=False)):
            found.append(combined((share, self._hop(direct[pair])) for pair, share in shares.items()))
        if not found or not all(self._is_gpu):
            order = [vertex for vertex in self._walk(gpus[0]) if vertex in members]
            with suppress(CannotRunError):
                found.append(combined((part, self.route(order[k - 1], order[k])) for k in range(count)))
        if not found:  # a step may pass through one other GPU
            onward = {(a, c) for a, b in direct for c in self._near[0][b] if c in members and c != a}
            if not (shares := pack_rings(list(gpus), dict.fromkeys(sorted({*direct, *onward}), 1.0), closed)):
                raise CannotRunError("no ring through the GPUs was found")
            found.append(combined((share, self.route(*pair)) for pair, share in shares.items()))
        return min(found, key=self.seconds)

    def _walk(self, start: int) -> list[int]:
        """Depth first, by the widest link, so that near GPUs follow each other."""
        order, stack = dict[int, None](), [start]
        while stack:
            if (vertex := stack.pop()) not in order:
                order[vertex], near = None, self._near[1][vertex] | self._near[0][vertex]
                stack += sorted(near, key=lambda head: (self.links[near[head]].bytes_per_s, -head))
        return list(order)

    def _all_pairs(self, gpus: tuple[int, ...]) -> Route:
        """One byte from each GPU to each other. On a large switched host, some offsets stand for all."""
        count, meshed = len(gpus), any(self._is_gpu[peer] for peer in self._near[0][gpus[0]])
        taken = count - 1 if meshed else min(count - 1, max(2, _SAMPLED_PAIRS // count))
        offsets = [1 + int((k + 0.5) * (count - 1) / taken) for k in range(taken)]
        pairs = ((gpus[k - offset], gpus[k]) for offset in offsets for k in range(count))
        return combined(((count - 1) / taken, self.route(*pair)) for pair in pairs)

    def _nics(self, gpu: int) -> tuple[int, list[int]]:
        """How many hops away the GPU's nearest cabled NICs are, and which."""
        hops, seen, level = 0, {gpu}, {gpu}
        cabled = self._cables[0].keys() & self._cables[1].keys()
        while level and not level & cabled:
            level = {head for v in level for head in self._near[0][v] if not self._is_gpu[head]} - seen
            hops, seen = hops + 1, seen | level
        return hops, sorted(level & cabled)

    def _port_rate(self, nic: int, side: int = 0) -> float:
        return sum(min(self.links[link].bytes_per_s, 1e30) for link in self._cables[side][nic])

    def _leg(self, gpu: int, nic: int, side: int) -> Route:
        cables = [(min(self.links[k].bytes_per_s, 1e30), self._hop(k)) for k in self._cables[side][nic]]
        return _joined(self.route(nic, gpu) if side else self.route(gpu, nic), blend(cables))

    def _users(self, gpus: tuple[int, ...]) -> dict[int, list[int]]:
        """The NICs that are nearest to any of these GPUs, and to which."""
        users = defaultdict(list)
        for gpu in gpus:
            for nic in self.nics(gpu)[1]:
                users[nic].append(gpu)
        if not users:
            raise CannotRunError(f"{self.vertices[gpus[0]].name} has no NIC")
        return dict(users)

    def _ports(self, gpus: tuple[int, ...], nics: tuple[int, ...], side: int, relayed: bool) -> Route:
        """The load of one byte in or out over the `nics`. If `relayed`, only their nearest GPUs use them."""
        total, parts = sum(map(self._port_rate, nics)), []
        for nic in nics:
            near = self.users(gpus).get(nic, gpus)
            fewest = min(self.nics(gpu)[0] for gpu in near)
            nearest = [gpu for gpu in near if self.nics(gpu)[0] == fewest or not relayed]
            parts += [(self._port_rate(nic) / total / len(nearest), self._leg(g, nic, side)) for g in nearest]
        return combined(parts)

    def seconds(self, load: Route) -> float:
        return max((share / self.links[link].bytes_per_s for link, share in load.shares.items()), default=0.0)

    def over_gpu_links(self, load: Route) -> bool:
        return all(self.links[link].kind in _GPU_LINKS for link in load.shares)

    def switch_load(self, gpus: tuple[int, ...]) -> Route | None:
        """Of one byte to and from each GPU, if switches that multicast and reduce join them all."""
        shared = set.intersection(*(self._near[0][g].keys() & self._near[1][g].keys() for g in gpus))
        able = [k for k in sorted(shared) if self.vertices[k].multicast and self.vertices[k].reduce]
        if not able or len(gpus) < 2:
            return None
        parts = []
        for switch in able:  # a stated efficiency counts the own copy of each of all the switch's GPUs
            stated, ports = self.vertices[switch].efficiency, len(self._near[0][switch])
            efficiency = min(1.0, stated * (ports + 1) / ports) * len(gpus) / (len(gpus) + 1)
            for gpu in gpus:
                trip = _joined(self._hop(self._near[0][gpu][switch]), self._hop(self._near[1][gpu][switch]))
                parts.append((1 / efficiency / len(able), trip))
        return combined(parts)


def _widest(ways: list[tuple[float, Route]]) -> tuple[float, Route]:
    best = max(width for width, _ in ways)
    return ways[0] if len(ways) == 1 else (best, blend([way for way in ways if way[0] > best / 2]))
