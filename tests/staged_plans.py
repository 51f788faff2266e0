"""Plans for the engine `staged` in every shape that the target nccl weighs, whether or not it would win."""

from dataclasses import replace
from functools import cache

import synth
from synth.model.plan import SizedSchedule, StockCalls, Way
from synth.model.router import Router
from synth.model.targets import NCCL
from synth.solvers.deadline import Deadline
from synth.solvers.staging.stock_shapes import stock_shapes

STAGED_COLLECTIVES = ("allgather", "reducescatter", "allreduce", "alltoall", "broadcast", "reduce")


def cluster(hosts, gpus, **changes):
    """The first GPUs of so many H100 hosts, as the machine's options."""
    ranks = ",".join(str(8 * host + gpu) for host in range(hosts) for gpu in range(gpus))
    return {"nodes": hosts, "gpus": ranks} | changes


def in_one_way(plan, way, schedule=None, slices=1):
    entry = SizedSchedule(schedule or plan.schedules[-1].schedule, 1, 0, 2**40, StockCalls(way, slices))
    return replace(plan, schedules=(entry,))


@cache
def shaped_plans(collective, **machine):
    """The plainest first. A root is rank 1."""
    root = 1 if collective in ("broadcast", "reduce") else None
    plan = synth.solve("dgx-h100", collective, target="nccl", root=root, **machine).plan
    shapes = stock_shapes(Router(plan.topology, NCCL.route_policy), plan.certificate, 2**16, Deadline())
    return [in_one_way(plan, Way.STAGES, schedule) for schedule in shapes]
