"""An FSDP2 job on the testbed: on the backend, and on rings that are laid out as NCCL would lay them."""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from emulator.machines import TWO_NODES
from emulator.network import emulate
from tables import Table
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import synth
from sections import Options
from sections.backend import FACTOR, MOST_S, NIC, is_idle
from synth.model.targets import PLAN
from synth.model.topology import Topology
from synth.runtime import stats
from synth.runtime.backend.registration import register
from synth.runtime.bench.processes import run_ranks

WIDTH, LAYERS, STEPS = 256, 2, 5
LAYER_BYTES = 4 * WIDTH**2
CALLS = {"allgather": 2, "reducescatter": 1}  # of each layer in a step

Times = dict[str, float]  # seconds of a step, of its collectives alone, and until the job settled


def tables(options: Options) -> Iterator[Table]:
    healthy = synth.load_topology(TWO_NODES, gpus=[0, 1, 4, 5] if options.smallest else None)
    slowed = synth.load_topology(healthy, slow=f"{':'.join(NIC)}={FACTOR}")
    rings, cut_in_run = _measured(healthy, on_rings=True), _measured(healthy, on_rings=False)
    (from_start,) = _measured(healthy, on_rings=False, from_start=True)
    cases = [
        ("Healthy", healthy, rings[0], cut_in_run[0]),
        (f"One NIC at {FACTOR:.0%} from the start", slowed, rings[1], from_start),
        ("The same, cut in mid-run", slowed, rings[1], cut_in_run[1]),
    ]
    rows = []
    for name, machine, ring, ours in cases:
        solved = {each: synth.solve(machine, each, size=LAYER_BYTES, target="plan") for each in CALLS}
        predicted_s = LAYERS * sum(count * solved[each].time_us for each, count in CALLS.items()) / 1e6
        cells = [
            f"{ring['calls']:.2f}",
            f"{ours['calls']:.2f}",
            f"{predicted_s:.2f}",
            f"{ring['calls'] / ours['calls']:.2f}x",
        ]
        rows.append(
            [
                name,
                *cells,
                f"{ring['step']:.2f}",
                f"{ours['step']:.2f}",
                f"{ring['step'] / ours['step']:.2f}x",
                f"{ours['settling']:.0f}",
            ]
        )
    yield Table(
        labels=["Links"],
        figures=[
            "Collectives on rings, s",
            "On the backend",
            "Predicted",
            "Speed-up",
            "Step on rings, s",
            "On the backend",
            "Speed-up",
            "Settled after, s",
        ],
        rows=rows,
    )


def _measured(machine: Topology, on_rings: bool, from_start: bool = False) -> list[Times]:
    """Before the NIC is cut, unless that is `from_start`, and after. The job knows only healthy links."""
    names = [{machine.vertices[end].name for end in (link.src, link.dst)} for link in machine.links]
    with tempfile.TemporaryDirectory() as folder, emulate(machine, PLAN.route_policy) as network:
        synth.save_topology(machine, path := Path(folder, "machine.yaml"))
        for collective in CALLS if on_rings else ():
            synth.solve(machine, collective, size=LAYER_BYTES, target="plan", method="ring").save(
                Path(folder, collective)
            )
        links = [k for k, ends in enumerate(names) if ends == set(NIC)]
        cut = [network.rate_change(k, FACTOR * machine.links[k].bytes_per_s) for k in links]
        job = functools.partial(_job, path, on_rings, cut, from_start)
        return run_ranks(job, machine.gpus, "gloo", 2 * MOST_S, network.enter_rank)[0]


def _job(
    machine: Path, on_rings: bool, cut: list[Callable[[], None]], from_start: bool, device: torch.device
) -> list[Times]:
    os.environ.update(
        SYNTH_MODE="force" if on_rings else "auto", SYNTH_TOPO=str(machine), SYNTH_PLANS=str(machine.parent)
    )
    register()
    group, is_first = dist.new_group(backend="synth"), dist.get_rank() == 0
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for module in (*model, model):
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    optimizer, whole = torch.optim.SGD(model.parameters(), lr=0.01), torch.zeros(WIDTH**2)
    own = whole.chunk(dist.get_world_size())[0].clone()

    def step() -> None:
        model(torch.randn(32, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def calls() -> None:
        for _ in range(LAYERS):
            for _ in range(CALLS["allgather"]):
                dist.all_gather_single(whole, own, group)
            dist.reduce_scatter_single(own, whole, op=dist.ReduceOp.AVG, group=group)

    def seconds(work: Callable[[], None]) -> float:
        dist.barrier()
        started = time.monotonic()
        work()
        dist.barrier()
        return time.monotonic() - started

    found = []
    for is_cut in (True,) if from_start else (False, True):
        for change in cut if is_cut and is_first else ():
            change()
        settled, steps, started = torch.zeros(1), 0, time.monotonic()
        while not settled:
            step()
            steps += 1
            planned = (
                is_first and steps > 8 // LAYERS and is_idle(group) and bool(stats()["slow_links"]) == is_cut
            )
            settled[0] = is_first and (on_rings or planned)
            dist.broadcast(settled, 0)
            if (settling_s := time.monotonic() - started) > MOST_S:
                raise TimeoutError("the backend did not settle")
        rounds = range(2 if on_rings and is_cut else STEPS)
        times = {work.__name__: statistics.median(seconds(work) for _ in rounds) for work in (step, calls)}
        found.append(times | {"settling": settling_s})
    dist.destroy_process_group(group)
    return found
