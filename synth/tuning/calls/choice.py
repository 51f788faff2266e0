"""For each size, the fastest among the stock call, stages in some number of slices, and sends."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from synth.emit.lowering.channels import ChannelPolicy
from synth.model.pair_loads import PairLoads
from synth.model.plan import StockCalls, Way
from synth.model.schedule import Schedule
from synth.solvers.baselines.cluster import NotApplicableError
from synth.solvers.proposal import Proposal
from synth.solvers.staging.stock_shapes import stock_shapes
from synth.tuning.calls.simulator import CallsModel, CallsSimulator
from synth.tuning.candidate import Scored, SizeRange
from synth.tuning.evaluator import Evaluator

log = logging.getLogger(__name__)

_STAGES = [StockCalls(Way.STAGES, slices) for slices in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)]
_LEAST_GAIN = 1.01  # for which a plan leaves stock, or takes more slices or a less plain shape


class _Choice(NamedTuple):
    schedule: Schedule
    calls: StockCalls


class CallsTuning:
    """Every range has a schedule, even where the stock call wins, so the plan also runs on other engines."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._problem = evaluator, evaluator.problem
        self._model = CallsModel(evaluator.topology, evaluator.certificate, evaluator.routes)

    def ranges(self, search: Callable[[], Sequence[SizeRange]]) -> list[SizeRange]:
        """`search` finds the schedules of the target `plan`. A cluster that has stages does without them."""
        schedules = []
        with suppress(NotApplicableError):
            for schedule in self._shapes():
                if self._time_s(_Choice(schedule, StockCalls(Way.STAGES)), 1) < math.inf:
                    schedules.append(schedule)
                if schedules and self._evaluator.deadline.passed():
                    break
        tuned = [] if schedules and self._model.stock.cluster.hosts > 1 else search()
        proposals = {each: Proposal(method="staged", schedules=(each,)) for each in schedules}
        proposals |= {each.schedule: each.scored.proposal for each in tuned}
        chosen = {}
        for size in self._problem.judged_sizes if self._problem.is_range else [self._problem.max_bytes]:
            sent = [each.schedule for each in tuned if each.min_bytes <= size <= each.max_bytes]
            chosen[size] = self._fastest(schedules, sent, size)
        return self._ranges(chosen, proposals)

    def _shapes(self) -> Iterator[Schedule]:
        """The library picks a subgroup's pairs itself, so it cannot be kept to those that still talk."""
        evaluator, problem = self._evaluator, self._problem
        restricted = problem.initial is not None and problem.initial.usable is not None
        if restricted or problem.method not in (None, "staged"):
            return
        log.info("staging")
        bound, most = evaluator.bound, problem.target.max_chunks
        proof = bound.base or bound.certificate
        for schedule in stock_shapes(bound.router, proof, most, evaluator.deadline, bound.staging):
            routed = PairLoads.of(schedule).time_s(evaluator.routes, evaluator.topology) < math.inf
            if routed and evaluator.within_incast([schedule]):
                yield schedule

    def _time_s(self, choice: _Choice, size_bytes: int) -> float:
        return self._model.predict(*choice, size_bytes).time_s

    def _fastest(self, staged: Sequence[Schedule], sent: Sequence[Schedule], size_bytes: int) -> _Choice:
        best = _Choice([*sent, *staged][0], StockCalls(Way.STOCK))
        best_s = self._time_s(best, size_bytes)
        for schedule in (*staged, *sent):
            times_s: list[float] = []
            for calls in _STAGES if schedule in staged else [StockCalls(Way.SENDS)]:
                choice = _Choice(schedule, calls)
                times_s.append(self._time_s(choice, size_bytes))
                if times_s[-1] * _LEAST_GAIN < best_s:
                    best, best_s = choice, times_s[-1]
                if len(times_s) > 2 and min(times_s[:-2]) <= min(times_s[-2:]):
                    break
        return best

    def _ranges(self, chosen: dict[int, _Choice], proposals: dict[Schedule, Proposal]) -> list[SizeRange]:
        """Between a size that the stock call wins and one that it loses, it is the safe choice."""
        problem, runs = (
            self._problem,
            [(key, list(sizes)) for key, sizes in groupby(chosen, chosen.__getitem__)],
        )
        starts = [problem.min_bytes if problem.is_range else problem.max_bytes // 2]
        for (_, before), (choice, sizes) in pairwise(runs):
            starts.append(before[-1] + 1 if choice.calls.way is Way.STOCK else sizes[0])
        starts.append((problem.max_bytes if problem.is_range else 2 * problem.max_bytes) + 1)
        return [
            SizeRange(self._scored(choice, proposals[choice.schedule], sizes[-1]), start, end - 1)
            for (choice, sizes), start, end in zip(runs, starts, starts[1:], strict=False)
        ]

    def _scored(self, choice: _Choice, proposal: Proposal, size_bytes: int) -> Scored:
        evaluator, (schedule, calls) = self._evaluator, choice
        candidate = evaluator.candidate([schedule], ChannelPolicy(), size_bytes)
        assert candidate, "a plan has no limits"
        simulator = CallsSimulator(self._model, schedule, calls, candidate.simulator)
        return Scored(
            candidate=replace(candidate, simulator=simulator),
            protocol=evaluator.protocols[0],
            prediction=simulator.predict(size_bytes, evaluator.protocols[0]),
            proposal=replace(proposal, method="stock") if calls.way is Way.STOCK else proposal,
            calls=calls,
        )
