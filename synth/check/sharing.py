"""Max-min fair rates for connections that share resources."""

import numpy as np

from synth.model.arrays import Bools, Floats, Sparse


class FairShares:
    def __init__(self, busy: Sparse, most_bytes_per_s: float) -> None:
        """`busy` is connections by resources, in seconds per byte."""
        self._busy, self._most = busy, most_bytes_per_s
        self._last: tuple[bytes, Floats] = (b"", np.zeros(0))

    def rates(self, sending: Bools) -> Floats:
        if (key := sending.tobytes()) != self._last[0]:
            self._last = key, self._fill(sending)
        return self._last[1]

    def _fill(self, sending: Bools) -> Floats:
        """Raise all rates together. Fix those on a resource that is the tightest for all of its users."""
        busy, rate, open_ = self._busy, np.zeros(len(sending)), sending.copy()
        keep = sending[busy.row]
        user, resource, seconds = busy.row[keep], busy.column[keep], busy.value[keep]
        room = np.ones(busy.width)
        while open_.any():
            level = room[resource] / np.bincount(resource, seconds)[resource]
            limit = np.full(len(sending), self._most)
            np.minimum.at(limit, user, level)
            held_elsewhere = np.bincount(resource, limit[user] < level * (1 - 1e-3))
            fixed = open_ & (limit == self._most)
            fixed[user[held_elsewhere[resource] == 0]] = True
            rate[fixed] = limit[fixed]
            open_ &= ~fixed
            done = fixed[user]
            room -= np.bincount(resource[done], seconds[done] * rate[user[done]], busy.width)
            user, resource, seconds = user[~done], resource[~done], seconds[~done]
        return rate
