"""A staged alltoall. A linear program divides the shards between each two classes of rank among the rails."""

from dataclasses import dataclass

import numpy as np

from synth.model.arrays import Bools, Floats, Ints, Sparse, distinct_columns, fingerprints
from synth.model.collective import NONE, Demand
from synth.model.relay_stages import RelayStages
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.solvers.baselines.cluster import NotApplicableError
from synth.solvers.staging.host_classes import HostClasses
from synth.solvers.staging.rails import Rails
from synth.solvers.staging.shares import KindProgram

MAX_RELAY_COLUMNS = 50_000


@dataclass(frozen=True, eq=False, kw_only=True)
class RelayShares:
    rails: Rails
    demand: Demand
    rank_class: Ints
    shares: Floats  # sender's class by receiver's class by rail
    allowed: Bools  # likewise
    usage: Sparse  # those three as one axis, by rows
    background: Floats  # of each row, from the shards that stay in their hosts

    def in_chunks(self, count: int) -> Ints:
        """Of so many in a shard. Each that rounding down leaves over takes the rail that it loads least."""
        rails = self.shares.shape[2]
        chunks = np.floor(self.shares * count + 1e-6).astype(np.int64).reshape(-1, rails)
        load, usage = (
            self.background * count + self.usage.column_sums(chunks.ravel().astype(float)),
            self.usage,
        )
        weight = usage.row_sums(np.ones(usage.width)).reshape(-1, rails).max(axis=1)
        for pair in np.argsort(-weight, kind="stable").tolist():
            ways = np.flatnonzero(self.allowed.reshape(-1, rails)[pair])
            for _ in range(count - chunks[pair].sum()):
                own, worst = usage.take(pair * rails + ways), np.zeros(len(ways))
                np.maximum.at(worst, own.row, load[own.column] + own.value)
                chunks[pair, ways[best := worst.argmin()]] += 1
                load[own.column[own.row == best]] += own.value[own.row == best]
        return chunks.reshape(self.shares.shape)

    def time(self, amounts: Floats | Ints) -> float:
        """Of the busiest row, in units of the bound. The network between the hosts' ports is left out."""
        parts = amounts / np.maximum(amounts.sum(axis=2, keepdims=True), 1e-30)
        return float((self.background + self.usage.column_sums(parts.ravel())).max())

    def schedule(self, chunks: Ints) -> Schedule:
        rails, ranks = self.rails, self.demand.ranks
        stages = RelayStages(
            host=rails.host, rank_class=self.rank_class, gateway=rails.gateway, chunks=chunks
        )
        return Schedule(self.demand, (int(chunks[0, 0].sum()),) * ranks, Symmetry(ranks), stages)


def relay_shares(rails: Rails, demand: Demand, unit_bytes_per_s: float) -> RelayShares:
    """GPUs of one class of host are alike if their routes within it are equally fast."""
    classes, local, count = (
        HostClasses(rails, [], unit_bytes_per_s / demand.ranks),
        rails.local_routes,
        len(rails.gateway),
    )
    if len(local) < (np.bincount(rails.host) ** 2).sum() - demand.ranks:
        raise NotApplicableError("for alltoall, it needs a route between any two GPUs of a host")
    usage, slowest = classes.local_usage, np.zeros(len(local))
    np.maximum.at(slowest, usage.row, np.round(usage.value, 12))
    looks = [fingerprints(end, demand.ranks, slowest) for end in (local.src, local.dst)]
    (host_class, *_), rank_class = distinct_columns(np.array([classes.of_host[rails.host], *looks]))
    kinds = len(host_class)
    if kinds**2 * count > MAX_RELAY_COLUMNS:
        raise NotApplicableError("for alltoall, it needs fewer odd hosts")

    # A shard from, or to, each rank of a class in each of its hosts: rails by classes of rank, by rows.
    ranks = np.flatnonzero(np.isin(rails.host, classes.first))
    rail, rank = np.arange(count).repeat(len(ranks)), np.tile(ranks, count)
    gateway, own = rails.gateway[rail, rails.host[rank]], classes.of_host[rails.host[rank]]
    line, relayed, sides = rail * kinds + rank_class[rank], (gateway != rank) & (gateway != NONE), []
    for ends, port in zip(((rank, gateway), (gateway, rank)), classes.port_usage, strict=True):
        arcs = local.find(*(end[relayed] for end in ends))
        inside = Sparse.of(line[relayed], arcs, np.ones(len(arcs)), count * kinds, len(local)).times(usage)
        ports = Sparse.of(
            line, rail * len(classes) + own, classes.size[own].astype(float), count * kinds, port.height
        )
        sides.append(inside.plus(ports.times(port)))
    members, hosts = np.bincount(rank_class), classes.size[host_class]
    peers = members - (host_class[:, None] == host_class) * members // hosts  # of a rank, in other hosts
    a, b, rail = np.indices((kinds, kinds, count)).reshape(3, -1)
    columns = np.arange(len(a))
    out, into = (
        Sparse.of(columns, rail * kinds + near, peers[near, far].astype(float), len(a), side.height).times(
            side
        )
        for near, far, side in ((a, b, sides[0]), (b, a, sides[1]))
    )
    served = classes.gateway[:, host_class].T != NONE
    allowed, both = (served[:, None] & served) | (peers == 0)[..., None], out.plus(into)
    if not allowed.any(axis=2).all():
        raise NotApplicableError("for alltoall, it needs a rail between any two hosts")

    master = KindProgram(classes.row_class, classes.row_rate, rails.healthy[classes.first])
    background = usage.column_sums(np.isin(local.src, ranks).astype(float))
    master.add_column([(master.program.add_row(low=1.0, high=1.0), 1.0), *enumerate(background.tolist())])
    totals, terms = [master.program.add_row(low=1.0, high=1.0) for _ in range(kinds**2)], both.lists()
    chosen = [
        master.add_column([(totals[k // count], 1.0), *terms[k]]) for k in np.flatnonzero(allowed).tolist()
    ]
    shares = np.zeros(allowed.shape)
    shares[allowed] = master.program.solve()[0][chosen]
    return RelayShares(
        rails=rails,
        demand=demand,
        rank_class=rank_class,
        shares=shares,
        allowed=allowed,
        usage=both,
        background=background,
    )
