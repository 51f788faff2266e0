"""Builds a topology by name, within the limits."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from synth.model.codec import Codec
from synth.model.errors import InputError, quote, unknown
from synth.model.gpu import UNKNOWN_GPU, GpuType
from synth.model.stock_fit import StockFit
from synth.model.topology import (
    MAX_GPUS,
    MAX_LINKS,
    MAX_NAME_LENGTH,
    MAX_VERTICES,
    Link,
    LinkKind,
    SharedCapacity,
    Topology,
    Vertex,
    VertexKind,
)
from synth.model.transport import Transport
from synth.model.units import MAX_LATENCY_S


class TopologyBuilder:
    """Collects vertices and links by name, and checks each as it comes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.vertices: dict[str, Vertex] = {}
        self.assumptions: list[str] = []
        self.achieved_rates = self.stated_ports = False
        self.codec: Codec | None = None
        self.transport: Transport | None = None
        self.gpu_types: list[GpuType] = []
        self.stock_fit: StockFit | None = None
        self.gpus = 0
        self.number: dict[str, int] = {}  # of each vertex, in the order of adding
        # A link's key is the number of its start times MAX_VERTICES, plus that of its end.
        self._links: dict[int, tuple[float, float, LinkKind]] = {}
        self._shared: list[tuple[str, float, list[int]]] = []
        self._shared_links = 0

    def add(self, vertex: Vertex) -> str:
        """Add a vertex and return its name. GPUs are ranked in the order in which they are added."""
        _check_name(vertex.name)
        if vertex.name in self.vertices:
            raise InputError(f"the name {quote(vertex.name)} is used twice")
        self.gpus += vertex.kind is VertexKind.GPU
        _check_limit(self.gpus, MAX_GPUS, "GPUs")
        _check_limit(len(self.vertices) + 1, MAX_VERTICES, "GPUs and switches")
        self.number[vertex.name] = len(self.vertices)
        self.vertices[vertex.name] = vertex
        return vertex.name

    def link(
        self,
        src: str,
        dst: str,
        bytes_per_s: float,
        latency_s: float = 0.0,
        kind: LinkKind = LinkKind.PLAIN,
        duplex: bool = True,
    ) -> None:
        """Add a link. Parallel links add their rates, and keep the longest latency and the best kind."""
        for name in (src, dst):
            if name not in self.vertices:
                raise unknown("GPU or switch", name, self.vertices)
        if src == dst:
            raise InputError(f"a link joins {quote(src)} to itself")
        if not (bytes_per_s > 0 and 0 <= latency_s <= MAX_LATENCY_S):
            raise InputError(f"the link from {src} to {dst} needs a positive rate and a latency of 0 to 10s")
        a, b = self.number[src], self.number[dst]
        figures = (float(bytes_per_s), max(0.0, latency_s), kind)
        self._merge(a * MAX_VERTICES + b, figures)
        if duplex:
            self._merge(b * MAX_VERTICES + a, figures)
        _check_limit(len(self._links), MAX_LINKS, "one-way links")

    def copy_links(self, links: Iterable[Link], numbers: Mapping[int, int]) -> None:
        """Add those links of a finished topology for whose ends `numbers` gives a `number` here."""
        for link in links:
            if link.src in numbers and link.dst in numbers:
                key = numbers[link.src] * MAX_VERTICES + numbers[link.dst]
                self._merge(key, (link.bytes_per_s, link.latency_s, link.kind))
        _check_limit(len(self._links), MAX_LINKS, "one-way links")

    def _merge(self, key: int, new: tuple[float, float, LinkKind]) -> None:
        if old := self._links.get(key):
            new = old[0] + new[0], max(old[1], new[1]), min(old[2], new[2], key=list(LinkKind).index)
        self._links[key] = new

    def share(self, name: str, bytes_per_s: float, links: Iterable[tuple[str, str]]) -> None:
        """Cap the sum of the traffic over one-way links that were already added."""
        _check_name(name)
        keys, number = [], self.number
        for src, dst in dict.fromkeys(links):
            key = number[src] * MAX_VERTICES + number[dst] if src in number and dst in number else -1
            if key not in self._links:
                raise InputError(f"there is no link from {quote(src)} to {quote(dst)} for {name} to cap")
            keys.append(key)
        if not keys or not 0 < bytes_per_s < math.inf:
            raise InputError(f"the shared capacity {name} needs at least one link and a finite rate")
        self._shared.append((name, bytes_per_s, keys))
        self._shared_links += len(keys)
        _check_limit(self._shared_links, 4 * MAX_LINKS, "links listed under shared capacities")

    def build(self) -> Topology:
        if not self.gpus:
            raise InputError("the topology has no GPUs")
        added, gpu = list(self.vertices.values()), VertexKind.GPU
        ranked = np.argsort([vertex.kind is not gpu for vertex in added], kind="stable")
        vertices = [added[k] for k in ranked.tolist()]
        keys = np.fromiter(self._links, np.int64, len(self._links))
        ends = np.argsort(ranked)[np.array(np.divmod(keys, MAX_VERTICES))]
        order = np.argsort(ends[0] * MAX_VERTICES + ends[1])
        links = [
            Link(src, dst, *self._links[key])
            for key, src, dst in zip(keys[order].tolist(), *ends[:, order].tolist(), strict=True)
        ]
        position = {key: k for k, key in enumerate(keys[order].tolist())} if self._shared else {}
        shared = [
            SharedCapacity(name, rate, tuple(sorted(position[key] for key in members)))
            for name, rate, members in self._shared
        ]
        return Topology(
            self.name,
            tuple(vertices),
            tuple(links),
            shared=tuple(shared),
            assumptions=tuple(dict.fromkeys(self.assumptions)),
            achieved_rates=self.achieved_rates,
            stated_ports=self.stated_ports,
            codec=self.codec,
            transport=self.transport,
            gpu_types=tuple(dict.fromkeys(self.gpu_types)) or (UNKNOWN_GPU,),
            stock_fit=self.stock_fit,
        )


def _check_name(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InputError(f"the name {quote(name)} must be 1 to {MAX_NAME_LENGTH} printable characters")


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"the topology has more than {limit:,} {what}, which is the limit")
