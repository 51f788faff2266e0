"""Rank 0's thread between the controller's process and the ranks of an adaptive Communicator."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from synth.model import fields
from synth.runtime.adaptive.commander import Commander
from synth.runtime.adaptive.controller_process import ControllerProcess
from synth.runtime.adaptive.settings import PROTOCOL_VERSION
from synth.runtime.adaptive.telemetry import Record, measure_traffic
from synth.runtime.errors import first_line

REST_PER_WORK = 100  # this thread takes the interpreter from the job, so it rests after reading reports

log = logging.getLogger(__name__)


class ControllerProxy:
    """Starts the controller by `command`, sends it the `handshake`, and answers it until it ends."""

    def __init__(self, commander: Commander, command: Sequence[str], handshake: dict[str, Any]) -> None:
        self._commander, self._store = commander, commander.store
        self.lost: list[list[int]] | None = None  # while the job is on hold, the pairs that cannot connect
        self._rest_s = 0.0
        self.process = ControllerProcess(command)
        handshake = handshake | {"version": PROTOCOL_VERSION}
        self.thread = threading.Thread(
            target=self._run, args=(handshake,), name="synth-controller-proxy", daemon=True
        )
        self.thread.start()

    def _run(self, handshake: dict[str, Any]) -> None:
        try:
            self._serve(handshake)
        except Exception as error:  # whatever a controller does, the job goes on
            if not self._store.closed.is_set():
                log.warning("the controller failed, so the job keeps its plan: %s", first_line(error))
        self.process.end()
        with contextlib.suppress(RuntimeError):
            while self._store.until(lambda: self.lost, math.inf):
                self._resume({})  # all that is left is to try the same links again

    def _serve(self, handshake: object) -> None:
        handlers = {
            "watch": self._watch,
            "reach": self._reach,
            "probe": self._commander.probe,
            "offer": self._propose,  # its name in version 1 of the protocol
            "resume": self._resume,
            "abandon": self._abandon,
        }
        self.process.converse(handshake, handlers)

    def _watch(self, question: dict[str, Any]) -> object:
        """After a pause, the traffic of the largest call since the last look, unless the job is on hold."""
        self._store.until(lambda: self.lost, max(fields.number(question["after_s"], "after_s"), self._rest_s))
        if lost := self.lost:
            return {"lost": lost}
        answers, started = self._commander.command(do="report"), time.thread_time()
        traffic = measure_traffic([Record.unpacked(np.frombuffer(answer)) for answer in answers])
        self._rest_s = REST_PER_WORK * (time.thread_time() - started)
        return {"connections": traffic.connections}

    def _reach(self, question: dict[str, Any]) -> object:
        """Whether each pair can connect."""
        pairs = self._commander.pairs(question)
        _, lost = self._commander.assign(do="reach", pairs=pairs)
        return [b not in lost[a] and a not in lost[b] for a, b in pairs]

    def _propose(self, question: dict[str, Any]) -> object:
        """The switch is commanded only when every rank has the plans ready. Returns a refusal, or null."""
        why = fields.text(question["why"], "why")[:1000]
        number, refusal = self._commander.prepare(question["plans"], question["digests"])
        if refusal:
            log.warning("rank %d refused a new plan, so the job keeps its own: %s", *refusal)
            return refusal[1]
        self._commander.command(do="switch", proposal=number, digests=question["digests"], why=why)
        return None

    def _resume(self, question: dict[str, Any]) -> None:
        self._commander.command(do="resume")

    def _abandon(self, question: dict[str, Any]) -> None:
        self._commander.command(do="abandon", why=fields.text(question["why"], "why")[:1000])
