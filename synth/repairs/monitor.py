"""What a controller believes of a job's links, and the probes by which it comes to believe otherwise."""

import contextlib
import math
from collections.abc import Callable

from synth.repairs.damping import FaultTable
from synth.repairs.diagnosis import Diagnosis
from synth.repairs.job import BrokenProbeError, Job
from synth.repairs.replanning import Damage
from synth.runtime.adaptive.localisation import LinkMap, Pair

MAX_LOCALISATIONS = 4  # for one call's telemetry, or one survey
CHANGED = 1.5  # a rate that is within this factor of the believed one is the same


class Monitor:
    """`clock` gives the time in seconds."""

    def __init__(self, job: Job, link_map: LinkMap, faults: FaultTable, clock: Callable[[], float]) -> None:
        self._job, self._clock = job, clock
        self.diagnosis, self.faults = Diagnosis(job, link_map), faults

    @property
    def damage(self) -> Damage:
        return Damage(self.faults.factors, self.faults.dead_pairs)

    def confirm(self, suspect: Pair) -> bool:
        """Whether probes show a cable on that route to be slower than was believed."""
        known = self.faults.factors
        try:
            finding = self.diagnosis.localise_slow(suspect, known)
        except BrokenProbeError:
            return False
        if not finding or all(f * CHANGED > known.get(k, math.inf) for k, f in finding.factors.items()):
            return False
        self.faults.open(finding, self._clock())
        return True

    def survey(self) -> None:
        """Probe every cable, and look closer at the slowest routes that no known fault explains."""
        suspects, looks = self.diagnosis.survey(), 0
        for pair, rate in suspects.items():
            if looks < MAX_LOCALISATIONS and rate * CHANGED < self.diagnosis.allowed(
                pair, self.faults.factors
            ):
                looks += 1
                self.confirm(pair)

    def recheck(self) -> None:
        """The plan spares a faulty link, so its calls cannot show that the link has recovered."""
        fault = min(self.faults.entries, key=lambda fault: fault.due_s, default=None)
        if fault is None or fault.due_s > self._clock():
            return
        probe_pair, believed = fault.finding.probe_pair, fault.finding.bytes_per_s
        self._job.probing_s = 0.0
        with contextlib.suppress(BrokenProbeError):
            # Trying to connect holds up no call, so a link that has died meanwhile costs the job nothing.
            if self._job.reach([probe_pair])[0] and self._job.probe([probe_pair])[0] > CHANGED * believed:
                finding = self.diagnosis.localise_slow(probe_pair, self.faults.factors)
                self.faults.improved(fault, finding, self._clock())
                return
        self.faults.unchanged(fault, self._clock(), self._job.probing_s)
