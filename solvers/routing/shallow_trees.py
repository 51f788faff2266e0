"""Trees that fill the links and pay for their depth, so that a pipeline of pieces fills quickly.

They are rounded twice. Many chunks make a pipeline of their own. A few chunks each get connections of their
own, and the runtime pipelines them in slices.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from synth.model.arrays import Floats, Sparse
from synth.model.collective import Phase
from synth.model.targets import PLAN_BLOCKS
from synth.solvers.params import (
    ACCEPTABLE_SHARE,
    CLOSE_TO_BOUND,
    FEW_CHUNKS,
    MAX_PIPELINED_TRANSFERS,
    MAX_SHALLOW_RANKS,
)
from synth.solvers.pricing.short_trees import ShortTrees
from synth.solvers.proposal import Proposal, Routing
from synth.solvers.quotient import Quotient
from synth.solvers.relaxation.pipelined import Pipeline, pipelined_routing
from synth.solvers.rounding.chunk_counts import (
    Rounded,
    chunks_per_unit,
    first_close,
    integrality_bound,
    transfers_per_count,
    unit_time,
)
from synth.solvers.rounding.local_search import HeightLimit, LocalSearch
from synth.solvers.rounding.rounding import apportioned
from synth.solvers.routing import bandwidth
from synth.solvers.routing.instance import Instance
from synth.solvers.scheduling.message_times import MessageTimes, sending_together

log = logging.getLogger(__name__)

_BLOCK_HEADROOM = 1.25  # thread blocks are whole, and cannot be shared out among peers exactly
_STEP_ROOM = 0.95  # the part of a GPU's XML elements that is left for steps that move data
_SPARE_DEGREE = 1.6  # a GPU is allowed so many times the mean number of steps, or all trees would be chains
_PLAN_PIECES = 1024  # of the buffer
_LEAST_PIECE_BYTES = 2**18  # a message's flags cost a thread block about as much as so many bytes
_ROUNDED = 0.995  # the share of the fractional routing at which rounding stops
_HOPELESS = 0.8  # and that of largest remainders, from which local search will not get there
_CHUNKS_PER_PIECE = 4  # at most
_PATIENCE, _MOST_FEW_COUNTS = 100, 6


def is_worthwhile(instance: Instance) -> bool:
    """Whether the program is small, and the trees will be cut into plain pieces.

    Where one GPU stands for all, column generation has only its trees to keep shallow, and does so.
    """
    demand = instance.problem.demand
    if demand.ranks > MAX_SHALLOW_RANKS or instance.target.max_chunks == 1:
        return False
    if len(instance.symmetry) == demand.ranks:
        return False
    few_trees = not demand.collective.sharded or not instance.has_many_trees
    return few_trees and instance.quotient.network.arcs.compression is None


def shallow_trees(instance: Instance, size_bytes: int) -> Iterator[Proposal]:
    """Improve on a routing that fills the links. The busiest link may take a little longer for it."""
    method = bandwidth.tree_packing if instance.has_many_trees else bandwidth.column_generation
    if filled := next(method(instance, size_bytes), None):
        log.info("selecting shallow trees")
        trees = _ShallowTrees(instance, filled, size_bytes)
        yield from filter(None, (rounded() for rounded in (trees.in_few_chunks, trees.in_many_chunks)))


class _ShallowTrees:
    """The fractional routing, and its roundings. A *count* is as in `Instance`."""

    def __init__(self, instance: Instance, filled: Proposal, size_bytes: int) -> None:
        (known,) = filled.routings
        self._instance, self._quotient, self._size_bytes = instance, known.quotient, size_bytes
        self._bound, self._least_share = unit_time(known) * filled.share, min(ACCEPTABLE_SHARE, filled.share)
        self._filled = self._bound / min(CLOSE_TO_BOUND, filled.share)  # the busiest link's time, at most
        self._finest = _finest_count(instance, known.quotient, size_bytes)
        self._pipeline = _pipeline(instance, known.quotient, size_bytes, self._finest, self._bound)
        cap = max(unit_time(known) * (1 + 1e-6), self._bound * _ROUNDED / CLOSE_TO_BOUND)
        self._relaxed = pipelined_routing(self._pipeline, known.counts, cap, instance.deadline)
        self._heights = HeightLimit(self._pipeline.trees, self._relaxed.amounts)

    def in_many_chunks(self) -> Proposal | None:
        """The first count that keeps the program's margins, each to within a chunk."""
        instance, pipeline, relaxed = self._instance, self._pipeline, self._relaxed
        most = self._finest
        if instance.target.exports:  # a file's step sends several chunks as one message
            most = min(_CHUNKS_PER_PIECE * most, instance.max_count(self._size_bytes))
        chunk = _longest_on_rows(pipeline.quotient) / chunks_per_unit(self._quotient, self._finest)
        limits = np.maximum(relaxed.limits, np.minimum(relaxed.limits + chunk, relaxed.time)) / _ROUNDED
        limits[: pipeline.link_rows] = np.minimum(limits[: pipeline.link_rows], self._filled)
        attempts = (
            self._rounded(pipeline.quotient, limits, 2**power, _HOPELESS if 2**power < self._finest else 0.0)
            for power in range(most.bit_length())
        )
        best = first_close(attempts, instance.deadline, 1.0)
        assert best
        proposal = self._proposal(best, self._finest)
        return proposal if proposal.share >= self._least_share or self._instance.forced else None

    def in_few_chunks(self) -> Proposal | None:
        """The first small count that comes close enough to the bound, if there is one."""
        instance, quotient = self._instance, self._quotient
        priced = instance.sparse if instance.sparse.quotient is quotient else instance.dense
        most = min(self._finest, int(FEW_CHUNKS / quotient.buffer_shards / chunks_per_unit(quotient, 1)))
        counts = instance.counts(most) if instance.target.exports else range(1, most + 1)
        hopeful = [count for count in counts if integrality_bound(priced, count) >= self._least_share]
        limits = np.full(quotient.rows, self._bound / self._least_share * (1 + 1e-9))
        for count in hopeful[:_MOST_FEW_COUNTS]:
            if (found := self._rounded(quotient, limits, count, 0.0)).share >= 1:
                return self._proposal(found, count)
        return None

    def _rounded(self, rows: Quotient, limits: Floats, count: int, hopeless: float) -> Rounded:
        """Its share is 1 if the rows just keep their limits."""
        rows = rows.with_usage(replace(rows.usage, value=rows.usage.value / limits[rows.usage.column]))
        chunks, allowed = apportioned(rows, self._relaxed.amounts, count), chunks_per_unit(rows, count)
        if hopeless < allowed / rows.time(chunks) < 1:
            search = LocalSearch(rows, chunks, np.zeros(rows.rows), self._heights)
            search.lower_to(allowed, _PATIENCE, self._instance.deadline)
            chunks = search.counts
        return Rounded(routing=Routing(self._quotient, chunks), share=allowed / rows.time(chunks))

    def _proposal(self, found: Rounded, piece_count: int) -> Proposal:
        quotient, share = self._quotient, self._bound / unit_time(found.routing)
        log.debug("shallow trees: %d trees reach %.2f%% of the bound", len(found.routing.counts), 100 * share)
        return Proposal(
            routings=(found.routing,),
            symmetry=self._instance.symmetry,
            share=share,
            piece_bytes=self._size_bytes / quotient.buffer_shards / chunks_per_unit(quotient, piece_count),
        )


