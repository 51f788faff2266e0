"""Path selection: a linear program whose columns are trees or paths, generated as they are needed."""

import logging
from dataclasses import dataclass

import numpy as np

from synth.model.arrays import Floats
from synth.solvers.deadline import Deadline
from synth.solvers.glop import LinearProgram
from synth.solvers.pricing import Pricing
from synth.solvers.quotient import Column, Quotient, normalised

log = logging.getLogger(__name__)

_DEPTH_COST = 1e-3  # one more level in every tree weighs as much as this part of the time
_CLOSE_ENOUGH = 1.002
_ROUNDS_BEFORE_PACKING = 4
_MOST_ENTRIES = 150_000  # in all columns together; past this, balancing whole chunks is quicker


@dataclass(frozen=True, eq=False)
class Selection:
    """How many shards of its commodity take each column. The busiest row then needs `time`."""

    amounts: dict[Column, float]
    time: float


class _Master:
    """Minimise T, with each row's load at most T, and each commodity's columns adding up to its share."""

    def __init__(self, quotient: Quotient, depth_cost: float) -> None:
        self._quotient, self._depth_cost = quotient, depth_cost / quotient.copies.sum()
        self._program = program = LinearProgram()
        self._columns: dict[Column, int] = {}
        self.entries = self.rounds = 0
        for _ in range(quotient.rows):
            program.add_row(high=0.0)
        program.add_column([(row, -1.0) for row in range(quotient.rows)], cost=1.0)
        free = quotient.demand.collective.free_shares
        share = 0.0 if free else 1.0
        self._share_rows = [
            [program.add_row((), share, share) for _ in quotient.phases] for _ in quotient.copies
        ]
        if free:
            total = program.add_row((), quotient.buffer_shards, quotient.buffer_shards)
            for rows, copies in zip(self._share_rows, quotient.copies.tolist(), strict=True):
                program.add_column([(total, copies)] + [(row, -1.0) for row in rows])
        self._duals: list[float] = []

    def offer(self, columns: list[Column], improving: bool = True) -> int:
        """Add the columns, or only those that are `improving` on the last solution, and count them."""
        before = len(self._columns)
        for column in columns:
            if column in self._columns:
                continue
            terms = [
                *self._quotient.load(column).items(),
                (self._share_rows[column.commodity][column.phase], 1.0),
            ]
            cost = (
                self._depth_cost
                * self._quotient.copies[column.commodity]
                * max(self._quotient.levels(column))
            )
            if (
                not (improving and self._duals)
                or cost - sum(self._duals[row] * value for row, value in terms) < -1e-10
            ):
                self._columns[column] = self._program.add_column(terms, cost)
                self.entries += len(terms)
        return len(self._columns) - before

    def solve(self) -> tuple[Selection, Floats]:
        values, duals = self._program.solve()
        self._duals, self.rounds = duals.tolist(), self.rounds + 1
        amounts = dict(zip(self._columns, values[list(self._columns.values())].tolist(), strict=True))
        return Selection(amounts, float(values[0])), normalised(-duals[: self._quotient.rows])


def best_prices(quotient: Quotient, deadline: Deadline) -> Floats:
    """Prices that prove the optimum, found by generating columns until none helps."""
    keep_s = deadline.part(0.5)
    best = normalised(np.ones(quotient.rows))
    pricing = Pricing.at(quotient, best)
    bound, master = pricing.lower_bound(), _Master(quotient, 0.0)
    added = master.offer(pricing.all_columns())
    while added:
        selection, duals = master.solve()
        log.debug("bound: between %.6g and %.6g", bound, selection.time)
        # Pricing near the best prices so far damps the swings of the duals (Wentges' smoothing).
        added = 0
        for prices in (duals, (best + duals) / 2):
            pricing = Pricing.at(quotient, prices)
            if (proven := pricing.lower_bound()) > bound * (1 - 1e-12):
                best, bound = prices, proven
            if bound >= selection.time * (1 - 1e-9) or deadline.passed(keep_s):
                return best
            added += master.offer(pricing.all_columns())
    return best


def select_paths(quotient: Quotient, prices: Floats, bound: float, deadline: Deadline) -> Selection:
    """A mix of shallow columns that comes close to the bound, which `prices` prove.

    Every column of an optimal mix is cheapest at those prices, so pricing stays near them.
    """
    keep_s = deadline.part(0.5)
    master = _Master(quotient, _DEPTH_COST * bound / len(quotient.phases))
    master.offer(Pricing.at(quotient, prices, 1e-6).all_columns())
    recent, commodities = prices, len(quotient.commodities)
    seeds = next((count for count in (8, 4, 2, 1) if quotient.can_pack(count * commodities)), 0)
    while True:
        selection, duals = master.solve()
        log.debug("path selection: %.2f%% of the bound", 100 * bound / selection.time)
        if (
            selection.time <= bound * _CLOSE_ENOUGH
            or master.entries > _MOST_ENTRIES
            or deadline.passed(keep_s)
        ):
            return selection
        if seeds and master.rounds == _ROUNDS_BEFORE_PACKING:
            packed = Pricing.at(quotient, prices, 1e-6).packed([seeds] * commodities, seeds * bound * 1.001)
            master.offer(list(packed), improving=False)
            continue
        recent = 0.7 * recent + 0.3 * duals
        added = master.offer(Pricing.at(quotient, 0.9 * prices + 0.1 * recent, 0.02).all_columns())
        added += master.offer(Pricing.at(quotient, 0.9 * prices + 0.1 * duals, 1e-6).all_columns())
        if not added and not master.offer(Pricing.at(quotient, duals).all_columns()):
            return selection
