"""How a call is cut into slices, and the one order in which all ranks launch the slices' steps."""

from typing import NamedTuple

from synth.runtime.lowering.steps import ALIGNMENT_BYTES

MOST_STREAMS = 4
"""Slices under way at once: one each for loading, the rails, the hosts and storing. Each needs scratch."""


class Slice(NamedTuple):
    """Some elements of every part of the buffer, as chunks of one `width`. The last chunks may be padding."""

    start: int
    length: int
    width: int


def cut(elements: int, element_bytes: int, chunks: int, slices: int) -> list[Slice]:
    """A part of so many elements and chunks, in at most so many slices. Every chunk starts aligned."""
    unit = max(1, ALIGNMENT_BYTES // element_bytes)

    def width(length: int) -> int:
        return -(-length // (chunks * unit)) * unit

    most = chunks * width(-(-elements // slices))
    lengths = {start: min(most, elements - start) for start in range(0, elements, most or 1)}
    return [Slice(start, length, width(length)) for start, length in lengths.items()]


def launch_order(slices: int, steps: int) -> list[tuple[int, int]]:
    """Pairs of a slice and a step. A slice has been launched whole before the next on its stream starts.

    Among steps that could run at once, a later slice's goes first. Otherwise, where two steps share a
    communicator, it would queue behind one that still waits for its own input.
    """
    streams = min(MOST_STREAMS, steps)
    pairs = ((number, step) for number in range(slices) for step in range(steps))
    return sorted(pairs, key=lambda pair: (pair[0] * steps + pair[1] * streams, pair[1]))
