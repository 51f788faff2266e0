"""Schedules in which NVSwitch joins all GPUs of a host at once, as NCCL's and MSCCL++'s operations do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from synth.model.arrays import Ints, distinct_columns
from synth.model.collective import NONE, Demand, Phase
from synth.model.router import switch_legs
from synth.model.routes import RoutePolicy, Routes
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.topology import Topology
from synth.model.transfers import Transfer
from synth.solvers.relaxation.switch_trees import joined

_MAX_TRANSFERS = 2048  # of a round, beyond which a transfer takes several chunks


class SwitchGroups:
    """For each of the `hosts`, a switch that can do for all its GPUs what the collective needs."""

    def __init__(self, topology: Topology, demand: Demand, hosts: Sequence[Sequence[int]]) -> None:
        self._demand, self._legs = demand, switch_legs(topology, RoutePolicy.NVLS)
        legs, self._host = self._legs, np.zeros(demand.ranks, dtype=np.int64)
        via, _, reduces = legs.switching
        self._leg = np.full((2, 2, demand.ranks), NONE)  # by whether it reduces and whether it leads up
        needed = [int(phase is Phase.REDUCE) for phase in demand.collective.phases]
        slowest = legs.loads(topology).row_sums(1 / topology.capacity)
        for number, host in enumerate(hosts):
            self._host[list(host)] = number
            inside = np.isin(np.minimum(legs.src, legs.dst), host) & np.isin(reduces, needed)
            offers = [np.flatnonzero(inside & (via == switch)) for switch in np.unique(via[inside])]
            if whole := [rows for rows in offers if len(rows) == 2 * len(needed) * len(host)]:
                rows = min(whole, key=lambda rows: slowest[rows].max())
                up = (legs.dst[rows] == via[rows]).astype(np.int64)
                self._leg[reduces[rows], up, np.minimum(legs.src, legs.dst)[rows]] = rows
        self.complete = bool((self._leg[needed] != NONE).all()) and min(map(len, hosts)) > 1

    def direct(self, shares: Sequence[int]) -> Schedule:
        """On one host: every shard is added up for its owner in one round, and copied out in another."""
        demand = self._demand
        longest = -(-sum(shares) * demand.ranks // _MAX_TRANSFERS)
        pieces = [
            (owner, NONE, first, min(longest, share - first))
            for owner, share in enumerate(shares)
            for first in range(0, share, longest)
        ]
        transfers = [
            Transfer(round_, *((rank, piece[0]) if adds else (piece[0], rank)), *piece, adds)
            for round_, adds in enumerate(phase is Phase.REDUCE for phase in demand.collective.phases)
            for piece in pieces
            for rank in range(demand.ranks)
            if rank != piece[0]
        ]
        plain = Schedule(demand, tuple(shares), Symmetry(demand.ranks), transfers)
        return self.switched(plain, self._legs.take(np.arange(0)))

    def switched(self, schedule: Schedule, own: Routes) -> Schedule:
        """Transfers inside a host must come in whole fans. The others keep their `own` routes."""
        table, host = schedule.table, self._host
        src, dst, reduce = table.src, table.dst, table.reduce
        (src, dst, reduce), route = distinct_columns(
            np.array([src, dst, np.where(host[src] == host[dst], reduce, 0)])
        )
        inside = host[src] == host[dst]
        leaf, hub = np.where(reduce, src, dst), np.where(reduce, dst, src)
        first: Ints = len(own) + self._leg[reduce, reduce, leaf]
        first[~inside] = own.find(src[~inside], dst[~inside]) if len(own) else NONE
        trunk = np.where(inside, len(own) + self._leg[reduce, 1 - reduce, hub], NONE)
        fan = np.where(inside, np.bincount(host)[host[hub]] - 1, 1)
        routes = joined(own.stack(self._legs), first, trunk, fan)
        return replace(schedule, transfers=replace(table, route=route), routes=routes)
