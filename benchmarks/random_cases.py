"""Seeded random machines, and the changes to a request that must not make its schedule worse."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import networkx

import synth

COLLECTIVES = ("allgather", "reducescatter", "allreduce", "alltoall", "broadcast", "reduce")
HOSTS = ("dgx-a100", "dgx-h100", "ndv2", "perlmutter")
_FASTER = 1.4


def random_graph(gpus: int, seed: int, switches: int = 0) -> networkx.Graph:
    """A random tree, and as many links again. Rates run from 10 to 200 GB/s, evenly in their logarithm."""
    draw, graph = random.Random(seed), networkx.Graph()
    graph.add_nodes_from(f"g{k:02}" for k in range(gpus))
    graph.add_nodes_from((f"s{k}" for k in range(switches)), kind="switch")
    order = draw.sample(list(graph), len(graph))
    pairs = [(order[k], order[draw.randrange(k)]) for k in range(1, len(order))]
    for ends in pairs + [draw.sample(order, 2) for _ in order]:
        graph.add_edge(*ends, GBps=round(10 * 20 ** draw.random(), 1))
    return with_rates(graph)


def with_rates(graph: networkx.Graph) -> networkx.Graph:
    for _, _, link in graph.edges(data=True):
        link.update(bandwidth=f"{link['GBps']}GB/s", latency="1us")
    return graph


@dataclass(frozen=True, kw_only=True)
class Case:
    """A request on a random graph or, if it has `nodes`, on a cluster of a built-in host."""

    label: str
    topo: Any
    collective: str
    size_bytes: int
    target: str | None
    nodes: int | None = None

    @staticmethod
    def drawn(seed: int, most_gpus: int) -> "Case":
        draw = random.Random(seed)
        request = {
            "collective": draw.choice(COLLECTIVES),
            "size_bytes": 2 ** draw.randint(26, 31),
            "target": draw.choice([None, "plan"]),
        }
        if most_gpus >= 24 and draw.random() < 0.2:
            host, nodes = draw.choice(HOSTS), draw.randint(2, 5)
            return Case(label=host, topo=host, nodes=nodes, **request)
        gpus, switches = round(4 * (most_gpus / 4) ** draw.random()), draw.choice([0, 0, 1, 3])
        return Case(
            label=f"{gpus} GPUs, {switches} switches", topo=random_graph(gpus, seed, switches), **request
        )

    def __str__(self) -> str:
        machine = f"{self.label} x{self.nodes}" if self.nodes else self.label
        return f"{machine}, {self.collective}, {self.size_bytes >> 20}MiB, {self.target or 'default target'}"

    @property
    def options(self) -> dict[str, Any]:
        """A call is a whole number of equal shards, as a runtime needs."""
        machine = {"nodes": self.nodes, "nominal": True} if self.nodes else {"gpu_model": "a100"}
        ranks = synth.load_topology(self.topo, **machine).gpus
        shards = {"alltoall": ranks, "allgather": ranks, "reducescatter": ranks}.get(self.collective, 1)
        size = shards * 2 ** round(math.log2(self.size_bytes / shards))
        return {"size": size, "target": self.target, **machine}

    def solve(self) -> synth.Solution:
        return synth.solve(self.topo, self.collective, **self.options)

    def changes(self, seed: int) -> Iterator[tuple[str, "Case"]]:
        yield "twice the size", replace(self, size_bytes=2 * self.size_bytes)
        if self.nodes:
            yield "one more host", replace(self, nodes=self.nodes + 1)
        else:
            graph = self.topo.copy()
            graph.edges[random.Random(seed).choice(sorted(graph.edges))]["GBps"] *= _FASTER
            yield "a faster link", replace(self, topo=with_rates(graph))


def cost_of_change(before: synth.Solution, after: synth.Solution) -> float:
    """The part of its speed that a request loses by the change, beyond what its bound loses.

    A bound that rises explains no loss, and promises no gain: it may be out of the thread blocks' reach.
    """
    explained = min(1.0, after.bound.algbw_GBps / before.bound.algbw_GBps)
    return 1 - after.algbw_GBps / (before.algbw_GBps * explained)
