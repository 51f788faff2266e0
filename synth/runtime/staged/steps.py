"""A staged schedule as steps of the stock library's calls. The engine runs them, and the tuner times them.

A rank works on its own copy of the schedule's line of chunks. In one step, it launches one thing at most.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple, TypeAlias

import numpy as np

from synth.model.arrays import Ints, components
from synth.model.group_stages import GroupStages, Stage
from synth.model.intervals import Intervals
from synth.model.relay_stages import RelayStages
from synth.model.staged import Staged

MOST_SUBGROUPS = 4
"""For a rank in one schedule: its host and three levels of its rail. Lighter groups get by with sends."""

Members: TypeAlias = tuple[int, ...]


class Piece(NamedTuple):
    """An interval of the line. Only a broadcast and a reduce have a root."""

    start: int
    chunks: int
    root: int | None = None


@dataclass(frozen=True, eq=False)
class GroupCall:
    """One collective on each piece, in place. They are launched together."""

    collective: str
    members: Members
    pieces: tuple[Piece, ...]
    matrix: Ints | None = None  # of an alltoall: the chunks from each member to each other one

    @property
    def chunks(self) -> int:
        return sum(piece.chunks for piece in self.pieces)

    @property
    def pair_chunks(self) -> int:
        """Of an alltoall in which all pairs send equally many. Otherwise 0."""
        assert self.matrix is not None
        most, count = int(self.matrix.max()), len(self.members)
        return most if np.count_nonzero(self.matrix == most) == count * (count - 1) else 0


class Calls(NamedTuple):
    """On groups that have no rank in common."""

    calls: tuple[GroupCall, ...]
    stage: int


class Sends(NamedTuple):
    """One batch on the group of all ranks. If it `reduces`, what arrives is set aside for `Sums`."""

    src: Ints
    dst: Ints
    start: Ints
    chunks: Ints
    reduces: bool


class Sums(NamedTuple):
    sends: Sends


class Copy(Enum):
    LOAD = auto()  # from the input to the line
    SORT = auto()  # what one alltoall brought, by where the next takes it
    STORE = auto()  # from the line to the output


Step: TypeAlias = Calls | Sends | Sums | Copy
_Groups: TypeAlias = dict[Members, list[Piece]]  # by their sorted ranks


def steps_of(staged: Staged) -> list[Step]:
    if isinstance(staged, RelayStages):
        return [Copy.LOAD, *list(_alltoalls(staged))[1:], Copy.STORE]
    assert isinstance(staged, GroupStages)
    return [Copy.LOAD, *_group_steps(staged.stages), Copy.STORE]


def outline(steps: Sequence[Step]) -> list[str]:
    """The steps that communicate, each by its commonest call."""
    lines = []
    for step in steps:
        if isinstance(step, Calls):
            kinds = Counter((call.collective, len(call.members)) for call in step.calls)
            lines.append("{} among {}".format(*kinds.most_common(1)[0][0]))
        elif isinstance(step, Sends):
            lines.append("sends")
    return lines


def _alltoalls(relays: RelayStages) -> Iterator[Step]:
    """A stage's groups are the ranks that its messages join: hosts, or rails."""
    sent, ranks = relays.messages, len(relays.host)
    for stage in np.unique(sent.stage).tolist():
        src, dst, chunks = (
            each[sent.stage[sent.group] == stage] for each in (sent.src, sent.dst, sent.chunks)
        )
        label, calls = components(ranks, src, dst), []
        for lowest in np.unique(label[src]):
            members, own = np.flatnonzero(label == lowest), label[src] == lowest
            matrix = np.zeros((len(members), len(members)), dtype=np.int64)
            np.add.at(matrix, tuple(np.searchsorted(members, [src[own], dst[own]])), chunks[own])
            calls.append(GroupCall("alltoall", tuple(members.tolist()), (), matrix))
        yield from (Copy.SORT, Calls(tuple(calls), stage))


