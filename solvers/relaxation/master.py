"""The linear program of path selection. Its columns are trees or paths, of one collective or of several.

    minimise    T
    subject to  sum over columns c of load[r, c] x[c] <= T           for each row r
                sum over the columns c of k in p of x[c] = share[k]  for each commodity k and phase p
                x >= 0

A share is 1, except in an allreduce, whose shares are variables with a mean of 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Floats
from synth.solvers.backends.lp import LinearProgram
from synth.solvers.pricing.pricing import Pricing
from synth.solvers.quotient import Column, Quotient, normalised


class Amount(NamedTuple):
    """How many times over a collective is to be moved: a fixed number, and so many for each unit of T."""

    fixed: float = 1.0
    per_time: float = 0.0

    def at(self, time: float) -> float:
        return self.fixed + self.per_time * time


ONCE = Amount()


@dataclass(frozen=True, eq=False)
class FractionalRouting:
    """How many shards of its commodity take each column. The busiest row then needs `time`."""

    amounts: dict[Column, float]
    time: float


class Master:
    """Minimise T, with each row's load at most T. `given` are loads whose paths are already chosen."""

    def __init__(self, rows: int, given: Sequence[tuple[Floats, Amount]] = ()) -> None:
        self.program, self.rows = LinearProgram(), rows
        self.entries = self.rounds = 0
        self.duals: list[float] = []
        self.values = np.zeros(0)
        self._fixed = sum((load * amount.fixed for load, amount in given), np.zeros(rows))
        self._per_time = sum((load * amount.per_time for load, amount in given), np.zeros(rows))
        for load in self._fixed.tolist():
            self.program.add_row(high=-load)
        self.program.add_column(enumerate((self._per_time - 1).tolist()), cost=1.0)

    def given_cost(self, prices: Floats, time: float) -> float:
        return float(prices @ (self._fixed + self._per_time * time))

    def solve(self) -> tuple[float, Floats]:
        """T, and the rows' prices."""
        self.values, duals = self.program.solve()
        self.duals, self.rounds = duals.tolist(), self.rounds + 1
        return float(self.values[0]), normalised(-duals[: self.rows])


class ColumnPool:
    """One collective in a master: each commodity's columns add up to its share.

    Args:
        master: The program to join.
        quotient: The collective, on the master's rows.
        depth_cost: What the objective is charged if every column is one level deeper.
        amount: How many times over the collective is to be moved.
        oracle: The cheapest columns at some prices and slack, if not spanning trees or shortest paths.
    """

    def __init__(
        self,
        master: Master,
        quotient: Quotient,
        *,
        depth_cost: float = 0.0,
        amount: Amount = ONCE,
        oracle: Callable[[Floats, float], list[Column]] | None = None,
    ) -> None:
        self._master, self._quotient, self._depth_cost = master, quotient, depth_cost / quotient.copies.sum()
        self._amount = amount
        self.cheapest = oracle or (lambda prices, slack: Pricing.at(quotient, prices, slack).all_columns())
        self._columns: dict[Column, int] = {}
        program = master.program

        def total_row(total: float) -> int:
            terms = [(0, -total * amount.per_time)] if amount.per_time else []
            self._totals.append((program.add_row(terms, total * amount.fixed, total * amount.fixed), total))
            return self._totals[-1][0]

        self._totals: list[tuple[int, float]] = []
        if not quotient.demand.collective.variable_shares:
            self._share_rows = [[total_row(1.0) for _ in quotient.phases] for _ in quotient.copies]
            return
        self._share_rows = [[program.add_row((), 0.0, 0.0) for _ in quotient.phases] for _ in quotient.copies]
        for pool in quotient.pools:
            total = total_row(float(quotient.copies[pool].sum()))
            for k in pool:
                shares = [(row, -1.0) for row in self._share_rows[k]]
                program.add_column([(total, quotient.copies[k]), *shares])

    def cost(self, columns: Sequence[Column], prices: Floats, time: float) -> float:
        """Of the whole amount, on the cheapest of these columns for each commodity and phase."""
        quotient = self._quotient
        arc_cost = [*quotient.usage.row_sums(prices).tolist(), 0.0]  # the last stands for NONE
        least = np.full((len(quotient.commodities), len(quotient.phases)), np.inf)
        for commodity, phase, arcs in columns:
            least[commodity, phase] = min(least[commodity, phase], sum(arc_cost[arc] for arc in arcs))
        return self._amount.at(time) * quotient.least_cost(least.sum(axis=1))

    def offer(self, columns: Sequence[Column], improving: bool = True, costs: Floats | None = None) -> int:
        """Add the columns, or only those that are `improving` on the last solution, and count them.

        `costs` are their terms in the objective, in place of the charge for depth.
        """
        master, quotient, before = self._master, self._quotient, len(self._columns)
        for position, column in enumerate(columns):
            if column in self._columns:
                continue
            terms = [*quotient.load(column).items(), (self._share_rows[column.commodity][column.phase], 1.0)]
            if costs is None:
                cost = self._depth_cost * quotient.copies[column.commodity] * max(quotient.levels(column))
            else:
                cost = costs.item(position)
            priced = improving and master.duals
            if not priced or cost - sum(master.duals[row] * value for row, value in terms) < -1e-10:
                self._columns[column] = master.program.add_column(terms, cost)
                master.entries += len(terms)
        return len(self._columns) - before

    @property
    def routing(self) -> FractionalRouting:
        """Columns that were added since the last solution are left out."""
        values = self._master.values.tolist()
        return FractionalRouting(
            {c: values[k] for c, k in self._columns.items() if k < len(values)}, values[0]
        )

    @property
    def marginal_time(self) -> float:
        """How fast T would grow with the collective's amount."""
        return sum(self._master.duals[row] * total for row, total in self._totals)
