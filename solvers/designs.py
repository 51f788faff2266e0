"""Where the chunks go: one design that fills the links, and several that save hops when sizes are small."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property

from synth.model.collective import NOBODY, Shape
from synth.model.program import PROTOCOLS
from synth.solvers.bound import Proof, optimal_prices
from synth.solvers.deadline import Deadline
from synth.solvers.earliest import earliest_arrivals
from synth.solvers.peers import with_few_peers
from synth.solvers.pricing import Pricing
from synth.solvers.quotient import Column, Quotient
from synth.solvers.rounding import Rounding
from synth.solvers.selection import select_paths
from synth.solvers.stepwise import fewest_rounds, hops_from_owners

log = logging.getLogger(__name__)

Design = Counter[Column]  # how many chunks take each tree or path

_STEPWISE_EFFORT = 0.05
_MOST_GREEDY_WORK = 400_000  # arcs times searches


class Designer:
    """`most` below limits the chunks per shard or, with free shares, the chunks of the whole buffer."""

    def __init__(self, proof: Proof, blocks: int, power_of_two: bool, deadline: Deadline) -> None:
        """`blocks` is how many connections, both ways together, a GPU can have.

        Chunks must be a `power_of_two` for a runtime that takes only the calls that they divide.
        """
        demand = proof.certificate.demand
        self.symmetry, generators = proof.symmetries.free_subgroup(
            power_of_two and demand.collective.free_shares
        )
        whole = Quotient(proof.network, demand, generators)
        # A tree loses nothing by depth but some latency, so it leaves blocks for further lanes.
        self.quotient = with_few_peers(
            whole, blocks // 2 - 1 if Shape.PATH in whole.phases else blocks * 3 // 8
        )
        self._weights = proof.certificate.weights if self.quotient is whole else None
        self._deadline, self._power_of_two = deadline, power_of_two
        self._filling: dict[int, Design | None] = {}
        self._stepwise: dict[tuple[int, int], Design | None] = {}

    @cached_property
    def _rounding(self) -> Rounding:
        quotient, deadline = self.quotient, self._deadline
        log.info("selecting paths")
        prices = (
            optimal_prices(quotient, deadline) if self._weights is None else quotient.project(self._weights)
        )
        bound = Pricing.at(quotient, prices).lower_bound()
        selection = select_paths(quotient, prices, bound, deadline)
        return Rounding(quotient, selection, prices, bound or selection.time, deadline)

    def filling(self, most: int, fits: Callable[[Design], bool]) -> Design | None:
        """The design with the fewest chunks that comes close to the bound. None if none fits."""
        most = min(self._per_commodities(most), 256 if self.quotient.demand.collective.sharded else 2048)
        if most not in self._filling:
            rounding = self._rounding
            log.info("rounding to whole chunks")
            found = rounding.fewest_chunks(self._counts(most), lambda chunking: fits(chunking.counts))
            self._filling[most] = found.counts if found else None
        return self._filling[most]

    def shallow(self, most: int, size_bytes: int) -> Iterator[Design]:
        """Designs with few chunks and few hops."""
        quotient, phases = self.quotient, range(len(self.quotient.phases))
        for count in self._counts(min(self._per_commodities(most), 6)):
            chunks = self._chunks(count)
            if chunks.total() * len(quotient.network.arcs) <= _MOST_GREEDY_WORK or (
                count == 1 and len(chunks) < 64
            ):
                whole = count * (
                    len(self.symmetry) if quotient.demand.collective.free_shares else quotient.demand.parts
                )
                hop_s = PROTOCOLS["LL"].step_s
                yield sum(
                    (earliest_arrivals(quotient, k, chunks, size_bytes / whole, hop_s) for k in phases),
                    Counter(),
                )
            for extra_steps in (0, 1):
                if (count, extra_steps) not in self._stepwise and not self._deadline.passed():
                    self._stepwise[count, extra_steps] = self._solve_stepwise(chunks, extra_steps)
                if design := self._stepwise.get((count, extra_steps)):
                    yield design

    def _counts(self, most: int) -> list[int]:
        counts = {2**power for power in range(most.bit_length())}
        return sorted(counts if self._power_of_two else counts | {k for k in (3, 5, 6, 7, 12) if k <= most})

    def _per_commodities(self, most: int) -> int:
        return max(1, most // len(self.symmetry)) if self.quotient.demand.collective.free_shares else most

    @cached_property
    def _depths(self) -> list[list[int]]:
        """Per phase and commodity, the fewest steps in which it can arrive."""
        hops = [hops_from_owners(self.quotient, phase) for phase in range(len(self.quotient.phases))]
        peers = [commodity.peer for commodity in self.quotient.commodities]
        return [
            [int(row.max() if peer == NOBODY else row[peer]) for row, peer in zip(table, peers, strict=True)]
            for table in hops
        ]

    def _chunks(self, count: int) -> Counter[int]:
        """Chunks per commodity. With free shares, the most central ranks own them."""
        commodities = range(len(self.quotient.commodities))
        if not self.quotient.demand.collective.free_shares:
            return Counter(dict.fromkeys(commodities, count))
        depth = [sum(depths[k] for depths in self._depths) for k in commodities]
        central = [k for k in commodities if depth[k] == min(depth)]
        return Counter(central[turn % len(central)] for turn in range(count))

    def _solve_stepwise(self, chunks: Counter[int], extra_steps: int) -> Design | None:
        design: Design = Counter()
        for phase, depths in enumerate(self._depths):
            steps = max(depths[commodity] for commodity in chunks) + extra_steps
            found = fewest_rounds(self.quotient, phase, chunks, steps, _STEPWISE_EFFORT, self._deadline)
            if found is None:
                return None
            design += found.counts
        return design
