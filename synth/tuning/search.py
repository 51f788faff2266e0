"""The search at one size: over designs, piece sizes, link orders and lanes."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from synth.emit.lanes import Spread
from synth.model.errors import NoScheduleError
from synth.model.program import block_bytes_per_s
from synth.model.schedule import Schedule
from synth.model.units import format_size
from synth.solvers.designs import Design
from synth.solvers.pieces import shard_chunks
from synth.tuning.workshop import BANDWIDTH_SIZE_BYTES, Choice, Workshop

log = logging.getLogger(__name__)

_SMALLEST_PIECE_BYTES = 16 * 2**10
_GOOD_ENOUGH = 0.96  # of what the busiest link allows
_MOST_TRANSFERS = 40_000
_COSTLY_MESSAGES = 6_000  # a program that takes more to simulate gets fewer tries
_MOST_MERGED_STEPS = 20_000


def best_choice(workshop: Workshop, size_bytes: int) -> Choice:
    designer, most = workshop.designer, workshop.most_chunks(size_bytes)
    designs = [designer.filling(most, workshop.fits)]
    if size_bytes < BANDWIDTH_SIZE_BYTES or designs == [None]:
        designs += designer.shallow(most, size_bytes)
    log.info("scheduling links for %s", format_size(size_bytes))
    surveyed: list[tuple[float, _Search]] = []
    for design in _distinct(designs):
        search = _Search(workshop, design, size_bytes)
        if not surveyed or not (workshop.deadline.passed() or search.link_time_s >= surveyed[0][0]):
            search.survey()
            surveyed += [(search.best.cost, search)] if search.best else []
            surveyed.sort(key=lambda entry: entry[0])
    if not surveyed:
        raise workshop.misfit or NoScheduleError("no schedule was found")
    close = [search for cost, search in surveyed[:2] if cost <= 1.1 * surveyed[0][0]]
    return min((search.refined() for search in close), key=lambda choice: choice.cost)


class _Search:
    """One design at one size. A try is (pieces per shard, strict order, headroom of the lanes, by stage)."""

    def __init__(self, workshop: Workshop, design: Design, size_bytes: int) -> None:
        self.workshop, self.design, self.size_bytes = workshop, design, size_bytes
        designer, shards = workshop.designer, shard_chunks(design)
        demand = designer.quotient.demand
        free = demand.collective.free_shares
        self.shard = 1 << (max(shards.values()) - 1).bit_length()
        self.chunks = shards.total() * len(designer.symmetry) if free else self.shard * demand.parts
        self.most_pieces = self.shard * max(
            1, workshop.most_chunks(size_bytes) // (self.chunks if free else self.shard)
        )
        unit_s = size_bytes / self.chunks / designer.quotient.network.unit_bytes_per_s
        self.link_time_s = designer.quotient.time(design) * unit_s
        self.best: Choice | None = None
        self._best_pieces = 1
        self._schedules: dict[tuple[int, bool], Schedule] = {}
        self._tried: set[object] = set()

    @property
    def _done(self) -> bool:
        good = self.best and self.link_time_s >= _GOOD_ENOUGH * self.best.prediction.time_s
        return bool(good or (self.best and self.workshop.deadline.passed()))

    @property
    def _costly(self) -> bool:
        return bool(self.best and self.best.prediction.messages > _COSTLY_MESSAGES)

    def survey(self) -> None:
        """Cut finer and finer. Small pieces fill a pipeline sooner, and cost more steps."""
        pieces = 1
        while pieces <= self.most_pieces and not self._done:
            transfers = len(self._schedule(pieces, False).transfers)
            least = self.workshop.least_cost(self.link_time_s, transfers)
            if self.best and (transfers > _MOST_TRANSFERS or least > self.best.cost):
                return
            tries = [(2.0, False)] if self._costly else [(math.inf, True), (1.5, False)]
            if not any([self._try(pieces, False, *spread) for spread in tries]) and not self._try(
                pieces, False
            ):
                return
            pieces *= 4 if self._costly and pieces * 8 < self.shard else 2
            if self.size_bytes / self.chunks * self.shard / pieces < _SMALLEST_PIECE_BYTES:
                return

    def refined(self) -> Choice:
        """Other orders and lanes, at the best piece size."""
        pieces, costly = self._best_pieces, self._costly
        for strict in (False,) if costly else (False, True):
            for headroom in (1.2, math.inf) if costly else (1.2, 2.0, 3.0, math.inf):
                if not self._done:
                    self._try(pieces, strict, headroom)
        assert self.best
        small = (
            self.size_bytes / self.chunks < _SMALLEST_PIECE_BYTES
            and self.best.candidate.steps < _MOST_MERGED_STEPS
        )
        if small and self.workshop.target.exports and not self._done:
            self._offer(pieces, self._schedule(pieces, False), Spread(math.inf, merge=True))
        return self.best

    def _schedule(self, pieces: int, strict: bool) -> Schedule:
        if (pieces, strict) not in self._schedules:
            factor = max(1, pieces // self.shard)
            design = Counter({column: count * factor for column, count in self.design.items()})
            grain = max(1, self.shard // pieces)
            self._schedules[pieces, strict] = self.workshop.schedule(design, grain, self.size_bytes, strict)
        return self._schedules[pieces, strict]

    @cached_property
    def _block_bytes(self) -> float:
        """What one block can move while the busiest link does its work."""
        return self.link_time_s * block_bytes_per_s(self.workshop.topology)

    def _try(self, pieces: int, strict: bool, headroom: float = math.inf, by_stage: bool = False) -> bool:
        """Whether the try fits the target."""
        schedule = self._schedule(pieces, strict)
        lane_chunks = self._block_bytes / headroom / (self.size_bytes / schedule.chunks)
        # A plan has no lanes of its own, so it is always scored with the same.
        return self._offer(
            pieces, schedule, Spread(lane_chunks, by_stage) if self.workshop.target.exports else Spread()
        )

    def _offer(self, pieces: int, schedule: Schedule, spread: Spread) -> bool:
        if (schedule, spread) in self._tried:
            return True
        candidate = self.workshop.candidate(schedule, spread)
        if candidate is not None:
            self._tried.add((schedule, spread))
            choice = self.workshop.choose_protocol(candidate, self.size_bytes)
            log.debug(
                "%d pieces, %s, %s: %.1f us", pieces, spread, choice.protocol.name, choice.prediction.time_us
            )
            if self.best is None or choice.cost < self.best.cost:
                self.best, self._best_pieces = choice, pieces
        return candidate is not None


def _distinct(designs: list[Design | None]) -> Iterator[Design]:
    seen = set()
    for design in filter(None, designs):
        common = math.gcd(*design.values())
        if (key := frozenset((column, count // common) for column, count in design.items())) not in seen:
            seen.add(key)
            yield design