def _group_steps(stages: Sequence[Stage]) -> Iterator[Step]:
    """Where the last reduction is at once sent back the way it came, the two are an allreduce."""
    groups = list(map(_groups, stages))
    order = _subgroups(groups)
    turn = max((number + 1 for number, stage in enumerate(stages) if stage.reduces), default=0)
    fused = _round_trips(*groups[turn - 1 : turn + 1]) if 0 < turn < len(stages) else {}
    fused = {ranks: pieces for ranks, pieces in fused.items() if ranks in order}
    for number, (stage, own) in enumerate(zip(stages, groups, strict=True)):
        calls, rows = [], list[tuple[int, ...]]()
        for ranks, pieces in own.items():
            if ranks in fused and number in (turn - 1, turn):
                whole = tuple(_joined([piece._replace(root=None) for piece in pieces]))
                calls += [GroupCall("allreduce", order[ranks], whole)] * (number < turn)
            elif ranks in order:
                calls.append(_call(order[ranks], pieces, stage.reduces))
            else:
                rows += (
                    (*((rank, root) if stage.reduces else (root, rank)), start, chunks)
                    for start, chunks, root in pieces
                    for rank in ranks
                    if root not in (None, rank)
                )
        yield from (Calls(each, number) for each in _apart(calls))
        if rows:
            src, dst, start, chunks = np.array(rows).T
            yield (sends := Sends(src, dst, start, chunks, stage.reduces))
            yield from [Sums(sends)] * stage.reduces


def _groups(stage: Stage) -> _Groups:
    """Blocks go together if the same ranks take part in them, as in a host's broadcasts from its gateways."""
    edges = np.searchsorted(stage.members.group, np.arange(1, stage.groups))
    members = [tuple(np.unique(each).tolist()) for each in np.split(stage.members.rank, edges)]
    found = defaultdict(list)
    for group, root, start, chunks in np.array(stage.blocks).T.tolist():
        ranks = members[group] if root in members[group] else tuple(sorted((root, *members[group])))
        found[ranks].append(Piece(start, chunks, root))
    return {ranks: _joined(pieces) for ranks, pieces in found.items() if len(ranks) > 1}


def _joined(pieces: list[Piece]) -> list[Piece]:
    """In the line's order, with neighbours of one root as one."""
    joined: list[Piece] = []
    for piece in sorted(pieces):
        if joined and (joined[-1].root, joined[-1].start + joined[-1].chunks) == (piece.root, piece.start):
            joined[-1] = joined[-1]._replace(chunks=joined[-1].chunks + piece.chunks)
        else:
            joined.append(piece)
    return joined


def _subgroups(stages: Sequence[_Groups]) -> dict[Members, Members]:
    """The groups that get a communicator, heaviest first, each with the order of its ranks."""
    traffic, order = Counter[Members](), dict[Members, Members]()
    for ranks, pieces in (item for groups in stages for item in groups.items()):
        traffic[ranks] += (len(ranks) - 1) * sum(piece.chunks for piece in pieces)
        roots = tuple(piece.root or 0 for piece in pieces[: len(ranks)])
        if tuple(sorted(roots)) == ranks and _even(roots, pieces):
            order.setdefault(ranks, roots)
    chosen, joined = {}, Counter[int]()
    for ranks, _ in traffic.most_common():
        if (len(ranks) > 2 or ranks in order) and all(joined[rank] < MOST_SUBGROUPS for rank in ranks):
            chosen[ranks] = order.get(ranks, ranks)
            joined.update(ranks)
    return chosen


def _even(members: Members, pieces: list[Piece]) -> tuple[Piece, ...] | None:
    """The pieces as intervals that the members divide equally and in their order, if they are that."""
    found, count = [], len(members)
    for first in range(0, len(pieces), count):
        start, chunks, _ = pieces[first]
        if pieces[first : first + count] != [(start + k * chunks, chunks, r) for k, r in enumerate(members)]:
            return None
        found.append(Piece(start, count * chunks))
    return tuple(found)


def _call(members: Members, pieces: list[Piece], reduces: bool) -> GroupCall:
    if even := _even(members, pieces):
        return GroupCall("reducescatter" if reduces else "allgather", members, even)
    return GroupCall("reduce" if reduces else "broadcast", members, tuple(pieces))


def _round_trips(inward: _Groups, outward: _Groups) -> _Groups:
    """None if some root adds up the same chunks in two groups, since neither then has the whole sum."""
    by_root = sorted(
        (root, start, start + chunks) for each in inward.values() for start, chunks, root in each
    )
    for _, own in groupby(by_root, key=lambda row: row[0]):
        _, low, high = np.array(list(own)).T
        if Intervals.of(low, high).size < (high - low).sum():
            return {}
    return {ranks: pieces for ranks, pieces in inward.items() if outward.get(ranks) == pieces}


def _apart(calls: list[GroupCall]) -> list[tuple[GroupCall, ...]]:
    """Each call goes into the first step after those of its members' earlier calls."""
    steps, free = defaultdict(list), Counter[int]()
    for call in calls:
        steps[step := max(free[rank] for rank in call.members)].append(call)
        for rank in call.members:
            free[rank] = step + 1
    return [tuple(steps[step]) for step in range(len(steps))]
