"""Faults in a schedule that would make ranks disagree on a message, reach outside a buffer or add wrongly.

The checksum catches damage, and `synth verify` proves a plan right. This guards a rank against a plan
that some other program wrote.
"""

from itertools import groupby

import numpy as np

from synth.model.collective import NONE, Phase
from synth.model.errors import FaultyFileError
from synth.model.schedule import Schedule, form_fault
from synth.runtime.lowering.operations import reduces


def check_schedule(schedule: Schedule, compressed: bool = False) -> None:
    """Raise `FaultyFileError` if the schedule is malformed. Only a `compressed` plan's may use a codec."""
    if schedule.compressed.any() and not compressed:
        raise FaultyFileError("a route compresses, and the plan is not for compression")
    demand = schedule.demand
    owners, peers = (set(demand.members(who)) for who in (demand.collective.owners, demand.collective.peers))
    for position, transfer in enumerate(schedule.transfers if schedule.staged is None else (), start=1):
        foreign = transfer.peer != NONE and transfer.peer not in demand.group_of(transfer.owner)
        if transfer.owner not in owners or transfer.peer not in peers or foreign:
            raise FaultyFileError(f"transfer {position} names a shard that {demand.collective.name} lacks")
        if transfer.reduce and not reduces(demand):
            raise FaultyFileError(f"transfer {position} reduces, which {demand.collective.name} never does")
    if fault := form_fault(schedule):
        raise FaultyFileError(fault)


def check_sums(schedule: Schedule, owner: int) -> None:
    """Run one owner's shard on random integers. Lowering finds a missing chunk, but not a missing term."""
    symmetry, demand = schedule.symmetry, schedule.demand
    if (
        not reduces(demand) or not schedule.shares[owner] or schedule.staged is not None
    ):  # whose test is exact
        return
    ours = schedule.table.take(
        symmetry.representative[schedule.table.owner] == symmetry.representative[owner]
    )
    own = ours.relabelled(lambda ranks: symmetry.act(ranks, ours.owner, owner))
    terms = np.random.default_rng().integers(2**64, size=(demand.ranks, 1), dtype=np.uint64)
    held = np.repeat(terms, schedule.shares[owner], axis=1)
    for _, transfers in groupby(own, lambda transfer: transfer.round):
        moves = [(t, slice(t.first, t.first + t.chunks)) for t in transfers]
        for (transfer, run), value in zip(moves, [held[t.src, run].copy() for t, run in moves], strict=True):
            held[transfer.dst, run] = value + held[transfer.dst, run] if transfer.reduce else value
    group = list(demand.group_of(owner))
    results = held[group if Phase.BROADCAST in demand.collective.phases else owner]
    if (results != terms[group].sum()).any():
        raise FaultyFileError(f"the shard of rank {owner} would not end as the sum of every rank's data")
