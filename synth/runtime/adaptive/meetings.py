"""How ranks that do not talk between calls still act at the same call.

Rank 0 names a call that lies a little ahead. A rank that knows of it in time stops there and waits for the
others. The outcome is written once: the meeting is on if the last rank arrives, and off if any rank has gone
past or tires of waiting. So either all ranks act or none does, and any other call costs one comparison.
"""

import json
import math
from collections import deque
from typing import Any, NamedTuple

from synth.runtime.adaptive.store import JobStore, encoded
from synth.runtime.errors import CommunicationError

ON, MISSED, WAITED = b"on", b"missed", b"waited"
MAX_WAITS = 3  # in vain and in a row. Each held up the job, whose ranks may never be at one call together.
LEAD_POLLS, MAX_DOUBLINGS = 3, 10

Command = dict[str, Any]


class Meeting(NamedTuple):
    key: str
    call: int
    patience_s: float
    command: Command


class Meetings:
    """`calls` counts those that the rank has begun. Before each, it must `attend` if `calls == due`."""

    def __init__(self, store: JobStore) -> None:
        self.calls, self.due = 0, -1
        self._store = store
        self._known: Meeting | None = None
        self._attended: Meeting | None = None
        self._seen = self._posted = self._removed = 0
        self._polled = deque([0], maxlen=LEAD_POLLS + 1)  # the count of calls at the latest polls

    def poll(self) -> None:
        """On the rank's background thread: learn of the next meeting, and call off one that it missed."""
        store = self._store
        self._polled.append(self.calls)
        while self._known or store.has(key := f"meeting/{self._seen}"):
            known = self._known = self._known or Meeting(key, *json.loads(store.get(key)))
            self.due = known.call
            if self.calls > known.call and known is not self._attended:
                store.put_first(f"{known.key}/outcome", MISSED)
            elif known is not self._attended and not store.has(f"{known.key}/outcome"):
                return
            self._known, self._seen = None, self._seen + 1

    def attend(self) -> Command | None:
        """Wait for the other ranks, and return the command if the meeting is on."""
        store, meeting = self._store, self._known
        if meeting is None or meeting.call != self.calls or meeting is self._attended:
            return None
        self._attended, outcome = meeting, f"{meeting.key}/outcome"
        try:
            if store.has(outcome):
                return None
        except CommunicationError:  # this rank has not arrived, so no rank can find the meeting on
            return None
        everyone = store.add(f"{meeting.key}/arrivals", 1) == store.size
        if not everyone:
            store.until(lambda: store.has(outcome), meeting.patience_s)
        return meeting.command if store.put_first(outcome, ON if everyone else WAITED) == ON else None

    def convene(self, command: Command, patience_s: float, call: int | None = None) -> None:
        """On a thread of rank 0: return once all ranks have met for the command.

        With a `call`, at which all ranks wait anyway, there is only one try.
        """
        waits = doublings = 0
        while True:
            lead = (1 + self.calls - self._polled[0]) << doublings
            outcome = self._post([self.calls + lead if call is None else call, patience_s, command])
            if outcome == ON:
                return
            waits, doublings = waits + (outcome == WAITED), min(doublings + 1, MAX_DOUBLINGS)
            if waits == MAX_WAITS or call is not None:
                raise TimeoutError("the ranks did not reach one call together")

    def _post(self, meeting: list[object]) -> bytes:
        store, key = self._store, f"meeting/{self._posted}"
        store.put(key, encoded(meeting))
        store.until(lambda: store.has(f"{key}/outcome"), math.inf)
        if (outcome := store.get(f"{key}/outcome")) == ON:  # so every rank is past the earlier ones
            for number in range(self._removed, self._posted):
                store.remove(*(f"meeting/{number}{part}" for part in ("", "/arrivals", "/outcome")))
            self._removed = self._posted
        self._posted += 1
        return outcome
