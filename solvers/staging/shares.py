"""The linear program that divides the buffer among lanes, and each lane among trees in each class of host.

    minimise    T + BALANCE * (sum over kinds k of T[k]) + LEVEL_COST * (the mean levels of the trees)
    subject to  load[r] <= T[kind of r] <= T                    for each row r
                sum of the lanes' shares = 1
                sum over its trees in a class = a lane's share  for each lane and class

Times are in units of the bound. A *kind* is the healthy hosts' rows of one rate, or all rows of one odd
class. The pipeline fills at the pace of every stage, so each kind is balanced, even where it has slack.
An odd class gains nothing below ODD_SHARE. Its own T[k] also gives every odd class prices in each round of
column generation, where T alone would price only the worst.
"""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from synth.model.arrays import Floats, Ints, distinct_columns
from synth.model.collective import NONE
from synth.solvers.backends.lp import LinearProgram
from synth.solvers.baselines.cluster import NotApplicableError
from synth.solvers.deadline import Deadline
from synth.solvers.staging.host_trees import HostTrees, cheap_trees
from synth.solvers.staging.lanes import SOURCE, Lanes

log = logging.getLogger(__name__)

BALANCE, LEVEL_COST = 0.03, 0.01
ODD_SHARE = 0.85  # of the bound's time. A link that serves one stage is idle while the others fill and drain
HOP_GAIN = 0.005  # that one more hop in the hosts must bring
LANE_GAIN, REGROUPED_GAIN = (
    0.003,
    0.03,
)  # likewise second lanes on the rails, and those with peers of their own
_MOST_ROUNDS, _PATIENCE, _LEAST_GAIN = 60, 4, 2e-4


@dataclass(frozen=True, eq=False, kw_only=True)
class HostTree:
    lane: int
    host_class: int
    parent: Ints
    level: Ints
    most_hops: int  # that trees were allowed when this one was found
    usage: tuple[Ints, Floats] = field(repr=False)
    in_switch: bool = False


@dataclass(frozen=True, eq=False)
class Shares:
    """Parts of the buffer."""

    lanes: Lanes
    trees: dict[HostTree, float]
    time: float  # of the busiest row


class KindProgram:
    """The objective's first two terms. Row r of the program is the classes' row r."""

    def __init__(self, row_class: Ints, row_rate: Ints, healthy: np.ndarray) -> None:
        self.program = program = LinearProgram()
        odd = ~np.append(healthy, True)[row_class]
        kinds, kind = distinct_columns(
            np.array([odd, np.where(odd, row_class, 2 * row_rate + (row_class == NONE))])
        )
        for floor in odd.tolist():
            program.add_row(high=ODD_SHARE * floor)
        limits = [program.add_row(high=-ODD_SHARE * floor) for floor in kinds[0].tolist()]
        program.add_column([(limit, -1.0) for limit in limits], cost=1.0)
        self.costs = [1.0]
        for number, limit in enumerate(limits):
            self.costs.append(BALANCE / (kinds[0].sum() if kinds[0, number] else 1))
            rows = np.flatnonzero(kind == number).tolist()
            program.add_column([(limit, 1.0), *((row, -1.0) for row in rows)], self.costs[-1])

    def add_column(self, terms: list[tuple[int, float]], cost: float = 0.0) -> int:
        self.costs.append(cost)
        return self.program.add_column(terms, cost)


def best_shares(lanes: Lanes, deadline: Deadline) -> Shares:
    """A lane enters the program only once the prices show that it helps."""
    return _Generation(lanes).run(deadline)


