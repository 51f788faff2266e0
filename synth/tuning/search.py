"""The one search, over all seeds at one size: the seed that promises most gets the next try.

A seed with the best time t and the floor f is hoped to reach

    t - min(t - f, MOST_GAP * t) * REACH * DECAY ** (failures / effort)

where an effort above 1 also raises the reach, and an untried seed is taken to be as good as the best of all.
A try is made if the hope is below the best time of all by LEAST_GAIN + its work / (WORK_PER_GAIN * effort),
and the work is within BUDGET * effort. So the search ends at once where a schedule is close to every floor,
and lasts where the gap is wide. A routing that has not been cut into pieces can be several times too slow,
so if it is far from its floor or about to be given up, its first pipelined cut is hoped to close REACH
of the whole gap.
"""

import math
import time
from collections.abc import Iterable, Iterator

from synth.solvers.scheduling.seeds import Seed
from synth.tuning import params
from synth.tuning.candidate import Scored
from synth.tuning.evaluator import Evaluator
from synth.tuning.local_search import LocalSearch, Move, searches_around


class Search:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._work = evaluator, 0.0
        self._searches: list[LocalSearch] = []
        self._timed_work, self._seconds = 0, 0.0  # of the tries so far. Only a time limit looks at them
        self._seen: set[object] = set()

    @property
    def best(self) -> Scored | None:
        leader = self._leader
        return leader.best if leader else None

    @property
    def runner_up(self) -> Scored | None:
        """The best seed's best at another size of piece."""
        if (leader := self._leader) is None:
            return None
        pieces = min(leader.found, key=lambda point: leader.cost(leader.found[point])).pieces
        others = (each for point, each in leader.found.items() if point.pieces != pieces)
        return min(others, key=leader.cost, default=None)

    @property
    def seeds(self) -> list[Seed]:
        """Those that have given a schedule, the best first."""
        found = [(search.best.cost, search.seed) for search in self._searches if search.best]
        return [seed for _, seed in sorted(found, key=lambda pair: pair[0])]

    @property
    def gap(self) -> float:
        """The part of the best time by which it is above its seed's floor."""
        leader = self._leader
        return 1 - leader.floor_s / leader.best.prediction.time_s if leader and leader.best else 1.0

    def extend(self, work: float) -> None:
        """Allow so much more work."""
        self._work -= work

    def could_gain(self, floor_s: float) -> bool:
        """Whether a seed with this floor would be tried."""
        if (best := self.best) is None:
            return True
        gain = params.REACH * (1 - floor_s / best.prediction.time_s)
        return gain >= params.LEAST_GAIN and not self._evaluator.deadline.passed()

    def add(
        self, seeds: Iterable[Seed], most_link_s: float = math.inf, piece_bytes: float | None = None
    ) -> None:
        """Take in seeds.

        Args:
            seeds: They are drawn only until time is up.
            most_link_s: A seed whose busiest link takes longer is left out.
            piece_bytes: At which they start. By default, the size that has done best so far.
        """
        leader = self._leader
        piece_bytes = piece_bytes or (leader.piece_bytes if leader else None)
        for seed in seeds:
            for search in searches_around(self._evaluator, seed, piece_bytes):
                if search.link_time_s <= most_link_s and self.could_gain(search.link_time_s):
                    self._searches.append(search)
            if leader and self._evaluator.deadline.passed():
                break

    def run(self, effort: float = 1.0) -> Scored | None:
        """Go on until no try is worth its work at this effort, and give the best: at 0, the first."""
        while offer := max(self._offers(effort), key=lambda each: each[0], default=None):
            _, search, move = offer
            known, before, started = len(search.found), self._evaluator.work, time.monotonic()
            search.make(move, self.best)
            self._work += self._evaluator.work - before
            self._timed_work += self._evaluator.work - before
            self._seconds += time.monotonic() - started
            if (scored := search.found.get(move.point)) and not self._is_new(scored, search) and not known:
                search.close()
        return self.best

    def optimise_order(self) -> None:
        """Last of all, let CP-SAT order the links for the best seed that has an order to choose."""
        routed = [(each.best.cost, each) for each in self._searches if each.best and not each.is_fixed]
        if not routed or not (best := self.best):
            return
        search = min(routed, key=lambda pair: pair[0])[1]
        assert search.best
        time_s = search.best.prediction.time_s
        gain = 1 - (time_s - search.gap_s(time_s) * params.ORDER_REACH) / best.prediction.time_s
        for move in search.optimising_moves():
            if move.work <= gain * params.WORK_PER_GAIN and self._has_time_for(move):
                search.make(move, self.best)

    def _has_time_for(self, move: Move) -> bool:
        """A try cannot be stopped midway, and writing and verifying its schedule take about as long again."""
        needed_s = 2 * move.work * self._seconds / max(self._timed_work, 1)
        return not self._evaluator.deadline.passed(needed_s)

    def _is_new(self, scored: Scored, search: LocalSearch) -> bool:
        """A seed that starts with just the time of another is a relabelling of it, and one is enough."""
        schedule, count = scored.candidate.schedules[0], len(self._seen)
        transfers = len(schedule.transfers) * len(schedule.symmetry)
        self._seen.add((search.is_fixed, transfers, f"{scored.prediction.time_s:.9e}"))
        return len(self._seen) > count

    def _offers(self, effort: float) -> Iterator[tuple[float, LocalSearch, Move]]:
        """Each seed's next move, with the gain that is hoped of it beyond the price of its work."""
        if (best := self.best) is None:
            yield from (
                (-each.floor_s, each, move) for each in self._searches if (move := each.next_move(math.inf))
            )
            return
        best_s, left = best.prediction.time_s, effort * params.BUDGET - self._work
        if left <= 0 or self._evaluator.deadline.passed():
            return
        for search in self._searches:
            time_s = search.best.prediction.time_s if search.best else best_s
            reach = min(1.0, params.REACH * max(1.0, effort)) * params.DECAY ** (search.failures / effort)
            gain = 1 - (time_s - search.gap_s(time_s) * reach) / best_s - params.LEAST_GAIN
            offers = [(gain, search.next_move(min(left, gain * params.WORK_PER_GAIN * effort)))]
            if not search.is_fixed and (gain <= 0 or time_s > 2 * search.floor_s):
                gain = 1 - (time_s - (time_s - search.floor_s) * params.REACH) / best_s - params.LEAST_GAIN
                offers.append((gain, search.pipelining_move()))
            for gain, move in offers:
                worth = min(left, gain * params.WORK_PER_GAIN * effort)
                if move and gain > 0 and move.work <= worth and self._has_time_for(move):
                    yield gain - move.work / params.WORK_PER_GAIN / effort, search, move

    @property
    def _leader(self) -> LocalSearch | None:
        """That of least cost, unless a fixed algorithm is clearly faster."""
        found = [(search.best, search) for search in self._searches if search.best]
        if not found:
            return None
        fixed = [pair for pair in found if pair[1].is_fixed]
        fastest = min(fixed, key=lambda pair: pair[1].cost(pair[0]), default=None)
        if fastest and len(fixed) == len(found):
            return fastest[1]
        cheapest = min(found, key=lambda pair: pair[0].cost)
        clear_s = cheapest[0].prediction.time_s * (1 - params.CLEAR_GAIN)
        return fastest[1] if fastest and fastest[0].prediction.time_s < clear_s else cheapest[1]
