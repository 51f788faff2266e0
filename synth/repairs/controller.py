"""The process beside a running job. For the backend it is a `Planner`.

For an adaptive Communicator it watches the telemetry, finds faults, and proposes repaired plans.
"""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence

from synth.model.errors import NoScheduleError, SynthError
from synth.repairs.damping import FaultTable, SlowdownDetector
from synth.repairs.diagnosis import Finding
from synth.repairs.job import Job
from synth.repairs.monitor import MAX_LOCALISATIONS, Monitor
from synth.repairs.planner import serve
from synth.repairs.replanning import Damage, Replanner, describe
from synth.runtime.adaptive.localisation import LinkMap, Pair
from synth.runtime.adaptive.settings import require_adaptable
from synth.runtime.adaptive.telemetry import Connection

WATCH_S = 0.5
MIN_SWAP_GAIN = 1.15  # the busiest link's time under the current plans, over that under the new

log = logging.getLogger(__name__)


class Controller:
    """Keeps `job` on the best plans for its links. `clock` gives the time in seconds."""

    def __init__(self, job: Job, clock: Callable[[], float] = time.monotonic) -> None:
        require_adaptable(job.plans)
        first = job.plans[0]
        self._job, self._clock = job, clock
        self._link_map = LinkMap(first.topology, first.certificate.route_policy)
        self._faults, self._detector = FaultTable(), SlowdownDetector()
        self._monitor = Monitor(job, self._link_map, self._faults, clock)
        self._replanner = Replanner(job, self._link_map)
        self._running, self._considered = job.plans, Damage({}, frozenset())

    def step(self) -> None:
        """Read one call's telemetry, check what is suspect or due, and propose plans if need be."""
        connections, lost = self._job.watch(WATCH_S)
        if lost:
            self._rescue(lost)
            return
        self._look(connections)
        if self._damage == self._considered:
            self._monitor.recheck()
        if self._damage != self._considered:
            try:
                self._adapt()
            except NoScheduleError as error:
                log.warning("the job keeps its plan: %s", error)

    @property
    def _damage(self) -> Damage:
        return self._monitor.damage

    def _look(self, connections: Sequence[Connection]) -> None:
        """Telemetry names the suspects, and probes decide: a busy host also makes connections late."""
        capacity, started = self._replanner.capacity(self._damage), self._clock()
        if not connections or not self._detector.should_probe(
            self._link_map.lateness(connections, capacity), started
        ):
            return
        confirmed = False
        for _ in range(MAX_LOCALISATIONS):
            # One slow link holds up connections that do not cross it, so each finding may explain the rest.
            suspects = self._link_map.slow_links(connections, self._replanner.capacity(self._damage))
            if not suspects or not self._monitor.confirm(suspects[0].slowest[:2]):
                break  # the later ones are less suspect still
            confirmed = True
        if confirmed:
            self._detector.confirmed()
        else:
            self._detector.refuted(self._clock(), self._job.probing_s)

    def _rescue(self, lost: Sequence[Pair]) -> None:
        findings: list[Finding] = self._monitor.diagnosis.localise_dead(lost, self._faults.factors)
        for finding in findings:
            self._faults.open(finding, self._clock())
        try:
            switched = bool(findings) and self._adapt()
        except NoScheduleError as error:
            self._job.abandon(f"no route is left with {describe(self._link_map, self._damage)}: {error}")
            return
        if not switched:
            self._job.resume()

    def _adapt(self) -> bool:
        """Returns whether the job has switched."""
        damage = self._considered = self._damage
        if damage.factors or damage.dead_pairs:
            plans, texts = self._replanner.plans_for(damage)
            gains = [
                self._replanner.link_time_s(old, damage) / self._replanner.link_time_s(new, damage)
                for old, new in zip(self._running, plans, strict=True)
            ]
            worthwhile = max(gains) >= MIN_SWAP_GAIN
        else:
            plans, texts = self._job.plans, self._job.texts
            worthwhile = self._running is not plans
        if switched := worthwhile and self._job.propose(texts, describe(self._link_map, damage)):
            self._running = plans
        return switched


def main() -> int:
    """Serve the job on stdin and stdout until it ends, and return the exit status."""
    # Only questions may reach the job, so whatever a library prints goes to stderr.
    questions = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.basicConfig(format="synth's controller: %(message)s")
    try:
        with contextlib.suppress(EOFError, BrokenPipeError), questions:
            job = Job(sys.stdin.buffer, questions)
            if job.machine:
                logging.disable(logging.WARNING)  # the job says what matters, once
                serve(job, job.machine)
                return 0
            controller = Controller(job)
            while True:
                controller.step()
    except SynthError as error:
        log.error("%s", error)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
