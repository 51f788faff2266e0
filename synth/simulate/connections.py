"""Connections laid over a topology: which resources each loads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from synth.model.arrays import Bools, Floats, Ints, Sparse, distinct_columns, first_alike
from synth.model.collective import NONE
from synth.model.costs import Costs, block_bytes_per_s
from synth.model.errors import FaultyFileError, NoScheduleError
from synth.model.machine_symmetry import MachineSymmetry
from synth.model.program import Protocol
from synth.model.routes import Routes
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.topology import Topology
from synth.simulate.transport import LinkUsage, crossing, under_transport

_MORE_FLOWS = 8  # times the connections that its load calls for, for a pair whose flows can collide
_MOST_MARKED = 200_000  # pairs of GPUs


@dataclass(frozen=True, eq=False)
class RoutedTopology:
    """A topology with its routes. Under a symmetry, each listed rank stands for its whole orbit."""

    topology: Topology
    routes: Routes
    symmetry: Symmetry

    @cached_property
    def stand_in(self) -> Ints:
        """For each resource, the one that `route_loads` charges in its place. Both carry the same."""
        if not self._by_orbits:
            return np.arange(len(self.topology.capacity))
        orbit = self._by_orbits.resource_orbit
        return np.unique(orbit, return_index=True)[1][orbit]

    @cached_property
    def _by_orbits(self) -> MachineSymmetry | None:
        own = self.routes.symmetry
        return own if own and own.group == self.symmetry else None

    def route_loads(self, src: Ints, dst: Ints, route: Ints) -> tuple[Sparse, Floats]:
        """Each pair's share of every resource, summed over its images, and its latency.

        `route` is NONE for the pair's own route, and otherwise picks one of `routes`.
        """
        distinct, which = distinct_columns(np.array([src, dst, route]))
        chosen = route.max(initial=NONE) != NONE
        loads, latency_s = self._chosen_loads(distinct[2]) if chosen else self._own_loads(*distinct[:2])
        return loads.take(which), latency_s[which]

    def connection_needs(self, schedule: Schedule) -> Floats | None:
        """For each transfer, by what factor the transport raises its need for connections."""
        topology, transport = self.topology, self.topology.transport
        if transport is None:
            return None
        pairs, pair = distinct_columns(schedule.table.ways)
        loads = self.route_loads(*pairs)[0]
        slower = max(1.0, block_bytes_per_s(topology) / transport.connection_bytes_per_s)
        needs = np.where(crossing(loads, np.flatnonzero(topology.network_links)), slower, 1.0)
        return np.where(crossing(loads, topology.hashed_links), np.maximum(needs, _MORE_FLOWS), needs)[pair]

    def link_usage(self, src: Ints, dst: Ints, route: Ints) -> LinkUsage:
        """Where pairs are too many to list, or pick their routes, all links count as different."""
        topology, draw = self.topology, np.random.default_rng(0)
        src, dst = distinct_columns(np.array([src, dst]))[0]
        listed = len(src) * len(self.symmetry) <= _MOST_MARKED and (route == NONE).all()
        if not listed or not len(topology.hashed_links):
            return LinkUsage(self.stand_in, draw.random(len(topology.links)))
        src, dst = self.symmetry.images(src).ravel(), self.symmetry.images(dst).ravel()
        sending, receiving = draw.random((2, topology.gpus))
        links = self.routes.links_from(self._own_routes(src, dst), src)
        return LinkUsage(self.stand_in, links.column_sums(sending[src] * receiving[dst]))

    def _own_loads(self, src: Ints, dst: Ints) -> tuple[Sparse, Floats]:
        routes, resources, pairs = self.routes, self.topology.link_resources, len(src)
        if self._by_orbits:
            index = self._own_routes(src, dst)
            loads = routes.links.take(index).times(resources)
            charged = self.stand_in[loads.column]
            shares = loads.value * len(self.symmetry) / np.bincount(self.stand_in)[charged]
            return Sparse.of(loads.row, charged, shares, pairs, loads.width), routes.latency_s[index]
        if len(self.symmetry) == 1:
            index = self._own_routes(src, dst)
            return self.topology.on_resources(routes.links_from(index, src)), routes.latency_s[index]
        src, dst = self.symmetry.images(src), self.symmetry.images(dst)
        index = self._own_routes(src, dst)
        images = routes.links_from(index.ravel(), src.ravel())
        links = Sparse.of(images.row % max(pairs, 1), images.column, images.value, pairs, images.width)
        return self.topology.on_resources(links), routes.latency_s[index].max(axis=0)

    def _chosen_loads(self, route: Ints) -> tuple[Sparse, Floats]:
        symmetry, routes = self.symmetry, self.routes.take(route)
        moved = [self.topology.moved_links(permutation) for permutation in symmetry.permutations]
        images = routes.take(np.tile(np.arange(len(route)), len(symmetry)))
        src, dst = symmetry.images(routes.src).ravel(), symmetry.images(routes.dst).ravel()
        links = replace(images.links, column=symmetry.images(routes.links.column, moved).ravel())
        if (links.column < 0).any():
            raise FaultyFileError("the schedule's symmetry takes a link to a place that has none")
        if images.switches is not None:
            via = images.switches[0]
            via[:] = np.where(via == NONE, NONE, symmetry.images(routes.switching[0]).ravel())
        loads = replace(images, src=src, dst=dst, links=links).loads(self.topology)
        summed = Sparse.of(loads.row % len(route), loads.column, loads.value, len(route), loads.width)
        return summed, routes.latency_s

    def _own_routes(self, src: Ints, dst: Ints) -> Ints:
        index = self.routes.find(src, dst)
        if (index == NONE).any():
            u, v = (int(ends[index == NONE][0]) for ends in (src, dst))
            names = self.topology.vertices[u].name, self.topology.vertices[v].name
            raise NoScheduleError(
                f"rank {u} sends to rank {v}, but no route leads from {names[0]} to {names[1]}"
            )
        return index


@dataclass(frozen=True, eq=False, kw_only=True)
class Connections:
    """Each is a sender, a receiver and a channel. Under a symmetry, one stands for all its images."""

    topology: Topology
    ends: Ints  # rows for the sender, the receiver, the route and the channel
    loads: Sparse  # connections by resources: the resource's share of the connection's bytes
    latency_s: Floats
    usage: LinkUsage | None  # under a transport

    @staticmethod
    def of(ends: Ints, machine: RoutedTopology) -> "Connections":
        loads, latency_s = machine.route_loads(*ends[:3])
        usage = machine.link_usage(*ends[:3]) if machine.topology.transport else None
        return Connections(
            topology=machine.topology, ends=ends, loads=loads, latency_s=latency_s, usage=usage
        )

    @staticmethod
    def of_all(parts: Sequence["Connections"]) -> "Connections":
        """Those of several collectives that share a machine."""
        first, marks = parts[0], [each.usage.marks for each in parts if each.usage]
        return replace(
            first,
            ends=np.hstack([each.ends for each in parts]),
            loads=reduce(Sparse.stack, (each.loads for each in parts)),
            latency_s=np.concatenate([each.latency_s for each in parts]),
            usage=first.usage._replace(marks=np.sum(marks, axis=0)) if first.usage else None,
        )

    @cached_property
    def networked(self) -> Bools:
        """Those that cross the network, and so pass through the runtime's proxies."""
        return crossing(self.loads, np.flatnonzero(self.topology.network_links)) > 0

    def launch_s(self, costs: Costs) -> float:
        """The fixed cost of a call over these connections."""
        return costs.start_s(bool(self.networked.any()))

    def derated(self, busy: Sparse, costs: Costs) -> Sparse:
        """`busy`, with what connections over NVLink lose to their buffers."""
        share = costs.networked_fabric_share if self.networked.any() else costs.fabric_share
        if share == 1:
            return busy
        on_fabric = (crossing(self.loads, np.flatnonzero(self.topology.fabric_links)) > 0) & ~self.networked
        return replace(busy, value=busy.value / np.where(on_fabric, share, 1.0)[busy.row])

    def delays(self, protocol: Protocol, costs: Costs) -> tuple[Floats, Floats]:
        """From a message's departure to its arrival on each connection: seconds, and seconds for each byte.

        A proxy sends a slice only once the block has copied it into the connection's buffer.
        """
        staging = 1 / (protocol.slices * costs.send_bytes_per_s) if protocol.depth else 0.0
        networked = self.networked
        return self.latency_s + np.where(networked, costs.proxy_s, 0.0), np.where(networked, staging, 0.0)

    @cached_property
    def _busy(self) -> Sparse:
        return distinct_resources(self.loads, self.topology.capacity)

    def link_time_s(self, sent_bytes: Floats, costs: Costs | None = None) -> float:
        """The busiest resource's time for so many bytes on each connection, with no latency or waiting.

        With `costs`, links deliver only what the runtime gets of them.
        """
        busy = self.derated(self._busy, costs) if costs else self._busy
        return float(busy.column_sums(sent_bytes).max(initial=0.0))

    def busy(self, sent_bytes: Floats) -> Sparse:
        """Connections by resources: seconds for which a byte keeps the resource busy, with the transport."""
        if self.usage is None:
            return self._busy
        return distinct_resources(*under_transport(self.loads, sent_bytes, self.topology, self.usage))


def distinct_resources(loads: Sparse, capacity: Floats) -> Sparse:
    """Seconds per byte, keeping the slowest of any resources that the same connections load alike."""
    seconds = Sparse(loads.start, loads.column, loads.value / capacity[loads.column], loads.width)
    total = seconds.column_sums(np.ones(seconds.height))
    used = np.argsort(-total, kind="stable")[: np.count_nonzero(total)]
    probes = np.random.default_rng(0).random((2, seconds.height))
    patterns = (np.round(seconds.column_sums(probe)[used] / total[used], 11) for probe in probes)
    kept = used[first_alike(*patterns) == np.arange(len(used))]
    column = np.full(loads.width, NONE)
    column[kept] = np.arange(len(kept))
    left = column[loads.column] != NONE
    return Sparse.of(
        loads.row[left], column[loads.column[left]], seconds.value[left], loads.height, len(kept)
    )
