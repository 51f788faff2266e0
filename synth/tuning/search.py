"""The search at one size: over designs, piece sizes, link orders and lanes."""

import logging
import math
import random
from collections import Counter
from collections.abc import Iterator

from synth.emit.lanes import Spread
from synth.model.errors import NoScheduleError
from synth.model.program import PROTOCOLS, block_bytes_per_s
from synth.model.schedule import Schedule
from synth.model.units import format_size
from synth.solvers.designs import Design
from synth.solvers.link_schedule import Order
from synth.solvers.pieces import shard_chunks
from synth.tuning.workshop import BANDWIDTH_SIZE_BYTES, Choice, Workshop

log = logging.getLogger(__name__)

_SMALLEST_PIECE_BYTES = 16 * 2**10
_GOOD_ENOUGH = 0.96  # of what the busiest link allows
_FAIR = 0.92  # enough, once ten tries have not found better
_REFINING_WORK = 100_000  # messages and steps, in all tries together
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
    """One design at one size. `pieces` is the number of parts in which a shard travels."""

    def __init__(self, workshop: Workshop, design: Design, size_bytes: int) -> None:
        self.workshop, self.design, self.size_bytes = workshop, design, size_bytes
        designer, shards = workshop.designer, shard_chunks(design)
        free = workshop.demand.collective.free_shares
        self._shard = max(shards.values())
        chunks = shards.total() * len(designer.symmetry) if free else self._shard * workshop.demand.parts
        finer = workshop.most_chunks(size_bytes) // (chunks // workshop.demand.parts)
        self._most_factor, self._chunk_bytes = max(1, finer), size_bytes / chunks
        unit_s = self._chunk_bytes / designer.quotient.network.unit_bytes_per_s
        self.link_time_s = designer.quotient.time(design) * unit_s
        self._block_bytes = self.link_time_s * block_bytes_per_s(workshop.topology)
        self.best: Choice | None = None
        self._best_pieces = 1
        self._schedules: dict[tuple[int, Order], Schedule] = {}

    def survey(self) -> None:
        """Cut finer and finer. Small pieces fill a pipeline sooner, and cost more steps."""
        pieces, idle, exports = 1, 0, self.workshop.target.exports
        while self._factor(pieces) <= self._most_factor and idle < 2 and not self._reached(_GOOD_ENOUGH):
            before, transfers = self.best, len(self._schedule(pieces, Order()).transfers)
            least = self.workshop.least_cost(self.link_time_s, transfers)
            if before and (transfers > _MOST_TRANSFERS or least > before.cost):
                return
            # A runtime slices pieces beyond a message's payload itself, so cutting starts to pay only there.
            piece_bytes = self._chunk_bytes * self._shard / pieces
            sliced = piece_bytes > PROTOCOLS["Simple"].payload_bytes
            fitted = exports and self._try(pieces, Order(), 2.0)
            if sliced or not fitted or piece_bytes < _SMALLEST_PIECE_BYTES:
                fitted |= self._try(pieces, Order(), math.inf, by_stage=sliced and exports)
            if not fitted or piece_bytes < 2 * _SMALLEST_PIECE_BYTES:
                return
            idle = idle + 1 if self.best is before and not (sliced and exports) else 0
            costly = self.best and self.best.prediction.messages > _COSTLY_MESSAGES
            pieces *= 4 if costly and piece_bytes > 4 * PROTOCOLS["Simple"].payload_bytes else 2

    def refined(self) -> Choice:
        """Other orders and lanes at the best piece size, as many as the simulator has time for."""
        assert self.best
        pieces, exports = self._best_pieces, self.workshop.target.exports
        small = self._chunk_bytes < _SMALLEST_PIECE_BYTES
        tries = min(
            _REFINING_WORK // (self.best.prediction.messages + self.best.candidate.simulator.step_count), 24
        )
        draw = random.Random(0)
        for attempt in range(min(tries, 3) if small or not exports else tries):
            if self._reached(_GOOD_ENOUGH - 0.004 * attempt if attempt < 10 else _FAIR):
                break
            order = Order(draw.uniform(0.3, 1.0), draw.uniform(0.3, 2.5)) if attempt != 1 else Order(1.0, 0.0)
            self._try(pieces, order, (1.2, 2.5, math.inf)[attempt] if attempt < 3 else draw.uniform(1.1, 3.0))
        if small and exports and self.best.candidate.steps < _MOST_MERGED_STEPS:
            self._offer(pieces, self._schedule(pieces, Order()), Spread(math.inf, merge=True))
        return self.best

    def _reached(self, share: float) -> bool:
        """Whether the best so far has this share of what its busiest link allows, or time is up."""
        if self.best is None:
            return False
        return self.link_time_s >= share * self.best.prediction.time_s or self.workshop.deadline.passed()

    def _factor(self, pieces: int) -> int:
        """The power of two by which to multiply the chunks, so that a shard has about this many."""
        return 1 << max(1, pieces // self._shard).bit_length() - 1

    def _schedule(self, pieces: int, order: Order) -> Schedule:
        if (pieces, order) not in self._schedules:
            factor = self._factor(pieces)
            grain = max(1, self._shard * factor // pieces)
            design = Counter({column: count * factor for column, count in self.design.items()})
            self._schedules[pieces, order] = self.workshop.schedule(design, grain, self.size_bytes, order)
        return self._schedules[pieces, order]

    def _try(self, pieces: int, order: Order, headroom: float, by_stage: bool = False) -> bool:
        """Whether it fits. With a headroom of 1, a lane just carries its load in the busiest link's time."""
        schedule = self._schedule(pieces, order)
        lane_chunks = self._block_bytes / headroom / (self.size_bytes / schedule.chunks)
        if not self.workshop.target.exports:
            return self._offer(pieces, schedule, Spread())  # a plan has no lanes of its own to tune
        spreads = (Spread(lane_chunks, by_stage, phases_apart=apart) for apart in (True, False))
        return any(self._offer(pieces, schedule, spread) for spread in spreads)

    def _offer(self, pieces: int, schedule: Schedule, spread: Spread) -> bool:
        candidate = self.workshop.candidate(schedule, spread)
        if candidate is not None:
            choice = self.workshop.choose_protocol(candidate, self.size_bytes)
            log.debug("in %d pieces: %.1f us predicted", pieces, choice.prediction.time_us)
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
