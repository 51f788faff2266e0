"""How many chunks: the fewest that come close to the bound, since each one more costs steps."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from synth.model.collective import Phase
from synth.solvers.deadline import Deadline
from synth.solvers.params import ACCEPTABLE_SHARE, CLOSE_TO_BOUND, MIN_GAIN
from synth.solvers.pricing.pricing import PricedQuotient
from synth.solvers.proposal import Routing
from synth.solvers.quotient import Quotient, shard_chunks


@dataclass(frozen=True, eq=False, kw_only=True)
class Rounded:
    """A routing in whole chunks."""

    routing: Routing
    share: float  # the bound's time over the busiest row's
    depth: int = 0  # of the deepest tree, where the method minds that
    kept: float = 0.0  # the part of the data that goes as in the initial plan

    def beats(self, fewer: "Rounded", goal: float) -> bool:
        """Whether it earns its extra chunks."""
        if fewer.share >= goal:
            return self.share >= goal and self.depth < fewer.depth
        return self.share >= min(goal, fewer.share + MIN_GAIN)


def first_close(
    attempts: Iterable[Rounded], deadline: Deadline | None, goal: float, max_depth: float = math.inf
) -> Rounded | None:
    """Of attempts that cost more and more, the first that meets the goal and is shallow, or else the best."""
    best = None
    for found in attempts:
        if best is None or found.beats(best, goal):
            best = found
        if (best.share >= goal and best.depth <= max_depth) or (deadline and deadline.passed()):
            break
    return best


def fewest_chunks(
    counts: Sequence[int],
    attempt: Callable[[int], Rounded],
    deadline: Deadline | None,
    *,
    goal: float = CLOSE_TO_BOUND,
    fits: Callable[[Routing], bool] = lambda routing: True,
    ceiling: Callable[[int], float] = lambda count: math.inf,
    max_depth: float = math.inf,
    max_short_count: float = math.inf,
) -> Rounded | None:
    """Try the counts that could meet the goal in turn, and then any smaller one that could do better.

    Args:
        counts: Numbers of chunks, rising.
        attempt: Routes so many chunks.
        deadline: Once it has passed, no larger count is tried.
        goal: The share of the bound that is enough.
        fits: Whether the target can load a routing. If not, it can load no larger count either.
        ceiling: The most share that a count could reach.
        max_depth: Trees deeper than this are a reason to try further counts.
        max_short_count: Past this count the schedule is long, so `ACCEPTABLE_SHARE` is enough.

    Returns:
        None if no count fits.
    """
    hopeful = [count for count in counts if ceiling(count) >= goal] or [counts[-1]]
    short = [count for count in counts if count <= max_short_count]
    if short and short[-1] < hopeful[0] and ceiling(short[-1]) >= ACCEPTABLE_SHARE:
        hopeful.insert(0, short[-1])

    def rising() -> Iterator[Rounded]:
        for count in hopeful:
            if not fits((found := attempt(count)).routing):
                return
            yield found
            if found.share >= ACCEPTABLE_SHARE and count >= max(short, default=0):
                return

    best = first_close(rising(), deadline, goal, max_depth)
    for count in reversed([count for count in counts if count < hopeful[0]]):
        if best is None or ceiling(count) > best.share + MIN_GAIN:
            found = attempt(count)
            if (best is None or found.share > best.share) and fits(found.routing):
                best = found
    return best


def chunks_per_unit(quotient: Quotient, count: int) -> float:
    """The chunks that one unit of a fractional routing's amounts becomes."""
    variable_shares = quotient.demand.collective.variable_shares
    return count * quotient.copies[0] / quotient.buffer_shards if variable_shares else count


def unit_time(routing: Routing) -> float:
    """The busiest row's time, in the units of a fractional routing."""
    quotient, shards = routing.quotient, shard_chunks(routing.counts)
    count = shards.total() if quotient.demand.collective.variable_shares else shards[0]
    return quotient.time(routing.counts) / chunks_per_unit(quotient, count)


def transfers_per_count(quotient: Quotient) -> int:
    """About how many transfers each chunk of a count adds, if none travel together."""
    shards = 1 if quotient.demand.collective.variable_shares else len(quotient.commodities)
    return shards * (1 if Phase.UNICAST in quotient.phases else len(quotient.phases) * quotient.demand.ranks)


def integrality_bound(priced: PricedQuotient, count: int) -> float:
    """The most share that this count can reach, given that the priced rows carry whole chunks.

    If every load on row r is a multiple of step[r], a routing of time T loads it with at most
    floor(T / step[r]) step[r]. At the prices, these loads must still add up to the bound.
    """
    quotient, prices, bound = priced
    usage = quotient.usage
    step = np.full(usage.width, np.inf)
    np.minimum.at(step, usage.column, usage.value)
    multiple = usage.value / step[usage.column]
    step[usage.column[np.abs(multiple - np.round(multiple)) > 1e-9]] = 1e-12
    step *= quotient.copies[0] / chunks_per_unit(quotient, count)
    low, high = bound, bound + step.max()
    for _ in range(50):
        middle = (low + high) / 2
        enough = prices @ (np.floor(middle / step) * step) >= bound * (1 - 1e-9)
        low, high = (low, middle) if enough else (middle, high)
    return bound / high
