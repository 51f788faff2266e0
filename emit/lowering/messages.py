"""The second pass of lowering: each rank's messages, their thread blocks, and the chunks that they touch."""

from dataclasses import dataclass

import numpy as np

from synth.emit.lowering.channels import Channels
from synth.model.arrays import Bools, Ints, first_alike, split_at_edges
from synth.model.collective import NONE, Phase
from synth.model.schedule import Schedule
from synth.model.targets import Target
from synth.model.transfers import TransferTable


@dataclass(frozen=True, eq=False, kw_only=True)
class Accesses:
    """Each time that a message reads or writes a segment: chunks on one rank that always move together.

    They are sorted by segment and then by message. A segment is known by its chunks and not by its place,
    so hazards hold when the output overlays the input.
    """

    message: Ints
    segment: Ints
    offset: Ints  # of the segment in the message
    last_write: Ints  # the access that wrote the segment before this one, or NONE
    next_write: Ints


@dataclass(frozen=True, eq=False, kw_only=True)
class Messages:
    """What some ranks send and receive, rank by rank and in the schedule's order."""

    rank: Ints
    sends: Bools
    head: TransferTable  # the first transfer of each
    chunks: Ints
    channel: Ints
    block: Ints  # numbered across the ranks, in the order of first use
    accesses: Accesses


def form_messages(schedule: Schedule, channels: Channels, target: Target, ranks: Ints) -> Messages:
    """A message is one transfer or, if `channels` merge, those that leave together and lie together."""
    rank, index, table = schedule.transfers_at(ranks)
    channel, sends = np.array(channels.channel, dtype=np.int64)[index], table.src == rank
    heads = message = np.arange(len(rank))
    offset = np.zeros(len(rank), dtype=np.int64)
    if channels.merge:
        batch = first_alike(rank, table.src, table.dst, channel, table.round)
        leader, offset = _runs(schedule, table, batch, target.max_count)
        heads = np.flatnonzero(offset == 0)
        heads = heads[np.lexsort((batch[heads], index[heads], first_alike(rank[heads])))]
        message = np.zeros(len(rank), dtype=np.int64)
        message[heads] = np.arange(len(heads))
        message = message[leader]
    head = table.take(heads)
    opener = first_alike(rank[heads], head.src, head.dst, channel[heads], head.route)
    return Messages(
        rank=rank[heads],
        sends=sends[heads],
        head=head,
        chunks=np.bincount(message, table.chunks).astype(np.int64),
        channel=channel[heads],
        block=(np.cumsum(opener == np.arange(len(heads))) - 1)[opener],
        accesses=_accesses(table, rank, message, offset),
    )


def ends_in_output(schedule: Schedule, table: TransferTable) -> Bools:
    """Whether the receiver's output holds the chunks. Otherwise they only pass through."""
    last = schedule.demand.collective.phases[-1]
    return (table.dst == (table.owner if last is Phase.REDUCE else table.peer)) | (last is Phase.BROADCAST)


def _runs(schedule: Schedule, table: TransferTable, batch: Ints, most: int) -> tuple[Ints, Ints]:
    """For each transfer, the first of its message, and the chunks before it there.

    Both ends of a connection find the same messages, since only what both know decides a merger. So
    reductions stay apart, and so does what leaves from scratch.
    """
    phases, (in_input, in_output) = schedule.demand.collective.phases, schedule.offsets_of(table)
    from_input = (table.src == table.owner) & (len(phases) == 1)
    source, kept = np.where(from_input, in_input, in_output), ends_in_output(schedule, table)
    placed = np.flatnonzero((table.reduce == 0) & (from_input | (phases[-1] is Phase.BROADCAST)))
    placed = placed[np.lexsort((source[placed], ~from_input[placed], batch[placed]))]
    before, after = placed[:-1], placed[1:]
    adjoins = np.logical_and.reduce(
        [
            *(column[before] == column[after] for column in (batch, from_input, kept)),
            source[before] + table.chunks[before] == source[after],
            (in_output[before] + table.chunks[before] == in_output[after]) | ~kept[after],
        ]
    )
    leader, offset, chunks = list(range(len(table))), [0] * len(table), table.chunks.tolist()
    for earlier, later in zip(before[adjoins].tolist(), after[adjoins].tolist(), strict=True):
        if offset[earlier] + chunks[earlier] + chunks[later] <= most:
            leader[later], offset[later] = leader[earlier], offset[earlier] + chunks[earlier]
    return np.array(leader, dtype=np.int64), np.array(offset, dtype=np.int64)


def _accesses(table: TransferTable, rank: Ints, message: Ints, offset: Ints) -> Accesses:
    shard = first_alike(rank, table.owner, table.peer)
    transfer, segment, skipped = split_at_edges(shard, table.first, table.chunks)
    order = np.argsort(segment * len(table) + message[transfer])
    transfer, segment = transfer[order], segment[order]
    is_write = (table.src != rank)[transfer]
    writes, count = np.append(np.flatnonzero(is_write), NONE), np.cumsum(is_write)
    last, following = writes[count - is_write - 1], writes[count]
    return Accesses(
        message=message[transfer],
        segment=segment,
        offset=offset[transfer] + skipped[order],
        last_write=np.where(segment[last] == segment, last, NONE),
        next_write=np.where(segment[following] == segment, following, NONE),
    )
