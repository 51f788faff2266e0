"""The problem contracted by a group: one commodity per orbit of shards, one row per orbit of resources.

Averaging an optimum of a linear program over the group keeps it optimal, so the bound loses nothing.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Bools, Floats, Ints, Sparse, orbits
from synth.model.collective import NONE, Demand, Phase
from synth.solvers.backends.graph import Digraph
from synth.solvers.network import Network

_MAX_PACKING_WORK = 3_000_000


class Commodity(NamedTuple):
    """One shard that stands for `copies` of them."""

    owner: int
    peer: int
    copies: int


class Column(NamedTuple):
    """One way for a commodity to travel in one phase.

    A path lists its arcs in order. A tree lists, for each rank, the arc that joins it to its parent.
    """

    commodity: int
    phase: int
    arcs: tuple[int, ...]

    @property
    def used(self) -> list[int]:
        return [arc for arc in self.arcs if arc != NONE]


class Quotient:
    def __init__(self, network: Network, demand: Demand, generators: Sequence[Ints]) -> None:
        self.network, self.generators = network, generators
        self.rank_orbit = orbits(demand.ranks, [g[: demand.ranks] for g in generators])
        self._take_on(demand)

        vertices, busy = len(network.topology.vertices), network.busy
        self._resource_orbit = orbits(busy.width, [g[vertices:] - vertices for g in generators])
        self._orbit_size = np.bincount(self._resource_orbit)
        orbit = self._resource_orbit[busy.column]
        spread = Sparse.of(
            orbit, busy.row, busy.value / self._orbit_size[orbit], len(self._orbit_size), busy.height
        )
        self._orbit_row, self._row_orbit = _binding_rows(spread)
        self.usage = spread.take(self._row_orbit).transposed()
        """Arcs by rows: how long each resource of the row is busy, on average, per shard on the arc."""
        self.rows = self.usage.width

    def _take_on(self, demand: Demand) -> None:
        self.demand, self.phases = demand, demand.collective.phases
        self.commodities = _commodities(demand, self.generators)
        owner, peer, copies = np.array(self.commodities).T
        self.copies, self.sizes = copies.astype(float), demand.relative_sizes(owner, peer)
        self._weights: list[float] = (self.copies * self.sizes).tolist()

    def of_other(self, demand: Demand) -> "Quotient":
        """The same rows, for another demand that the generators keep."""
        other = copy.copy(self)
        other._take_on(demand)
        for cached in ("parents", "pools"):
            other.__dict__.pop(cached, None)
        return other

    def with_usage(self, usage: Sparse) -> "Quotient":
        """The same commodities on other rows, which have no way back to the topology's resources."""
        other = copy.copy(self)
        other.usage, other.rows = usage, usage.width
        other.__dict__.pop("usage_lists", None)
        return other

    @cached_property
    def pools(self) -> list[list[int]]:
        """The commodities that divide one buffer, if shares are variable."""
        pools, orbit_of_group = defaultdict(list), dict[int, int]()
        for k, commodity in enumerate(self.commodities):
            group = self.demand.group_of(commodity.owner)
            if group[0] not in orbit_of_group:
                orbit_of_group[group[0]] = int(self.rank_orbit[np.array(group)].min())
            pools[orbit_of_group[group[0]]].append(k)
        return list(pools.values())

    @property
    def buffer_shards(self) -> int:
        """The buffer's size in the solver's units. With variable shares, the mean share is one unit."""
        return self.demand.ranks if self.demand.collective.variable_shares else self.demand.parts

    def bytes_per_s(self, time: float) -> float:
        return self.network.unit_bytes_per_s * self.buffer_shards / time

    def least_cost(self, shard_costs: Floats) -> float:
        """Of the whole demand, from that of each commodity's shard. Variable shares go to the cheapest."""
        if self.demand.collective.variable_shares:
            return float(sum(self.copies[pool].sum() * shard_costs[pool].min() for pool in self.pools))
        return float(self.copies * self.sizes @ shard_costs)

    def lift(self, prices: Floats) -> Floats:
        """Weights on the topology's resources from prices on rows."""
        per_orbit = np.zeros(len(self._orbit_size))
        per_orbit[self._row_orbit] = prices
        return (per_orbit / self._orbit_size)[self._resource_orbit]

    def project(self, weights: Floats) -> Floats:
        """Prices on rows from weights on the topology's resources."""
        row = self._orbit_row[self._resource_orbit]
        return normalised(np.bincount(row[row >= 0], weights[row >= 0], self.rows).astype(float))

    @cached_property
    def arc_orbit(self) -> Ints:
        moved = [self.network.moved_arcs(generator) for generator in self.generators]
        return orbits(len(self.network.arcs), [arcs for arcs in moved if arcs is not None])

    @cached_property
    def usage_lists(self) -> list[list[tuple[int, float]]]:
        return self.usage.lists()

    @cached_property
    def graph(self) -> Digraph:
        return Digraph(self.demand.ranks, self.network.arcs.src, self.network.arcs.dst)

    @cached_property
    def parents(self) -> list[list[int]]:
        """For each phase and arc, the end nearer the owner."""
        return [self.network.ends(phase)[0].tolist() for phase in self.phases]

    def can_pack(self, chunks: int) -> bool:
        """Whether growing so many trees in each phase is quick."""
        return Phase.UNICAST not in self.phases and chunks * len(self.network.arcs) <= _MAX_PACKING_WORK

    def column(self, commodity: int, phase: int, arc_into: Mapping[int, int]) -> Column:
        """The tree in which each rank has the given arc from its parent, or that tree's path to the peer."""
        if self.phases[phase] is not Phase.UNICAST:
            return Column(
                commodity, phase, tuple(arc_into.get(rank, NONE) for rank in range(self.demand.ranks))
            )
        (owner, rank, _), path = self.commodities[commodity], []
        while rank != owner:
            path.append(arc_into[rank])
            rank = self.parents[phase][path[-1]]
        return Column(commodity, phase, tuple(reversed(path)))

    def load(self, column: Column) -> dict[int, float]:
        """How long each row is busy when one shard of every copy of the commodity goes this way."""
        load: dict[int, float] = {}
        weight = self._weights[column.commodity]
        for arc in column.used:
            for row, time in self.usage_lists[arc]:
                load[row] = load.get(row, 0.0) + weight * time
        return load

    def time(self, counts: Mapping[Column, int]) -> float:
        """How long the busiest row needs, when each column carries so many units."""
        return float(self.loads(counts).max())

    def loads(self, amounts: Mapping[Column, float]) -> Floats:
        load = [0.0] * self.rows
        for column, amount in amounts.items():
            if amount:
                for row, time in self.load(column).items():
                    load[row] += amount * time
        return np.array(load)

    def depth(self, columns: Iterable[Column]) -> int:
        return max(max(self.levels(column)) for column in columns)

    def levels(self, column: Column) -> list[int]:
        """For each entry of `column.arcs`, how many arcs lead from the owner to its far end."""
        if self.phases[column.phase] is Phase.UNICAST:
            return list(range(1, len(column.arcs) + 1))
        parent, level = self.parents[column.phase], [0] * len(column.arcs)
        ranks = self.network.ends(self.phases[column.phase])[1][column.used].tolist()
        for rank in ranks:
            level[rank] = -1
        for rank in ranks:
            trail = []
            while level[rank] < 0:
                trail.append(rank)
                rank = parent[column.arcs[rank]]
            for depth, below in enumerate(reversed(trail), start=level[rank] + 1):
                level[below] = depth
        return level


