"""Wording shared by the assumptions that readers and builders record."""

import logging
from collections.abc import Iterable

logger = logging.getLogger(__name__)


def warn(assumptions: list[str], text: str) -> None:
    """Record an assumption that the user should see even without asking for the list."""
    if text not in assumptions:
        logger.warning("%s", text)
        assumptions.append(text)


def gigabytes(bytes_per_s: float) -> str:
    return "unlimited" if bytes_per_s == float("inf") else f"{bytes_per_s / 1e9:.6g} GB/s"


def listing(names: Iterable[str], most: int = 8) -> str:
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")
