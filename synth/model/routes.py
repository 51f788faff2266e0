"""Routes between GPUs, and what they load. `synth.model.router` finds the runtime's."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Floats, Index, Ints, Sparse
from synth.model.collective import NONE
from synth.model.errors import InputError
from synth.model.machine_symmetry import MachineSymmetry
from synth.model.topology import Topology, Work

MAX_ROUTES = 2**20  # that are listed at once: every pair of 1,024 GPUs


class RoutePolicy(StrEnum):
    """Which routes a schedule and its bound may count on."""

    ONE_NIC = "one-nic"  # the runtime's routes, each GPU using one NIC
    NEAR_NICS = "near-nics"  # the runtime's routes, each GPU using its part of the nearest NICs
    NVLS = "one-nic-nvls"  # as ONE_NIC, and switches of the GPUs' fabric multicast and reduce
    NEAR_NVLS = "near-nics-nvls"  # likewise for NEAR_NICS
    ALL = "all"  # any path, chosen per transfer, and all that switches can do

    @property
    def uses_switches(self) -> bool:
        return self in (RoutePolicy.NVLS, RoutePolicy.NEAR_NVLS, RoutePolicy.ALL)


class Route(NamedTuple):
    latency_s: float
    shares: dict[int, float]  # the part of the traffic on each link


@dataclass(frozen=True, eq=False)
class Routes:
    """Routes between GPUs as arrays. The solver calls them arcs.

    With a `symmetry`, only the routes from its representatives are listed.
    """

    src: Ints
    dst: Ints
    latency_s: Floats
    links: Sparse  # routes by links: the part of the route's traffic on the link
    _: KW_ONLY
    own_nics: tuple[tuple[int, int], ...] = ()  # (GPU, NIC) choices that the graph alone does not show
    symmetry: MachineSymmetry | None = None
    switches: Ints | None = None  # see `switching`
    compression: Floats | None = None  # see `codec_loads`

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
        return Routes(
            src, dst, np.array([route.latency_s for _, _, route in rows]), matrix, own_nics=own_nics
        )

    def __len__(self) -> int:
        return len(self.src)

    def take(self, rows: Ints) -> "Routes":
        parts = self.src[rows], self.dst[rows], self.latency_s[rows], self.links.take(rows)
        switches = None if self.switches is None else self.switches[:, rows]
        compression = None if self.compression is None else self.compression[:, rows]
        return Routes(
            *parts, own_nics=self.own_nics, symmetry=self.symmetry, switches=switches, compression=compression
        )

    def stack(self, below: "Routes") -> "Routes":
        src, dst = np.concatenate([self.src, below.src]), np.concatenate([self.dst, below.dst])
        switched = self.switches is not None or below.switches is not None
        compressed = self.compression is not None or below.compression is not None
        return Routes(
            src,
            dst,
            np.concatenate([self.latency_s, below.latency_s]),
            self.links.stack(below.links),
            own_nics=self.own_nics,
            switches=np.hstack([self.switching, below.switching]) if switched else None,
            compression=np.hstack([self.codec_loads, below.codec_loads]) if compressed else None,
        )

    @property
    def codec_loads(self) -> Floats:
        """Three rows: 1 if data travels compressed, and what a byte takes of the encoder and of the decoder.

        A call's fixed cost makes that more than 1. Data that is forwarded as it came takes none.
        """
        return np.zeros((3, len(self))) if self.compression is None else self.compression

    @property
    def switching(self) -> Ints:
        """Three rows: the switch that joins the route with others or NONE, their number, and 1 if it adds.

        Such a route has only its part of the links between the switch and the one sender or receiver.
        """
        return np.repeat([[NONE], [1], [0]], len(self), axis=1) if self.switches is None else self.switches

    def loads(self, topology: Topology) -> Sparse:
        """Routes by resources: how much of the resource a byte on the route takes."""
        loads = self.links.times(topology.link_resources)
        if self.compression is not None and topology.codec:
            value = loads.value / np.where(self.compression[0], topology.codec.ratio, 1.0)[loads.row]
            work, row = np.nonzero(self.compression[1:])
            engines = np.array(
                [topology.engine_of(Work.ENCODE)[self.src], topology.engine_of(Work.DECODE)[self.dst]]
            )
            row, column, value = (
                np.append(loads.row, row),
                np.append(loads.column, engines[work, row]),
                np.append(value, self.compression[1 + work, row]),
            )
            loads = Sparse.of(row, column, value, loads.height, loads.width)
        if self.switches is None:
            return loads
        via, _, reduces = self.switches
        efficiency = np.array([*(vertex.efficiency for vertex in topology.vertices), 1.0])[via]
        engine = topology.engine_of(Work.REDUCE)[via]
        adding = np.flatnonzero((reduces == 1) & (engine >= 0) & (self.src != via))
        row, column = np.concatenate([loads.row, adding]), np.concatenate([loads.column, engine[adding]])
        value = np.append(loads.value / efficiency[loads.row], np.ones(len(adding)))
        return Sparse.of(row, column, value, loads.height, loads.width)

    def find(self, src: Ints, dst: Ints) -> Ints:
        """The listed route that each pair's own is an image of, or -1 if the pair has none."""
        if self.symmetry:
            home = self.symmetry.group.representative[src]
            src, dst = home, self.symmetry.group.act(dst, src, home)
        return self._index.find(src << 32 | dst)

    @cached_property
    def _index(self) -> Index:
        return Index(self.src << 32 | self.dst)

    def links_from(self, rows: Ints, src: Ints) -> Sparse:
        """The links of those images of the listed routes that start at `src`."""
        links = self.links.take(rows)
        if self.symmetry is None:
            return links
        return replace(links, column=self.symmetry.act_on_links(links.column, src[links.row]))

    @property
    def listable(self) -> bool:
        return self.symmetry is None or self.symmetry.group.ranks**2 <= MAX_ROUTES

    def expanded(self) -> "Routes":
        """Every image of the listed routes, sorted by pair."""
        if self.symmetry is None:
            return self
        group, links = self.symmetry.group, self.links
        require_listable(len(self) * len(group))
        src, dst = group.images(self.src).ravel(), group.images(self.dst).ravel()
        images = Sparse(
            np.concatenate([[0], np.cumsum(np.tile(np.diff(links.start), len(group)))]),
            group.images(links.column, self.symmetry.resources).ravel(),
            np.tile(links.value, len(group)),
            links.width,
        )
        routes = Routes(src, dst, np.tile(self.latency_s, len(group)), images, own_nics=self.own_nics)
        return routes.take(np.lexsort((dst, src)))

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


def require_listable(routes: int) -> None:
    if routes > MAX_ROUTES:
        raise InputError(
            f"this takes the routes of over {MAX_ROUTES:,} pairs of GPUs, which is the limit: beyond 1,024"
            " GPUs, this request needs a machine whose hosts are all alike"
        )