def shard_chunks(counts: Counter[Column]) -> Counter[int]:
    """The number of chunks of each commodity."""
    chunks: Counter[int] = Counter()
    for column, count in counts.items():
        if column.phase == 0:
            chunks[column.commodity] += count
    return chunks


def normalised(prices: Floats) -> Floats:
    """Prices that add up to 1, without the solver's rounding dust."""
    kept = np.where(prices > 1e-11 * prices.max(initial=0.0), prices, 0.0)
    return kept / kept.sum() if kept.any() else np.full(len(prices), 1 / max(len(prices), 1))


def cut_through(quotient: Quotient, rows: Bools) -> Floats:
    """Prices at which a byte costs the same on any of these rows, and nothing elsewhere."""
    per_byte = np.full(quotient.rows, 1e-300)
    np.maximum.at(per_byte, quotient.usage.column, quotient.usage.value)
    return normalised(rows / per_byte)


def _commodities(demand: Demand, generators: Sequence[Ints]) -> list[Commodity]:
    owner, peer = np.array(demand.shards()).T
    keys = owner * (demand.ranks + 1) + peer
    images = [g[owner] * (demand.ranks + 1) + np.where(peer == NONE, NONE, g[peer]) for g in generators]
    orbit = orbits(len(keys), [np.searchsorted(keys, image) for image in images])
    _, first, copies = np.unique(orbit, return_index=True, return_counts=True)
    return list(map(Commodity, owner[first].tolist(), peer[first].tolist(), copies.tolist()))


def _binding_rows(orbits_by_arcs: Sparse) -> tuple[Ints, Ints]:
    """Of orbits that carry the same traffic, such as the links on both sides of a NIC, keep the slowest.

    Returns each orbit's row (-1 if it carries nothing or has no limit), and each row's orbit.
    """
    total = orbits_by_arcs.row_sums(np.ones(orbits_by_arcs.width))
    probes = np.random.default_rng(0).random((2, orbits_by_arcs.width))
    sums = [orbits_by_arcs.row_sums(probe) for probe in probes]
    row_of: dict[tuple[float, ...], int] = {}
    orbit_row, row_orbit = np.full(len(total), -1), list[int]()
    for orbit in np.argsort(-total, kind="stable")[: np.count_nonzero(total)].tolist():
        pattern = tuple(round(probed[orbit] / total[orbit], 11) for probed in sums)
        if pattern not in row_of:
            row_of[pattern] = len(row_orbit)
            row_orbit.append(orbit)
        orbit_row[orbit] = row_of[pattern]
    return orbit_row, np.array(row_orbit, dtype=np.int64)
