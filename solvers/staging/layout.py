"""Where the owners' chunks lie in the line, and how they reach the gateways that hold them first."""

from typing import NamedTuple

import numpy as np

from synth.model.arrays import Ints, cumcount, sums_before
from synth.model.collective import NONE
from synth.model.group_stages import Layout, Stage
from synth.solvers.baselines.cluster import NotApplicableError
from synth.solvers.staging.core import Holders, sends
from synth.solvers.staging.host_classes import HostClasses


class Placement(NamedTuple):
    layout: Layout
    stages: list[Stage]  # from the owners to the holders. A healthy, even cluster needs none


def place(classes: HostClasses, holders: Holders, shard_chunks: int) -> Placement:
    """A holder takes its own chunks first, then its host's, and then the nearest on its rail or on any."""
    rails, ranks = classes.rails, np.arange(len(classes.rails.host))
    keys = [ranks, rails.host]
    for group in (*rails.groups[:, rails.host], 0 * ranks):
        keys += [group * (len(rails.gateway) + 1) + rails.rail, group]
    supply, wanted, runs = np.full(len(ranks), shard_chunks), holders.chunks.copy(), []
    for key in keys:
        owner, piece, chunks = _matched(key, supply, key[holders.rank], wanted)
        first = shard_chunks - supply[owner] + sums_before(owner, chunks)
        start = (holders.start + holders.chunks - wanted)[piece] + sums_before(piece, chunks)
        runs.append(np.array([owner, first, chunks, start, holders.rank[piece]]))
        np.subtract.at(supply, owner, chunks)
        np.subtract.at(wanted, piece, chunks)
    every = np.hstack(runs)
    owner, first, chunks, start, holder = every[:, np.argsort(every[3])]
    stages, at = [], owner.copy()
    for step in _steps(classes, owner, holder, rails.rail[holder]):
        if (moves := step != at).any():
            stages.append(sends(at[moves], step[moves], start[moves], chunks[moves]))
        at = step
    return Placement(Layout(owner, first, chunks), stages)


def _matched(supplier: Ints, supply: Ints, taker: Ints, wanted: Ints) -> tuple[Ints, Ints, Ints]:
    """Pair off amounts that have the same key, in order: each pair's two positions, and its amount."""
    keys = max(supplier.max(), taker.max()) + 1
    total = np.minimum(np.bincount(supplier, supply, keys), np.bincount(taker, wanted, keys)).astype(np.int64)
    orders, ends = [], []
    for key, amount in ((supplier, supply), (taker, wanted)):
        orders.append(order := np.argsort(key, kind="stable"))
        ends.append(np.clip(total[key] - sums_before(key, amount), 0, amount)[order].cumsum())
    edges = np.union1d(np.append(0, ends[0]), ends[1])
    giving, taking = (order[np.searchsorted(end, edges[1:])] for order, end in zip(orders, ends, strict=True))
    return giving, taking, np.diff(edges)


def _steps(classes: HostClasses, src: Ints, dst: Ints, own_rail: Ints) -> list[Ints]:
    """Where each run is after each hop. It changes hosts on the holder's rail, or on a faster one."""
    rails, hosts = classes.rails, classes.rails.host[np.array([src, dst])]
    rate = classes.port_rate[:, hosts].min(axis=1)
    fastest, runs = rate >= rate.max(axis=0), np.arange(len(src))
    turn = cumcount(hosts[0]) % fastest.sum(axis=0)
    rail = np.where(fastest[own_rail, runs], own_rail, (fastest.cumsum(axis=0) > turn).argmax(axis=0))
    leaves, enters = np.where(hosts[0] == hosts[1], dst, rails.gateway[rail, hosts])
    return [*_within_hosts(classes, src, leaves), enters, *_within_hosts(classes, enters, dst)]


def _within_hosts(classes: HostClasses, at: Ints, dst: Ints) -> list[Ints]:
    steps, host = [], classes.rails.host[at]
    while (at != dst).any():
        place = classes.next_place[classes.of_host[host], classes.place[at], classes.place[dst]]
        if ((place == NONE) & (at != dst)).any() or (dst == NONE).any():
            raise NotApplicableError("it needs a way between the GPUs of each host, and a rail between hosts")
        steps.append(at := np.where(at == dst, at, classes.ranks[host, place]))
    return steps
