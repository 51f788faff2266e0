"""Copying a topology with parts renamed, changed or left out."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from synth.model import arrays
from synth.model.topology import Topology, Vertex
from synth.model.topology_builder import TopologyBuilder


def copy_into(
    builder: TopologyBuilder,
    topology: Topology,
    vertices: Mapping[int, Vertex],
    rates: Mapping[int, float] | None = None,
    rename: Callable[[str], str] = str,
) -> None:
    """Add `vertices` in their order, each in place of the one with that index, and the links among them.

    `rates` replaces the rates of some resources, and zero removes a link. `rename` is for shared capacities.
    """
    rates = rates or {}
    builder.achieved_rates |= topology.achieved_rates
    builder.stated_ports |= topology.stated_ports
    builder.codec = builder.codec or topology.codec
    builder.transport = builder.transport or topology.transport
    builder.gpu_types += topology.gpu_types
    builder.stock_fit = builder.stock_fit or topology.stock_fit
    for vertex in vertices.values():
        if builder.vertices.get(vertex.name) is not vertex:  # the very same vertex may serve several copies
            builder.add(vertex)
    links, names = topology.links, {index: vertex.name for index, vertex in vertices.items()}

    def kept(indices: Iterable[int]) -> dict[int, tuple[str, str]]:
        ends = ((k, links[k].src, links[k].dst) for k in indices if k < len(links) and rates.get(k, 1))
        return {k: (names[src], names[dst]) for k, src, dst in ends if src in names and dst in names}

    unchanged = (link for index, link in enumerate(links) if index not in rates)
    builder.copy_links(unchanged, {index: builder.number[name] for index, name in names.items()})
    for index, (src, dst) in kept(rates).items():
        builder.link(src, dst, rates[index], links[index].latency_s, links[index].kind, duplex=False)
    for index, shared in enumerate(topology.shared, start=len(links)):
        if members := kept(shared.links).values():
            builder.share(rename(shared.name), rates.get(index, shared.bytes_per_s), members)


def edited(
    topology: Topology, vertices: Mapping[int, Vertex] | None = None, rates: Mapping[int, float] | None = None
) -> TopologyBuilder:
    builder = TopologyBuilder(topology.name)
    builder.assumptions += topology.assumptions
    copy_into(builder, topology, dict(enumerate(topology.vertices)) if vertices is None else vertices, rates)
    return builder


def noting(topology: Topology, *assumptions: str) -> Topology:
    return replace(topology, assumptions=tuple(dict.fromkeys(topology.assumptions + assumptions)))


def components(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """For each of `count` items, the lowest item that the pairs join it to."""
    first, second = np.array(list(pairs), dtype=np.int64).reshape(-1, 2).T
    return list(arrays.components(count, first, second).tolist())
