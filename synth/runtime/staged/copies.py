"""Copies between a rank's buffers and its line. Each is one kernel, and one more if the last chunk is cut."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from synth.model.arrays import Ints
from synth.runtime.staged.slices import Slice

Move = Callable[[torch.Tensor], Callable[[torch.Tensor], object]]  # takes the line, and then a buffer's row
_gather = torch.ops.aten.index.Tensor_out


class Places(NamedTuple):
    """Parts by chunks: where each lies in the line. The copy on the device is made before any call."""

    host: Ints
    device: torch.Tensor

    @staticmethod
    def on(places: Ints, device: torch.device) -> "Places":
        return Places(places, torch.tensor(places, device=device))


def moves(places: Places, part_elements: int, piece: Slice, loads: bool) -> list[Move]:
    """The copies of one slice into the line if it `loads`, and otherwise out of it."""
    whole, rest = divmod(piece.length, piece.width)
    found = []
    for first, count, width in ((0, whole, piece.width), (whole, 1, rest)):
        if count and width:
            own = Places(*(each[:, first : first + count] for each in places))
            start = piece.start + first * piece.width
            found.append(_move(own, start, part_elements, piece.width, width, loads))
    return found


def _move(places: Places, start: int, part_elements: int, pitch: int, width: int, loads: bool) -> Move:
    """Chunks start `pitch` elements apart on both sides, and `width` of each are copied."""
    (parts, count), index = places.host.shape, [places.device]
    in_row = np.add.outer(np.arange(parts) * part_elements, np.arange(count) * pitch)
    if axes := _axes(np.array([in_row.ravel(), places.host.ravel() * pitch])):
        shape, strides, line_strides = zip(*axes, (width, 1, 1), strict=True)
        line_shape, first = shape, int(places.host[0, 0]) * pitch
    else:
        shape, strides = (parts, count, width), (part_elements, pitch, 1)
        line_shape, line_strides, first = (int(places.host.max()) + 1, width), (pitch, 1), 0

    def on(line: torch.Tensor) -> Callable[[torch.Tensor], object]:
        ours = line.as_strided(line_shape, line_strides, line.storage_offset() + first)

        def move(row: torch.Tensor) -> object:
            theirs = row.as_strided(shape, strides, row.storage_offset() + start)
            if axes:
                return ours.copy_(theirs) if loads else theirs.copy_(ours)
            return ours.index_put_(index, theirs) if loads else _gather(ours, index, out=theirs)

        return move

    return on


def _axes(offsets: Ints) -> list[tuple[int, int, int]] | None:
    """Lengths and both strides, outermost first, of two views with these rows of offsets, if such exist."""
    axes = [(1, 0, 0)] * (offsets.shape[1] == 1)
    while offsets.shape[1] > 1:
        steps = np.diff(offsets)
        even = np.append((steps == steps[:, :1]).all(axis=0), False)
        length = int(even.argmin()) + 1
        if offsets.shape[1] % length or steps[:, 0].min() < 0 or not even.reshape(-1, length)[:, :-1].all():
            return None
        axes.insert(0, (length, int(steps[0, 0]), int(steps[1, 0])))
        offsets = offsets[:, ::length]
    return axes
