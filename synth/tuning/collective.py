"""The seeds for one collective: the routing that fills the links, those of few hops, and the textbook's."""

import logging
import math
from collections.abc import Iterable
from itertools import chain

from synth.model.units import format_size
from synth.solvers.params import BANDWIDTH_SIZE_BYTES, CLOSE_TO_BOUND
from synth.solvers.proposal import Goal
from synth.solvers.scheduling.seeds import PipelinedSeed, RoutedSeed, Seed, Seeds
from synth.tuning import params
from synth.tuning.candidate import Scored
from synth.tuning.evaluator import Evaluator
from synth.tuning.floors import Floor
from synth.tuning.search import Search

log = logging.getLogger(__name__)


class CollectiveTuning:
    def __init__(self, seeds: Seeds, evaluator: Evaluator, size_bytes: int) -> None:
        self._seeds, self._evaluator, self._size_bytes = seeds, evaluator, size_bytes
        self._search = Search(evaluator)
        self._routings: dict[object, Seed] = {}
        self._bound_s = evaluator.bound.certificate.time_s(size_bytes)
        log.info("scheduling links for %s", format_size(size_bytes))
        self._survey(Goal.BANDWIDTH)
        if size_bytes < BANDWIDTH_SIZE_BYTES or not self.best:
            self._survey(Goal.LATENCY)
        for goal in (Goal.PIPELINE, Goal.TEXTBOOK):
            if not self.best:
                self._survey(goal)

    @property
    def best(self) -> Scored | None:
        return self._search.best

    @property
    def others(self) -> list[Scored]:
        return [second] if (second := self._search.runner_up) else []

    def refined(self, effort: float = 1.0) -> Scored | None:
        is_large = self._size_bytes >= (BANDWIDTH_SIZE_BYTES if effort < 1 else params.PIPELINED_BYTES)
        if is_large and self._search.gap > params.WIDE_GAP:
            self._add_pipelines(effort)
        routed = [seed for seed in self._search.seeds if isinstance(seed, RoutedSeed)][:2]
        self._add(chain((each for seed in routed for each in seed.in_lockstep()), self._seeds[Goal.TEXTBOOK]))
        self._search.run(effort)
        if effort >= 1:  # a part of a range serves many sizes, and an order is improved for one
            self._search.optimise_order()
        return self.best

    def _add_pipelines(self, effort: float) -> None:
        """Their schedules can be long, so they bring work for their first few tries."""
        if not self._evaluator.deadline.passed():
            seeds = [seed for seed in self._seeds[Goal.PIPELINE] if isinstance(seed, PipelinedSeed)]
            self._search.add(seeds)
            work = sum(seed.work_in(seed.whole_bytes / size) for seed in seeds for size, _ in seed.starts)
            self._search.extend(min(effort * params.BUDGET, 3 * work))

    def _survey(self, goal: Goal) -> None:
        self._add(self._seeds[goal])
        self._search.run(params.SURVEY_EFFORT)

    def _add(self, seeds: Iterable[Seed]) -> None:
        best, evaluator, most_link_s = self.best, self._evaluator, math.inf
        if best and self._size_bytes >= params.FILLED_BYTES:
            most_link_s = max(best.prediction.link_time_s, self._bound_s / CLOSE_TO_BOUND) * (1 + 1e-9)
        floor_s = min(Floor(self._bound_s).time_s(each, evaluator.problem) for each in evaluator.protocols)
        if self._search.could_gain(floor_s):
            self._search.add(filter(self._is_eligible, seeds), most_link_s)

    def _is_eligible(self, seed: Seed) -> bool:
        if not isinstance(seed, RoutedSeed):
            return self._evaluator.within_incast(seed.proposal.schedules)
        return self._routings.setdefault(seed.proportions, seed) is seed
