"""What a thread of rank 0 has all ranks do: *tasks* in the background, and *commands* between two calls."""

import json
import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from synth.model import fields
from synth.model.errors import InputError
from synth.runtime.adaptive.meetings import Command
from synth.runtime.adaptive.store import JobStore, encoded


class Commander:
    """`announce` gets a command to all ranks at one call. They have `timeout_s` for each task."""

    def __init__(self, store: JobStore, announce: Callable[[Command], None], timeout_s: float) -> None:
        self.store, self._announce, self._timeout_s = store, announce, timeout_s
        self._commands, self._tasks = count(), count()

    def command(self, **command: Any) -> list[bytes]:
        """Each rank's answer. It may be long until the next call, and if that fails the store closes."""
        number = next(self._commands)
        self._announce(command | {"number": number})
        return self._collect(f"command/{number}", math.inf)

    def assign(self, **task: Any) -> tuple[int, list[Any]]:
        """The task's number, and each rank's answer."""
        number = next(self._tasks)
        self.store.put(key := f"task/{number}", encoded(task))
        answers = list(map(json.loads, self._collect(key, self._timeout_s)))
        self.store.remove(key)
        return number, answers

    def _collect(self, topic: str, timeout_s: float) -> list[bytes]:
        if not self.store.until(lambda: self.store.complete(topic), timeout_s):
            raise TimeoutError("some ranks did not answer")
        answers = self.store.answers(topic)
        self.store.clear(topic)
        return answers

    def prepare(
        self, texts: Sequence[str], digests: Sequence[str], **details: object
    ) -> tuple[int, tuple[int, str] | None]:
        """Have all ranks get plans ready. Returns the proposal's number, and the first rank's refusal."""
        keys = [self.store.put_long(f"plan/{k}", text) for k, text in enumerate(texts)]
        number, refusals = self.assign(do="prepare", plans=keys, digests=digests, **details)
        self.store.remove(*(key for parts in keys for key in parts))
        return number, next(((rank, why) for rank, why in enumerate(refusals) if why is not None), None)

    def pairs(self, question: dict[str, Any]) -> list[list[int]]:
        """Those that a controller asks about."""
        last = self.store.size - 1
        pairs = [[fields.integer(rank, "a rank", 0, last) for rank in (a, b)] for a, b in question["pairs"]]
        if any(a == b for a, b in pairs):
            raise InputError("a rank has no connection to itself")
        return pairs

    def probe(self, question: dict[str, Any]) -> object:
        """Each pair's rate, null from the first on that lost its connection, and the time that it cost.

        Pairs with the same number in `rounds` are measured at once. By default each is alone.
        """
        pairs = self.pairs(question)
        rounds = [
            fields.integer(k, "a round", 0, len(pairs)) for k in question.get("rounds") or range(len(pairs))
        ]
        if len({(k, rank) for k, pair in zip(rounds, pairs, strict=True) for rank in pair}) < 2 * len(pairs):
            raise InputError("a rank is in two pairs of one round")
        answers = self.command(do="probe", pairs=pairs, rounds=rounds)
        rates, spent_s = zip(*map(json.loads, answers), strict=True)
        return [rates[dst].get(str(position)) for position, (_, dst) in enumerate(pairs)], max(spent_s)
