"""One rank of an adaptive Communicator.

To survive a dead link, it votes on every call, and takes commands from the votes. Otherwise it takes them at
meetings, as the backend does.
"""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from synth.model.collective import Demand
from synth.model.errors import FaultyFileError
from synth.model.plan_document import plan_to_json
from synth.runtime.adaptive.commander import Commander
from synth.runtime.adaptive.commit import COMMAND_KEY, Decision
from synth.runtime.adaptive.controller_proxy import ControllerProxy
from synth.runtime.adaptive.meetings import Command
from synth.runtime.adaptive.pair_transport import PairTransport
from synth.runtime.adaptive.participant import Participant
from synth.runtime.adaptive.recorder import Recorder
from synth.runtime.adaptive.settings import Adaptive, Swap
from synth.runtime.adaptive.store import JobStore, encoded
from synth.runtime.adaptive.worker import fetch_plans
from synth.runtime.errors import CommunicationError, first_line
from synth.runtime.executor.call import Call, Workspace
from synth.runtime.executor.request import Request, shares_memory
from synth.runtime.executor.transport import Transport
from synth.runtime.lowering.plans import PlanCache
from synth.runtime.lowering.rank_plan import RankPlan

HOLD_S = 0.05  # between the votes of a job that waits for the controller
SHUTDOWN_S = 2.0

log = logging.getLogger(__name__)