class _Generation:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes, classes = lanes, lanes.classes
        self._master = KindProgram(classes.row_class, classes.row_rate, lanes.healthy | lanes.has_root)
        self._total = self._master.program.add_row(low=1.0, high=1.0)
        self._class_rows: dict[int, list[int]] = {}
        self._columns: dict[HostTree, int] = {}
        self._most_hops = 1
        self._known: set[tuple[int, int, bytes]] = set()
        odd = ~(lanes.healthy | lanes.has_root)
        self._level_cost = LEVEL_COST / np.where(odd, odd.sum(), 1)

    def run(self, deadline: Deadline) -> Shares:
        """A level costs the pipeline the same however little takes it, so each must bring a gain."""
        if not self._lanes.all:
            raise NotApplicableError("it needs a rail that serves the root")
        best: Shares | None = None
        for hops in range(1, self._lanes.classes.places + 1):
            self._most_hops = hops
            if self._columns or self._start():
                found = self._generate(deadline)
                if best and found.time * (1 + HOP_GAIN) > best.time:
                    break
                if (best := found).time <= 1 + HOP_GAIN or deadline.passed():
                    break
        if best is None:
            raise NotApplicableError("it needs a way from a rail to every GPU")
        return self._pruned(best)

    def _start(self) -> bool:
        """With each rail's largest core."""
        trees = self._cheapest(np.zeros(len(self._lanes.classes.row_class)))
        usable = np.flatnonzero(np.isfinite(trees.cost).all(axis=1)).tolist()
        for lane in {
            (self._lanes.all[k].rail, self._lanes.all[k].in_switch): k for k in reversed(usable)
        }.values():
            self._add_lane(lane, trees)
        return bool(usable)

    def _generate(self, deadline: Deadline) -> Shares:
        objectives = list[float]()
        while True:
            values, duals = self._master.program.solve()
            objectives.append(float(values @ self._master.costs))
            log.debug("staged: %.4f of the bound's time, with %d trees", values[0], len(self._columns))
            stalled = (
                len(objectives) > _PATIENCE and objectives[-1 - _PATIENCE] - objectives[-1] < _LEAST_GAIN
            )
            if (
                stalled
                or len(objectives) == _MOST_ROUNDS
                or deadline.passed()
                or not self._add_cheaper(duals)
            ):
                return self._shares(values)

    def _shares(self, values: Floats) -> Shares:
        used = {tree: float(values[k]) for tree, k in self._columns.items() if values[k] > 1e-9}
        return Shares(self._lanes, used, float(values[0]))

    def _pruned(self, full: Shares) -> Shares:
        """Each lane costs every gateway on its rail further peers. The smallest go while little is lost."""
        program, best = self._master.program, full
        deepest = max(tree.most_hops for tree in full.trees)
        program.drop(k for tree, k in self._columns.items() if tree.most_hops > deepest)
        while True:
            volumes = defaultdict[int, float](float)
            for tree, share in best.trees.items():
                volumes[tree.lane] += share
            rails = Counter(self._lanes.all[lane].rail for lane in volumes)
            if not (spare := [lane for lane in volumes if rails[self._lanes.all[lane].rail] > 1]):
                return best
            regrouped = any(self._lanes.is_regrouped(self._lanes.all[lane]) for lane in spare)
            del volumes[min(spare, key=volumes.__getitem__)]
            program.drop(k for tree, k in self._columns.items() if tree.lane not in volumes)
            if (found := self._shares(program.solve()[0])).time > full.time * (
                1 + (REGROUPED_GAIN if regrouped else LANE_GAIN)
            ):
                return best
            best = found

    def _cheapest(self, prices: Floats) -> HostTrees:
        classes = self._lanes.classes
        present = classes.ranks[classes.first] != NONE
        return cheap_trees(
            *self._lanes.costs(prices), self._lanes.sources, present, self._level_cost, self._most_hops
        )

    def _add_cheaper(self, duals: Floats) -> bool:
        prices = np.maximum(-duals[: len(self._lanes.classes.row_class)], 0.0)
        trees, before = self._cheapest(prices), len(self._columns)
        for lane, rows in self._class_rows.items():
            for host_class in np.flatnonzero(trees.cost[lane] < duals[rows] - 1e-9).tolist():
                self._add_tree(lane, host_class, trees)
        cost = self._lanes.core_usage.row_sums(prices) + trees.cost.sum(axis=1)
        helpful = [k for k in np.argsort(-cost).tolist() if cost[k] < duals[self._total] - 1e-9]
        for lane in {self._lanes.all[k].rail: k for k in helpful if k not in self._class_rows}.values():
            self._add_lane(lane, trees)
        return len(self._columns) > before

    def _add_lane(self, lane: int, trees: HostTrees) -> None:
        rows = [self._master.program.add_row(low=0.0, high=0.0) for _ in trees.cost[lane]]
        self._class_rows[lane], (usage,) = rows, self._lanes.core_usage.take(np.array([lane])).lists()
        self._master.add_column([(self._total, 1.0), *((row, -1.0) for row in rows), *usage])
        for host_class, source in enumerate(self._lanes.sources[lane].tolist()):
            self._add_tree(lane, host_class, trees)
            if star := self._lanes.switched_stars.get((host_class, source)):
                parent = np.where(trees.parent[lane, host_class] == NONE, NONE, source)
                parent[source], own = SOURCE, (star.column, star.value)
                self._add(
                    HostTree(
                        lane=lane,
                        host_class=host_class,
                        parent=parent,
                        level=(parent >= 0) * 1,
                        most_hops=1,
                        usage=own,
                        in_switch=True,
                    )
                )

    def _add_tree(self, lane: int, host_class: int, trees: HostTrees) -> None:
        parent, level = trees.parent[lane, host_class].copy(), trees.level[lane, host_class].copy()
        if (key := (lane, host_class, parent.tobytes())) not in self._known:
            self._known.add(key)
            usage = self._lanes.tree_usage(self._lanes.all[lane], host_class, parent)
            self._add(
                HostTree(
                    lane=lane,
                    host_class=host_class,
                    parent=parent,
                    level=level,
                    most_hops=self._most_hops,
                    usage=usage,
                )
            )

    def _add(self, tree: HostTree) -> None:
        rows, times = tree.usage
        terms = [
            (self._class_rows[tree.lane][tree.host_class], 1.0),
            *zip(rows.tolist(), times.tolist(), strict=True),
        ]
        self._columns[tree] = self._master.add_column(
            terms, float(self._level_cost[tree.host_class] * tree.level.max())
        )
