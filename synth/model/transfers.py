"""Transfers, one by one and as arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from synth.model.arrays import Bools, Ints
from synth.model.collective import NONE


class Transfer(NamedTuple):
    """`src` sends `chunks` chunks of a shard, from `first` on, and `dst` keeps or reduces them.

    Every rank has its own copy of each chunk, which starts as its contribution if it has one.
    A transfer reads what `src` held before the round. Reductions in one round apply in list order.
    """

    round: int
    src: int
    dst: int
    owner: int
    peer: int  # NONE unless the shard takes a path
    first: int
    chunks: int
    reduce: bool
    route: int = NONE  # an index into `Schedule.routes`, or NONE for the pair's own route


_RANK_COLUMNS = ("src", "dst", "owner", "peer")


@dataclass(frozen=True, eq=False, kw_only=True)
class TransferTable(Sequence[Transfer]):
    """Transfers as one array for each field of `Transfer`. A long schedule need never become tuples."""

    round: Ints
    src: Ints
    dst: Ints
    owner: Ints
    peer: Ints
    first: Ints
    chunks: Ints
    reduce: Ints
    route: Ints

    @staticmethod
    def of(transfers: Sequence[Transfer]) -> "TransferTable":
        if isinstance(transfers, TransferTable):
            return transfers
        columns = np.array(transfers, dtype=np.int64).reshape(-1, len(Transfer._fields)).T
        return TransferTable(**dict(zip(Transfer._fields, columns, strict=True)))

    @property
    def columns(self) -> dict[str, Ints]:
        return {name: getattr(self, name) for name in Transfer._fields}

    @property
    def ways(self) -> Ints:
        """Three rows, which together say what a transfer loads: sender, receiver and route."""
        return np.array([self.src, self.dst, self.route])

    def take(self, index: Ints | Bools) -> "TransferTable":
        return TransferTable(**{name: column[index] for name, column in self.columns.items()})

    def repeated(self, times: int | Ints) -> "TransferTable":
        """With each transfer so many times in a row."""
        return self.take(np.repeat(np.arange(len(self)), times))

    def relabelled(self, image: Callable[[Ints], Ints]) -> "TransferTable":
        """`image` maps ranks, given as one row for each column that holds any, and keeps NONE."""
        ranks = image(np.array([getattr(self, name) for name in _RANK_COLUMNS]))
        return replace(self, **dict(zip(_RANK_COLUMNS, ranks, strict=True)))

    def tobytes(self) -> bytes:
        return b"".join(column.tobytes() for column in self.columns.values())

    @cached_property
    def _rows(self) -> tuple[Transfer, ...]:
        return tuple(
            map(Transfer._make, zip(*(each.tolist() for each in self.columns.values()), strict=True))
        )

    def __len__(self) -> int:
        return len(self.round)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __iter__(self) -> Iterator[Transfer]:
        return iter(self._rows)
