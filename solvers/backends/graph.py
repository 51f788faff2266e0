"""The one adapter for graph routines: igraph, and OR-Tools' max-flow."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from synth.model.arrays import Bools, Floats, Ints


class Digraph:
    def __init__(self, vertices: int, tail: Ints, head: Ints) -> None:
        import igraph

        self._graph = igraph.Graph(vertices, list(zip(tail.tolist(), head.tolist(), strict=True)), True)

    def automorphisms(self, colours: Sequence[int]) -> list[Ints]:
        """Generators of the group that keeps arcs and colours. The graph must have no parallel arcs."""
        return [np.array(generator) for generator in self._graph.automorphism_group(color=colours)]

    def canonical_order(self, colours: Sequence[int]) -> Ints:
        """The vertices in an order in which all graphs that are isomorphic to this one read the same."""
        return np.array(self._graph.canonical_permutation(color=colours))

    def strong_components(self) -> Ints:
        return np.array(self._graph.connected_components("strong").membership)

    def reachable(self, source: int) -> set[int]:
        return set(self._graph.subcomponent(source, "out"))

    def distances(self, sources: list[int], lengths: Floats) -> Floats:
        return np.array(self._graph.distances(sources, weights=lengths.tolist(), algorithm="dijkstra"))

    def shortest_paths(self, source: int, targets: list[int], lengths: list[float]) -> list[list[int]]:
        """The arcs of a shortest path to each target."""
        with warnings.catch_warnings(action="ignore"):
            return self._graph.get_shortest_paths(
                source, targets, lengths, output="epath", algorithm="dijkstra"
            )


def short_cuts(tail: Ints, head: Ints, capacity: Floats, supply: Floats, sinks: list[int]) -> Iterator[Bools]:
    """For each sink that cannot collect all the supply, the least and greatest sink side of a minimum cut."""
    from ortools.graph.python import max_flow

    vertices, scale = len(supply), 2**40 / supply.sum()
    supplied = np.floor(supply * scale).astype(np.int64)
    flow = max_flow.SimpleMaxFlow()
    flow.add_arcs_with_capacity(tail, head, np.ceil(np.minimum(capacity * scale, 2**41)).astype(np.int64))
    flow.add_arcs_with_capacity(np.full(vertices, vertices), np.arange(vertices), supplied)
    for sink in sinks:
        flow.solve(vertices, sink)
        if flow.optimal_flow() < supplied.sum() * (1 - 1e-8):
            yield np.isin(np.arange(vertices), flow.get_sink_side_min_cut())
            yield ~np.isin(np.arange(vertices), flow.get_source_side_min_cut())


def sink_side(tail: Ints, head: Ints, capacity: Floats, source: int, sink: int) -> Bools:
    """The vertices on the sink's side of a minimum cut. The sink is the last vertex."""
    from ortools.graph.python import max_flow

    finite = np.isfinite(capacity)
    scaled = np.where(finite, capacity / (capacity[finite].sum() or 1.0) * 2**40, 2**41)
    flow = max_flow.SimpleMaxFlow()
    flow.add_arcs_with_capacity(tail, head, np.ceil(scaled).astype(np.int64))
    flow.add_arc_with_capacity(source, sink, 0)
    flow.solve(source, sink)
    return np.isin(np.arange(sink + 1), flow.get_sink_side_min_cut())
