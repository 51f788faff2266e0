"""Symmetry found from the graph itself: the whole group, and a subgroup that moves every GPU.

A permutation here covers the topology's vertices and then its resources.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from synth.model.arrays import Ints
from synth.model.collective import Demand
from synth.model.routes import Routing
from synth.model.schedule import Symmetry
from synth.solvers.graphs import Digraph, orbits
from synth.solvers.network import Network

# A few random elements generate a group almost surely. If they miss, orbits are finer and still valid.
_ENOUGH_GENERATORS = 12
_SAMPLES = 300
_ATTEMPTS = 6


@dataclass(frozen=True, eq=False)
class _ColouredGraph:
    tail: Ints
    head: Ints
    colours: list[int]

    def commuting_with(self, permutations: list[Ints], gpus: int) -> list[Ints]:
        """Generators of the automorphisms that commute with the permutations on the GPUs.

        Each permutation is drawn into the graph as arcs of its own colour, which automorphisms must keep.
        """
        tails, heads, colours = [self.tail], [self.head], list(self.colours)
        for permutation in permutations:
            middle = len(colours) + np.arange(gpus)
            tails += [np.arange(gpus), middle]
            heads += [middle, permutation[:gpus]]
            colours += [max(colours) + 1] * gpus
        generators = Digraph(len(colours), np.concatenate(tails), np.concatenate(heads)).automorphisms(
            colours
        )
        return [g[: len(self.colours)] for g in generators if (g[:gpus] != np.arange(gpus)).any()]


class Symmetries:
    """The automorphisms of a network that keep the demand."""

    def __init__(self, network: Network, demand: Demand) -> None:
        self._network, self._demand = network, demand
        self._graph = _coloured_graph(network, demand)
        self._random = np.random.default_rng(0)
        self._all = self._graph.commuting_with([], demand.ranks)

    def generators(self) -> list[Ints]:
        few = len(self._all) <= _ENOUGH_GENERATORS
        chosen = self._all if few else list(islice(self._elements(self._all), _ENOUGH_GENERATORS))
        return [permutation for permutation in chosen if self._keeps_routes(permutation)]

    def ranks_apart(self) -> list[int]:
        """One rank of each orbit."""
        ranks = self._demand.ranks
        return np.unique(orbits(ranks, [g[:ranks] for g in self._all]), return_index=True)[1].tolist()

    def free_subgroup(self, power_of_two: bool) -> tuple[Symmetry, list[Ints]]:
        """A large commutative subgroup in which only the identity fixes a GPU, and its generators.

        Whole chunks cannot be averaged over the full group, but under this one every owner's trees
        are relabelled copies of one owner's.
        """
        ranks = self._demand.ranks
        most = ranks & -ranks if power_of_two else ranks
        best: tuple[Symmetry, list[Ints]] = (Symmetry(ranks), [])
        for attempt in range(0 if self._demand.collective.rooted else _ATTEMPTS):
            # Long cycles usually finish soonest, but one may commute with too little else.
            best = max(
                best, self._grow(most, longest_first=attempt % 3 == 0), key=lambda found: len(found[0])
            )
            if len(best[0]) == most:
                break
        return best

    def _grow(self, most: int, longest_first: bool) -> tuple[Symmetry, list[Ints]]:
        ranks, vertices = self._demand.ranks, len(self._network.topology.vertices)
        group, chosen, candidates = Symmetry(ranks), [], self._all
        while candidates and len(group) < most:
            room = most // len(group)
            order, element = 1, candidates[0]
            for sample in islice(self._elements(candidates), _SAMPLES):
                found, exponent = _free_power(sample[:ranks], group, room)
                if found > order:
                    order, element = found, _power(sample, exponent)
                if order == room or (order > 1 and not longest_first):
                    break
            if order == 1 or not self._keeps_routes(element):
                break
            chosen.append(element)
            generator = tuple(element[:vertices].tolist())
            group = Symmetry(ranks, (*group.generators, generator), (*group.orders, order))
            candidates = self._graph.commuting_with(chosen, ranks) if len(group) < most else []
        return group, chosen

    def _elements(self, generators: list[Ints]) -> Iterator[Ints]:
        """Random elements of the group, by product replacement."""
        pool = generators * math.ceil(10 / len(generators))
        element = pool[0]
        warm_up = 20 * len(pool)
        for step in range(2**62):
            first, gap = self._random.integers((0, 1), len(pool)).tolist()
            pool[first] = pool[first][pool[(first + gap) % len(pool)]]
            element = element[pool[first]]
            if step >= warm_up:
                yield element

    def _keeps_routes(self, permutation: Ints) -> bool:
        """Whether each arc's image loads the images of its resources, as random weights show."""
        busy, vertices = self._network.busy, len(self._network.topology.vertices)
        moved = self._network.moved_arcs(permutation)
        weights = self._random.random(busy.width)
        expected = busy.row_sums(weights[permutation[vertices:] - vertices])
        return moved is not None and np.allclose(busy.row_sums(weights)[moved], expected, rtol=1e-9, atol=0)


