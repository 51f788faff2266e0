"""Typed access to parsed JSON and YAML, with messages that say where the fault is."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Any, TypeVar

import numpy as np

from synth.model.errors import InputError, quote, unknown

E = TypeVar("E", bound=StrEnum)
T = TypeVar("T")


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
    fields = {
        key: item for key, item in value.items() if item is not None and (key in required or key in optional)
    }
    if len(fields) < len(value):
        fields = _respelt(value, required, optional)
    for key in required:
        if key not in fields:
            raise InputError(f"'{key}' is missing")
    return fields


def _respelt(value: dict[Any, Any], required: Sequence[str], optional: Sequence[str]) -> dict[str, Any]:
    fields = {str(key).strip().lower(): item for key, item in value.items()}
    if len(fields) < len(value):
        raise InputError("a key is given twice, in different letter case")
    for key in fields:
        if key not in required and key not in optional:
            raise unknown("key", key, [*required, *optional])
    return {key: item for key, item in fields.items() if item is not None}


def document(
    value: object, format_name: str, newest: int, required: Sequence[str], optional: Sequence[str]
) -> dict[str, Any]:
    """The `mapping` at the top of one of our files. It may state its format, and a version up to `newest`."""
    if isinstance(value, dict):
        for key, stated in value.items():
            if str(key).strip().lower() == "format" and stated not in (None, format_name):
                raise InputError(f"'format' must be {format_name}, not {quote(stated)}")
        check_version(value, newest)
    return mapping(value, required, (*optional, "format", "version"))


def underscored(value: Any) -> Any:
    """A mapping whose keys may be spelt as on the command line, with `_` for `-`. Anything else stays."""
    if not isinstance(value, Mapping):
        return value
    renamed = {str(key).replace("-", "_"): item for key, item in value.items()}
    if len(renamed) < len(value):
        raise InputError("a key is given twice, with '-' and with '_'")
    return renamed


def sequence(value: object, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise InputError(f"'{what}' must be a list, not {quote(value)}")
    return value


def entries(value: object, what: str, read: Callable[[Any], T]) -> list[T]:
    """`read` each item of a list. An error says which one is at fault."""
    items, found = sequence(value, what), []
    try:
        for entry in items:
            found.append(read(entry))
    except InputError as error:
        raise InputError(f"{what}, entry {len(found) + 1}: {error}") from None
    return found


def as_list(value: object) -> list[Any]:
    """The items of any kind of list, or else the value alone."""
    if isinstance(value, np.ndarray):
        return np.atleast_1d(value).tolist()
    return list(value) if isinstance(value, list | tuple | range) else [value]


def text(value: object, what: str) -> str:
    """A name. Whole numbers count, since people name GPUs 0, 1, 2."""
    if not isinstance(value, str) and (isinstance(value, bool) or not isinstance(value, int)):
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


def one_of(value: object, what: str, choices: Collection[str]) -> str:
    """One of the lower-case `choices`, given in any case."""
    if (name := text(value, what).lower()) not in choices:
        raise unknown(what, value, choices)
    return name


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


def row(value: object, what: str, length: int) -> list[Any]:
    items = sequence(value, what)
    if len(items) != length:
        raise InputError(f"'{what}' has a list of {len(items)} where {length} belong")
    return items


def integers(value: object, what: str, length: int, low: int, high: int) -> tuple[int, ...]:
    items = row(value, what, length)
    if set(map(type, items)) == {int} and low <= min(items) and max(items) <= high:
        return tuple(items)
    return tuple(integer(item, what, low, high) for item in items)
