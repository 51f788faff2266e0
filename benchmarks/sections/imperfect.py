"""Clusters with faults, odd numbers of hosts or several sites: share of the bound, time and memory."""

import random
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tables import Row, Table
from timing import SHARES, Run, solved

from sections import MAIN_COLLECTIVES, Options

LEAVES = "--fabric leaf-spine --nodes-per-leaf 4 --oversubscription 3"
SITES = "--nodes 4 --sites 2 --site-rate 400Gb/s --site-latency 10ms"


def random_nics(hosts: int) -> str:
    """1% of them, at 10 to 100% of their rate."""
    draw = random.Random(hosts)
    nics = draw.sample(range(8 * hosts), max(1, round(8 * hosts / 100)))
    return " ".join(f"--slow n{nic // 8}.nic{nic % 8}={draw.uniform(0.1, 1):.3f}" for nic in nics)


ODD = [  # its name, its options, and those of the healthy machine
    ("8 hosts, a NIC dead", "--nodes 8 --fail n0.nic1", "--nodes 8"),
    ("4 hosts, a NIC dead", "--nodes 4 --fail n0.nic1", "--nodes 4"),
    ("24 hosts, a NIC at 35%", "--nodes 24 --slow n9.nic6=0.35", "--nodes 24"),
    ("24 hosts, an NVLink dead", "--nodes 24 --fail n2.gpu5:n2.nvswitch", "--nodes 24"),
    ("24 hosts, an NVLink at 60%", "--nodes 24 --slow n2.gpu5:n2.nvswitch=0.6", "--nodes 24"),
    ("32 hosts on leaves, one missing", f"--nodes 32 {LEAVES} --fail n5.*", f"--nodes 32 {LEAVES}"),
    ("33 hosts on leaves", f"--nodes 33 {LEAVES}", f"--nodes 32 {LEAVES}"),
    ("96 hosts, 1% of NICs slow", f"--nodes 96 {random_nics(96)}", "--nodes 96"),
    ("130 hosts under a spine", "--nodes 130 --fabric rails-spine", "--nodes 128 --fabric rails-spine"),
]
OTHERS = [
    ("256 A100s", "dgx-a100 --nodes 32 --target plan", "broadcast"),
    ("256 A100s", "dgx-a100 --nodes 32 --target plan", "reduce"),
    ("256 H100s", "dgx-h100 --nodes 32 --target plan", "broadcast"),
    ("64 H100s, a NIC dead, XML", "dgx-h100 --nodes 8 --fail n0.nic1", "allgather"),
    ("64 H100s, a NIC dead, XML", "dgx-h100 --nodes 8 --fail n0.nic1", "allreduce"),
    ("4 NVL72 racks", "gb200-nvl72 --nodes 4", "allreduce"),
    ("64 H100s with SHARP, all routes", "dgx-h100 --nodes 8 --sharp --all-routes", "allreduce"),
    ("Two sites 10 ms apart", f"dgx-h100 {SITES} --target plan", "allgather"),
    ("Two sites 10 ms apart", f"dgx-h100 {SITES} --target plan", "allreduce"),
]


def tables(options: Options) -> Iterator[Table]:
    yield Table(
        caption="**Predicted share of the bound** on `dgx-h100`. In brackets: over the healthy share.",
        labels=["Machine"],
        figures=list(MAIN_COLLECTIVES),
        rows=(_against_healthy(*case) for case in options.cases(ODD)),
    )
    yield Table(
        caption="**Other requests.**",
        labels=["Machine", "Collective", "Method"],
        figures=[*SHARES, "Time over the bound with latency", "Speed-up over stock", "Seconds"],
        rows=(_other(*case) for case in options.cases(OTHERS)),
    )
    yield Table(
        caption="**An allreduce at scale.** A repair starts from the healthy machine's plan.",
        labels=["H100s", "Fault"],
        figures=[*SHARES, "Healthy, predicted", "Seconds", "MB", "Repair, seconds"],
        rows=(row for hosts in options.cases((32, 128, 512, 2048)) for row in _at_scale(hosts)),
    )


@cache
def _share(machine: str, collective: str) -> float:
    found = _solved(f"dgx-h100 {machine} --target plan", collective).found
    return found["algbw_GBps"] / found["bound_algbw_GBps"]


def _solved(topo: str, collective: str, folder: Path | None = None) -> Run:
    return solved(["--topo", *topo.split(), "--collective", collective], folder)


def _against_healthy(name: str, odd: str, healthy: str) -> Row:
    def cell(collective: str) -> str:
        if collective == "alltoall" and int(odd.split()[1]) > 128:
            return ""
        return f"{_share(odd, collective):.1%} ({_share(odd, collective) / _share(healthy, collective):.0%})"

    return [name, *map(cell, MAIN_COLLECTIVES)]


def _other(name: str, topo: str, collective: str) -> Row:
    run = _solved(topo, collective)
    over, speedup = run.found["time_us"] / run.found["bound_latency_time_us"], run.found["speedup"]
    return [
        name,
        collective,
        run.found["method"],
        *run.shares,
        f"{over:.2f}",
        f"{speedup:.2f}",
        f"{run.seconds:.1f}",
    ]


def _at_scale(hosts: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        healthy = _solved(f"dgx-h100 --nodes {hosts} --target plan", "allreduce", Path(folder))
        for name, fault in (("A NIC dead", "--fail n0.nic1"), ("1% of NICs slow", random_nics(hosts))):
            run = _solved(f"dgx-h100 --nodes {hosts} {fault} --target plan", "allreduce")
            repair = solved(["repair", healthy.found["plan"], *fault.split()])
            cost = f"{run.seconds:.1f}", f"{run.megabytes:,}", f"{repair.seconds:.1f}"
            yield [f"{8 * hosts:,}", name, *run.shares, healthy.shares[1], *cost]
