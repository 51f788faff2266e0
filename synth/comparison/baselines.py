"""The table of baselines, and the way from one to its verified, scored files."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Semaphore
from typing import Any

from synth.check.verification import require_sound
from synth.comparison.entries import Entry, Score, Status, form_of
from synth.comparison.in_switch import SwitchedEvaluator, certificate_with_switches, switch_note
from synth.comparison.supervised import Supervised
from synth.comparison.tuning import BaselineEvaluator, tuned_baseline
from synth.exports import export, within_reach
from synth.model.certificate import Certificate
from synth.model.collective import COLLECTIVES, Demand
from synth.model.errors import SynthError
from synth.model.plan import Plan, SizedSchedule
from synth.model.plan_document import plan_to_json
from synth.model.problem import Problem
from synth.model.schedule import Schedule
from synth.model.units import format_size
from synth.parallel import usable_cores
from synth.solvers.baselines import textbook
from synth.solvers.baselines.cluster import Cluster, NotApplicableError
from synth.solvers.baselines.nvls import nvls
from synth.solvers.baselines.taccl.sketch import Sketch
from synth.solvers.baselines.taccl.synthesis import OutOfTimeError, Taccl
from synth.solvers.bounds.dual_bound import DualBound
from synth.solvers.deadline import Deadline
from synth.tuning.candidate import Scored, SizeRange
from synth.variants import as_posed

log = logging.getLogger(__name__)

DEFAULT_SECONDS = 120.0
_MILP_SHARE, _SEARCH_SHARE = 0.15, 0.5  # of the time limit; the rest is for writing and verifying
_GATHERS = ("allgather", "reducescatter", "allreduce")
_STATUSES: dict[type, Status] = {NotApplicableError: Status.NOT_APPLICABLE, OutOfTimeError: Status.TIMED_OUT}


@dataclass(frozen=True)
class Baseline:
    """TACCL has no fixed `schedules`: it synthesizes one for each size."""

    name: str
    title: str
    collectives: tuple[str, ...]
    schedules: Callable[[Cluster, Demand], Iterable[Schedule]] | None
    in_switch: bool = False  # it uses NVSwitch, whether or not the target can


BASELINES = {
    baseline.name: baseline
    for baseline in (
        Baseline("taccl", "TACCL (our reimplementation)", (*_GATHERS, "alltoall"), None),
        Baseline("ring", "NCCL's ring", (*_GATHERS, "broadcast", "reduce"), textbook.ring),
        Baseline("tree", "NCCL's double binary tree", ("allreduce",), textbook.double_binary_tree),
        Baseline("nvls", "NCCL's NVLS", _GATHERS, nvls, in_switch=True),
        Baseline("halving-doubling", "Recursive halving and doubling", _GATHERS, textbook.halving_doubling),
        Baseline("hierarchical", "Two-level hierarchical", _GATHERS, textbook.hierarchical),
        Baseline("direct", "Direct, all pairs", tuple(COLLECTIVES), textbook.direct),
        Baseline(
            "rail-relayed", "Rail-relayed (PXN)", ("alltoall", "gather", "scatter"), textbook.rail_relayed
        ),
    )
}


@dataclass(frozen=True, eq=False)
class Bench:
    """What all baselines share. `seconds` limits one baseline at one size."""

    proof: DualBound
    problem: Problem
    sizes: tuple[int, ...]
    sketch: Sketch | None
    solver: str
    seconds: float

    def entries(self, baselines: Sequence[Baseline], meanwhile: Callable[[], None]) -> list[Entry]:
        """One baseline runs on each core. `meanwhile` runs in this process, and has a core to itself."""
        cores = Semaphore(usable_cores() - 1)

        def in_turn(baseline: Baseline, child: Supervised) -> Entry:
            with cores:
                return self._entry(baseline, child)

        with ExitStack() as stack:
            children = [
                stack.enter_context(closing(Supervised(_Trial(self, each).documents))) for each in baselines
            ]
            threads = stack.enter_context(ThreadPoolExecutor(max(1, len(children))))
            for child in children:  # on an error, the threads end only once their children have
                stack.callback(child.stop)
            try:
                entries = threads.map(in_turn, baselines, children)
                meanwhile()
            finally:
                cores.release()
            return list(entries)

    def _entry(self, baseline: Baseline, child: Supervised) -> Entry:
        """After a size that times out or fails, no other is tried."""
        entry = Entry(baseline.name, baseline.title, {})
        try:
            for document in child.values(self.seconds):
                if "status" in document:
                    entry = replace(entry, status=Status(document["status"]), reason=document["reason"])
                else:
                    score = Score.from_document(document)
                    entry.scores[score.prediction.size_bytes] = score
        except TimeoutError:
            return replace(
                entry, status=Status.TIMED_OUT, reason=f"stopped after {self.seconds:g} s (--time-limit)"
            )
        except SynthError as error:
            return replace(entry, status=Status.FAILED, reason=str(error))
        return entry


class _Trial:
    """One baseline at every size. It runs in a process of its own."""

    def __init__(self, bench: Bench, baseline: Baseline) -> None:
        self.bench, self.baseline, self.demand = bench, baseline, bench.problem.demand
        self.cluster = Cluster(bench.proof.network)
        self.taccl = Taccl(self.cluster, self.demand, bench.sketch, bench.solver, bench.seconds * _MILP_SHARE)

    def documents(self) -> Iterator[dict[str, Any]]:
        try:
            for size_bytes in self.bench.sizes:
                log.info("%s at %s", self.baseline.name, format_size(size_bytes))
                yield self._score(size_bytes).to_document()
        except (SynthError, MemoryError) as error:
            yield {
                "status": _STATUSES.get(type(error), Status.FAILED),
                "reason": str(error) or "out of memory",
            }

    @cached_property
    def _evaluator(self) -> BaselineEvaluator:
        kind = SwitchedEvaluator if self.baseline.in_switch else BaselineEvaluator
        return kind(as_posed(self.bench.problem, self.bench.proof), Deadline())

    @cached_property
    def _certificate(self) -> Certificate:
        proof = self.bench.proof
        certificate = certificate_with_switches(proof) if self.baseline.in_switch else proof.certificate
        topology = certificate.topology
        if topology.transport is None:
            return certificate
        # A baseline is not held to the incast limit, so its plan does not claim to keep it.
        return replace(
            certificate, topology=replace(topology, transport=replace(topology.transport, incast=None))
        )

    @cached_property
    def _schedules(self) -> list[Schedule]:
        """Those for which the machine has every route."""
        assert self.baseline.schedules
        schedules, lacking = [], []
        for schedule in self.baseline.schedules(self.cluster, self.demand):
            try:
                for pair in dict.fromkeys((transfer.src, transfer.dst) for transfer in schedule.transfers):
                    self.cluster.require_route(*pair)
                schedules.append(schedule)
            except NotApplicableError as error:
                lacking.append(error)
        if not schedules:
            raise lacking[0]
        return schedules

    def _score(self, size_bytes: int) -> Score:
        started, deadline, notes = time.monotonic(), Deadline(self.bench.seconds * _SEARCH_SHARE), []
        if self.baseline.schedules:
            schedules = self._schedules
        else:
            found = self.taccl.at(size_bytes)
            schedules = [each.schedule for each in found]
            if not all(each.closed for each in found):
                notes.append(f"{self.bench.solver} stopped short of a proof, and the best solution was taken")
        evaluator, name = self._evaluator, self.baseline.name
        evaluator.deadline = deadline
        if isinstance(evaluator, SwitchedEvaluator):
            best = min(
                (evaluator.tuned(name, each, size_bytes) for each in schedules),
                key=lambda each: each.prediction.time_s,
            )
        else:
            best = tuned_baseline(evaluator, name, schedules, size_bytes)
        if deadline.cut_in:
            notes.append("the time limit cut its tuning short")
        if self.baseline.in_switch:
            notes.append(switch_note(self.bench.proof, self.bench.problem.target))
        elif not best.candidate.loadable:
            notes.append(
                f"scored beyond {self.bench.problem.target.name}'s limits on a file, and saved as a plan only"
            )
        candidate, files = best.candidate, self._verified_files(best, size_bytes)
        form = form_of(candidate.schedule.chunks, candidate.channels.channels, best.protocol.name)
        return Score(best.prediction, form, time.monotonic() - started, files, notes)

    def _verified_files(self, best: Scored, size_bytes: int) -> dict[str, str]:
        proof, problem = self.bench.proof, self.bench.problem
        served = SizeRange(best, size_bytes // 2, 2 * size_bytes)
        served = within_reach([served], problem)[0] if best.candidate.loadable else served
        sized = SizedSchedule(best.candidate.schedule, size_bytes, served.min_bytes, served.max_bytes)
        plan = plan_to_json(Plan(self._certificate, (sized,)))
        require_sound(plan, None, proof.route_source)
        exports = export(served, problem) if best.candidate.loadable else ()
        for file in exports:
            require_sound(file.text, problem.target, proof.route_source)
        return {f"{self.demand.collective.name}.plan.json": plan} | {file.name: file.text for file in exports}
