"""Typed access to parsed JSON and YAML, with messages that say where the fault is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Any, TypeVar

from synth.model.errors import InputError, quote, unknown

E = TypeVar("E", bound=StrEnum)


@contextmanager
def inside(place: str) -> Iterator[None]:
    """Put `place` in front of any input error raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def mapping(value: object, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Any]:
    """A mapping with lower-case keys and no empty values. A misspelt key is an error, never ignored."""
    if not isinstance(value, dict):
        raise InputError(f"expected a mapping with {', '.join(required or optional)}, not {quote(value)}")
    fields = {str(key).strip().lower(): item for key, item in value.items()}
    if len(fields) < len(value):
        raise InputError("a key is given twice, in different letter case")
    for key in fields:
        if key not in required and key not in optional:
            raise unknown("key", key, [*required, *optional])
    for key in required:
        if fields.get(key) is None:
            raise InputError(f"'{key}' is missing")
    return {key: item for key, item in fields.items() if item is not None}


def sequence(value: object, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise InputError(f"'{what}' must be a list, not {quote(value)}")
    return value


def text(value: object, what: str) -> str:
    """A name. Whole numbers count, since people name GPUs 0, 1, 2."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f"'{what}' must be text, not {quote(value)}: put it in quotes")
    return str(value).strip()


def integer(value: object, what: str, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise InputError(f"'{what}' must be a whole number from {low} to {high}, not {quote(value)}")
    return value


def number(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1e300:
        raise InputError(f"'{what}' must be a finite number, zero or more, not {quote(value)}")
    return float(value)


def flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"'{what}' must be true or false, not {quote(value)}")
    return value


def choice(value: object, what: str, kinds: type[E]) -> E:
    try:
        return kinds(text(value, what).lower())
    except ValueError:
        raise unknown(what, value, kinds) from None


def check_version(document: dict[str, Any], newest: int) -> None:
    """Refuse a file from a later release. Call it first: a later format may have keys that we lack."""
    version = integer(document.get("version", 1), "version", 1, 2**31)
    if version > newest:
        raise InputError(
            f"the file has format version {version} and this release reads {newest}: upgrade synth"
        )
