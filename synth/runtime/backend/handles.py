"""The handles that planned calls return. C++ code such as DDP's waits on them too."""

import concurrent.futures
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist

from synth.runtime.executor.work import Work

# As on gloo, a callback may make calls and wait for them, so it cannot run on the thread that runs those.
_CALLBACKS = concurrent.futures.ThreadPoolExecutor(8, "synth-callbacks")


class Running(Work):
    """Of an asynchronous call."""

    def get_future(self) -> torch.futures.Future:
        return self._future if self._event else self._handed_on

    @cached_property
    def _handed_on(self) -> torch.futures.Future:
        """C++ would take an error that Python set for the value. It does see one that a callback raises."""
        own, ended = self._future, torch.futures.Future()
        own.add_done_callback(lambda _: _CALLBACKS.submit(ended.set_result, None))
        return ended.then(lambda _: own.value())


class Finished(dist.Work):
    """Of a call on CPU tensors that has already run."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def get_future(self) -> torch.futures.Future:
        (future := torch.futures.Future()).set_result(self._tensors)
        return future
