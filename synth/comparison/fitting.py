"""A baseline at its best: the form, instances, lanes and protocol that the simulator finds fastest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from synth.check.connections import Machine
from synth.emit.lanes import DoesNotFitError, Spread
from synth.model.program import block_bytes_per_s
from synth.model.schedule import Schedule
from synth.model.targets import UNLIMITED, Target
from synth.solvers.baselines.flows import in_instances
from synth.solvers.deadline import Deadline
from synth.tuning.workshop import Candidate, Choice, Workshop

_SMALLEST_PIECE_BYTES = 4 * 2**10
_MERGED_BELOW_BYTES = 256 * 2**10  # per chunk
_MOST_MERGED_TRANSFERS = 20_000
_MOST_CHUNKS_SENT = 40_000
_MOST_INSTANCES = 256
_GOOD_ENOUGH = 0.99  # of what the busiest link allows
_WORTH_A_STEP = 0.997


@dataclass(frozen=True, eq=False)
class Fit:
    """A `misfit` breaks the target's limits on a file, which NCCL's own kernels do not have."""

    choice: Choice
    misfit: bool

    @property
    def cost(self) -> float:
        return self.choice.prediction.time_s * (1.01 if self.misfit else 1)


def best_fit(workshop: Workshop, forms: list[Schedule], size_bytes: int, deadline: Deadline) -> Fit:
    searches: list[_Search] = []
    for form in forms:
        if not searches or not deadline.passed():
            search = _Search(workshop, form, size_bytes, deadline)
            if all(search.link_time_s < other.best.cost for other in searches):
                search.add_instances()
                searches.append(search)
    return min(searches, key=lambda search: search.best.cost).refined()


class _Search:
    best: Fit

    def __init__(self, workshop: Workshop, form: Schedule, size_bytes: int, deadline: Deadline) -> None:
        self.workshop, self.form, self.size_bytes, self.deadline = workshop, form, size_bytes, deadline
        self.machine = Machine(workshop.topology, workshop.proof.network.arcs, form.symmetry)
        _, src, dst, _, _, _, chunks, _, route = form.columns
        pairs, pair = np.unique([src, dst, route], axis=1, return_inverse=True)
        loads = self.machine.route_loads(*pairs)[0].column_sums(np.bincount(pair, chunks).astype(float))
        self.link_time_s = float((loads / workshop.topology.capacity).max()) * size_bytes / form.chunks
        self._peers = max(np.bincount(form.symmetry.representative[ends]).max() for ends in pairs[:2])

    def add_instances(self) -> None:
        """Double the instances until twice running that has not helped."""
        self.best, instances, idle = self._fit(self.form, self._spread(self.form, 2.0)), 2, 0
        for spread in self._small_spreads():
            self._offer(self.form, spread)
        while idle < 2 and instances <= self._most_instances and not self._done:
            schedule = in_instances(self.form, instances)
            idle = 0 if self._offer(schedule, self._spread(schedule, 2.0)) else idle + 1
            instances *= 2

    def refined(self) -> Fit:
        """Other numbers of lanes, and other ways to deal transfers to them."""
        schedule, usual = (
            self.best.choice.candidate.schedule,
            self._spread(self.best.choice.candidate.schedule, 2.0),
        )
        spreads = [self._spread(schedule, headroom) for headroom in (1.1, 4.0, math.inf)]
        spreads += [replace(usual, by_stage=True), replace(spreads[-1], by_stage=True)]
        spreads += [replace(usual, phases_apart=False)] * self.form.demand.collective.free_shares
        for spread in spreads if self.workshop.target.exports else ():
            if not self._done:
                self._offer(schedule, spread)
        return self.best

    @property
    def _most_instances(self) -> float:
        pieces = self.size_bytes / self.form.chunks / _SMALLEST_PIECE_BYTES
        return min(_MOST_INSTANCES, pieces, _MOST_CHUNKS_SENT / sum(t.chunks for t in self.form.transfers))

    @property
    def _done(self) -> bool:
        return self.link_time_s >= _GOOD_ENOUGH * self.best.cost or self.deadline.passed()

    def _small_spreads(self) -> Iterator[Spread]:
        whole = len(self.form.transfers) * len(self.form.symmetry)
        small = self.size_bytes / self.form.chunks < _MERGED_BELOW_BYTES
        if small and whole <= _MOST_MERGED_TRANSFERS and self.workshop.target.exports:
            yield Spread(math.inf, merge=True)

    def _spread(self, schedule: Schedule, headroom: float) -> Spread:
        """With a headroom of 1, a lane just carries its load in the busiest link's time."""
        if not self.workshop.target.exports:
            return Spread()
        block_bytes = self.link_time_s * block_bytes_per_s(self.workshop.topology)
        return Spread(block_bytes / headroom / (self.size_bytes / schedule.chunks), phases_apart=True)

    def _offer(self, schedule: Schedule, spread: Spread) -> bool:
        fit = self._fit(schedule, spread)
        better = fit.cost < _WORTH_A_STEP * self.best.cost
        self.best = fit if better else self.best
        return better

    def _fit(self, schedule: Schedule, spread: Spread) -> Fit:
        try:
            candidate, misfit = Candidate.of(schedule, spread, self.workshop.target, self.machine), False
        except DoesNotFitError:
            candidate, misfit = (
                Candidate.of(schedule, spread, self._without_file_limits(), self.machine),
                True,
            )
        return Fit(self.workshop.choose_protocol(candidate, self.size_bytes), misfit)

    def _without_file_limits(self) -> Target:
        """Steps and chunks without limit, and at least the blocks that one lane to each peer takes."""
        target = self.workshop.target
        blocks = max(
            target.resident_blocks, 2 * len(self.form.demand.collective.phases) * int(self._peers) + 1
        )
        return replace(
            target,
            resident_blocks=blocks,
            max_steps=UNLIMITED,
            max_offset=UNLIMITED,
            max_elements=UNLIMITED,
            max_peers_per_channel=UNLIMITED,
        )
