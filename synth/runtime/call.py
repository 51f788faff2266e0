"""One rank's progress through one call. Whoever drives it moves the messages."""

from collections.abc import Iterable
from typing import Protocol

import torch

from synth.model.collective import Who
from synth.runtime.lowering import Kind, buffer_parts
from synth.runtime.reductions import divide
from synth.runtime.request import Request
from synth.runtime.steps import ALIGNMENT_BYTES, Span, Step, Task


class InFlight(Protocol):
    """A message under way. On a GPU, waiting holds up the current stream and not the host."""

    def wait(self) -> object: ...


class Workspace:
    """Memory that is kept between calls, and grows to the largest need."""

    def __init__(self) -> None:
        self._memory: dict[torch.device, torch.Tensor] = {}

    def carve(self, lengths: list[int], dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
        sizes = [-(-length * dtype.itemsize // ALIGNMENT_BYTES) * ALIGNMENT_BYTES for length in lengths]
        if device not in self._memory or len(self._memory[device]) < sum(sizes):
            self._memory.pop(device, None)
            self._memory[device] = torch.empty(max(1, sum(sizes)), dtype=torch.uint8, device=device)
        blocks = self._memory[device][: sum(sizes)].split(sizes)
        return [block.view(dtype)[:length] for block, length in zip(blocks, lengths, strict=True)]


class Call:
    """Use it under `torch.inference_mode`: `begin`, then `prepare` and post each step, then `end`.

    Only the constructor allocates, so the rest can be captured in a CUDA graph.
    """

    def __init__(self, request: Request, workspace: Workspace) -> None:
        self.request, self.program = request, request.program
        self.in_flight: dict[int, InFlight] = {}
        self._unopened: dict[int, tuple[Span, ...]] = {}  # bundles that are on their way here
        self._ranks = request.plan.demand.ranks
        source, target = _flat(request.inputs), _flat(request.outputs)
        self._divides_first = bool(request.reduction and request.reduction.divides_first(request.dtype))
        self._copies_in = source is None or self._divides_first or _clobbers(request, source, target)
        self._copies_out = target is None
        input_parts, output_parts = buffer_parts(request.plan.demand, request.plan.rank)
        lengths = [
            request.part_elements * input_parts * self._copies_in,
            request.part_elements * output_parts * self._copies_out,
            self.program.scratch_elements,
        ]
        spare_input, spare_output, scratch = workspace.carve(lengths, request.dtype, request.device)
        self._buffers: list[torch.Tensor] = [
            spare_input if self._copies_in else source,
            spare_output if self._copies_out else target,
            scratch,
        ]

    def begin(self) -> None:
        if self._copies_in:
            for tensor, part in _pair_up(self.request.inputs, self._buffers[0]):
                part.copy_(tensor)
        if self._divides_first:
            divide(self._buffers[0], self._ranks)

    def prepare(self, step: Step) -> None:
        """Do the step's local work, and wait for just those messages that its own depend on."""
        for task in step.local:
            self._wait(task.needs)
            *sources, target = map(self._view, task.spans)
            if task.kind is Kind.REDUCE:
                assert self.request.reduction is not None
                self.request.reduction.combine(*sources, out=target)
            elif sources[0].data_ptr() != target.data_ptr():
                target.copy_(sources[0])
        for task in step.receives + step.sends:
            self._wait(task.needs)
        self._unopened |= {task.number: task.spans for task in step.receives if len(task.spans) > 1}
        for task in step.sends:
            if len(task.spans) > 1:
                packed, *pieces = map(self._view, task.spans)
                torch.cat(pieces, out=packed)

    def payload(self, message: Task) -> torch.Tensor:
        """Messages travel as bytes, because backends do not know every dtype."""
        return self._view(message.spans[0]).view(torch.uint8)

    def end(self) -> None:
        self._wait(list(self.in_flight))
        request = self.request
        if request.reduction and request.reduction.divides_last(request.dtype):
            divide(self._buffers[1], self._ranks)
        if self._copies_out:
            for tensor, part in _pair_up(request.outputs, self._buffers[1]):
                tensor.copy_(part)

    def _view(self, span: Span) -> torch.Tensor:
        return self._buffers[span.buffer][span.start : span.stop]

    def _wait(self, messages: Iterable[int]) -> None:
        for number in messages:
            if number in self.in_flight:
                self.in_flight.pop(number).wait()
            if number in self._unopened:
                packed, *pieces = map(self._view, self._unopened.pop(number))
                for piece, content in zip(
                    pieces, packed.split([len(piece) for piece in pieces]), strict=True
                ):
                    piece.copy_(content)


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor | None:
    """The operand as one row of memory, if that is what it is."""
    if len(tensors) != 1 or not tensors[0].is_contiguous() or tensors[0].is_conj() or tensors[0].is_neg():
        return None
    return tensors[0].detach().as_strided((tensors[0].numel(),), (1,))


def _pair_up(tensors: list[torch.Tensor], row: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor with its stretch of the row, in its shape."""
    parts = row.split([tensor.numel() for tensor in tensors])
    return [(tensor.detach(), part.view(tensor.shape)) for tensor, part in zip(tensors, parts, strict=True)]


def _clobbers(request: Request, source: torch.Tensor, target: torch.Tensor | None) -> bool:
    """Whether writing the output could spoil input that is still needed.

    Overlap is harmless only where NCCL calls it in place: each shard has the same address in both.
    """
    if target is None:
        return False
    shift = source.data_ptr() - target.data_ptr()
    if not -source.nbytes < shift < target.nbytes:
        return False
    collective = request.plan.demand.collective
    if collective.owners is Who.EVERY and collective.peers is Who.EVERY:
        return True
    own = request.plan.rank * request.part_elements * request.dtype.itemsize
    return shift != own * ((len(target) > len(source)) - (len(source) > len(target)))
