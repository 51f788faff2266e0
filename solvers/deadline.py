"""The user's time limit. Searches are bounded by counts of work, so without one every run is the same."""

import math
import time


class Deadline:
    def __init__(self, seconds: float | None = None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds
        self.cut_in = False  # some search stopped early because of the limit

    @property
    def remaining_s(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def passed(self, keep_s: float = 0.0) -> bool:
        """Whether to stop now, so as to leave `keep_s` for later stages."""
        late = self.remaining_s <= keep_s
        self.cut_in |= late
        return late

    def part(self, fraction: float) -> float:
        """The `keep_s` that gives a stage this fraction of the time that is left."""
        return 0.0 if math.isinf(self._end) else self.remaining_s * (1 - fraction)
