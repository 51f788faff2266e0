"""A lowered schedule cut to one tensor length, and pipelined.

Each part of the buffer is cut into *slices*, and every slice runs the whole schedule, one step behind
the slice before it. A step is one group of sends and receives. Both ends of a message give it the same
step and the same order, and it needs only earlier steps, so blocking groups cannot deadlock.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from synth.model.certificate import Certificate
from synth.model.collective import NONE
from synth.model.schedule import Schedule
from synth.runtime.lowering.operations import Buffer, Coding, Kind, Lowered, Place

ALIGNMENT_BYTES = 16  # the widest load of a GPU thread
MIN_MESSAGE_BYTES = 4096
MIN_CODED_BYTES = 32768  # in shorter calls, a codec's fixed costs in time and bytes take over
MAX_SLICES = 1024
CACHED_SIZES = 256
SLICES_PER_ROUND_FOR_SLACK = 4
# Allowed for issuing a group, and each entry of it: the executor's Python, and a real backend's own work.
STEP_COST_S, MESSAGE_COST_S = 100e-6, 20e-6
STEP_HEADER_BYTES = 512  # notices, headers and acknowledgements on a link


class Span(NamedTuple):
    """Elements of a buffer. In a program for several calls, each call's buffers follow the last one's."""

    buffer: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Task(NamedTuple):
    """An operation on one slice. `needs` holds the numbers of messages.

    A message is its first span. If it has more, it is a bundle of them, and the first is in scratch.
    """

    kind: Kind
    number: int
    spans: tuple[Span, ...]
    needs: tuple[int, ...]
    peer: int
    coding: Coding = Coding()


@dataclass
class Step:
    """Local work, then one group of messages."""

    local: list[Task] = field(default_factory=list)
    receives: list[Task] = field(default_factory=list)
    sends: list[Task] = field(default_factory=list)

    def add(self, task: Task) -> None:
        {Kind.RECEIVE: self.receives, Kind.SEND: self.sends}.get(task.kind, self.local).append(task)


@dataclass(frozen=True, eq=False)
class Program:
    steps: dict[int, Step]  # in order, by a number that all ranks share
    scratch_elements: int


class Splits(NamedTuple):
    """The elements of each part of a rank's buffers, and of any shard. Only an alltoallv's differ."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    of_shard: Callable[[int, int], int]


def count_slices(schedule: Schedule, size_bytes: int, certificate: Certificate) -> int:
    """Balance the time to fill the pipeline, which falls with more slices, against the cost of a step.

    A step costs time on the host and in the codec, and headers on the slowest link that sets the bound.
    A call of `size_bytes` is taken to last as long as the bound, which for a workload is that of all calls.
    """
    transfers = schedule.sent
    if not transfers:
        return 1
    fill_s = (len(set(transfers.round.tolist())) - 1) * certificate.time_s(size_bytes)
    messages = 2 * len(transfers) * len(schedule.symmetry) / schedule.demand.ranks
    slowest = certificate.topology.capacity[certificate.weights > 0].min(initial=math.inf)
    step_s = STEP_COST_S + MESSAGE_COST_S * messages + STEP_HEADER_BYTES / slowest
    least_bytes = MIN_MESSAGE_BYTES
    if certificate.codec and schedule.compressed.any():
        step_s += certificate.codec.fixed_s * messages * schedule.compressed.mean()
        least_bytes = MIN_CODED_BYTES
    best = math.sqrt(fill_s / step_s)
    longest_bytes = int(transfers.chunks.max()) * size_bytes // schedule.chunks
    return max(1, round(min(best, longest_bytes // least_bytes, MAX_SLICES)))


def stride_of(rounds: int, over: int) -> int:
    """The steps from one round of a slice to its next, if slices start `over` so many steps.

    With a spare step between rounds, links stay busy while a rank reduces and posts. It doubles the
    time to fill the pipeline, so only a long one gains.
    """
    return 2 if over >= SLICES_PER_ROUND_FOR_SLACK * (rounds - 1) else 1


def pipeline(lowered: Lowered, parts: Splits, element_bytes: int, slices: int, over: int = 0) -> Program:
    """Cut `lowered` to the lengths in `parts`. Chunks that come out empty are dropped, at both ends alike.

    The slices start at even intervals `over` that many steps, to keep pace with a longer call.
    """
    over = max(over, slices)
    stride = stride_of(lowered.rounds, over)
    cuts = _Cuts(lowered, parts, element_bytes, slices)
    steps: dict[int, Step] = defaultdict(Step)
    for piece in range(slices):
        base = piece * len(lowered.operations)
        for index, operation in enumerate(lowered.operations):
            spans = tuple(cuts.span(place, piece, operation.chunks) for place in operation.places)
            if spans[0].length:
                needs = tuple(base + need for need in operation.needs)
                coding = operation.coding
                if coding.reuses != NONE:
                    coding = coding._replace(reuses=base + coding.reuses)
                task = Task(
                    operation.kind, base + index, spans, needs=needs, peer=operation.peer, coding=coding
                )
                steps[piece * over // slices + stride * operation.round].add(task)
    return Program(dict(sorted(steps.items())), slices * cuts.slot_starts[-1])


@lru_cache(CACHED_SIZES)
def overlap(*programs: Program) -> dict[int, Step]:
    """The steps of several calls as one. Every rank lists the calls in the same order."""
    steps: dict[int, Step] = defaultdict(Step)
    for k, program in enumerate(programs):
        for number, step in program.steps.items():
            for task in step.local + step.receives + step.sends:
                own, *needs = (each * len(programs) + k for each in (task.number, *task.needs))
                spans = tuple(span._replace(buffer=span.buffer + k * len(Buffer)) for span in task.spans)
                coding = task.coding
                if coding.reuses != NONE:
                    coding = coding._replace(reuses=coding.reuses * len(programs) + k)
                steps[number].add(task._replace(number=own, spans=spans, needs=tuple(needs), coding=coding))
    return dict(sorted(steps.items()))


class _Cuts:
    """Where each chunk of each slice lies. Cuts are aligned, so chunks differ by one aligned unit at most."""

    def __init__(self, lowered: Lowered, parts: Splits, element_bytes: int, slices: int) -> None:
        self.part_chunks, self.parts = lowered.part_chunks, parts
        self.alignment = max(1, ALIGNMENT_BYTES // element_bytes)
        self.count = slices * lowered.part_chunks
        slots = (
            -(-parts.of_shard(*shard) // (self.alignment * self.count)) * self.alignment
            for shard in lowered.slots
        )
        self.slot_starts = [0, *accumulate(slots)]
        self.part_starts = [[0, *accumulate(side)] for side in (parts.inputs, parts.outputs)]

    def _start(self, length: int, piece: int, chunk: int) -> int:
        units = -(-length // self.alignment) * (piece * self.part_chunks + chunk) // self.count
        return min(length, units * self.alignment)

    def span(self, place: Place, piece: int, chunks: range) -> Span:
        length = self.parts.of_shard(*place.shard)
        if place.buffer is Buffer.SCRATCH:
            slot = piece * self.slot_starts[-1] + self.slot_starts[place.position]
            shift = slot - self._start(length, piece, place.origin)
        else:
            shift = self.part_starts[place.buffer][place.position]
        start, stop = self._start(length, piece, chunks.start), self._start(length, piece, chunks.stop)
        return Span(place.buffer, shift + start, shift + stop)
