"""A schedule in compact form: the transfers of representative shards, and the group that gives the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from synth.model.arrays import Bools, Ints, ranges
from synth.model.collective import NONE, Demand, Participants
from synth.model.group_demand import GroupDemand
from synth.model.routes import Routes
from synth.model.staged import Staged
from synth.model.symmetry import UNSOUND, Symmetry
from synth.model.transfers import Transfer, TransferTable


@dataclass(frozen=True, eq=False)
class Schedule:
    """Each transfer also runs once under every other element of `symmetry`, with its ranks relabelled.

    Transfers are listed in the order in which links should carry them, and rounds never decrease.
    `shares[r]` is the number of chunks in each shard that rank r owns. Stages may stand for the transfers.
    """

    demand: Demand
    shares: tuple[int, ...]
    symmetry: Symmetry
    transfers: Sequence[Transfer]
    routes: Routes | None = None  # if transfers pick their paths, use switches or are compressed

    def __repr__(self) -> str:
        return f"<Schedule for {self.demand.collective.name}: {len(self.transfers):,} transfers listed>"

    @cached_property
    def chunks(self) -> int:
        """The number of equal chunks in the whole buffer, whose size is the collective's size."""
        return self.demand.buffer_chunks(self.shares)

    @cached_property
    def _layout(self) -> Ints:
        """By owner: its start in an input, the stride from peer to peer there, and its start in an output."""
        collective, shares = self.demand.collective, np.array(self.shares)
        zeros, (whole_input, whole_output) = np.zeros_like(shares), self.demand.whole_buffers
        if not collective.sharded:
            return np.array([shares.cumsum() - shares, zeros, shares.cumsum() - shares])
        by_owner = np.arange(len(shares)) * shares
        inputs = (zeros, shares) if collective.peers is Participants.EVERY else (by_owner, zeros)
        return np.array([*(inputs if whole_input else (zeros, zeros)), by_owner if whole_output else zeros])

    def offsets(self, owner: int, peer: int) -> tuple[int, int]:
        """The shard's first chunk in an input buffer and in an output buffer, laid out as NCCL's are."""
        in_input, stride, in_output = self._layout[:, owner].tolist()
        return in_input + peer * stride, in_output

    def offsets_of(self, table: TransferTable) -> tuple[Ints, Ints]:
        """Likewise, the first chunk of each transfer."""
        in_input, stride, in_output = self._layout[:, table.owner]
        return in_input + table.peer * stride + table.first, in_output + table.first

    @property
    def staged(self) -> Staged | None:
        return self.transfers if isinstance(self.transfers, Staged) else None

    @cached_property
    def table(self) -> TransferTable:
        return (
            self.transfers.table if isinstance(self.transfers, Staged) else TransferTable.of(self.transfers)
        )

    @cached_property
    def sent(self) -> TransferTable:
        """The listed transfers or, for stages, a row for each message, which names no shard."""
        if (staged := self.staged) is None:
            return self.table
        each = staged.messages
        unnamed, zeros = np.full(len(each.src), NONE), np.zeros(len(each.src), dtype=np.int64)
        return TransferTable(
            round=each.stage[each.group],
            src=each.src,
            dst=each.dst,
            owner=unnamed,
            peer=unnamed,
            first=zeros,
            chunks=each.chunks,
            reduce=each.reduces[each.group].astype(np.int64),
            route=unnamed,
        )

    @cached_property
    def pairs(self) -> tuple[Ints, Ints]:
        """For each row of `sent`, the sender and the receiver of the image that a representative sends."""
        sender = self.symmetry.representative[self.sent.src]
        return sender, self.symmetry.act(self.sent.dst, self.sent.src, sender)

    @cached_property
    def compressed(self) -> Bools:
        """Whether each row of `sent` travels compressed."""
        if self.routes is None or self.routes.compression is None:
            return np.zeros(len(self.sent), dtype=bool)
        return np.append(self.routes.compression[0] > 0, False)[self.table.route]

    def expanded(self) -> "Schedule":
        """With every image listed, on the pairs' own routes, and uncompressed."""
        symmetry, count = self.symmetry, len(self.symmetry)
        if self.staged is not None:
            return self

        def images(ranks: Ints) -> Ints:
            return np.array(
                [np.where(row == NONE, NONE, symmetry.images(row)).T.ravel() for row in ranks[:, ::count]]
            )

        table = self.table.repeated(count).relabelled(images)
        table = replace(table, route=np.full(len(table), NONE))
        return Schedule(self.demand, self.shares, Symmetry(symmetry.ranks), table)

    def transfers_at(self, ranks: Ints) -> tuple[Ints, Ints, TransferTable]:
        """What these ranks send and receive, rank by rank: the rank, the listed transfer's index, its image.

        Both ends of a pair list their common transfers in the same order. When a rank sends one
        image of a transfer and receives another, the send comes first.
        """
        symmetry, ends = self.symmetry, np.array([self.table.src, self.table.dst]).T.ravel()
        order = np.argsort(symmetry.orbit[ends], kind="stable")
        start, stop = np.searchsorted(symmetry.orbit[ends[order]], symmetry.orbit[ranks] + [[0], [1]])
        rank, end = ranks.repeat(stop - start), order[ranges(start, stop - start)]
        images = self.table.take(end // 2).relabelled(partial(symmetry.act, source=ends[end], target=rank))
        return rank, end // 2, images

    def transfers_of(self, rank: int) -> TransferTable:
        """As `transfers_at`, for one rank."""
        staged = self.staged
        return self.transfers_at(np.array([rank]))[2] if staged is None else staged.table_of(rank)


def form_fault(schedule: Schedule) -> str | None:
    """Why the schedule is malformed, if it is. Neither the verifier nor the executor can then run it."""
    demand, symmetry, shares = schedule.demand, schedule.symmetry, np.array(schedule.shares)
    if not symmetry.is_sound:
        return UNSOUND
    owners = np.isin(np.arange(symmetry.ranks), demand.members(demand.collective.owners))
    expected = shares if demand.collective.variable_shares else shares.max()
    covered = shares.any() and (shares == np.where(owners, expected, 0)).all()
    if isinstance(demand, GroupDemand):
        if not all(map(demand.is_kept_by, symmetry.permutations)):
            return f"the symmetry does not take the groups of {demand.name} to each other"
        covered &= not np.ptp(shares[[call.group for call in demand.calls]].sum(axis=1))
    elif demand.root is not None and len(symmetry) > 1:
        return "the symmetry moves the root"
    if not covered:
        return "the shares do not cover the buffer"
    if (shares[symmetry.representative] != shares).any():
        return "the symmetry does not map the shards onto each other"
    if schedule.staged is not None:
        return schedule.staged.fault(demand, schedule.shares)
    table = schedule.table
    faults = {
        "is in an earlier round than the one before it": np.diff(table.round, prepend=0) < 0,
        "goes from a rank to itself": table.src == table.dst,
        "reaches past the end of its shard": table.first + table.chunks > shares[table.owner],
    }
    return next((f"transfer {at.argmax() + 1} {fault}" for fault, at in faults.items() if at.any()), None)
