"""One rank's part in the steps. All places and lengths are in chunks of its line."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from synth.model.arrays import Index, Ints, ranges
from synth.model.group_stages import GroupStages
from synth.model.relay_stages import RelayStages
from synth.model.schedule import Schedule
from synth.runtime.lowering.operations import buffer_parts
from synth.runtime.staged.steps import Calls, Copy, GroupCall, Members, Sends, Step, Sums, steps_of


class Load(NamedTuple):
    places: Ints  # the input's parts by their chunks


class Store(NamedTuple):
    places: Ints  # likewise for the output


class Sort(NamedTuple):
    """Copy the chunks at these places to the start of the line. They all lie beyond where they go."""

    places: Ints


class Message(NamedTuple):
    peer: int
    start: int
    chunks: int


class Batch(NamedTuple):
    receives: list[Message]
    sends: list[Message]


class Additions(NamedTuple):
    terms: list[tuple[int, int, int]]  # from where, to where, and how many


class Alltoall(NamedTuple):
    """From the start of the line to `arrival`. A rank that is alone in its group only copies."""

    members: Members
    sent: list[int]  # to each member
    received: list[int]
    arrival: int
    even: bool  # on every member, since the library has another algorithm for that


Operation: TypeAlias = Load | Store | Sort | GroupCall | Batch | Additions | Alltoall


@dataclass(frozen=True, eq=False)
class Program:
    operations: list[Operation | None]  # one for each step
    part_chunks: int  # in a part of the buffer
    line_chunks: int  # with the room for what arrives
    sends: bool  # any rank does
    in_output: bool = False  # the output can serve as the line

    @property
    def subgroups(self) -> set[Members]:
        called = (each.members for each in self.operations if isinstance(each, GroupCall | Alltoall))
        return {members for members in called if len(members) > 1}


def program_of(schedule: Schedule, rank: int) -> Program:
    staged = schedule.staged
    if isinstance(staged, RelayStages):
        return _relaying(staged, steps_of(staged), schedule.shares[0], rank)
    assert isinstance(staged, GroupStages)
    demand, layout, length, steps = schedule.demand, staged.layout, sum(schedule.shares), steps_of(staged)
    firsts = np.cumsum([0, *schedule.shares])[layout.owner] + layout.first
    places = np.argsort(ranges(firsts, layout.chunks)).reshape(demand.parts, -1)
    given, taken = (
        places if n == demand.parts else places[rank : rank + n] for n in buffer_parts(demand, rank)
    )
    operations: list[Operation | None] = [Load(given) if len(given) else None]
    room = 0
    for step in steps[1:-1]:
        if isinstance(step, Calls):
            operations.append(_own_call(step, rank))
        elif isinstance(step, Sends):
            receives, sends = _messages(step, rank)
            if step.reduces:
                receives = _set_aside(receives, length)
                room = max(room, sum(each.chunks for each in receives))
            operations.append(Batch(receives, sends) if receives or sends else None)
        else:
            assert isinstance(step, Sums)
            receives, _ = _messages(step.sends, rank)
            pairs = zip(_set_aside(receives, length), receives, strict=True)
            terms = [(aside.start, own.start, own.chunks) for aside, own in pairs]
            operations.append(Additions(terms) if terms else None)
    return Program(
        operations=[*operations, Store(taken) if len(taken) else None],
        part_chunks=places.shape[1],
        line_chunks=length + room,
        sends=any(isinstance(step, Sends) for step in steps),
        in_output=not room and np.array_equal(taken, [np.arange(length)]),
    )


def _own_call(step: Calls, rank: int) -> GroupCall | None:
    return next((call for call in step.calls if rank in call.members), None)


def _messages(step: Sends, rank: int) -> tuple[list[Message], list[Message]]:
    """The rank's receives and sends. Both ends of a pair list its messages in the same order."""
    receives, sends = (
        [Message(*row) for row in np.array([peer, step.start, step.chunks]).T[own == rank].tolist()]
        for own, peer in ((step.dst, step.src), (step.src, step.dst))
    )
    return receives, sends


def _set_aside(receives: list[Message], start: int) -> list[Message]:
    starts = np.cumsum([start, *(each.chunks for each in receives)]).tolist()
    return [each._replace(start=start) for each, start in zip(receives, starts, strict=False)]


def _is_alike_on_all(step: Calls, ranks: int) -> bool:
    """Whether all ranks send equally much to equally many peers."""
    kinds = {(len(call.members), call.pair_chunks) for call in step.calls}
    return len(kinds) == 1 and all(*kinds) and sum(len(call.members) for call in step.calls) == ranks


def _relaying(relays: RelayStages, steps: list[Step], shard_chunks: int, rank: int) -> Program:
    """Chunks are numbered by owner, peer and place in the shard, and each message has its own in that order.

    What stays with the rank in some stage is its message to itself.
    """
    ranks, table = len(relays.host), relays.table_of(rank)
    chunk = ranges((table.owner * ranks + table.peer) * shard_chunks + table.first, table.chunks)
    stage, src, dst = (column.repeat(table.chunks) for column in (table.round, table.src, table.dst))
    inputs = rank * ranks * shard_chunks + np.arange(ranks * shard_chunks)
    outputs = (np.arange(ranks)[:, None] * ranks + rank) * shard_chunks + np.arange(shard_chunks)
    held, legs, calls = inputs, [], [each for each in steps if isinstance(each, Calls)]
    alike = all(_is_alike_on_all(step, ranks) for step in calls)
    for step in calls:
        out, into = ((stage == step.stage) & (end == rank) for end in (src, dst))
        staying, call = np.setdiff1d(held, chunk[out]), _own_call(step, rank)
        members, sides = call.members if call else (rank,), []
        for own, peer in ((out, dst), (into, src)):
            numbers, peers = np.append(chunk[own], staying), np.append(peer[own], np.full(len(staying), rank))
            counts = np.bincount(np.searchsorted(members, peers), minlength=len(members))
            sides.append((numbers[np.lexsort((numbers, peers))], counts.tolist()))
        (leaving, sent), (arriving, received) = sides
        legs.append((held, leaving, Alltoall(members, sent, received, 0, alike and len(set(sent)) == 1)))
        held = arriving
    half = max(len(held), *(len(leaving) for _, leaving, _ in legs))
    operations: list[Operation | None] = [Load(Index(legs[0][1]).find(inputs).reshape(ranks, -1))]
    for number, (before, leaving, alltoall) in enumerate(legs):
        operations += [Sort(half + Index(before).find(leaving))] if number else []
        operations.append(alltoall._replace(arrival=half))
    operations.append(Store(half + Index(held).find(outputs.ravel()).reshape(ranks, -1)))
    assert len(operations) == len(steps) and steps[-1] is Copy.STORE
    return Program(operations=operations, part_chunks=shard_chunks, line_chunks=2 * half, sends=False)
