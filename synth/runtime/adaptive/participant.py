"""One rank of a group whose plans may change. The backend and the adaptive Communicator both build on it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from synth.runtime.adaptive.commit import CommitBarrier, Decision
from synth.runtime.adaptive.meetings import Command, Meetings
from synth.runtime.adaptive.probing import receive_probes, send_probes
from synth.runtime.adaptive.store import JobStore, encoded
from synth.runtime.adaptive.worker import BackgroundWorker
from synth.runtime.executor.transport import Transport


class Participant(ABC):
    """Does rank 0's tasks on a thread, once that is started, and its commands between calls."""

    def __init__(self, store: JobStore, timeout_s: float) -> None:
        self.store, self.meetings, self._barrier = store, Meetings(store), CommitBarrier(store)
        self._timeout_s, self._worker = timeout_s, BackgroundWorker(store, self.meetings, self._do)

    @abstractmethod
    def _do(self, number: int, task: dict[str, Any]) -> object:
        """The answer to a task."""

    def _turn(self, work: Callable[[], object] | None) -> Decision:
        """Do this rank's part, if it has one, and wait for all ranks."""
        if work is not None:
            work()
        return self._barrier.vote(False, self._timeout_s)

    def _probe(self, command: Command, transport: Transport, device: torch.device) -> bytes:
        """One round at a time, while the other ranks wait. The receivers know the rates."""
        rates, rank, started = dict[int, float](), self.store.rank, time.monotonic()

        def take_part(position: int, src: int, dst: int) -> None:
            transport.connect(frozenset({src, dst} - {rank}))
            if rank == src:
                send_probes(transport, dst, device)
            else:
                rates[position] = receive_probes(transport, src, device)

        pairs = enumerate(zip(command["rounds"], command["pairs"], strict=True))
        own = {
            number: partial(take_part, position, *pair) for position, (number, pair) in pairs if rank in pair
        }
        for number in sorted(set(command["rounds"])):
            if self._turn(own.get(number)).failed:
                break
        return encoded([rates, time.monotonic() - started])
