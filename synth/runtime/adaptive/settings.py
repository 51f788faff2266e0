"""The settings of the adaptive mode, and its record of a change of plans."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

from synth.model import fields
from synth.model.errors import InputError, quote
from synth.model.plan import Plan, is_plain

PROTOCOL_VERSION = 1  # between rank 0 and the controller, which may be of different releases
MAX_TIMEOUT_S = 86_400
MAX_GPUS = 1024
CONTROLLER = (sys.executable, "-P", "-m", "synth.repairs.controller")


@dataclass(frozen=True)
class Adaptive:
    """The settings for `Communicator(adaptive=...)`.

    Args:
        timeout_s: For a call to get past a failure, and for a late rank to arrive.
        stall_s: A message or a connection that takes longer counts as lost.
        retry: Survive a dead link. It applies only to a group that has gloo alone.
        library: A fault library, on rank 0's host.
        controller: The command that starts the controller, on rank 0's host. By default this Python's.
    """

    timeout_s: float = 600.0
    stall_s: float = 10.0
    retry: bool = True
    library: str | os.PathLike[str] | None = None
    controller: Sequence[str] | None = None

    def __post_init__(self) -> None:
        timeout_s, stall_s = (fields.number(getattr(self, name), name) for name in ("timeout_s", "stall_s"))
        if not 0.01 <= stall_s <= timeout_s / 4 <= MAX_TIMEOUT_S / 4:
            raise InputError(
                f"stall_s must be from 0.01 to a quarter of timeout_s, and that at most {MAX_TIMEOUT_S:,}"
            )
        fields.flag(self.retry, "retry")
        if not isinstance(self.library, str | os.PathLike | None):
            raise InputError(f"the library is given by its path, not as {quote(self.library)}")
        words = self.controller
        if words is not None and not (
            isinstance(words, list | tuple) and words and all(isinstance(word, str) for word in words)
        ):
            raise InputError("the controller's command must be a list of words")

    def command(self) -> Sequence[str]:
        """The words that start the controller."""
        if self.controller is None and find_spec("synth") is None:
            raise InputError("the adaptive mode needs synth on this rank's host: install it")
        return self.controller or CONTROLLER


def require_adaptable(plans: Sequence[Plan]) -> None:
    """Refuse plans that the controller could not repair, which would leave the job unprotected."""
    if len({(tuple(plan.topology.vertices), tuple(plan.topology.links)) for plan in plans}) > 1:
        raise InputError("the adaptive mode needs plans that are all for one machine")
    if plans[0].topology.gpus > MAX_GPUS:
        raise InputError(f"the adaptive mode takes machines of at most {MAX_GPUS:,} GPUs")
    if not all(map(is_plain, plans)):
        raise InputError("plans for --all-routes, a codec or in-switch collectives cannot adapt")


class Swap(NamedTuple):
    """From `call` on, counted from 0, every rank ran the plans with these digests."""

    call: int
    digests: tuple[str, ...]
    why: str
