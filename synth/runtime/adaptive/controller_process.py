"""The controller's process, as rank 0 sees it.

It asks, with one line of JSON on its stdout, and gets one line back. It has no access to the store.
"""

import contextlib
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from synth.model.errors import InputError, quote
from synth.model.files import parse_json
from synth.model.plan_document import MAX_FILE_BYTES
from synth.runtime.adaptive.store import encoded

MAX_LINE_BYTES = 2 * MAX_FILE_BYTES

Handlers = Mapping[str, Callable[[dict[str, Any]], object]]


class ControllerProcess(subprocess.Popen[bytes]):
    """It has a session of its own, so that Ctrl-C is the job's to act on, and ends when its input does."""

    def __init__(self, command: Sequence[str]) -> None:
        try:
            super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot start the controller {quote(command[0])}: {error}") from None

    def converse(self, message: object, handlers: Handlers) -> dict[str, Any]:
        """Send the message, and answer questions until one says `done`, which is returned."""
        assert self.stdin and self.stdout
        while True:
            self.stdin.write(encoded(message) + b"\n")
            self.stdin.flush()
            if not (line := self.stdout.readline(MAX_LINE_BYTES)):
                raise EOFError("its process ended")
            if (question := parse_json(line))["ask"] == "done":
                return question
            message = handlers[question["ask"]](question)

    def end(self) -> None:
        self.kill()
        with contextlib.suppress(OSError, ValueError):
            self.communicate()
