"""Staged schedules: a short pipeline of collectives on groups of ranks, in place of a list of transfers.

They grow with the ranks and not with their square. `synth.model.group_stages` has those that copy and
reduce, and `synth.model.relay_stages` those of alltoall.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from synth.model.arrays import Bools, Ints
from synth.model.collective import Demand
from synth.model.errors import InputError
from synth.model.routes import Routes
from synth.model.switch_loads import SwitchLoads, switch_loads
from synth.model.topology import Topology
from synth.model.transfers import Transfer, TransferTable

MAX_EXPANDED_TRANSFERS = 2**23


@dataclass(frozen=True, eq=False, kw_only=True)
class Messages:
    """All that one rank sends to another in one group is a *message*. They are sorted by group."""

    group: Ints  # numbered on from stage to stage
    src: Ints
    dst: Ints
    chunks: Ints
    transfers: Ints  # that it stands for
    stage: Ints  # of each group
    reduces: Bools  # likewise
    in_switch: Bools  # likewise

    def switch_loads(self, topology: Topology, routes: Routes) -> SwitchLoads:
        """Each message of a group that is not in switches is a tree by itself. All must have `routes`."""
        reduces, joined = self.reduces[self.group], self.in_switch[self.group]
        root = np.where(reduces, self.dst, self.src)
        tree = np.where(joined, self.group * topology.gpus + root, -1 - np.arange(len(root)))
        links = routes.links_from(routes.find(self.src, self.dst), self.src)
        return switch_loads(topology, links, root, tree, reduces)


class Staged(Sequence[Transfer]):
    """As a sequence it is its transfers, one round to a stage, which are listed only if they are read."""

    @property
    @abstractmethod
    def messages(self) -> Messages: ...

    @property
    @abstractmethod
    def after(self) -> Ints:
        """Two rows: a group, and an earlier one that brings data which it sends on."""

    @abstractmethod
    def table_of(self, rank: int | None) -> TransferTable:
        """The transfers that the rank sends or receives, or those of all ranks, in one order."""

    @abstractmethod
    def one_chunk(self) -> TransferTable:
        """The way of one chunk, for a picture. All that moves partial sums counts as reducing."""

    @abstractmethod
    def renamed(self, rank: Ints) -> "Staged":
        """With each rank r called `rank[r]`."""

    @abstractmethod
    def fault(self, demand: Demand, shares: Sequence[int]) -> str | None:
        """Why the stages do not carry out the collective, if they do not. The test is exact."""

    @abstractmethod
    def outline(self) -> list[str]:
        """Each stage in a few words."""

    @cached_property
    def table(self) -> TransferTable:
        if len(self) > MAX_EXPANDED_TRANSFERS:
            raise InputError(
                f"this takes each of the staged schedule's {len(self):,} transfers,"
                f" and the limit is {MAX_EXPANDED_TRANSFERS:,}"
            )
        return self.table_of(None)

    def __len__(self) -> int:
        return int(self.messages.transfers.sum())

    def __getitem__(self, index: Any) -> Any:
        return self.table[index]

    def __iter__(self) -> Any:
        return iter(self.table)
