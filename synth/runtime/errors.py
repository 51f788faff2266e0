"""What can go wrong while ranks talk to each other."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from synth.model.errors import SynthError


class CommunicationError(SynthError, RuntimeError):
    """A rank died, stalled or could not be reached. It is a RuntimeError, as torch's own failures are."""


def first_line(error: BaseException) -> str:
    """The gist of a backend's error, without the source position that gloo puts in front."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return re.sub(r"^\[\S+:\d+\] ", "", lines[0])


def failure(activity: str, error: RuntimeError) -> CommunicationError:
    return CommunicationError(f"{activity} failed: {first_line(error)}")


@contextmanager
def communicating(activity: str) -> Iterator[None]:
    """Turn a failure of the backend into a `CommunicationError` that says what was going on."""
    try:
        yield
    except CommunicationError:
        raise
    except RuntimeError as error:
        raise failure(activity, error) from error
