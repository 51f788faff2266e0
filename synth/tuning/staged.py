"""The search at one size where a staged schedule competes."""

from collections.abc import Callable

from synth.emit.lowering.channels import ChannelPolicy
from synth.solvers.proposal import Proposal
from synth.tuning.buffer_size import with_best_buffer
from synth.tuning.candidate import Scored, SizeRange
from synth.tuning.collective import CollectiveTuning
from synth.tuning.evaluator import Evaluator
from synth.tuning.repair import RepairTuning

_NEAR_BOUND = 0.85  # without symmetry, the other methods' files take long to tune and seldom come nearer


class StagedTuning:
    """`others` starts the search among the other methods, which runs unless it could gain little."""

    def __init__(
        self,
        proposal: Proposal,
        evaluator: Evaluator,
        size_bytes: int,
        others: Callable[[], CollectiveTuning | RepairTuning],
    ) -> None:
        self._evaluator, self._staged = evaluator, None
        policy, bound_s = ChannelPolicy(phases_apart=True), evaluator.certificate.time_s(size_bytes)
        if candidate := evaluator.candidate(proposal.schedules, policy, size_bytes):
            self._staged = evaluator.scored(candidate, proposal, size_bytes)
        enough = self._staged and (
            proposal.meets_aim
            or evaluator.bound.is_unlisted
            or evaluator.deadline.passed()
            or (evaluator.target.exports and bound_s >= _NEAR_BOUND * self._time_s(self._staged))
        )
        self._rival = None if enough else others()

    @property
    def best(self) -> Scored | None:
        return self._faster(self._rival.best if self._rival else None)

    @property
    def others(self) -> list[Scored]:
        return self._rival.others if self._rival else []

    def refined(self, effort: float = 1.0) -> Scored | None:
        return self._faster(self._rival.refined(effort) if self._rival else None)

    def _faster(self, rival: Scored | None) -> Scored | None:
        return min(filter(None, (rival, self._staged)), key=self._time_s, default=None)

    def _time_s(self, scored: Scored) -> float:
        """Stages fill their pipeline by passes, so they gain the most from a small buffer."""
        evaluator, size_bytes = self._evaluator, scored.prediction.size_bytes
        (best,) = with_best_buffer(
            [SizeRange(scored, size_bytes, size_bytes)], evaluator.problem, evaluator.deadline
        )
        return best.prediction.time_s
