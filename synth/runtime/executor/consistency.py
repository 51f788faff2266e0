"""Ranks compare their state before data moves, so that all of them fail together and for the same reason."""

from collections import defaultdict
from collections.abc import Callable

import torch
import torch.distributed as dist

from synth.model.errors import FaultyFileError, InputError, SynthError
from synth.model.text import listing
from synth.runtime.errors import communicating

NOTE_BYTES = 384
_KINDS: tuple[type, ...] = (str, InputError, FaultyFileError)


def require_consistent(
    describe: Callable[[], str], topic: str, exchange: Callable[[bytes], list[bytes]]
) -> None:
    """Return only if every rank has the same state. Otherwise raise the same error on all.

    Args:
        describe: Gives this rank's state as text, or raises a `SynthError`.
        topic: What is compared, for the message.
        exchange: Takes this rank's bytes, and returns every rank's.
    """
    try:
        note: str | SynthError = describe()
    except SynthError as error:
        note = error
    holders = defaultdict(list)
    with communicating(f"comparing {topic} with the other ranks"):
        rows = exchange(_encode(note))
    for rank, row in enumerate(rows):
        holders[_KINDS[row[0] % len(_KINDS)], row[1:].rstrip(b"\0").decode(errors="ignore")].append(rank)
    for (kind, text), ranks in holders.items():
        if issubclass(kind, SynthError):
            raise kind(f"{_name(ranks)}: {text}")
    if len(holders) > 1:
        sides = "; ".join(f"{_name(ranks)}: {text}" for (_, text), ranks in list(holders.items())[:4])
        raise InputError(f"the ranks disagree on {topic}. {sides}")


def _encode(note: str | SynthError) -> bytes:
    kind = next((index for index, kind in enumerate(_KINDS) if isinstance(note, kind)), 1)
    text = str(note).encode(errors="replace")
    if len(text) >= NOTE_BYTES:  # a long path comes first, and the reason last
        text = b"..." + text[4 - NOTE_BYTES :]
    return (bytes([kind]) + text).ljust(NOTE_BYTES, b"\0")


def gather_bytes(group: dist.ProcessGroup, device: torch.device, note: bytes) -> list[bytes]:
    """Plain bytes of one length: torch's collectives on objects would unpickle what peers send."""
    own = torch.frombuffer(bytearray(note), dtype=torch.uint8).to(device)
    rows = torch.empty(group.size(), len(note), dtype=torch.uint8, device=device)
    group.allgather([list(rows)], [own]).wait()
    return [row.tobytes() for row in rows.cpu().numpy()]


def _name(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {listing(map(str, ranks))}"
