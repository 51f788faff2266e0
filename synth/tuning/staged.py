"""The search at one size where a staged schedule competes. Its simulator leaves it nothing to tune."""

from collections.abc import Callable

from synth.emit.lowering.channels import ChannelPolicy
from synth.solvers.proposal import Proposal
from synth.tuning.candidate import Scored
from synth.tuning.collective import CollectiveTuning
from synth.tuning.evaluator import Evaluator
from synth.tuning.repair import RepairTuning


class StagedTuning:
    """`others` starts the search among the other methods, which runs unless the proposal meets its aim."""

    def __init__(
        self,
        proposal: Proposal,
        evaluator: Evaluator,
        size_bytes: int,
        others: Callable[[], CollectiveTuning | RepairTuning],
    ) -> None:
        candidate = evaluator.candidate(proposal.schedules, ChannelPolicy(), size_bytes)
        assert candidate, "a plan has no limits"
        self._staged = evaluator.scored(candidate, proposal, size_bytes)
        enough = proposal.meets_aim or evaluator.bound.is_unlisted or evaluator.deadline.passed()
        self._rival = None if enough else others()

    @property
    def best(self) -> Scored | None:
        return self._faster(self._rival.best if self._rival else None)

    @property
    def others(self) -> list[Scored]:
        return self._rival.others if self._rival else []

    def refined(self, effort: float = 1.0) -> Scored | None:
        return self._faster(self._rival.refined(effort) if self._rival else None)

    def _faster(self, rival: Scored | None) -> Scored:
        return rival if rival and rival.prediction.time_s <= self._staged.prediction.time_s else self._staged
