"""A machine as stock sees it: kinds of host, and the cuts of the network between them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Bools, Floats, Index, Ints, Sparse, components, cumcount, distinct_columns
from synth.model.routes import Route
from synth.model.topology import LinkKind, Topology
from synth.stock.host import NETWORK, CannotRunError, Host

PARTS = ("GPU links", "PCIe and socket links", "network")
_PART_OF = {LinkKind.FABRIC: 0, LinkKind.PLAIN: 0, LinkKind.HOST: 1, LinkKind.NETWORK: 2}


class Load(NamedTuple):
    """Bytes on links. A link may be listed more than once."""

    links: Ints
    size: Floats

    @staticmethod
    def sum(parts: Iterable[tuple[float, "Load"]]) -> "Load":
        scaled = [(np.zeros(0, np.int64), np.zeros(0))] + [(load.links, k * load.size) for k, load in parts]
        return Load(*map(np.concatenate, zip(*scaled, strict=True)))


class Cluster:
    """Paths are chosen by `described` rates, before `--slow` or a fit, and timed by the true ones."""

    def __init__(self, topology: Topology) -> None:
        self.topology, self.described = topology, topology.described_capacity.copy()
        self.part = np.array([_PART_OF[link.kind] for link in topology.links], dtype=np.int64)
        ends, gpus = topology.link_ends, topology.gpus
        label = components(len(topology.vertices), *ends[:, ~self._between_hosts()])
        self.host_of = Index(np.unique(label[:gpus])).find(label)  # of each vertex, or -1 in the network
        self.local, self.hosts = cumcount(self.host_of), int(self.host_of.max()) + 1
        near, far = self.host_of[ends]
        self.part[(near != far) | (near < 0)] = 2
        if topology.stock_fit:
            part = self.part[[*range(len(self.part)), *(shared.links[0] for shared in topology.shared)]]
            self.described[: len(part)] /= np.array(topology.stock_fit.rate_factors)[part]
        # Each host's links in order, its cables included. Copies of a host have equal rows.
        leaving, entering = np.flatnonzero(near >= 0), np.flatnonzero((far >= 0) & (near != far))
        owner = np.concatenate([near[leaving], far[entering]])
        order = np.argsort(owner, kind="stable")
        self._links, owner = np.concatenate([leaving, entering])[order], owner[order]
        self._start = np.searchsorted(owner, np.arange(self.hosts + 1))
        own_ends = ends[:, self._links]
        self._ends = np.where(self.host_of[own_ends] == owner, self.local[own_ends], NETWORK)
        latency_s = np.array([link.latency_s for link in topology.links])
        columns = (self.described, self.part, latency_s)
        rows = np.column_stack([*self._ends, *(column[self._links] for column in columns)])
        firsts: dict[bytes, int] = {}
        self.kind_of = [
            firsts.setdefault(a.tobytes(), k) for k, a in enumerate(np.split(rows, self._start[1:-1]))
        ]
        self._latency_s, self._kinds = latency_s, dict[int, Host]()

    def _between_hosts(self) -> Bools:
        """Where a file does not say, the network is the slowest links to switches that the GPUs need."""
        topology, network = self.topology, self.part == 2
        ends, rates = topology.link_ends, self.described[: len(network)]
        if network.any() or not any(link.kind is LinkKind.PLAIN for link in topology.links):
            return network
        plain = np.array([link.kind is LinkKind.PLAIN for link in topology.links])
        switched = plain & (ends.max(axis=0) >= topology.gpus)
        levels = np.unique(rates[switched])
        for rate in levels[:-1][:: max(1, len(levels) // 16)] if plain.all() else levels:
            label = components(len(topology.vertices), *ends[:, ~(slow := switched & (rates <= rate))])
            if len(sizes := np.unique(label[: topology.gpus], return_counts=True)[1]) > 1:
                return slow if sizes.min() > 1 else network
        return network

    def host(self, number: int) -> Host:
        if (kind := self.kind_of[number]) not in self._kinds:
            own = slice(self._start[kind], self._start[kind + 1])
            links = [
                replace(self.topology.links[link], src=src, dst=dst, bytes_per_s=float(self.described[link]))
                for link, src, dst in zip(
                    self._links[own].tolist(), *self._ends[:, own].tolist(), strict=True
                )
            ]
            vertices = [self.topology.vertices[k] for k in np.flatnonzero(self.host_of == kind)]
            self._kinds[kind] = Host(vertices, links)
        return self._kinds[kind]

    def in_hosts(self, hosts: Ints, load: Route, weights: Floats | float = 1.0) -> Load:
        """The same `load` in each of these hosts of one kind, times its weight."""
        own, size = np.array(list(load.shares), dtype=np.int64), np.array(list(load.shares.values()))
        links = self._links[np.add.outer(self._start[hosts], own)].ravel()
        size = np.outer(np.broadcast_to(weights, len(hosts)), size).ravel()
        keep = ~self.is_cable[links]  # which `across` counts
        return Load(links[keep], size[keep])

    @cached_property
    def is_cable(self) -> Bools:
        """The links that join two hosts with no switch between."""
        near, far = self.host_of[self.topology.link_ends]
        return (near != far) & (near >= 0) & (far >= 0)

    @cached_property
    def rails(self) -> list[dict[int, int]]:
        """For each host, which part of the network each NIC is on. Only hosts join these parts."""
        ends = self.topology.link_ends
        near, far = self.host_of[ends]
        label = components(len(self.host_of), *ends[:, (near != far) | (near < 0)])
        if self.is_cable.any():  # `across` follows the cables
            label = np.zeros_like(label)
        nics = np.intersect1d(*ends[:, near != far])
        rails: list[dict[int, int]] = [{} for _ in range(self.hosts)]
        for host, nic, rail in zip(
            *(a[nics].tolist() for a in (self.host_of, self.local, label)), strict=True
        ):
            if host >= 0:
                rails[host][nic] = rail
        return rails

    @cached_property
    def _cuts(self) -> list[tuple[Ints, Sparse, Sparse]]:
        """For each tier of switches: the subtree of each host, and how its traffic out and in divides."""
        links = np.flatnonzero((self.part == 2) & ~self.is_cable)
        ends, count = self.topology.link_ends[:, links], len(self.host_of)
        ends = np.where(self.host_of[ends] >= 0, count + self.host_of[ends], ends)  # a host is one vertex
        tier = np.where(np.arange(count + self.hosts) < count, count, 0)
        cuts: list[tuple[Ints, Sparse, Sparse]] = []
        while len(above := ends[1, (tier[ends[0]] == len(cuts)) & (tier[ends[1]] == count)]):
            tier[above] = top = len(cuts) + 1
            low, high = np.sort(tier[ends], axis=0)
            label = components(len(tier), *ends[:, (high <= top) & (low < top)])
            sides = []
            for near, far in (ends, ends[::-1]):
                cut = (tier[near] == top) & (label[near] != label[far])
                sides.append(self._divided(label[near[cut]], links[cut], len(tier)))
            cuts.append((label[count:], sides[0], sides[1]))
        return cuts

    @cached_property
    def _peers(self) -> tuple[Ints, Sparse]:
        """The pairs of topmost subtrees whose switches are linked, as sites' are, and how traffic divides."""
        _, out, into = self._cuts[-1]
        links, leaving, entering = np.intersect1d(out.column, into.column, return_indices=True)
        pairs, row = distinct_columns(np.array([out.row[leaving], into.row[entering]]))
        return pairs, self._divided(row, links, pairs.shape[1])

    def _crossings(self, src: Ints, dst: Ints) -> Iterator[tuple[Sparse, Ints, Bools]]:
        """For each cut and direction: how traffic divides, each flow's row of that, and which flows cross."""
        for tier, (label, out, into) in enumerate(self._cuts if len(src) else (), start=1):
            near, far = label[src], label[dst]
            crosses = near != far
            if tier == len(self._cuts):  # one link may lead out of a subtree and into the other
                pairs, shares = self._peers
                row = Index([out.height, 1] @ pairs).find(near * out.height + far)
                yield shares, row, row >= 0
                crosses &= row < 0
            yield out, near, crosses
            yield into, far, crosses

    def farthest_s(self, src: Ints, dst: Ints) -> float:
        """The highest latency of these flows beyond their NICs."""
        latency_s = np.zeros(len(src))
        for shares, row, crosses in self._crossings(src, dst):
            latency_s[crosses] += shares.row_sums(self._latency_s)[row[crosses]]
        return float(latency_s.max(initial=0.0))

    def _divided(self, row: Ints, links: Ints, height: int) -> Sparse:
        rates = np.minimum(self.described[links], 1e30)
        return Sparse.of(row, links, rates / np.bincount(row, rates)[row], height, len(self.part))

    def across(self, src: Ints, dst: Ints, size: Floats) -> tuple[Load, float]:
        """The load of flows between hosts beyond their NICs, and the mean latency there."""
        parts, latency_s = [], 0.0
        cables = np.flatnonzero(self.is_cable)
        if len(cables):
            keys, row = np.unique(
                [self.hosts, 1] @ self.host_of[self.topology.link_ends[:, cables]], return_inverse=True
            )
            cabled = (found := Index(keys).find(src * self.hosts + dst)) >= 0
            taken = self._divided(row, cables, len(keys)).take(found[cabled])
            parts.append((1.0, Load(taken.column, taken.value * size[cabled][taken.row])))
            src, dst, size = src[~cabled], dst[~cabled], size[~cabled]
        if len(src) and not self._cuts:
            a, b = (self.topology.vertices[int(np.argmax(self.host_of == k[0]))].name for k in (src, dst))
            raise CannotRunError(f"no cable joins the hosts of {a} and {b}")
        for shares, row, crosses in self._crossings(src, dst):
            rows, which = np.unique(row[crosses], return_inverse=True)
            parts.append((1.0, load := _taken(shares, rows, np.bincount(which, size[crosses]).astype(float))))
            latency_s += float(load.size @ self._latency_s[load.links] / size.sum())
        return Load.sum(parts), latency_s

    def across_all(self, hosts: Ints, ranks: Ints) -> tuple[Load, float]:
        """`across`, for one byte between every two ranks. The `hosts` have so many `ranks` each."""
        if self.is_cable.any() or not self._cuts:
            # Without switches, one pair more than there are cables must include a pair that has none.
            senders = len(hosts) if self._cuts else int(self.is_cable.sum()) // (len(hosts) - 1) + 1
            src, dst = np.nonzero(~np.eye(min(senders, len(hosts)), len(hosts), dtype=bool))
            return self.across(hosts[src], hosts[dst], 1.0 * ranks[src] * ranks[dst])
        parts = []
        for tier, (label, *sides) in enumerate(self._cuts, start=1):
            inside = np.bincount(label[hosts], ranks, sides[0].height).astype(float)
            sizes = [inside * (ranks.sum() - inside)] * 2
            if tier == len(self._cuts):
                pairs, shares = self._peers
                direct = inside[pairs].prod(axis=0)
                parts.append((1.0, _taken(shares, np.arange(len(direct)), direct)))
                sizes = [sizes[0] - np.bincount(end, direct, len(inside)) for end in pairs]
            subtrees = np.flatnonzero(inside)
            parts += [
                (1.0, _taken(side, subtrees, size[subtrees])) for side, size in zip(sides, sizes, strict=True)
            ]
        return Load.sum(parts), self.across(hosts[:1], hosts[-1:], np.ones(1))[1]

    def resource_seconds(self, load: Load) -> Floats:
        """How long each link and shared capacity takes."""
        taken, capacity = self.topology.link_resources.take(load.links), self.topology.capacity
        return np.bincount(taken.column, load.size[taken.row], len(capacity)) / capacity

    def seconds(self, load: Load, described: bool = False) -> Floats:
        """How long the busiest link or shared capacity of each of the `PARTS` takes."""
        seconds = np.zeros(len(PARTS))
        taken = self.topology.link_resources.take(load.links)
        resources, first, which = np.unique(taken.column, return_index=True, return_inverse=True)
        capacity = self.described if described else self.topology.capacity
        busy = np.bincount(which, load.size[taken.row]) / capacity[resources]
        np.maximum.at(seconds, self.part[load.links[taken.row[first]]], busy)
        return seconds


def _taken(shares: Sparse, rows: Ints, size: Floats) -> Load:
    taken = shares.take(rows)
    return Load(taken.column, taken.value * size[taken.row])
