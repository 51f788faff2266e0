"""The adaptive mode on the testbed, and what telemetry costs."""

import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from emulator.loop import Phase, Run, run_loop
from emulator.machines import TWO_NODES
from emulator.plot import plot
from tables import Chart, Table

import synth
from sections import Options
from synth.model.errors import SynthError
from synth.model.plan import Plan
from synth.runtime import Adaptive, Communicator
from synth.runtime.bench.processes import run_ranks

COLLECTIVE, SIZE_BYTES = "allreduce", 512 * 2**10
NIC, FACTOR = ("a0", "network"), 0.1
IMPATIENT = Adaptive(stall_s=2, timeout_s=60)
OVERHEAD_ROUNDS, OVERHEAD_SLICES, OVERHEAD_RANKS = 600, 4, [0, 1, 4, 5]

Figures = dict[str, Any]
# For each experiment, the rows of the table: a label, and a format of the experiment's figures.
ROWS = {
    "slow": {
        "A call before the fault": "{healthy_s:.2f} s",
        "With one NIC at 10%, a call on the static plan": "{static_s:.2f} s",
        "A call on a plan solved for that fault beforehand": "{made_for_the_fault_s:.2f} s",
        "A call after the swap": "{recovered_s:.2f} s",
        "The same, as a mean that includes the probes": "{recovered_mean_with_probes_s:.2f} s",
        "From the fault to the swap": "{seconds_to_recover:.1f} s, or {calls_to_recover} calls",
        "From the link's recovery to the healthy plan": "{seconds_to_return:.1f} s",
    },
    "dead": {
        "One NIC dies: the interrupted call completes after": "{interrupted_call_s:.1f} s",
        "All of a node's NICs die: ranks that fail": (
            "{ranks_that_failed}, after {seconds_to_fail_with_no_route:.1f} s"
        ),
    },
    "busy": {
        "Swaps on healthy links, beside two spinning processes for each core": "{swaps} in {calls} calls"
    },
    "overhead": {
        "A plain call on loopback": "{plain_wall_ms:.0f} ms",
        "A second plain communicator over the first, which shows the noise": "{control_wall_ratio:.3f}",
        "With telemetry, over plain": "{telemetry_wall_ratio:.3f}",
        "In the adaptive mode, over plain": "{adaptive_wall_ratio:.2f}",
        "The same with `retry=False`": "{once_wall_ratio:.2f}",
    },
}


def tables(options: Options) -> Iterator[Table | Chart]:
    experiments, rows = Experiments(COLLECTIVE, 2**17 if options.smallest else SIZE_BYTES), []
    for name in options.cases(ROWS):
        figures = getattr(experiments, name)()
        rows += [[label, text.format(**figures)] for label, text in ROWS[name].items()]
    yield Table(labels=["Figure"], figures=["Measured"], rows=[*rows, ["Wrong results", experiments.wrong]])
    yield Chart("adaptive.svg", experiments.chart)


