"""The linear program that also pays for filling and draining the pipeline.

    minimise    T + EXCESS_COST * max(e) + RELIEF_COST * mean(e) + HEIGHT_COST * (the data's mean height)
    subject to  load[r] + margin[r] <= T + e[r]   for each row r
                load[r] <= T <= cap               for each row r of links

A row's margin is how long it stands idle in a call, while the first message comes and the last one goes on.
A tree's height is the time of its longest chain of hops.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from synth.model.arrays import Floats
from synth.solvers.deadline import Deadline
from synth.solvers.pricing.short_trees import ShortTrees
from synth.solvers.quotient import Column, Quotient
from synth.solvers.relaxation.master import ONCE, ColumnPool, Master

log = logging.getLogger(__name__)

_HEIGHT_COST = 0.5  # links carry other trees while one fills, so only a part of its height is lost
_EXCESS_COST = 0.5
_RELIEF_COST = 0.3  # so that a row keeps its margin where it can, even if another cannot
_MOST_ROUNDS, _PATIENCE, _LEAST_GAIN = 60, 10, 1e-3
_MOST_ENTRIES = 150_000
_LEAST_BATCH, _MOST_BATCH = 8, 64  # trees that are improved at once
_BATCH_ARCS = 100_000  # trees times arcs, in one step of the local search
_CENTRAL_OWNERS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline:
    """What the pipeline costs, in the quotient's units of time."""

    quotient: Quotient  # its rows of links, and then rows of thread blocks
    link_rows: int
    margins: Floats  # of each row
    trees: Sequence[ShortTrees]  # for each phase, with the time of a hop as each arc's length

    def heights(self, columns: Sequence[Column]) -> Floats:
        heights = np.zeros(len(columns))
        for phase, trees in enumerate(self.trees):
            if own := [k for k, column in enumerate(columns) if column.phase == phase]:
                heights[own] = trees.heights(np.array([columns[k].arcs for k in own]))
        return heights


@dataclass(frozen=True, eq=False, kw_only=True)
class PipelinedRouting:
    amounts: dict[Column, float]
    time: float  # of the busiest link
    limits: Floats  # on each row's load


def pipelined_routing(
    pipeline: Pipeline, known: Iterable[Column], cap: float, deadline: Deadline
) -> PipelinedRouting:
    """Generate columns, starting from `known` ones that can keep every link within the `cap`."""
    quotient, margins, keep_s = pipeline.quotient, pipeline.margins, deadline.part(0.5)
    master = Master(quotient.rows, [(margins, ONCE)])
    excess = _add_excess(master, pipeline, cap)
    pool, pricing, objectives = ColumnPool(master, quotient), _Pricing(pipeline), []
    first = [*known, *pricing.explorers]
    pool.offer(first, improving=False, costs=pricing.height_costs(first))
    while True:
        time = master.solve()[0]
        amounts = {column: amount for column, amount in pool.routing.amounts.items() if amount > 1e-9}
        heights = pricing.height_costs(list(amounts)) @ list(amounts.values())
        objectives.append(time + _EXCESS_COST * master.values[excess] + heights)
        log.debug("shallow trees: %.6g, of which the busiest link takes %.6g", objectives[-1], time)
        stalled = len(objectives) > _PATIENCE and objectives[-1] > objectives[-1 - _PATIENCE] * (
            1 - _LEAST_GAIN
        )
        if (
            stalled
            or master.rounds >= _MOST_ROUNDS
            or master.entries > _MOST_ENTRIES
            or deadline.passed(keep_s)
        ):
            break
        columns = pricing.columns(list(amounts), -np.array(master.duals[: quotient.rows]))
        pool.offer(columns, costs=pricing.height_costs(columns))
    limits = np.maximum(quotient.loads(amounts), time - margins)
    return PipelinedRouting(amounts=amounts, time=time, limits=limits)


def _add_excess(master: Master, pipeline: Pipeline, cap: float) -> int:
    """Give each row its relief e, which for a link is at most its margin. Returns the variable max(e)."""
    program = master.program
    program.add_row([(0, 1.0)], high=cap)
    excess = program.add_column(cost=_EXCESS_COST)
    for row, margin in enumerate(pipeline.margins.tolist()):
        relief = program.add_column([(row, -1.0)], cost=_RELIEF_COST / len(pipeline.margins))
        program.add_row([(relief, 1.0), (excess, -1.0)], high=0.0)
        if row < pipeline.link_rows:
            program.add_row([(relief, 1.0)], high=margin)
    return excess


class _Pricing:
    """New columns are neighbours of those in use, and of `explorers`, which start as shortest paths."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._draw = pipeline, np.random.default_rng(0)
        self._average, shortest = np.zeros(pipeline.quotient.rows), _shortest_trees(pipeline)
        self.explorers = shortest * -(-_MOST_BATCH // 4 * len(pipeline.trees) // len(shortest))
        self._batch = min(max(_LEAST_BATCH, _BATCH_ARCS // len(pipeline.quotient.network.arcs)), _MOST_BATCH)

    def height_costs(self, columns: Sequence[Column]) -> Floats:
        copies = self._pipeline.quotient.copies
        part = copies[[column.commodity for column in columns]] / copies.sum()
        return _HEIGHT_COST * part * self._pipeline.heights(columns)

    def columns(self, used: list[Column], duals: Floats) -> list[Column]:
        """At these prices on the rows and, since they swing from round to round, at their running average."""
        self._average = (self._average + duals) / 2
        phases = range(len(self._pipeline.trees))
        return [
            each
            for phase in phases
            for prices in (duals, self._average)
            for each in self._improved(used, phase, prices)
        ]

    def _improved(self, used: list[Column], phase: int, prices: Floats) -> list[Column]:
        quotient, draw = self._pipeline.quotient, self._draw
        exploring = draw.permutation([k for k, each in enumerate(self.explorers) if each.phase == phase])
        parents = [self.explorers[k] for k in exploring[: self._batch // 4]]
        own = [column for column in used if column.phase == phase]
        parents += [own[k] for k in np.resize(draw.permutation(len(own)), self._batch - len(parents))]
        cost = quotient.usage.row_sums(prices) * (quotient.copies.sum() / _HEIGHT_COST)
        trees = self._pipeline.trees[phase].improved(np.array([each.arcs for each in parents]), cost)
        columns = [
            each._replace(arcs=tuple(arcs)) for each, arcs in zip(parents, trees.tolist(), strict=True)
        ]
        for k, column in zip(exploring[: self._batch // 4], columns, strict=False):
            self.explorers[k] = column
        return columns


def _shortest_trees(pipeline: Pipeline) -> list[Column]:
    """Of every owner or, where shares are free, of the most central."""
    quotient = pipeline.quotient
    owners = np.array([each.owner for each in quotient.commodities])
    shortest = [trees.shortest(owners) for trees in pipeline.trees]
    chosen = np.arange(len(owners))
    if quotient.demand.collective.variable_shares:
        heights = sum(trees.heights(own) for trees, own in zip(pipeline.trees, shortest, strict=True))
        chosen = np.argsort(heights, kind="stable")[:_CENTRAL_OWNERS]
    return [
        Column(k, phase, tuple(own[k].tolist()))
        for phase, own in enumerate(shortest)
        for k in chosen.tolist()
    ]