def _coloured_graph(network: Network, demand: Demand) -> _ColouredGraph:
    """Resources become vertices, coloured by rate. What no route uses cannot break a symmetry."""
    topology = network.topology
    vertices, links = len(topology.vertices), len(topology.links)
    used = np.arange(links) if network.routing is Routing.ALL else np.unique(network.arcs.links.column)
    members = topology.link_resources.take(used)
    arcs = [(topology.links[link].src, vertices + link) for link in used.tolist()]
    arcs += [(vertices + link, topology.links[link].dst) for link in used.tolist()]
    pairs = zip(used[members.row].tolist(), members.column.tolist(), strict=True)
    arcs += [(vertices + link, vertices + resource) for link, resource in pairs if link != resource]
    touched = {end for arc in arcs for end in arc}
    arcs += [(gpu, nic) for gpu, nic in network.arcs.own_nics if nic in touched]

    looks: list[object] = [(vertex.kind, k == demand.root) for k, vertex in enumerate(topology.vertices)]
    looks += [(link.bytes_per_s, link.latency_s, link.kind) for link in topology.links]
    looks += [(shared.bytes_per_s,) for shared in topology.shared]
    palette: dict[object, int] = {}
    colours = [palette.setdefault(look if k in touched else k, len(palette)) for k, look in enumerate(looks)]
    tail, head = np.array(arcs, dtype=np.int64).reshape(-1, 2).T
    return _ColouredGraph(tail, head, colours)


def _free_power(element: Ints, group: Symmetry, room: int) -> tuple[int, int]:
    """(order, exponent) of the power of `element` that enlarges the group most and leaves no GPU fixed.

    The power must cycle the group's orbits, all in cycles of one length, and then be in the group.
    """
    reps = np.array(group.representatives)
    on_orbits = np.searchsorted(reps, group.representative[element[reps]])
    lengths = _cycle_lengths(on_orbits.tolist())
    whole = math.lcm(*lengths)
    for order in range(min(room, *lengths), 1, -1):
        exponent = whole // order
        if room % order == 0 and all(length // math.gcd(length, exponent) == order for length in lengths):
            closed = _power(element, exponent * order)
            if (group.table == closed).all(axis=1).any():
                return order, exponent
            # Otherwise raise it further, until what it does inside the orbits vanishes.
            inner = math.lcm(*_cycle_lengths(closed.tolist()))
            if math.gcd(inner, order) == 1:
                return order, exponent * inner
    return 1, 1


def _cycle_lengths(permutation: list[int]) -> set[int]:
    lengths, seen = set(), [False] * len(permutation)
    for start in range(len(permutation)):
        length, item = 0, start
        while not seen[item]:
            seen[item], item, length = True, permutation[item], length + 1
        lengths.add(length)
    return lengths - {0}


def _power(permutation: Ints, exponent: int) -> Ints:
    result = np.arange(len(permutation))
    while exponent:
        if exponent & 1:
            result = permutation[result]
        permutation, exponent = permutation[permutation], exponent >> 1
    return result
