"""From each chunk's hops to a schedule, and from a schedule to several instances of it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby

import numpy as np

from synth.model.collective import Demand, Phase
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.transfers import Transfer

Hop = tuple[int, int, int]  # step, source and destination
Flow = list[Hop]  # of one chunk, away from its owner
Flows = Callable[[int, int], list[Flow]]  # the chunks of the shard with this owner and peer

_LONGEST_MESSAGE = 64  # chunks


def schedule_of(demand: Demand, symmetry: Symmetry, outward: Flows, inward: Flows | None = None) -> Schedule:
    """A reduction runs the `inward` flows backwards. By default those are the outward ones."""
    shards = demand.shards(symmetry.representatives)
    transfers: list[Transfer] = []
    shares: Counter[int] = Counter()
    for phase in demand.collective.phases:
        reduces, hops = phase is Phase.REDUCE, []
        for owner, peer in shards:
            flows = (inward if reduces and inward else outward)(owner, peer)
            shares[owner] = len(flows)
            hops += [(*hop, owner, peer, piece) for piece, flow in enumerate(flows) for hop in flow]
        if reduces:
            last = max(step for step, *_ in hops)
            hops = [(last - hop[0], hop[2], hop[1], *hop[3:]) for hop in hops]
        start = transfers[-1].round + 1 if transfers else 0
        transfers += [
            Transfer(start + step, src, dst, owner, peer, piece, 1, reduces)
            for step, src, dst, owner, peer, piece in sorted(hops, key=lambda hop: hop[0])
        ]
    owners = set(demand.members(demand.collective.owners))
    if demand.collective.variable_shares:
        per_rank = [shares[rank] for rank in symmetry.representative.tolist()]
    else:
        per_rank = [max(shares.values()) if rank in owners else 0 for rank in range(demand.ranks)]
    return Schedule(demand, tuple(per_rank), symmetry, tuple(transfers))


def along(ranks: Iterable[int], start: int = 0) -> Flow:
    """One hop a step."""
    path = list(ranks)
    return [(start + k, path[k], path[k + 1]) for k in range(len(path) - 1)]


def in_instances(schedule: Schedule, count: int) -> Schedule:
    """Split every chunk, and repeat the whole algorithm on each part."""
    table = schedule.table.repeated(count)
    first = table.first + np.arange(len(table)) % count * np.array(schedule.shares)[table.owner]
    shares = tuple(share * count for share in schedule.shares)
    return replace(schedule, shares=shares, transfers=replace(table, first=first))


def by_depth(schedule: Schedule) -> Schedule:
    """Each transfer in the earliest round that its data allows. Transfers must be of one chunk."""
    ready: Counter[tuple[int, ...]] = Counter()
    transfers = []
    for transfer in schedule.transfers:
        chunk = transfer.owner, transfer.peer, transfer.first
        step = ready[transfer.src, *chunk]
        ready[transfer.dst, *chunk] = max(ready[transfer.dst, *chunk], step + 1)
        transfers.append(transfer._replace(round=step))
    return replace(schedule, transfers=tuple(sorted(transfers, key=lambda transfer: transfer.round)))


def recut(schedule: Schedule, shares: tuple[int, ...]) -> Schedule:
    """The same transfers on shards of more chunks, as equal as can be. Owners take turns at the odd ones."""
    table = schedule.table
    old, new = np.array(schedule.shares)[table.owner], np.array(shares)[table.owner]
    start, end = (
        (edge * new + table.owner * new % old) // old for edge in (table.first, table.first + table.chunks)
    )
    return replace(schedule, shares=shares, transfers=replace(table, first=start, chunks=end - start))


def in_long_messages(schedule: Schedule, offset: Callable[[int], int]) -> Schedule:
    """Lay out an allreduce, of one chunk a rank and no symmetry, so that neighbours travel together."""
    transfers: list[Transfer] = []
    placed = sorted((t.round, t.src, t.dst, t.reduce, offset(t.owner)) for t in schedule.transfers)
    for (step, src, dst, reduce, _), run in groupby(placed, lambda t: (*t[:4], t[4] // _LONGEST_MESSAGE)):
        chunks = [chunk for *_, chunk in run]
        transfers.append(
            Transfer(step, src, dst, 0, schedule.transfers[0].peer, chunks[0], len(chunks), reduce)
        )
    shares = (schedule.chunks, *[0] * (schedule.demand.ranks - 1))
    return replace(schedule, shares=shares, transfers=tuple(transfers))
