"""Times whole commands, and SCCL's points on DGX-1. Prints the tables of docs/performance.md.

python benchmarks/solve.py [core] [ranges] [sccl] [large]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable

import synth
from synth.model.collective import Demand
from synth.model.routes import Routing
from synth.solvers.bound import prove_bound
from synth.solvers.deadline import Deadline
from synth.solvers.designs import Designer
from synth.solvers.stepwise import fewest_rounds

MAIN = ("allgather", "reducescatter", "allreduce", "alltoall")
CORE = [f"dgx-a100 --nodes {nodes} --collective {name}" for nodes in (1, 2, 4, 8) for name in MAIN]
CORE += [
    f"{topo} --collective {name}" for topo in ("dgx-1", "torus:4x4") for name in ("allgather", "alltoall")
]
RANGES = [f"dgx-a100 --nodes 4 --collective {name} --sizes 1KiB..4GiB" for name in MAIN]
LARGE = [
    "dgx-a100 --nodes 32 --collective allgather --size 4GiB",
    "dgx-a100 --nodes 32 --collective allreduce --size 4GiB",
    "dgx-a100 --nodes 128 --collective allgather --size 16GiB --target plan",
    "dgx-a100 --nodes 64 --collective alltoall --target plan",
    "torus:8x8x8 --collective alltoall --target plan",
    "dgx-a100 --nodes 32 --collective allgather --size 4GiB --target plan --slow n0.nic0:rail0=0.1",
    "dgx-a100 --nodes 32 --collective broadcast",
]
# (collective, chunks, steps) and the seconds that msccl-tools 030a750 took on the same kind of machine.
SCCL = [("allgather", 2, 2, 0.6), ("allgather", 6, 3, 16.4), ("alltoall", 3, 2, 84.2)]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def commands(lines: list[str]) -> None:
    row("`synth --topo`", "Bound, GB/s", "Link limit", "Predicted", "Seconds", "MB")
    row(*["---"] * 6)
    for line in lines:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "synth", "--topo", *line.split(), "--json", "--out", folder]
            started = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                assert process.stdout
                found = json.load(process.stdout)
                usage = os.wait4(process.pid, 0)[2]
            seconds = time.perf_counter() - started
        bound = found["bound_algbw_GBps"]
        shares = (f"{found[key] / bound:.1%}" for key in ("link_algbw_GBps", "algbw_GBps"))
        row(f"`{line}`", f"{bound:.3f}", *shares, f"{seconds:.1f}", usage.ru_maxrss // 1024)


def sccl_points() -> None:
    row("Collective", "Chunks, steps, rounds", "Seconds", "SCCL's CPU seconds")
    row(*["---"] * 4)
    for name, chunks, steps, theirs in SCCL:
        started = time.perf_counter()
        proof = prove_bound(synth.load_topology("dgx-1"), Demand.named(name, 8), Routing.ONE_NIC, Deadline())
        quotient = Designer(proof, 108, False, Deadline()).quotient
        wanted = Counter(dict.fromkeys(range(len(quotient.commodities)), chunks))
        found = fewest_rounds(quotient, 0, wanted, steps, 0.3, Deadline())
        assert found
        row(name, f"{chunks}, {steps}, {found.rounds:g}", f"{time.perf_counter() - started:.2f}", theirs)


SUITES: dict[str, Callable[[], None]] = {
    "core": lambda: commands(CORE),
    "ranges": lambda: commands(RANGES),
    "sccl": sccl_points,
    "large": lambda: commands(LARGE),
}

if __name__ == "__main__":
    for suite in sys.argv[1:] or SUITES:
        SUITES[suite]()
        print()
