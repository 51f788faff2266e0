"""Machines of up to 16,384 GPUs, with symmetry and without: share of the bound, time and memory."""

import random
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import flat_machines as flat
import numpy as np
from tables import Row, Table
from timing import SHARES, Run, solved, timed

import synth
from sections import Options
from synth.model.schedule import Schedule

SOLVER_STAGES = ("bound", "paths", "links", "tune")


@dataclass(frozen=True)
class Case:
    machine: str
    topo: str | flat.Links  # options for a built-in, or the links of a flat file
    _: KW_ONLY
    size: str = "1GiB"
    collective: str = "allgather"
    target: str = "plan"

    @property
    def label(self) -> str:
        kind = "" if isinstance(self.topo, str) else ", flat"
        return self.machine + kind + (", XML" if self.target == "msccl" else "")

    def solve(self, folder: Path, *more: str) -> Run:
        topo = self.topo.split() if isinstance(self.topo, str) else [flat.write(self.topo, folder / "m.json")]
        request = ["--collective", self.collective, "--target", self.target, "--size", self.size]
        return solved(["--topo", *topo, "--nominal", *request, *more], folder / "out")


def symmetric() -> Iterator[Case]:
    yield Case("1,024 A100s", "dgx-a100 --nodes 128", size="16GiB")
    for name in ("allgather", "allreduce"):
        yield Case("256 A100s", "dgx-a100 --nodes 32", size="4GiB", collective=name, target="msccl")
    for name in ("allgather", "reducescatter", "allreduce"):
        yield Case("4,096 A100s", "dgx-a100 --nodes 512", size="64GiB", collective=name)
    yield Case("4,096 A100s", flat.a100(512), size="64GiB")
    yield Case("16,384 H100s on a Clos", "dgx-h100 --nodes 2048 --fabric clos", size="256GiB")
    yield Case("512 A100s", "dgx-a100 --nodes 64", collective="alltoall")
    yield Case("8x8x8 torus", flat.torus(8, 8, 8), collective="alltoall")
    yield Case("16x16x16 torus", flat.torus(16, 16, 16), size="64GiB")
    yield Case("2 MI250 nodes", flat.mi250(2), target="msccl")


def asymmetric() -> Iterator[Case]:
    def one_slow_nic(nodes: int) -> flat.Links:
        return flat.a100(nodes, lambda gpu: 25 if gpu else 2.5)

    for name in ("allgather", "reducescatter", "allreduce", "alltoall"):
        yield Case("256 A100s, one NIC at 10%", one_slow_nic(32), size="4GiB", collective=name)
    yield Case("256 A100s, one NIC dead", "dgx-a100 --nodes 32 --fail n0.nic0", size="4GiB")
    draw = random.Random(0)
    factors = {gpu: round(draw.uniform(0.1, 0.9), 2) for gpu in draw.sample(range(256), 8)}
    yield Case("256 A100s, 8 NICs slowed", flat.a100(32, lambda gpu: 25 * factors.get(gpu, 1)), size="4GiB")
    random_rates = flat.a100(8, lambda gpu: round(draw.uniform(10, 25), 2))
    for name in ("allgather", "allreduce"):
        yield Case("64 A100s, NICs of 10 to 25 GB/s", random_rates, collective=name, target="msccl")
    noisy = [(a, b, round(rate * draw.uniform(0.97, 1), 3)) for a, b, rate in flat.a100(128)]
    yield Case("1,024 A100s, every rate up to 3% low", noisy, size="16GiB")
    yield Case("1,024 A100s, one NIC at 10%", one_slow_nic(128), size="16GiB")
    yield Case("16x16 torus less 3 links", draw.sample(flat.torus(16, 16), 509), size="4GiB")
    yield Case("256 A100s", "dgx-a100 --nodes 32", collective="broadcast")


def tables(options: Options) -> Iterator[Table]:
    for caption, cases in (("**With symmetry.**", symmetric()), ("**Without symmetry.**", asymmetric())):
        yield Table(
            caption=caption,
            labels=["Machine", "Collective", "Method"],
            figures=[*SHARES, "Seconds", "MB"],
            rows=map(_quality, options.cases(cases)),
        )
    tori = [Case("16x16 torus", topo, size="256MiB") for topo in ("torus:16x16", flat.torus(16, 16))]
    yield Table(
        caption="**Steps of an allgather** with `--max-chunks 1`.",
        labels=["Machine"],
        figures=["Steps", "Solver, seconds", "Whole command, seconds"],
        rows=map(_steps, options.cases(tori)),
    )
    yield Table(
        caption="**Growth** of the time for an allgather of 1GiB. The exponent is fitted to the row.",
        labels=["A100s", "GPUs"],
        figures=["Seconds", "Exponent"],
        rows=_growth(options),
    )


def _quality(case: Case) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        run = case.solve(Path(folder))
    cost = f"{run.seconds:.1f}", f"{run.megabytes:,}"
    return [case.label, case.collective, run.found["method"], *run.shares, *cost]


def _steps(case: Case) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        run = case.solve(Path(folder), "--max-chunks", "1")
        schedule = synth.load_plan(run.found["plan"]).schedules[0].schedule
    solver_s = sum(run.found["stage_seconds"].get(stage, 0) for stage in SOLVER_STAGES)
    return [case.label, count_steps(schedule), f"{solver_s:.2f}", f"{run.seconds:.1f}"]


def count_steps(schedule: Schedule) -> int:
    """In a step, a link carries one chunk that its sender already has. Every rank's sends are replayed."""
    ranks = range(schedule.demand.ranks)
    sends = sorted(
        (k, t)
        for rank in ranks
        for k, t in zip(*schedule.transfers_at(np.array([rank]))[1:], strict=True)
        if t.src == rank
    )
    done: dict[tuple[int, ...], int] = defaultdict(int)
    for _, t in sends:
        step = max(done[t.src, t.dst], done[t.src, t.owner, t.first]) + t.chunks
        done[t.src, t.dst] = done[t.dst, t.owner, t.first] = step
    return max(done.values())


def _growth(options: Options) -> Iterator[Row]:
    def ours(name: str, counts: Sequence[int], more: str) -> Row:
        line = f"--topo dgx-a100 --nominal --collective allgather {more} --nodes"
        return _growth_row(name, counts, [solved([*line.split(), nodes]) for nodes in counts])

    yield ours("healthy", (2, 4) if options.smallest else (128, 512, 2048), "--target plan")
    if not options.smallest:
        yield ours("one NIC at 10%", (32, 64, 128), "--target plan --slow n0.nic0=0.1")
    if peer := options.peer:
        counts = (2, 4) if options.smallest else (2, 4, 8)
        commands = (peer.replace("{nodes}", str(n)).replace("{gpus}", str(8 * n)) for n in counts)
        yield ours("healthy, XML", counts, "")
        yield _growth_row("healthy, by `--peer`", counts, [timed(shlex.split(each)) for each in commands])


def _growth_row(name: str, counts: Sequence[int], runs: Sequence[Run]) -> Row:
    seconds = [run.seconds for run in runs]
    exponent = np.polyfit(np.log(counts), np.log(seconds), 1)[0]
    gpus = " / ".join(f"{8 * nodes:,}" for nodes in counts)
    return [name, gpus, " / ".join(f"{each:.1f}" for each in seconds), f"{exponent:.2f}"]
