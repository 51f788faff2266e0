"""What ranks do in the backend's tests. They start on gloo, and make a group of ours for each case."""

import contextlib
import logging
import os
import random
import signal
import threading
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from synth.runtime import Communicator, engines, stats
from synth.runtime.adaptive import meetings, worker
from synth.runtime.backend import leader, member, tally, trial
from synth.runtime.backend.registration import register
from synth.runtime.errors import CommunicationError
from synth.runtime.executor.call_queue import queue_of
from synth.runtime.executor.engine import PointToPoint

Op = dist.ReduceOp


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


@contextlib.contextmanager
def group_with(mode, plans, topo="", solver=False, timeout_s=60, **more):
    """A group of all ranks, with fresh statistics, and the lines that it logs."""
    register()
    os.environ.update(SYNTH_MODE=mode, SYNTH_PLANS=str(plans), SYNTH_TOPO=str(topo), SYNTH_SCRATCH="")
    os.environ.update(more)
    tally.TALLIES.clear()
    tally.warn_once.cache_clear()
    leader._SOLVER = ("synth",) if solver else ("no_such_solver",)
    worker.POLL_S = leader.IDLE_S = 0.02
    tally.log.addHandler(lines := Lines())
    group = dist.new_group(backend="synth", timeout=timedelta(seconds=timeout_s))
    try:
        yield group, lines.lines
    finally:
        tally.log.removeHandler(lines)
        dist.destroy_process_group(group)