class Experiments:
    def __init__(self, collective: str, size_bytes: int) -> None:
        self._collective, self._size_bytes = collective, size_bytes
        self._machine, self._plan = synth.load_topology(TWO_NODES), self._solved()
        self.wrong = 0
        self.chart = ""  # of `slow`, once it has run

    def _solved(self, **changes: Any) -> Plan:
        return synth.solve(TWO_NODES, self._collective, size=self._size_bytes, target="plan", **changes).plan

    def _run(self, plan: Plan, phases: list[Phase], adaptive: Adaptive | bool = False) -> Run:
        run = run_loop(self._machine, plan, self._size_bytes, phases, adaptive)
        self.wrong += run.wrong
        return run

    def slow(self) -> Figures:
        """A NIC falls to a tenth, and later recovers."""
        static_s = statistics.median(self._run(self._plan, [Phase({NIC: FACTOR}, 3)]).durations_s)
        tailored = self._solved(slow=[f"{':'.join(NIC)}={FACTOR}"])
        tailored_s = statistics.median(self._run(tailored, [Phase({NIC: FACTOR}, 11)]).durations_s)
        phases = [Phase({}, 12), Phase({NIC: FACTOR}, 30, True), Phase({NIC: 1}, 12, True)]
        run = self._run(self._plan, phases, True)
        if len(run.swaps) != 2 or any(run.errors):
            raise SynthError(f"the job should swap twice, but had {run.swaps} and ended with {run.errors[0]}")
        (_, cut, restored), ((repaired, why), (returned, _)) = run.phase_calls, run.swaps
        degraded_s = run.durations_s[repaired:restored]
        events = {
            cut: "NIC cut to 10%",
            repaired: "repaired plan",
            restored: "NIC restored",
            returned: "healthy plan",
        }
        self.chart = plot(run, events, static_s, tailored_s)
        return {
            "found": why,
            "healthy_s": statistics.median(run.durations_s[:cut]),
            "static_s": static_s,
            "made_for_the_fault_s": tailored_s,
            "recovered_s": statistics.median(degraded_s),
            "recovered_mean_with_probes_s": statistics.mean(degraded_s),
            "recovered_over_made_for_the_fault": statistics.median(degraded_s) / tailored_s,
            "static_over_recovered": static_s / statistics.median(degraded_s),
            "seconds_to_recover": run.start_s(repaired) - run.start_s(cut),
            "calls_to_recover": repaired - cut,
            "seconds_to_return": run.start_s(returned) - run.start_s(restored),
            "returned_s": statistics.median(run.durations_s[returned:]),
        }

    def dead(self) -> Figures:
        """A NIC dies and comes back. Then all of a node's NICs die."""
        every = {(f"a{k}", "network"): 0.0 for k in range(4)}
        phases = [Phase({}, 3), Phase({NIC: 0}, 6), Phase({NIC: 1}, 3, True), Phase(every, 3)]
        run = self._run(self._plan, phases, IMPATIENT)
        _, cut, restored, _ = run.phase_calls
        return {
            "swaps": [why for _, why in run.swaps],
            "interrupted_call_s": max(run.durations_s[cut:restored]),
            "afterwards_s": statistics.median(run.durations_s[cut:restored]),
            "seconds_to_fail_with_no_route": run.stopped_s - run.ends_s[-1],
            "ranks_that_failed": sum(map(bool, run.errors)),
            "error": run.errors[0],
        }

    def busy(self) -> Figures:
        """Healthy links, while other processes want every core twice over."""
        with _busy_host():
            run = self._run(self._plan, [Phase({}, 200)], True)
        times = {"median_s": statistics.median(run.durations_s), "longest_s": max(run.durations_s)}
        return {"calls": len(run.ends_s), "swaps": len(run.swaps)} | times

    def overhead(self) -> Figures:
        """On loopback, where no slow link hides what the host does."""
        with tempfile.TemporaryDirectory() as folder:
            solved = synth.solve(
                TWO_NODES, "allreduce", size=self._size_bytes, target="plan", gpus=OVERHEAD_RANKS
            )
            job = functools.partial(_time_modes, solved.save(folder).plan, self._size_bytes)
            ranks = run_ranks(job, len(OVERHEAD_RANKS))
        figures = {}
        for index, clock in enumerate(("wall", "cpu")):
            rounds = {
                mode: torch.tensor([rank[mode] for rank in ranks]).mean(0)[:, index] for mode in ranks[0]
            }
            plain = rounds.pop("plain")
            figures[f"plain_{clock}_ms"] = float(plain.median()) * 1e3
            figures |= {
                f"{mode}_{clock}_ratio": float((times / plain).median()) for mode, times in rounds.items()
            }
        return figures


def _time_modes(path: Path, size_bytes: int, device: torch.device) -> dict[str, list[list[float]]]:
    """The modes take turns, so that a busy spell hits them alike. `control` is the plain mode again."""
    tensor = torch.zeros(size_bytes // 4)
    communicator = functools.partial(Communicator, path, slices=OVERHEAD_SLICES)
    modes = {
        "plain": communicator(),
        "telemetry": communicator(telemetry=True),
        "control": communicator(),
        "adaptive": communicator(adaptive=True),
        "once": communicator(adaptive=Adaptive(retry=False)),
    }
    times: dict[str, list[list[float]]] = {mode: [] for mode in modes}
    draw = random.Random(0)
    for mode in [mode for _ in range(OVERHEAD_ROUNDS) for mode in draw.sample(list(modes), len(modes))]:
        dist.barrier()
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        modes[mode].all_reduce(tensor)
        times[mode].append([time.perf_counter() - wall_s, time.process_time() - cpu_s])
    for each in modes.values():
        each.close()
    return times


@contextmanager
def _busy_host() -> Iterator[None]:
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(2 * (os.cpu_count() or 1))]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