class Session(Participant):
    """With a `transport`, which cannot be made again, a failed call is final. Otherwise it has its own."""

    def __init__(
        self, store: JobStore, cache: PlanCache, settings: Adaptive, transport: Transport | None = None
    ) -> None:
        super().__init__(store, settings.timeout_s)
        self._settings, self._cache, self.retries_calls = settings, cache, transport is None
        self._ready: dict[int, dict[Demand, RankPlan]] = {}  # the latest proposal that passed, by its number
        self._reaching: PairTransport | None = None
        self.parts = cache.for_rank(store.rank)
        self.swaps: list[Swap] = []
        self.retries = 0
        self._notes = count()
        self._recorder, self._applied, self._wait_s = Recorder(), -1, settings.stall_s
        self._broken = False  # the connections must be made again before the next try
        self._transport = transport or self._new_transport()
        self.proxy: ControllerProxy | None = None
        if store.rank == 0:
            library = settings.library and str(Path(os.fspath(settings.library)).expanduser().absolute())
            handshake = {"plans": list(map(plan_to_json, cache.plans.values())), "library": library}
            commander = Commander(store, self._announce, settings.timeout_s)
            self.proxy = ControllerProxy(commander, settings.command(), handshake)
        self._worker.thread.start()

    @property
    def calls(self) -> int:
        return self.meetings.calls

    def _announce(self, command: Command) -> None:
        if self.retries_calls:
            self.store.put(COMMAND_KEY, encoded(command))
        else:
            self.meetings.convene(command, self._settings.stall_s)

    def execute(self, request: Request, workspace: Workspace) -> None:
        """With retries, it returns once the call has succeeded on every rank, or else every rank raises."""
        try:
            (self._retrying if self.retries_calls else self._once)(request, workspace)
        except BaseException as error:
            with contextlib.suppress(CommunicationError):
                self._barrier.give_up(f"rank {self.store.rank} gave up: {first_line(error)}")
            self.close(graceful=False)
            raise

    def _once(self, request: Request, workspace: Workspace) -> None:
        if self.calls == self.meetings.due and (command := self.meetings.attend()):
            self._turn(None)  # the ranks leave this one closely together, which relates their clocks
            self._apply(command, request.device)
        self.meetings.calls += 1
        self._try(Call([replace(request, plan=self.parts[request.plan.demand])], workspace))
        self._recorder.keep()

    def _retrying(self, request: Request, workspace: Workspace) -> None:
        intact = [(t, t.clone()) for t in request.inputs if shares_memory(t, request.outputs)]
        deadline, tries = self._deadline(), 0
        while True:
            if self._broken:
                self._reconnect(deadline, request.device)
            planned = replace(request, plan=self.parts[request.plan.demand])
            decision = self._turn(partial(self._try, Call([planned], workspace)), deadline if tries else None)
            if not decision.failed:
                break
            for tensor, copy in intact:
                tensor.detach().copy_(copy)
            deadline = deadline if tries else self._deadline() - self._wait_s
            tries, self.retries = tries + 1, self.retries + 1
            if tries > 1:  # once may be a late rank, but twice is a link that needs more time
                self._wait_s = min(2 * self._wait_s, self._settings.timeout_s / 4)
            if time.monotonic() > deadline:
                raise CommunicationError(f"a call kept failing for {self._settings.timeout_s:g} s")
        self.meetings.calls += 1
        self._recorder.keep()
        self._apply(decision.command, request.device)

    def exchange(self, note: bytes) -> list[bytes]:
        """Every rank's note. It goes through the store, since a dead link would stop the process group."""
        return self.store.exchange(f"notes/{next(self._notes)}", note, self._settings.timeout_s)

    def any_rank(self, flag: bool) -> bool:
        """Whether any rank gave a true flag for the next call."""
        return b"1" in self.store.exchange(f"flags/{self.calls}", b"%d" % flag, self._settings.timeout_s)

    def _deadline(self) -> float:
        return time.monotonic() + self._settings.timeout_s

    def _try(self, call: Call) -> None:
        self._transport.connect(call.request.plan.peers)
        self._recorder.drive(call, self._transport)

    def _turn(self, work: Callable[[], object] | None, deadline: float | None = None) -> Decision:
        """Do this rank's part, if it has one, and learn whether all ranks managed theirs."""
        failed = False
        try:
            if work is not None:
                work()
        except CommunicationError as error:
            if not self.retries_calls:
                raise
            log.info("%s", error)
            self._transport.hang_up()
            failed = True
        spent_s = self._wait_s if failed else 0.0
        decision = self._barrier.vote(failed, self._left_s(deadline or self._deadline() - spent_s))
        self._recorder.mark()
        self._broken |= decision.failed
        return decision

    def _left_s(self, deadline: float) -> float:
        return max(deadline - time.monotonic(), self._settings.stall_s)

    def _new_transport(self) -> PairTransport:
        return PairTransport(
            self.store, f"connections/{self._barrier.turn}", self._settings.stall_s, self._wait_s
        )

    def _reconnect(self, deadline: float, device: torch.device) -> None:
        """Make new connections, which hold nothing of the failed try. Until the plans' all work, hold."""
        while True:
            self._turn(None, deadline)  # so that all start together, and no rank seems lost for being late
            assert isinstance(self._transport, PairTransport)
            self._transport.close()
            self._transport, self._broken = self._new_transport(), False
            lost = self._transport.unreachable(peer for part in self.parts.values() for peer in part.peers)
            answers = self.store.exchange(f"lost/{self._barrier.turn}", encoded(lost), self._left_s(deadline))
            pairs = {(min(a, b), max(a, b)) for a, peers in enumerate(answers) for b in json.loads(peers)}
            if not pairs:
                return
            self._hold([list(pair) for pair in sorted(pairs)], deadline, device)

    def _hold(self, lost: list[list[int]], deadline: float, device: torch.device) -> None:
        cause = "ranks {} and {} cannot connect".format(*lost[0])
        if self.proxy is not None:
            log.warning("%s, so the job waits for a new plan", cause)
            self.proxy.lost = lost
        self._broken = True
        while self._apply(self._turn(None, deadline).command, device) not in ("switch", "resume"):
            if time.monotonic() > deadline:
                raise CommunicationError(f"{cause}, and no plan came within {self._settings.timeout_s:g} s")
            time.sleep(HOLD_S)
        if time.monotonic() > deadline:
            raise CommunicationError(f"{cause}, and still could not after {self._settings.timeout_s:g} s")

    def _apply(self, command: dict[str, Any] | None, device: torch.device) -> str | None:
        """Returns the kind of command, if it was a new one."""
        if command is None or command["number"] == self._applied:
            return None
        self._applied, kind, answer = command["number"], command["do"], encoded(None)
        if kind == "report":
            answer = self._recorder.take().tobytes()
        elif kind == "probe":
            answer = encoded([{}, 0.0]) if self._broken else self._probe(command, self._transport, device)
        elif kind == "switch":
            self._switch(command)
        elif kind == "abandon" and self._broken:
            raise CommunicationError(command["why"])
        if kind in ("switch", "resume") and self.proxy is not None:
            self.proxy.lost = None
        self.store.submit(f"command/{self._applied}", answer)
        return kind

    def _switch(self, command: dict[str, Any]) -> None:
        self.parts = self._ready[command["proposal"]]
        self.swaps.append(Swap(self.calls, tuple(command["digests"]), command["why"]))
        self._recorder.forget()
        if self.store.rank == 0:
            log.warning("new plans from call %d on: %s", self.calls, command["why"])

    def _do(self, number: int, task: dict[str, Any]) -> object:
        self._stop_reaching()
        if task["do"] == "reach":
            rank, stall_s = self.store.rank, self._settings.stall_s
            self._reaching = PairTransport(self.store, f"reach/{number}", stall_s, stall_s)
            return self._reaching.unreachable(a + b - rank for a, b in task["pairs"] if rank in (a, b))
        try:
            proposed = PlanCache(fetch_plans(self.store, task), self._cache.slices)
            proposed.refuse_compression("the adaptive mode")
            if proposed.plans.keys() != self._cache.plans.keys():
                raise FaultyFileError("the plans are not for the job's collectives and ranks")
            self._ready = {number: proposed.for_rank(self.store.rank)}
        except Exception as error:  # whatever a proposal does, the job goes on
            return first_line(error)
        return None

    def _stop_reaching(self) -> None:
        if self._reaching is not None:
            self._reaching.close()

    def close(self, graceful: bool = True) -> None:
        """Rank 0 may hold the store, so it gives the others a moment to read the last decision."""
        store = self.store
        if store.closed.is_set():
            return
        with contextlib.suppress(CommunicationError):
            store.submit("shutdown", b"1")
            store.until(lambda: store.rank or not graceful or store.complete("shutdown"), SHUTDOWN_S)
        store.closed.set()
        self._worker.stir()
        threads = [self._worker.thread]
        if self.proxy is not None:
            self.proxy.process.kill()
            threads.append(self.proxy.thread)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(self._settings.stall_s + SHUTDOWN_S)
        self._stop_reaching()
        if isinstance(self._transport, PairTransport):
            self._transport.close()