def drawn(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    return torch.randint(1, 5, shape, generator=generator).to(dtype)


def _waited(work):
    if work is not None:
        assert isinstance(work, dist.Work) and work.wait() is not False


def _plannable(group, async_op):
    """Calls that have a plan, each with its results."""
    ranks, rank, options = group.size(), group.rank(), {"group": group, "async_op": async_op}
    for op, dtype in [
        (Op.SUM, torch.int64),
        (Op.AVG, torch.float32),
        (Op.MAX, torch.bfloat16),
        (Op.PRODUCT, torch.float64),
    ]:
        _waited(dist.all_reduce(tensor := drawn(5, 7, dtype=dtype), op, **options))
        yield tensor
        _waited(
            dist.reduce_scatter_single(
                part := torch.empty(9, dtype=dtype), drawn(9 * ranks, dtype=dtype), op, **options
            )
        )
        yield part
    _waited(dist.all_reduce(tensor := drawn(18, dtype=torch.complex64)[:17], **options))
    yield tensor
    _waited(dist.reduce_scatter(part := torch.empty(9), list(drawn(ranks, 9)), Op.AVG, **options))
    yield part
    for dtype in (torch.bool, torch.float16):
        _waited(
            dist.all_gather_single(
                whole := torch.empty(3 * ranks, 2, dtype=dtype), drawn(3, 2, dtype=dtype), **options
            )
        )
        yield whole
    _waited(
        dist.all_gather(parts := list(torch.empty(ranks, 3, dtype=torch.float16)), drawn(3).half(), **options)
    )
    yield torch.stack(parts)
    _waited(dist.all_to_all_single(whole := torch.empty(2 * ranks, 3), drawn(2 * ranks, 3), **options))
    yield whole
    _waited(dist.broadcast(tensor := drawn(11), 1, **options))
    yield tensor
    _waited(dist.reduce(tensor := drawn(11), 1, **options))
    yield tensor * (rank == 1)  # gloo leaves partial sums on the others
    parts = torch.zeros(ranks, 4)
    _waited(dist.gather(drawn(4), list(parts) if rank == 1 else None, 1, **options))
    yield parts
    _waited(dist.scatter(part := torch.empty(4), list(drawn(ranks, 4)) if rank == 1 else None, 1, **options))
    yield part
    yield functional.all_reduce(drawn(5, 7), "avg", group) + 0
    yield functional.all_gather_single(drawn(3, 2).half(), 0, group) + 0
    yield functional.reduce_scatter_single(drawn(9 * ranks), "avg", 0, group) + 0


def _unplannable(group):
    ranks, rank = group.size(), group.rank()
    dist.all_reduce(tensor := drawn(9, dtype=torch.int32), Op.BXOR, group)
    yield tensor
    dist.all_reduce(tensor := (drawn(9) - 1).to_sparse(), group=group)
    yield tensor.to_dense()
    dist.all_reduce(tensor := torch.empty(0), group=group)
    yield tensor
    with dist._coalescing_manager(group):
        for tensor in (tensors := [drawn(3), drawn(8)]):
            dist.all_reduce(tensor, group=group)
    yield torch.cat(tensors)
    for seed in range(6):  # the first has splits that are even on rank 0 alone
        matrix = torch.randint(0, 4, (ranks, ranks), generator=torch.Generator().manual_seed(seed))
        if seed == 0:
            matrix[0], matrix[:, 0] = 2, 2
        received, sent = matrix[:, rank].tolist(), matrix[rank].tolist()
        dist.all_to_all_single(
            tensor := torch.empty(sum(received), 3), drawn(sum(sent), 3), received, sent, group
        )
        yield tensor
    tensor, after, before = torch.empty(6), (rank + 1) % ranks, (rank - 1) % ranks
    messages = [dist.P2POp(dist.isend, drawn(6), after, group), dist.P2POp(dist.irecv, tensor, before, group)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()
    assert all(type(message.group) is dist.ProcessGroup for message in messages), "NCCL would not batch them"
    yield tensor
    group.allreduce(tensor := drawn(3)).wait()
    yield tensor
    yield functional.all_to_all_single(drawn(2 * ranks, 3), None, None, group) + 0  # it states splits
    dist.barrier(group)


def _same(ours, theirs):
    return [torch.equal(a, b) for a, b in zip(list(ours), list(theirs), strict=True)]


def whole_group(plans):
    world, seen = dist.group.WORLD, {}
    with group_with("force", plans) as (group, lines):
        seen["plannable"] = [
            each for mode in (False, True) for each in _same(_plannable(group, mode), _plannable(world, mode))
        ]
        seen["counts"] = [stats()["planned"], stats()["stock"]]
        seen["others"] = _same(_unplannable(group), _unplannable(world))
        seen["others planned"] = stats()["planned"] - seen["counts"][0]
        dist.all_reduce(tensor := torch.full((5, 7), 1.0 + group.rank()), Op.PREMUL_SUM(0.5), group)
        dist.reduce_scatter_single(part := torch.empty(9), kept := torch.ones(36), Op.PREMUL_SUM(0.25), group)
        seen["premultiplied"] = [each.unique().tolist() for each in (tensor, part, kept)]
        seen["version"] = tensor._version
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(torch.ones(35, dtype=torch.int64), group=group)
        seen["profiled"] = [each.name for each in profile.function_events if each.name.startswith("synth")]
        seen["callback"] = _call_in_callback(group)
        seen["after a barrier"] = [_after_a_barrier(group, async_op) for async_op in (False, True)]
        before = stats()["planned"]
        tensor = torch.ones(35, dtype=torch.int64)
        forms = [tensor.as_subclass(Image), functional.AsyncCollectiveTensor(tensor), tensor, tensor]
        dist.all_reduce(forms[group.rank()], group=group)
        seen["subclasses"] = [tensor.unique().tolist(), stats()["planned"] - before]
        seen["objects"] = [None] * 4
        dist.all_gather_object(seen["objects"], group.rank() * "x", group)
        with contextlib.suppress(RuntimeError):
            dist.all_gather_single(torch.empty(24, dtype=torch.float16), drawn(5).half(), group)
            seen["wrong sizes"] = "accepted"
        # Left to split for CUDA as well, gloo connects twice under one name, and may hang.
        half = group.split_group(
            [group.rank() & 2, group.rank() | 1],
            device_types=[torch.device("cpu")],
            group_name=f"half{group.rank() & 2}",
        )
        before = stats()["planned"]
        dist.all_reduce(tensor := torch.tensor([10.0 ** group.rank()]), group=half)
        seen["split"] = [float(tensor), stats()["planned"] - before]
        half.shutdown()
        Communicator(plans / "allreduce4.plan.json", group=group).all_reduce(tensor := torch.ones(3))
        seen["communicator"], seen["lines"], seen["scratch"] = (
            float(tensor[0]),
            lines,
            stats()["scratch_bytes"],
        )
    seen["threads"] = [
        each.name for each in threading.enumerate() if each.name in ("synth-worker", "synth-leader")
    ]
    return seen


class Image(torch.Tensor):
    pass


def _after_a_barrier(group, async_op):
    """The planned call is held up on its thread."""
    tensor = torch.ones(35, dtype=torch.int64)
    queue_of(group.stock)._thread.submit(time.sleep, 0.2)
    dist.all_reduce(tensor, group=group, async_op=True)
    _waited(dist.barrier(group, async_op))
    return tensor.unique().tolist()


def _call_in_callback(group):
    """As PowerSGD's hook does."""

    def again(done):
        return dist.all_reduce(done.value()[0], group=group, async_op=True).get_future().wait()

    work = dist.all_reduce(torch.ones(35, dtype=torch.int64), group=group, async_op=True)
    return int(work.get_future().then(again).wait()[0][0])


class Skewed(PointToPoint):
    """Takes `delay_s` longer, and on rank 2 adds `error` to one element, or fails to connect."""

    delay_s, error, connects = 0.0, 0, True

    def connect(self, groups, device):
        if not self.connects:
            if groups.rank == 2:
                raise CommunicationError("too many open files")
            groups.connect([(0, 1, 2, 3)], device)
        super().connect(groups, device)

    def run(self, request, workspace):
        super().run(request, workspace)
        time.sleep(self.delay_s)
        request.outputs[0].view(-1)[-1] += self.error * (self.part.position == 2)


@contextlib.contextmanager
def skewed(stock_s=0.0, plan_s=0.0, error=0, connects=True):
    """Trials find stock, or the plan, that much slower than it is."""
    table, stock = dict(engines.ENGINES), trial.Trial._stock
    engines.ENGINES.clear()
    engines.ENGINES["p2p"] = engines.EngineKind(name="p2p", load=lambda: Skewed, target="plan")
    Skewed.delay_s, Skewed.error, Skewed.connects = plan_s, error, connects
    trial.Trial._stock = lambda *a, **k: lambda: (stock(*a, **k)(), time.sleep(stock_s))
    try:
        yield
    finally:
        engines.ENGINES.clear()
        engines.ENGINES.update(table)
        trial.Trial._stock = stock


def loop(group, done, more=3, before=lambda call: None):
    """Checked calls until `done()` on rank 0, and `more`. Returns for each whether it ran on a plan."""
    ranks, rank, planned, left, deadline = group.size(), group.rank(), [], None, time.monotonic() + 90
    while left != 0:
        before(len(planned))
        pattern, count = torch.arange(600.0) + len(planned), stats()["planned"]
        tensor = torch.cat([pattern * (rank + 1), torch.tensor([float(rank == 0 and bool(done()))])])
        _waited(dist.all_reduce(tensor, group=group, async_op=len(planned) % 2 == 1))
        assert torch.equal(tensor[:-1], pattern * sum(range(ranks + 1))) and time.monotonic() < deadline
        planned.append(stats()["planned"] > count)
        left = left - 1 if left else more if tensor[-1] else None
        time.sleep(0.01)
    return planned


def _settled(group):
    return bool(group.router.member and group.router.member.leader.is_settled)


def outcome(mode, plans, **settings):
    with group_with(mode, plans, **settings) as (group, lines):
        planned = loop(group, partial(_settled, group))
        return {"planned": planned, "lines": lines, "stats": stats()}


def choices(folders):
    seen = {}
    with skewed(stock_s=0.3):
        seen["faster"] = outcome("auto", folders["faster"])
        seen["faster again"] = outcome("auto", folders["faster"])
        with group_with("auto", folders["faster"]) as (group, _):
            loop(group, partial(_settled, group))
            torch.use_deterministic_algorithms(True)
            seen["deterministic later"] = loop(group, lambda: True)
        with group_with("auto", folders["faster"]) as (group, _):
            seen["deterministic"] = [any(loop(group, lambda: True, 12)), group.router.member is None]
        seen["deterministic and forced"] = outcome("force", folders["faster"])
        torch.use_deterministic_algorithms(False)
    with skewed(plan_s=0.3):
        seen["slower"] = outcome("auto", folders["slower"])
        seen["slower again"] = outcome("auto", folders["slower"])
    with skewed(stock_s=0.3, error=1):
        seen["wrong"] = outcome("auto", folders["wrong"])
        seen["wrong and forced"] = outcome("force", folders["wrong"])
    with skewed(connects=False), mock.patch.object(member, "CONNECTING_S", 0.5):
        seen["unconnected"] = outcome("force", folders["wrong"])
    seen["scratch"] = outcome("force", folders["wrong"], SYNTH_SCRATCH="16")
    with skewed(stock_s=0.3):
        seen["solved"] = outcome("auto", folders["empty"], solver=True)
    seen["solved before"] = outcome("force", folders["empty"])
    seen["no solver"] = outcome("force", folders["empty"] / "absent")
    seen["small machine"] = outcome("force", folders["empty"] / "absent", topo="ring:3", solver=True)
    for name, folder in folders["bad"].items():
        seen[name] = outcome("force", folder)
    for mode in ("off", "sometimes"):
        with group_with(mode, folders["faster"]) as (group, lines):
            seen[mode] = {"planned": loop(group, lambda: True, 12), "lines": lines}
    seen["stalls"] = [stalled(folders["faster"], seed) for seed in range(3)]
    return seen


def stalled(plans, seed):
    """Ranks and their threads stall at random, at times for longer than the others wait at a meeting."""
    draw, poll, patience_s = (
        random.Random(10 * seed + dist.get_rank()),
        meetings.Meetings.poll,
        leader.PATIENCE_S,
    )
    meetings.Meetings.poll = lambda self: (time.sleep(0.15 * (draw.random() < 0.15)), poll(self))
    leader.PATIENCE_S = 0.2
    try:
        with group_with("auto", plans) as (group, _):
            return loop(
                group, partial(_settled, group), 3, lambda _: time.sleep(0.3 * (draw.random() < 0.03))
            )
    finally:
        meetings.Meetings.poll, leader.PATIENCE_S = poll, patience_s


def everything(folders, device):
    return {"group": whole_group(folders["all"]), **choices(folders)}


def lose_a_rank(plans, victim, where, how):
    """The victim drops out at one point of a plan's way into use. The others give their errors and times."""
    owner, name = {
        "preparing": (Skewed, "__init__"),
        "meeting": (meetings.Meetings, "attend"),
        "trial": (trial.Trial, "_race"),
        "planned call": (Skewed, "run"),
    }[where]
    real, store = getattr(owner, name), dist.group.WORLD.get_group_store()

    def fault(*arguments):
        if where == "planned call" and not stats()["planned"]:
            return real(*arguments)
        store.set("fault", str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL if how == "killed" else signal.SIGSTOP)

    if dist.get_rank() == victim:
        setattr(owner, name, fault)
    dist.barrier()
    with skewed(stock_s=0.2), group_with("auto", plans, timeout_s=4) as (group, _):
        try:
            loop(group, lambda: False)
        except RuntimeError:
            return time.monotonic() - float(store.get("fault"))