def _finest_count(instance: Instance, quotient: Quotient, size_bytes: int) -> int:
    """The largest power of two at which every chunk can still travel alone."""
    pieces = min(
        _PLAN_PIECES,
        size_bytes / _LEAST_PIECE_BYTES,
        _most_steps(instance) / (2 * len(quotient.phases) * _SPARE_DEGREE),
    )
    count = min(
        pieces / quotient.buffer_shards / chunks_per_unit(quotient, 1),
        MAX_PIPELINED_TRANSFERS / transfers_per_count(quotient),
        instance.max_count(size_bytes),
    )
    return 1 << max(1, int(count)).bit_length() - 1


def _most_steps(instance: Instance) -> float:
    """The transfers that one GPU can send and receive. An unfused sum takes two steps."""
    target = instance.target
    in_blocks = target.resident_blocks * target.max_steps / (target.steps_per_transfer / 2)
    return _STEP_ROOM * min(target.max_elements / (1 if target.fused else 1.25), in_blocks)


def _pipeline(instance: Instance, quotient: Quotient, size_bytes: int, count: int, bound: float) -> Pipeline:
    """For pieces of one chunk, which is so `small` a part of the quotient's unit."""
    network, target = quotient.network, instance.target
    small, unit_bytes = 1 / chunks_per_unit(quotient, count), size_bytes / quotient.buffer_shards
    unit_s, crowd = unit_bytes / network.unit_bytes_per_s, sending_together(target)
    times = MessageTimes.of(network.topology, target, small * unit_bytes)
    link_s, trees = crowd * network.slowest * small * unit_s, []
    for phase in quotient.phases:
        hop_s = times.hop_s(link_s, phase is Phase.REDUCE) + network.arcs.latency_s
        trees.append(ShortTrees(quotient.demand.ranks, *network.ends(phase), hop_s / unit_s))

    # A link waits for a hop before its first message, and for another after its last.
    margins = np.minimum(2 * crowd * small * _longest_on_rows(quotient), bound / 2)
    connection_s = np.mean([times.connection_s(phase is Phase.REDUCE) for phase in quotient.phases])
    on_blocks = _BLOCK_HEADROOM * connection_s / unit_s / min(target.resident_blocks, PLAN_BLOCKS)
    gpus = _at_ends(quotient, max(on_blocks, bound / _most_steps(instance)) / small / quotient.copies[0])
    return Pipeline(
        quotient=quotient.with_usage(quotient.usage.transposed().stack(gpus).transposed()),
        link_rows=quotient.rows,
        margins=np.append(margins, np.zeros(gpus.height)),
        trees=trees,
    )


def _longest_on_rows(quotient: Quotient) -> Floats:
    """The most that one unit on one arc loads each row."""
    longest = np.zeros(quotient.rows)
    np.maximum.at(longest, quotient.usage.column, quotient.usage.value * quotient.copies[0])
    return longest


def _at_ends(quotient: Quotient, time: float) -> Sparse:
    """Orbits of GPUs by arcs: each arc loads the GPUs at its two ends."""
    arcs, orbit = quotient.network.arcs, quotient.rank_orbit
    ends, arc = orbit[np.append(arcs.src, arcs.dst)], np.tile(np.arange(len(arcs)), 2)
    return Sparse.of(ends, arc, np.full(len(arc), time), int(orbit.max()) + 1, len(arcs))
