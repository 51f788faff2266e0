"""Local search that moves single chunks off the busiest rows, after rounding has left some too full."""

import random
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from synth.model.arrays import Floats
from synth.model.collective import NONE, Phase
from synth.solvers.deadline import Deadline
from synth.solvers.pricing.pricing import Pricing
from synth.solvers.pricing.short_trees import ShortTrees
from synth.solvers.quotient import Column, Quotient

_SAMPLE = 12  # arcs that one move tries to replace
_SCARCITY_COST = 0.02  # how much a move is charged for using capacity that the bound's prices call scarce


class HeightLimit:
    """No move makes a tree taller than the tallest of the `columns` in its phase."""

    def __init__(self, trees: Sequence[ShortTrees], columns: Collection[Column]) -> None:
        self._trees, self._known = trees, dict[Column, tuple[list[float], list[float]]]()
        self._most = [
            (1 + 1e-9) * own.heights(np.array([each.arcs for each in columns if each.phase == phase])).max()
            for phase, own in enumerate(trees)
        ]

    def allows(self, column: Column, rank: int, arc: int) -> bool:
        """Whether the rank, with all below it, may hang from this arc."""
        trees = self._trees[column.phase]
        if column not in self._known:
            distance, deepest = trees.distances(np.array([column.arcs]))
            self._known[column] = distance[0].tolist(), (deepest - distance)[0].tolist()
        above, below = self._known[column]
        return above[trees.near[arc]] + trees.length[arc] + below[rank] <= self._most[column.phase]


class LocalSearch:
    """Breakout search: lower the weighted excess over a target, and weigh rows more that stay over."""

    def __init__(
        self, quotient: Quotient, counts: Counter[Column], prices: Floats, limit: HeightLimit | None = None
    ) -> None:
        self._limit = limit
        self._quotient, self._random = quotient, random.Random(0)
        self._copies = quotient.commodities[0].copies
        self._usage = [[(row, time * self._copies) for row, time in terms] for terms in quotient.usage_lists]
        self._scarcity_cost = quotient.usage.row_sums(
            prices * (_SCARCITY_COST * self._copies / (prices.max() or 1))
        )
        self._arcs_into = [_arcs_into(quotient, phase) for phase in quotient.phases]
        self._load, self._weight = [0.0] * quotient.rows, [1.0] * quotient.rows
        self._users: list[dict[Column, None]] = [{} for _ in range(quotient.rows)]
        self._loads: dict[Column, dict[int, float]] = {}
        self._counts: Counter[Column] = Counter()
        self._target = 0.0
        for column, count in counts.items():
            self._change(column, count)
        self.counts, self.time = +self._counts, max(self._load)  # the best so far

    def lower_to(self, goal: float, patience: int, deadline: Deadline) -> None:
        """Stop at the goal, or when `patience` moves in a row fail to bring the target closer."""
        while self.time > goal:
            self._target = max(goal, self.time - max((self.time - goal) / 4, goal * 1e-3))
            least, left = np.inf, patience
            while over := [row for row, load in enumerate(self._load) if load > self._target]:
                excess = sum(self._load[row] for row in over) - len(over) * self._target
                least, left = (excess, patience) if excess < least * 0.999 else (least, left - 1)
                if left < 0 or deadline.passed():
                    return
                self._relieve(self._random.choice(over))
            self.counts, self.time = +self._counts, max(self._load)

    def _relieve(self, row: int) -> None:
        users = list(self._users[row])
        sample = self._random.sample(users, min(len(users), _SAMPLE))
        swaps = [swap for column in sample for swap in self._swaps(column, row, _SAMPLE // len(sample))]
        gain, old, new = max(swaps, default=(0.0, sample[0], sample[0]))
        if gain <= 1e-9 and not self._limit:
            gain, old, new = self._rerouted(sample[0])
        if gain > 1e-9:
            self._change(old, -1)
            self._change(new, 1)
        else:
            self._weight[row] = self._weight[row] * 1.1 + 0.5

    def _swaps(self, column: Column, row: int, tries: int) -> list[tuple[float, Column, Column]]:
        """For ranks whose arc in the tree loads the row: the best other parent, and what it gains."""
        if self._quotient.phases[column.phase] is Phase.UNICAST:
            return []
        arcs, parent = column.arcs, self._quotient.parents[column.phase]
        ranks = [
            k for k, arc in enumerate(arcs) if arc != NONE and any(r == row for r, _ in self._usage[arc])
        ]
        swaps = []
        for rank in self._random.sample(ranks, min(len(ranks), tries)):
            self._shift(self._usage[arcs[rank]], -1)
            cost = {
                arc: self._cost(self._usage[arc]) + self._scarcity_cost[arc]
                for arc in self._arcs_into[column.phase][rank]
            }
            self._shift(self._usage[arcs[rank]], 1)
            options = []
            for arc in cost:
                if cost[arc] < cost[arcs[rank]] and (
                    not self._limit or self._limit.allows(column, rank, arc)
                ):
                    above, depth = parent[arc], 0
                    while above != rank and arcs[above] != NONE:
                        above, depth = parent[arcs[above]], depth + 1
                    if above != rank:
                        options.append(((cost[arcs[rank]] - cost[arc]) * (1 - 1e-4 * depth), arc))
            if options:
                gain, arc = max(options)
                new = column._replace(arcs=(*arcs[:rank], arc, *arcs[rank + 1 :]))
                # Joining a tree that exists, or emptying one, keeps the number of messages down.
                fewer_trees = sum([new in self._counts, self._counts[column] == 1])
                swaps.append((gain * (1 + 0.1 * fewer_trees), column, new))
        return swaps

    def _rerouted(self, column: Column) -> tuple[float, Column, Column]:
        """The cheapest whole tree or path in place of this one."""
        usage, old = self._quotient.usage, list(self._loads[column].items())
        self._shift(old, -1)
        room = np.maximum(self._target - np.array(self._load), 0.0)
        excess = np.maximum(usage.value * self._copies - room[usage.column], 0.0)
        cost = (
            np.bincount(usage.row, excess * np.array(self._weight)[usage.column], usage.height)
            + self._scarcity_cost
        )
        new = Pricing(self._quotient, cost, 1e-4).columns(column.phase, [column.commodity])[0]
        before, after = (
            self._cost(terms) + sum(self._scarcity_cost[arc] for arc in way.arcs if arc != NONE)
            for way, terms in ((column, old), (new, list(self._quotient.load(new).items())))
        )
        self._shift(old, 1)
        return before - after, column, new

    def _cost(self, terms: list[tuple[int, float]]) -> float:
        """The weighted excess that these loads would add."""
        cost = 0.0
        for row, time in terms:
            excess = self._load[row] + time - self._target
            if excess > 0:
                cost += self._weight[row] * min(excess, time)
        return cost

    def _shift(self, terms: list[tuple[int, float]], times: int) -> None:
        for row, time in terms:
            self._load[row] += times * time

    def _change(self, column: Column, by: int) -> None:
        if column not in self._counts:
            self._loads[column] = self._quotient.load(column)
            for row in self._loads[column]:
                self._users[row][column] = None
        self._counts[column] += by
        self._shift(list(self._loads[column].items()), by)
        if not self._counts[column]:
            del self._counts[column]
            for row in self._loads.pop(column):
                del self._users[row][column]


def _arcs_into(quotient: Quotient, phase: Phase) -> list[list[int]]:
    arcs: list[list[int]] = [[] for _ in range(quotient.demand.ranks)]
    for arc, child in enumerate(quotient.network.ends(phase)[1].tolist()):
        arcs[child].append(arc)
    return arcs
