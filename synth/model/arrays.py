"""Array types, the sparse matrix that holds routes and their loads, and labelling by connection."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Sparse:
    """A matrix by compressed rows: row i is entries `start[i]` to `start[i + 1]`."""

    start: Ints
    column: Ints
    value: Floats
    width: int

    @staticmethod
    def of(row: Ints, column: Ints, value: Floats, height: int, width: int) -> "Sparse":
        """Build from entries in any order. Repeated entries add up."""
        cells, cell = np.unique(row * width + column, return_inverse=True)
        start = np.searchsorted(cells, np.arange(height + 1) * width)
        return Sparse(start, cells % width, np.bincount(cell, value, len(cells)).astype(float), width)

    @staticmethod
    def identity(size: int) -> "Sparse":
        return Sparse(np.arange(size + 1), np.arange(size), np.ones(size), size)

    @staticmethod
    def beside(parts: Sequence["Sparse"]) -> "Sparse":
        """The sum of matrices that have no entry in common."""
        start = np.sum([part.start for part in parts], axis=0)
        column, value, free = np.empty(start[-1], dtype=np.int64), np.empty(start[-1]), start[:-1]
        for part in parts:
            place = ranges(free, lengths := np.diff(part.start))
            column[place], value[place], free = part.column, part.value, free + lengths
        return Sparse(start, column, value, parts[0].width)

    @property
    def height(self) -> int:
        return len(self.start) - 1

    @cached_property
    def row(self) -> Ints:
        """The row of each entry."""
        return np.repeat(np.arange(self.height), np.diff(self.start))

    def take(self, rows: Ints) -> "Sparse":
        """The given rows, in that order."""
        lengths = self.start[rows + 1] - self.start[rows]
        start = np.concatenate([[0], np.cumsum(lengths)])
        entries = ranges(self.start[rows], lengths)
        return Sparse(start, self.column[entries], self.value[entries], self.width)

    def stack(self, below: "Sparse") -> "Sparse":
        start = np.concatenate([self.start, below.start[1:] + self.start[-1]])
        column, value = np.concatenate([self.column, below.column]), np.concatenate([self.value, below.value])
        return Sparse(start, column, value, self.width)

    def plus(self, other: "Sparse") -> "Sparse":
        both = Sparse.beside([self, other])
        return Sparse.of(both.row, both.column, both.value, both.height, both.width)

    def transposed(self) -> "Sparse":
        return Sparse.of(self.column, self.row, self.value, self.width, self.height)

    def times(self, right: "Sparse") -> "Sparse":
        picked = right.take(self.column)
        value = self.value[picked.row] * picked.value
        return Sparse.of(self.row[picked.row], picked.column, value, self.height, right.width)

    def row_sums(self, column_weights: Floats) -> Floats:
        return np.bincount(self.row, self.value * column_weights[self.column], self.height).astype(float)

    def column_sums(self, row_weights: Floats) -> Floats:
        return np.bincount(self.column, self.value * row_weights[self.row], self.width).astype(float)

    def lists(self) -> list[list[tuple[int, float]]]:
        """Each row as (column, value) pairs, for loops that touch a few entries at a time."""
        entries = list(zip(self.column.tolist(), self.value.tolist(), strict=True))
        start = self.start.tolist()
        return [entries[start[i] : start[i + 1]] for i in range(self.height)]


def components(items: int, first: Ints, second: Ints) -> Ints:
    """Label each item with the lowest that the pairs (first[k], second[k]) join it to."""
    label = np.arange(items)
    while (apart := (a := label[first]) != (b := label[second])).any():
        first, second, a, b = first[apart], second[apart], a[apart], b[apart]
        np.minimum.at(label, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(label, jumped := label[label]):
            label = jumped
    return label


def orbits(items: int, permutations: Sequence[Ints]) -> Ints:
    """Number the orbits from 0, in the order of their first items."""
    label = np.arange(items)
    for permutation in permutations:
        label = components(items, label, label[permutation])[label]
    return (np.cumsum(label == np.arange(items)) - 1)[label]


class Index:
    def __init__(self, keys: Ints) -> None:
        self._order = np.append(np.argsort(keys, kind="stable"), -1)
        self._sorted = np.append(keys[self._order[:-1]], np.iinfo(np.int64).max)

    def find(self, wanted: Ints) -> Ints:
        """Where each wanted value is among the keys, or -1."""
        place = np.searchsorted(self._sorted, wanted)
        return np.where(self._sorted[place] == wanted, self._order[place], -1)


def distinct_columns(table: Ints) -> tuple[Ints, Ints]:
    """The different columns in sorted order, and which of them each column is."""
    order = np.lexsort(table[::-1])
    new = np.ones(len(order), dtype=bool)
    new[1:] = (table[:, order[1:]] != table[:, order[:-1]]).any(axis=0)
    which = np.empty(len(order), dtype=np.int64)
    which[order] = np.cumsum(new) - 1
    return table[:, order[new]], which


def first_alike(*columns: Ints | Floats) -> Ints:
    """For each row of these columns, the first row that is the same."""
    order, new = np.lexsort(columns), np.zeros(len(columns[0]), dtype=bool)
    new[:1] = True
    for column in columns:
        ordered = column[order]
        new[1:] |= ordered[1:] != ordered[:-1]
    first = np.empty(len(order), dtype=np.int64)
    first[order] = order[new][new.cumsum() - 1]
    return first


def sums_before(key: Ints, amount: Ints) -> Ints:
    """For each amount, the sum of the earlier ones with the same key."""
    order, sums = np.argsort(key, kind="stable"), np.empty(len(key), dtype=np.int64)
    earlier = amount[order].cumsum() - amount[order]
    sums[order] = earlier - earlier[np.searchsorted(key[order], key[order])]
    return sums


def fingerprints(owner: Ints, owners: int, *columns: Ints | Floats) -> Ints:
    """For each owner, a number that is equal for two owners whose rows of these columns are the same."""
    kind, sums = first_alike(*columns), np.zeros(owners, dtype=np.int64)
    np.add.at(sums, owner, np.random.default_rng(0).integers(2**62, size=len(kind))[kind])
    return sums


def ranges(start: Ints, length: Ints) -> Ints:
    """Each `range(start[k], start[k] + length[k])`, one after the other."""
    shifts = (start + length - length.cumsum()).repeat(length)
    return shifts + np.arange(len(shifts))


def join(left: Ints, right: Ints) -> tuple[Ints, Ints]:
    """Every pair of positions that hold equal values, sorted."""
    order = np.argsort(right, kind="stable")
    start, stop = (np.searchsorted(right[order], left, side=side) for side in ("left", "right"))
    return np.arange(len(left)).repeat(stop - start), order[ranges(start, stop - start)]


def split_at_edges(line: Ints, start: Ints, length: Ints) -> tuple[Ints, Ints, Ints]:
    """Cut intervals wherever one on the same line starts or ends.

    Returns each part's interval, a number that is the same for parts that coincide, and its offset.
    """
    low = line * ((start + length).max(initial=0) + 1) + start
    edges, edge = np.unique(np.concatenate([low, low + length]), return_inverse=True)
    parts = edge[len(low) :] - edge[: len(low)]
    interval, segment = np.arange(len(low)).repeat(parts), ranges(edge[: len(low)], parts)
    return interval, segment, edges[segment] - low[interval]


def cumcount(values: Ints) -> Ints:
    """For each value, how many before it are the same."""
    order, counts = np.argsort(values, kind="stable"), np.empty(len(values), dtype=np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
