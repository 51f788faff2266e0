"""Hosts that are alike, link for link, form a *class*. A linear program then grows with the odd hosts."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from synth.model.arrays import (
    Bools,
    Floats,
    Ints,
    Sparse,
    cumcount,
    distinct_columns,
    fingerprints,
    first_alike,
)
from synth.model.collective import NONE
from synth.model.costs import costs_on
from synth.model.program import PROTOCOLS
from synth.model.topology import Topology
from synth.solvers.staging.rails import Rails


class HostClasses:
    """A *row* is the resources that play one role in the hosts of a class, or one resource of the network.

    A GPU's *place* in its host goes by its rail.

    Args:
        rails: The cluster.
        marks: For each host, numbers that must be equal within a class.
        unit_bytes_per_s: Loads are times, in units of a byte at this rate.
    """

    def __init__(self, rails: Rails, marks: Sequence[Ints], unit_bytes_per_s: float) -> None:
        self.rails, host, hosts = rails, rails.host, rails.hosts
        order, self.place = np.lexsort((rails.rail, host)), np.empty(len(host), dtype=np.int64)
        self.place[order] = cumcount(host[order])
        self.places = int(self.place.max()) + 1
        self.ranks = np.full((hosts, self.places), NONE)
        """Hosts by places."""
        self.ranks[host, self.place] = np.arange(len(host))

        local, resource_host = rails.local_routes, rails.resource_host
        self._local_loads = local.loads(rails.topology)
        uses = [self._local_loads, *rails.ports]
        port = (np.arange(len(rails.gateway))[:, None] * self.places + self.place[rails.gateway]).ravel()
        users = [self.place[local.src] * self.places + self.place[local.dst], -1 - 2 * port, -2 - 2 * port]
        role = fingerprints(
            np.concatenate([each.column for each in uses]),
            len(resource_host),
            np.concatenate([user[each.row] for user, each in zip(users, uses, strict=True)]),
            np.round(np.concatenate([each.value for each in uses]), 9),
        )
        self.capacity = _levelled(rails, role)
        self.capacity[np.flatnonzero(rails.topology.fabric_links)] *= fabric_share(rails.topology)
        private, rate = resource_host != NONE, np.unique(self.capacity, return_inverse=True)[1]
        looks = fingerprints(resource_host[private], hosts, role[private], rate[private])
        self.of_host = distinct_columns(np.array([looks, rails.healthy, *marks]))[1]
        self.first, self.size = np.unique(self.of_host, return_index=True, return_counts=True)[1:]
        """Of each class: one of its hosts, and their number."""

        owner = np.append(self.of_host, NONE)[resource_host]
        rows, self._row = distinct_columns(
            np.array([owner, np.where(private, role, np.arange(len(role))), rate])
        )
        self.row_class, _, self.row_rate = rows
        self.on_fabric = np.isin(
            np.arange(rows.shape[1]), self._row[np.flatnonzero(rails.topology.fabric_links)]
        )
        self._time = unit_bytes_per_s / self.capacity / np.bincount(self._row)[self._row]

    def __len__(self) -> int:
        return len(self.first)

    def on_rows(self, loads: Sparse, times: Floats | Ints) -> Sparse:
        """From bytes on resources to each row's mean time, if each line of `loads` goes so many times."""
        value = loads.value * self._time[loads.column] * times[loads.row]
        return Sparse.of(loads.row, self._row[loads.column], value, loads.height, len(self.row_class))

    @cached_property
    def local_arcs(self) -> Ints:
        """Classes by places by places: the line of `local_usage` from one to the other, or NONE."""
        ranks = self.ranks[self.first]
        src, dst = np.broadcast_arrays(ranks[:, :, None], ranks[:, None, :])
        found = self.rails.local_routes.find(np.maximum(src, 0), np.maximum(dst, 0))
        return np.where((src == NONE) | (dst == NONE), NONE, found)

    @cached_property
    def local_usage(self) -> Sparse:
        """The routes within hosts by rows, if each host of the class takes its own."""
        host = self.rails.host[self.rails.local_routes.src]
        return self.on_rows(self._local_loads, self.size[self.of_host[host]])

    @cached_property
    def gateway(self) -> Ints:
        """Rails by classes: the gateway's place, or NONE."""
        return np.append(self.place, NONE)[self.rails.gateway[:, self.first]]

    def patched_rails(self, host_class: int, patched: Bools) -> list[int]:
        """Those of these places."""
        return self.rails.rail[self.ranks[self.first[host_class], patched]].tolist()

    @cached_property
    def port_usage(self) -> list[Sparse]:
        """For a byte out of one gateway and for a byte in: rails by classes, as one axis, by rows."""
        lines = (np.arange(len(self.gateway))[:, None] * self.rails.hosts + self.first).ravel()
        return [self.on_rows(side.take(lines), np.ones(len(lines))) for side in self.rails.ports]

    @cached_property
    def port_rate(self) -> Floats:
        """Rails by hosts: the most that the gateway sends or receives, and 0 where there is none."""
        gateway = self.rails.gateway
        time = np.zeros(gateway.size)
        for side in self.rails.ports:
            np.maximum.at(time, side.row, side.value / self.capacity[side.column])
        return np.where(gateway == NONE, 0.0, 1 / np.maximum(time, 1e-30).reshape(gateway.shape))

    @cached_property
    def next_place(self) -> Ints:
        """Classes by places by places: the first step of the quickest way from one to the other."""
        loads, time = self._local_loads, np.zeros(self._local_loads.height)
        np.maximum.at(time, loads.row, loads.value / self.capacity[loads.column])
        cost = np.append(time + 1e-30, np.inf)[self.local_arcs]
        step = np.where(self.local_arcs == NONE, NONE, np.arange(self.places))
        for relay in range(self.places):
            via = cost[:, :, relay, None] + cost[:, None, relay, :]
            step, cost = np.where(via < cost, step[:, :, relay, None], step), np.minimum(cost, via)
        return step


def fabric_share(topology: Topology) -> float:
    """The part of NVLink's rate that a schedule across hosts is predicted to get."""
    return costs_on(topology, PROTOCOLS["Simple"]).networked_fabric_share


def _levelled(rails: Rails, role: Ints) -> Floats:
    """The capacities, with each odd host as slow as the slowest that has its faults in the same places.

    That one needs the same time in any case. So a thousand slow NICs make one class for each rail.
    """
    capacity, host = rails.capacity, rails.resource_host
    own = np.flatnonzero(host != NONE)
    host, role, rate = host[own], role[own], capacity[own]
    kind = first_alike(role, rate)
    faulty = np.flatnonzero(~np.isin(kind, kind[rails.healthy[host]]))
    faulty = faulty[np.lexsort((rate[faulty], role[faulty], host[faulty]))]
    own, host, rate = own[faulty], host[faulty], rate[faulty]
    pattern = fingerprints(host, rails.hosts, role[faulty])[host]
    place, lowest = first_alike(pattern, cumcount(host)), rate.copy()
    np.minimum.at(lowest, place, rate)
    is_slowest = np.bincount(host, rate > lowest[place], rails.hosts)[host] == 0
    levelled = capacity.copy()
    levelled[own] = np.where(np.isin(pattern, pattern[is_slowest]), lowest[place], rate)
    return levelled
