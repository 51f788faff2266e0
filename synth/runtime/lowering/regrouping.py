"""The same routes for every chunk, in as few rounds and messages as possible.

A schedule may pipeline by itself, with many short transfers in many rounds, timed for its one size. Here
each round costs a call and each message a request, so the executor undoes that and pipelines on its own.
"""

import dataclasses
from collections import defaultdict

from synth.model.collective import NONE
from synth.model.schedule import Schedule
from synth.model.transfers import Transfer


@dataclasses.dataclass(slots=True)
class _History:
    """Of one rank's copy of a chunk: the latest new round of each kind of use, and the latest old write."""

    read: int = -1
    written: int = -1
    overwritten: int = -1
    old_round: int = -1


def regroup(schedule: Schedule) -> Schedule:
    """A schedule in which a round reads a chunk that it has already written is left as it is, as are stages.

    Only compressed transfers keep their `route`.
    """
    if schedule.staged is not None:
        return schedule
    copies: dict[tuple[int, int, int, int], _History] = defaultdict(_History)
    moved = []
    for transfer, compressed in zip(
        _of_representative_owners(schedule), schedule.compressed.tolist(), strict=True
    ):
        chunks = range(transfer.first, transfer.first + transfer.chunks)
        sources, targets = (
            [copies[transfer.owner, transfer.peer, rank, chunk] for chunk in chunks]
            for rank in (transfer.src, transfer.dst)
        )
        if any(source.old_round == transfer.round for source in sources):
            return schedule
        route = transfer.route if compressed else NONE
        moved.append(transfer._replace(round=_place(transfer, sources, targets), route=route))
    routes = schedule.routes if schedule.compressed.any() else None
    return dataclasses.replace(schedule, transfers=_joined(moved), routes=routes)


def _of_representative_owners(schedule: Schedule) -> list[Transfer]:
    """Of each transfer's images, the one that lets all transfers of a shard meet under one name."""
    symmetry, table = schedule.symmetry, schedule.table
    return list(
        table.relabelled(lambda ranks: symmetry.act(ranks, table.owner, symmetry.representative[table.owner]))
    )


def _place(transfer: Transfer, sources: list[_History], targets: list[_History]) -> int:
    """The earliest round that keeps the transfer's meaning. Only reductions may pass each other."""
    number = max(
        *(source.written + 1 for source in sources),
        *(target.read for target in targets),
        *((target.overwritten if transfer.reduce else target.written) + 1 for target in targets),
    )
    for source, target in zip(sources, targets, strict=True):
        source.read = max(source.read, number)
        target.written, target.old_round = max(target.written, number), transfer.round
        if not transfer.reduce:
            target.overwritten = number
    return number


def _joined(transfers: list[Transfer]) -> tuple[Transfer, ...]:
    """Join runs of chunks that touch and go the same way in the same round.

    Compressed ones stay apart, since a frame is forwarded whole.
    """
    joined: list[Transfer] = []
    for transfer in sorted(transfers):
        last = joined[-1] if joined else None
        if (
            last
            and last.route == NONE
            and last._replace(first=last.first + last.chunks, chunks=transfer.chunks) == transfer
        ):
            joined[-1] = last._replace(chunks=last.chunks + transfer.chunks)
        else:
            joined.append(transfer)
    return tuple(joined)
