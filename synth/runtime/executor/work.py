"""The handle of an asynchronous call."""

import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from synth.model.errors import InputError
from synth.runtime.errors import CommunicationError

POLL_S = 1e-3  # CUDA has no wait with a limit
THREAD_NAME = "synth-calls"  # of the thread that runs the calls, and their callbacks


def refuse_in_callback() -> None:
    if threading.current_thread().name.startswith(THREAD_NAME):
        raise InputError("the callback of a call's future cannot make a call or wait for one: it would hang")


class Work(dist.Work):
    """A call that may still be running. It is a `dist.Work`, because FSDP2 waits for nothing else.

    Args:
        future: Gets the call's tensors or its error. For CUDA tensors, it does so once the call is enqueued.
        event: For CUDA tensors, recorded after the call on its stream.
    """

    def __init__(self, future: torch.futures.Future, event: torch.cuda.Event | None = None) -> None:
        super().__init__()
        self._future, self._event = future, event
        done = self._done = threading.Event()
        if future.done():  # a CUDA future would run the callback on another stream, even during a capture
            done.set()
        else:
            future.add_done_callback(lambda _: done.set())

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until the output is there, and raise the call's error if it has one.

        For CUDA tensors, make the current stream wait, and block only if there is a timeout.

        Args:
            timeout: Raise `CommunicationError` after this long. The call goes on, and can be waited for
                again. None and zero leave only the process group's own timeout.
        """
        if not isinstance(timeout, timedelta | None):
            raise InputError("give the timeout as a datetime.timedelta")
        if not self._future.done():
            refuse_in_callback()
        if timeout and not self._completes_within(timeout.total_seconds()):
            raise CommunicationError(f"the call did not complete within {timeout.total_seconds():g} s")
        self._future.wait()
        return True

    def _completes_within(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        self._done.wait(min(timeout_s, threading.TIMEOUT_MAX))
        while not self.is_completed() and time.monotonic() < deadline:
            time.sleep(POLL_S)
        return self.is_completed()

    def synchronize(self) -> None:
        """The same as `wait` with no timeout."""
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        """Whether the call has ended, on the GPU too, with or without an error."""
        return self._future.done() and (self._event is None or self._event.query())

    def exception(self) -> Exception | None:
        """The call's error, if it has ended with one."""
        try:
            if self._future.done():
                self._future.value()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        """Whether the call has had no error so far."""
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        """Wait, and return the future's value."""
        self.wait()
        return self._future.value()

    def get_future(self) -> torch.futures.Future:
        """Its value is the list of output tensors, or of input tensors on a rank that has no output."""
        return self._future
