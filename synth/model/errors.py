"""Errors that reach the user as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class SynthError(Exception):
    """Base of every error that synth raises on purpose."""

    exit_status = 1


class InputError(SynthError):
    """Bad usage, or input that cannot be read."""

    exit_status = 2


class NoScheduleError(SynthError):
    """The input is well formed, but no schedule exists or none fits the target."""


class FaultyFileError(SynthError):
    """A schedule or certificate was read and is wrong."""


def quote(value: object) -> str:
    """The user's value for a message: escaped, and cut short if long."""
    text = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def unknown(what: str, value: object, choices: Iterable[str]) -> InputError:
    """An error for a name that is not among the choices, with the nearest one or the list."""
    names = list(choices)
    near = difflib.get_close_matches(str(value)[:100].lower(), names, n=1)
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    hint = f"did you mean {near[0]}?" if near else f"choose from {listed}"
    return InputError(f"unknown {what} {quote(value)}: {hint}")
