"""When to believe that a link has changed. Bad news counts at once, and good news only when it lasts."""

import statistics
from collections import Counter, deque
from dataclasses import dataclass

from synth.repairs.diagnosis import Finding
from synth.runtime.adaptive.localisation import SLOW, Pair

RECHECK_S, LONGEST_S = 2.0, 600.0
REST_PER_PROBE = 20  # probes hold up the job, so they get a twentieth of its time
GOOD_CHECKS = 2  # in a row. Every relapse doubles the time between them
MAX_DOUBLINGS = 6
SUDDEN = 3.0


@dataclass
class TrackedFault:
    finding: Finding
    due_s: float  # for the next check
    good_checks: int = 0


class FaultTable:
    """The faults that are believed in. After a probe, the job runs `rest_per_probe` times as long."""

    def __init__(self, rest_per_probe: float = REST_PER_PROBE) -> None:
        self._rest_per_probe = rest_per_probe
        self.entries: list[TrackedFault] = []
        self._recoveries: Counter[int | Pair] = Counter()

    @property
    def factors(self) -> dict[int, float]:
        return {cable: factor for fault in self.entries for cable, factor in fault.finding.factors.items()}

    @property
    def dead_pairs(self) -> frozenset[Pair]:
        return frozenset(fault.finding.probe_pair for fault in self.entries if not fault.finding.bytes_per_s)

    def open(self, finding: Finding, now_s: float) -> None:
        """It takes the place of earlier findings on the same cables."""
        self.entries = [fault for fault in self.entries if not _subjects(fault.finding) & _subjects(finding)]
        self.entries.append(TrackedFault(finding, now_s + RECHECK_S))

    def unchanged(self, fault: TrackedFault, now_s: float, cost_s: float) -> None:
        """The route is no better, by a probe that held up the job for `cost_s`."""
        fault.good_checks, fault.due_s = 0, now_s + max(RECHECK_S, self._rest_per_probe * cost_s)

    def improved(self, fault: TrackedFault, finding: Finding | None, now_s: float) -> None:
        """The route is faster than was believed: by `finding`, or with None at its full rate."""
        subjects = _subjects(fault.finding)
        relapses = min(max(self._recoveries[subject] for subject in subjects), MAX_DOUBLINGS)
        fault.good_checks, fault.due_s = fault.good_checks + 1, now_s + RECHECK_S * 2**relapses
        if fault.good_checks >= GOOD_CHECKS:
            self.entries.remove(fault)
            self._recoveries.update(subjects)
            if finding is not None:
                self.open(finding, now_s)


def _subjects(finding: Finding) -> set[int | Pair]:
    return set(finding.factors) or {finding.probe_pair}


class SlowdownDetector:
    """Whether late connections are worth a probe. Where they are always late, that is asked less and less."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=16)
        self._quiet_until_s, self._quiet_s = 0.0, 0.0

    def should_probe(self, lateness: float, now_s: float) -> bool:
        """`lateness` is how many times too long a call took. After a false alarm, it must jump."""
        earlier = list(self._recent)
        self._recent.append(lateness)
        if now_s >= self._quiet_until_s:
            return lateness > SLOW
        return len(earlier) > 1 and min(lateness, earlier[-1]) > max(
            SLOW, SUDDEN * statistics.median_low(earlier)
        )

    def refuted(self, now_s: float, cost_s: float) -> None:
        """Probes that held up the job for `cost_s` found nothing, so back off."""
        self._quiet_s = min(max(2 * self._quiet_s, REST_PER_PROBE * cost_s), LONGEST_S)
        self._quiet_until_s = now_s + self._quiet_s
        self._recent = deque([self._recent[-1]], self._recent.maxlen)

    def confirmed(self) -> None:
        self._quiet_until_s = self._quiet_s = 0.0
