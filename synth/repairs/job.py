"""The running job as the controller sees it: questions to a thread of its rank 0."""

import json
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from synth.model import fields
from synth.model.files import parse_json
from synth.model.plan import Plan
from synth.model.plan_document import from_document
from synth.runtime.adaptive.localisation import Pair
from synth.runtime.adaptive.settings import PROTOCOL_VERSION
from synth.runtime.adaptive.telemetry import Connection


class BrokenProbeError(Exception):
    """A connection broke during a probe, which therefore shows nothing."""


class Observation(NamedTuple):
    connections: list[Connection]  # of a recent call
    lost: list[Pair]  # if there are any, the job is on hold


class Job:
    """Any method raises `EOFError` or `BrokenPipeError` once the job has ended."""

    def __init__(self, replies: IO[bytes], questions: IO[bytes]) -> None:
        self._replies, self._questions = replies, questions
        handshake = self._read()
        fields.check_version(handshake, PROTOCOL_VERSION)
        self.machine: dict[str, Any] | None = handshake.get("machine")  # only under the backend
        self.texts: list[str] = handshake.get("plans", [])
        self.plans = [
            plan for text in self.texts if isinstance(plan := from_document(parse_json(text)), Plan)
        ]
        self.library: str | None = handshake.get("library")
        self.probing_s = 0.0  # for which the latest probes held up the job
        self.total_probing_s = 0.0

    def _read(self) -> Any:
        if not (line := self._replies.readline()).endswith(b"\n"):
            raise EOFError
        return parse_json(line)

    def _ask(self, what: str, **details: object) -> Any:
        self._questions.write(json.dumps({"ask": what} | details).encode() + b"\n")
        self._questions.flush()
        return self._read()

    def answer(self, answer: dict[str, Any]) -> dict[str, Any]:
        """Under the backend: end the current request with `answer`, and return the next."""
        return self._ask("done", **answer)

    def watch(self, after_s: float) -> Observation:
        """A recent call's traffic, after a pause of `after_s`."""
        reply = self._ask("watch", after_s=after_s)
        connections = [Connection(*row) for row in reply.get("connections", ())]
        return Observation(connections, [(a, b) for a, b in reply.get("lost", ())])

    def reach(self, pairs: Sequence[Pair]) -> list[bool]:
        """Whether each pair can connect. The job goes on meanwhile. The backend survives no dead link."""
        return [True] * len(pairs) if self.machine else self._ask("reach", pairs=pairs)

    def probe(self, pairs: Sequence[Pair], rounds: Sequence[int] = ()) -> list[float]:
        """Each pair's rate, measured between two calls: alone, or with those of its number in `rounds`."""
        rates, self.probing_s = self._ask("probe", pairs=pairs, rounds=rounds)
        self.total_probing_s += self.probing_s
        if None in rates:
            raise BrokenProbeError
        return rates

    def propose(self, texts: Sequence[str], why: str) -> bool:
        """Whether the job has switched to these plans."""
        digests = [parse_json(text)["sha256"] for text in texts]
        return self._ask("offer", plans=texts, digests=digests, why=why) is None

    def resume(self) -> None:
        """Let a job on hold try its plans again."""
        self._ask("resume")

    def abandon(self, why: str) -> None:
        """Make a job on hold fail on every rank."""
        self._ask("abandon", why=why)
