"""The search at one size where a staged schedule competes."""

from functools import cached_property

from synth.emit.lowering.channels import ChannelPolicy
from synth.solvers.proposal import Goal
from synth.solvers.scheduling.seeds import Seeds
from synth.tuning.buffer_size import with_best_buffer
from synth.tuning.candidate import Scored, SizeRange
from synth.tuning.collective import CollectiveTuning
from synth.tuning.evaluator import Evaluator

_NEAR_BOUND = 0.85  # without symmetry, the other methods' files take long to tune and seldom come nearer


class StagedTuning:
    """The other methods run unless they could gain little. Their search starts when it is first asked for."""

    def __init__(self, seeds: Seeds, evaluator: Evaluator, size_bytes: int) -> None:
        self._seeds, self._evaluator, self._size_bytes = seeds, evaluator, size_bytes
        found, policy = [], ChannelPolicy(phases_apart=True)
        for proposal in (seed.proposal for seed in seeds[Goal.STAGED]):
            allowed = evaluator.within_incast(proposal.schedules)
            if allowed and (candidate := evaluator.candidate(proposal.schedules, policy, size_bytes)):
                found.append(evaluator.scored(candidate, proposal, size_bytes))
                if evaluator.target.exports:
                    break
        self.staged = min(found, key=lambda each: each.prediction.time_s, default=None)

    @cached_property
    def _rival(self) -> CollectiveTuning | None:
        evaluator, staged = self._evaluator, self.staged
        if evaluator.bound.is_unlisted or (
            staged and (staged.proposal.meets_aim or evaluator.deadline.passed())
        ):
            return None
        bound_s = evaluator.certificate.time_s(self._size_bytes)
        if staged and evaluator.target.exports and bound_s >= _NEAR_BOUND * self._time_s(staged):
            return None
        return CollectiveTuning(self._seeds, evaluator, self._size_bytes)

    @property
    def best(self) -> Scored | None:
        return self._faster(self._rival.best if self._rival else None)

    @property
    def others(self) -> list[Scored]:
        return self._rival.others if self._rival else []

    def refined(self, effort: float = 1.0) -> Scored | None:
        return self._faster(self._rival.refined(effort) if self._rival else None)

    def _faster(self, rival: Scored | None) -> Scored | None:
        return min(rival, self.staged, key=self._time_s) if rival and self.staged else rival or self.staged

    def _time_s(self, scored: Scored) -> float:
        """Stages fill their pipeline by passes, so they gain the most from a small buffer."""
        evaluator, alone = self._evaluator, SizeRange(scored, self._size_bytes, self._size_bytes)
        return with_best_buffer([alone], evaluator.problem, evaluator.deadline)[0].prediction.time_s
