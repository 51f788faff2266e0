"""When to survey the links. It goes by the count of calls, so the calls themselves pay nothing."""

import math
from collections import deque

WINDOW_S, WINDOW_CALLS, WINDOWS = 1.0, 8, 16
SLOWED = 1.25  # times as long for a call as in the slowest recent window
ALARM_SHARE, ROUTINE_SHARE = 0.01, 0.002  # of the job's time, for surveys that find nothing
FREE_ALARMS = 2


class Pace:
    """A survey is due at first, when the job slows down, and now and then for what that does not show."""

    def __init__(self, now_s: float) -> None:
        self._started_s, self._routine_s, self._allowed_s = now_s, -math.inf, -math.inf
        self._alarmed, self._wasted_s = False, 0.0
        self._per_call_s = deque[float](maxlen=WINDOWS)
        self.restart(0, now_s)

    def restart(self, calls: int, now_s: float) -> None:
        """Leave out the time since the last window, in which synth itself held up the job."""
        self._calls, self._since_s = calls, now_s

    def forget(self) -> None:
        """The links or the plans have changed, and the pace with them."""
        self._per_call_s.clear()

    def is_due(self, calls: int, now_s: float) -> bool:
        made, elapsed_s = calls - self._calls, now_s - self._since_s
        usual_s = max(self._per_call_s) if len(self._per_call_s) > 1 else math.inf
        if (
            made
            and elapsed_s >= WINDOW_S
            and (made >= WINDOW_CALLS or elapsed_s > WINDOW_CALLS * SLOWED * usual_s)
        ):
            self._alarmed |= elapsed_s / made > SLOWED * usual_s
            self._per_call_s.append(elapsed_s / made)
            self.restart(calls, now_s)
        return now_s >= (min(self._allowed_s, self._routine_s) if self._alarmed else self._routine_s)

    def surveyed(self, now_s: float, cost_s: float, found: bool) -> None:
        self._wasted_s += 0.0 if found else cost_s
        self._alarmed, self._routine_s = False, now_s + cost_s / ROUTINE_SHARE
        self._allowed_s = self._started_s + (self._wasted_s - FREE_ALARMS * cost_s) / ALARM_SHARE
