"""Work in a child process, so that a time limit stops it for certain, and any solver that it started."""

import contextlib
import json
import multiprocessing
import os
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from synth.model.errors import NoScheduleError


def supervised(work: Callable[[], Iterable[Any]], seconds: float) -> Iterator[Any]:
    """The JSON values that `work` gives. Raises `TimeoutError` if one takes longer than `seconds`."""
    if not hasattr(os, "fork"):
        raise NoScheduleError(
            "baselines run in forked processes, which this system lacks: use Linux or macOS"
        )
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with receiver, tempfile.TemporaryDirectory(prefix="synth-", ignore_cleanup_errors=True) as scratch:
        child = context.Process(target=_serve, args=(work, sender, receiver, scratch))
        # Python warns of forking beside NumPy's idle threads, which the child does not need.
        with sender, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child.start()
        try:
            while receiver.poll(min(seconds, 1e6)):
                if not (message := receiver.recv_bytes()):
                    return
                yield json.loads(message)
            raise TimeoutError
        except EOFError:
            raise NoScheduleError("its process ended early, perhaps for lack of memory") from None
        finally:
            assert child.pid
            child.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.join()


def _serve(work: Callable[[], Iterable[Any]], sender: Connection, receiver: Connection, scratch: str) -> None:
    os.setpgid(0, 0)
    receiver.close()
    os.dup2(2, 1)  # a solver's banner must not end up in JSON or CSV
    os.environ["TMP"] = os.environ["TMPDIR"] = scratch
    with contextlib.suppress(BrokenPipeError):
        for value in work():
            sender.send_bytes(json.dumps(value).encode())
        sender.send_bytes(b"")
