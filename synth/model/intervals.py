"""Sets of whole numbers, as sorted intervals that neither overlap nor touch."""

from dataclasses import dataclass

import numpy as np

from synth.model.arrays import Bools, Ints


@dataclass(frozen=True, eq=False)
class Intervals:
    low: Ints
    high: Ints  # the first number that is left out

    @staticmethod
    def of(low: Ints, high: Ints) -> "Intervals":
        """The union of any intervals."""
        low, high = np.sort(low[low < high]), np.sort(high[low < high])
        apart = np.flatnonzero(low[1:] > high[:-1])
        return Intervals(np.append(low[:1], low[apart + 1]), np.append(high[apart], high[-1:]))

    @property
    def size(self) -> int:
        return int((self.high - self.low).sum())

    def union(self, other: "Intervals") -> "Intervals":
        return Intervals.of(np.append(self.low, other.low), np.append(self.high, other.high))

    def complement(self, end: int) -> "Intervals":
        """Within `range(end)`."""
        return Intervals.of(np.append(0, self.high), np.append(self.low, end))

    def common(self, low: Ints, high: Ints) -> Ints:
        """How many numbers of each of these intervals are in the set."""
        return self._below(high) - self._below(low)

    def covers(self, low: Ints, high: Ints) -> Bools:
        return self.common(low, high) == high - low

    def _below(self, limit: Ints) -> Ints:
        begun = np.searchsorted(self.low, limit)
        total = np.append(0, np.cumsum(self.high - self.low))
        return total[begun] - np.maximum(np.append(0, self.high)[begun] - limit, 0)
