"""The stages of collectives that copy or reduce.

The chunks of all shards are laid out in one line, so that whatever travels together is an interval of it.
Such an interval is a *block*. In each stage, every block is broadcast from its *root* to the members of its
group, or reduced from them into the root. A group whose members each root one block does an allgather or a
reduce-scatter. Among the stages that reduce, a copy moves a partial sum to a rank that has passed on its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Index, Ints, distinct_columns, join, ranges
from synth.model.collective import NONE, Demand, Phase
from synth.model.intervals import Intervals
from synth.model.staged import Messages, Staged
from synth.model.text import counted
from synth.model.transfers import TransferTable


class Layout(NamedTuple):
    """The line, as runs of chunks of the owners' shards."""

    owner: Ints
    first: Ints
    chunks: Ints

    @property
    def edges(self) -> Ints:
        return np.append(0, self.chunks.cumsum())


class Blocks(NamedTuple):
    group: Ints  # rising
    root: Ints
    start: Ints
    chunks: Ints


class Members(NamedTuple):
    group: Ints  # rising
    rank: Ints


class Sends(NamedTuple):
    """Each block between its root and each other member."""

    group: Ints
    src: Ints
    dst: Ints
    start: Ints
    stop: Ints


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage:
    """Groups are numbered from 0. A root need not be a member."""

    reduces: bool
    blocks: Blocks
    members: Members
    in_switch: bool = False  # switches copy or add, so a link carries each block once

    @property
    def groups(self) -> int:
        return int(self.blocks.group[-1]) + 1

    @cached_property
    def sends(self) -> Sends:
        blocks, (block, member) = self.blocks, join(self.blocks.group, self.members.group)
        others = blocks.root[block] != self.members.rank[member]
        block, rank = block[others], self.members.rank[member[others]]
        src, dst = (rank, blocks.root[block]) if self.reduces else (blocks.root[block], rank)
        return Sends(
            blocks.group[block], src, dst, blocks.start[block], (blocks.start + blocks.chunks)[block]
        )

    def accesses(self, writes: bool) -> Ints:
        """Rows for the group, the rank, and the ends of an interval around what that rank reads or writes."""
        group, root, start, chunks = self.blocks
        if writes == self.reduces:
            return np.array([group, root, start, start + chunks])
        firsts = np.searchsorted(group, np.arange(self.groups))
        hull = np.array([np.minimum.reduceat(start, firsts), np.maximum.reduceat(start + chunks, firsts)])
        (of_member, rank), ranks = self.members, max(root.max(), self.members.rank.max()) + 1
        low, high = hull[:, of_member]
        own = Index(group * ranks + root).find(of_member * ranks + rank)  # a root needs none of its own block
        gap = np.where(own == NONE, high, [start[own], (start + chunks)[own]])
        both = np.hstack([[of_member, rank, low, gap[0]], [of_member, rank, gap[1], high]])
        return both[:, both[2] < both[3]]

    @property
    def exchanges(self) -> bool:
        """Whether the groups have several roots, which are members."""
        several_roots = len(distinct_columns(np.array(self.blocks[:2]))[0].T) > self.groups
        return several_roots and bool(np.isin(self.blocks.root, self.members.rank).all())

    @property
    def collective(self) -> str:
        if self.exchanges:
            return "reducescatter" if self.reduces else "allgather"
        if len(self.members.rank) == self.groups:
            return "send and add" if self.reduces else "send"
        return "reduce" if self.reduces else "broadcast"


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupStages(Staged):
    layout: Layout
    stages: tuple[Stage, ...]

    @cached_property
    def _first_groups(self) -> Ints:
        return np.cumsum([0, *(stage.groups for stage in self.stages)])

    @cached_property
    def _sends(self) -> Sends:
        """Of all stages."""
        numbered = (
            each.sends._replace(group=each.sends.group + first)
            for each, first in zip(self.stages, self._first_groups, strict=False)
        )
        return Sends(*map(np.concatenate, zip(*numbered, strict=True)))

    @cached_property
    def _stage(self) -> Ints:
        """Of each group."""
        return np.arange(len(self.stages)).repeat(np.diff(self._first_groups))

    def _runs(self, sends: Sends) -> tuple[Ints, Ints]:
        """The first run of the layout that each block touches, and how many it does."""
        edges = self.layout.edges
        first = np.searchsorted(edges, sends.start, side="right") - 1
        return first, np.searchsorted(edges, sends.stop) - first

    @cached_property
    def messages(self) -> Messages:
        sends = self._sends
        ranks = int(max(sends.src.max(), sends.dst.max())) + 1
        keys, message = np.unique((sends.group * ranks + sends.src) * ranks + sends.dst, return_inverse=True)
        return Messages(
            group=keys // ranks**2,
            src=keys // ranks % ranks,
            dst=keys % ranks,
            chunks=np.bincount(message, sends.stop - sends.start).astype(np.int64),
            transfers=np.bincount(message, self._runs(sends)[1]).astype(np.int64),
            stage=self._stage,
            reduces=np.array([stage.reduces for stage in self.stages])[self._stage],
            in_switch=np.array([stage.in_switch for stage in self.stages])[self._stage],
        )

    @cached_property
    def after(self) -> Ints:
        written, found, groups = np.zeros((4, 0), dtype=np.int64), [], self._first_groups[-1]
        for stage, first in zip(self.stages, self._first_groups, strict=False):
            group, rank, start, stop = stage.accesses(writes=False)
            read, write = join(rank, written[1])
            overlap = (start[read] < written[3, write]) & (written[2, write] < stop[read])
            found.append(np.unique((group[read[overlap]] + first) * groups + written[0, write[overlap]]))
            written = np.hstack([written, stage.accesses(writes=True) + first * np.eye(4, 1, dtype=np.int64)])
        return np.array(np.divmod(np.concatenate(found), groups))

    def table_of(self, rank: int | None) -> TransferTable:
        _, src, dst, _, _ = self._sends
        return self._table(np.flatnonzero((rank is None) | (src == rank) | (dst == rank)))

    def one_chunk(self) -> TransferTable:
        table = self._table(np.flatnonzero(self._sends.start == 0))
        table = table.take((table.owner == self.layout.owner[0]) & (table.first == self.layout.first[0]))
        return replace(table, first=0 * table.first, reduce=np.maximum.accumulate(table.reduce[::-1])[::-1])

    def renamed(self, rank: Ints) -> "GroupStages":
        stages = (
            replace(
                each,
                blocks=each.blocks._replace(root=rank[each.blocks.root]),
                members=each.members._replace(rank=rank[each.members.rank]),
            )
            for each in self.stages
        )
        return GroupStages(layout=self.layout._replace(owner=rank[self.layout.owner]), stages=tuple(stages))

    def _table(self, which: Ints) -> TransferTable:
        """Of some sends. In an allgather, an owner is not sent its own chunks."""
        sends, layout = Sends(*(column[which] for column in self._sends)), self.layout
        first, count = self._runs(sends)
        run, edges = ranges(first, count), layout.edges
        group, src, dst, start, stop = (column.repeat(count) for column in sends)
        start, stop = np.maximum(start, edges[run]), np.minimum(stop, edges[run + 1])
        reduces = np.array([stage.reduces for stage in self.stages], dtype=np.int64)
        table = TransferTable(
            round=self._stage[group],
            src=src,
            dst=dst,
            owner=layout.owner[run],
            peer=np.full(len(run), NONE),
            first=layout.first[run] + start - edges[run],
            chunks=stop - start,
            reduce=reduces[self._stage[group]],
            route=np.full(len(run), NONE),
        )
        return table if reduces.any() else table.take(table.dst != table.owner)

    def outline(self) -> list[str]:
        return [
            f"{stage.collective}{' in switches' * stage.in_switch} on {counted(stage.groups, 'group')}"
            for stage in self.stages
        ]

    def fault(self, demand: Demand, shares: Sequence[int]) -> str | None:
        """A rank's copy of the line is the numbers from `rank * length` on, so one set holds those of all."""
        layout, starts = self.layout, np.cumsum([0, *shares])
        length, first = int(starts[-1]), starts[layout.owner] + layout.first
        inside = (first + layout.chunks <= starts[layout.owner + 1]).all()
        if not inside or not layout.chunks.sum() == Intervals.of(first, first + layout.chunks).size == length:
            return "the layout does not hold each chunk once"
        if any((stage.blocks.start + stage.blocks.chunks).max() > length for stage in self.stages):
            return "a block reaches past the end of the layout"
        phases = demand.collective.phases
        reducing = max(
            (number for number, each in enumerate(self.stages, start=1) if each.reduces), default=0
        )
        if Phase.UNICAST in phases:
            return f"groups do not carry out {demand.collective.name}"
        if bool(reducing) != (Phase.REDUCE in phases):
            return f"the stages {'reduce' if reducing else 'only copy'}, unlike {demand.collective.name}"
        owned = Intervals.of(
            *(layout.owner * length + edges for edges in (layout.edges[:-1], layout.edges[1:]))
        )
        gone, end = Intervals(*np.zeros((2, 0), dtype=np.int64)), demand.ranks * length
        for number, stage in enumerate(self.stages[:reducing], start=1):
            read, written = _read_and_written(stage, length)
            before, gone = gone, gone.union(Intervals.of(*read))
            if gone.size - before.size != (read[1] - read[0]).sum():
                return f"in stage {number}, a rank passes on a partial sum for the second time"
            if stage.reduces and gone.common(*written).any():
                return f"in stage {number}, a rank adds to a partial sum that it has passed on"
            if not stage.reduces:
                arriving = Intervals.of(*written)
                if not before.covers(*written).all() or arriving.size != (written[1] - written[0]).sum():
                    return f"in stage {number}, a rank overwrites a partial sum that it has not passed on"
                gone = gone.complement(end).union(arriving).complement(end)
        held = gone.complement(end) if reducing else owned
        if held.size != length:  # no chunk can leave every rank, as its last root keeps it
            return "some chunk is not reduced into one rank"
        for number, stage in enumerate(self.stages[reducing:], start=reducing + 1):
            read, written = _read_and_written(stage, length)
            if not (holds := held.covers(*read)).all():
                return (
                    f"in stage {number}, rank {stage.sends.src[holds.argmin()]} lacks a block that it sends"
                )
            arriving = Intervals.of(*written)
            if arriving.size != (written[1] - written[0]).sum() or arriving.common(*read).any():
                return f"in stage {number}, a rank receives a block while that is in use"
            held = held.union(arriving)
        wanted = Intervals(*np.array([[0], [end]])) if Phase.BROADCAST in phases else owned
        return (
            None if held.covers(wanted.low, wanted.high).all() else "a rank ends without some of its result"
        )


def _read_and_written(stage: Stage, length: int) -> tuple[tuple[Ints, Ints], tuple[Ints, Ints]]:
    _, src, dst, start, stop = stage.sends
    return (src * length + start, src * length + stop), (dst * length + start, dst * length + stop)
