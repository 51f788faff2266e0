"""A rank's thread for what need not hold up a call: rank 0's tasks, and news of meetings."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any

from synth.model.errors import FaultyFileError
from synth.model.files import parse_json
from synth.model.plan import Plan
from synth.model.plan_document import from_document
from synth.runtime.adaptive.meetings import Meetings
from synth.runtime.adaptive.store import JobStore, encoded
from synth.runtime.errors import CommunicationError

POLL_S, HURRIED_POLL_S = 0.1, 0.005
POLLS_PER_S = 2_000  # by all ranks together, which one server answers


class BackgroundWorker:
    """Does the tasks that rank 0 posts, in their order, and submits `answer(number, task)` to each."""

    def __init__(
        self, store: JobStore, meetings: Meetings, answer: Callable[[int, dict[str, Any]], object]
    ) -> None:
        self._store, self._meetings, self._answer = store, meetings, answer
        self._stirred, self._stopped = threading.Event(), False
        self.thread = threading.Thread(target=self._work, name="synth-worker", daemon=True)
        self.pause_s = max(HURRIED_POLL_S, store.size / POLLS_PER_S)  # the shortest between polls

    def stir(self) -> None:
        """Poll now."""
        self._stirred.set()

    def _say_stopped(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._store.add("stopped", 1)

    def leave(self) -> None:
        """After the thread has ended. Rank 0 may hold the store, and a poll without it prints a trace."""
        deadline = time.monotonic() + 5 * max(POLL_S, self.pause_s)
        with contextlib.suppress(CommunicationError):
            self._say_stopped()
            if self._store.rank:
                return
            self._store.put("stop", b"1")
            while self._store.add("stopped", 0) < self._store.size and time.monotonic() < deadline:
                time.sleep(self.pause_s)

    def _work(self) -> None:
        store, number = self._store, 0
        with contextlib.suppress(CommunicationError):  # without the store, the job keeps what it has
            while not store.closed.is_set():
                if store.has("stop"):
                    self._say_stopped()
                    return
                self._meetings.poll()
                if store.has(key := f"task/{number}"):
                    store.submit(key, encoded(self._answer(number, json.loads(store.get(key)))))
                    number += 1
                self._stirred.wait(max(POLL_S, self.pause_s))
                self._stirred.clear()


def fetch_plans(store: JobStore, task: dict[str, Any]) -> list[Plan]:
    """Those that a task proposes."""
    plans = []
    for parts, digest in zip(task["plans"], task["digests"], strict=True):
        document = parse_json(store.get_long(parts))
        plan = from_document(document)  # which holds the content to the document's own checksum
        if not isinstance(plan, Plan) or document["sha256"] != digest:
            raise FaultyFileError("the plan does not have the digest that was announced")
        plans.append(plan)
    return plans
