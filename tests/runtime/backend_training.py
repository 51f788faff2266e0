"""Ordinary training programs, which know nothing of synth until they print its counts.

Run as `backend_training.py FOLDER COUNT BACKEND...`, for the first COUNT programs.
It forks its four ranks, so that they share its imports.
"""

import json
import multiprocessing.connection
import socket
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

RANKS, WIDTH, STEPS = 4, 16, 4


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))


def batch(step, replica):
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(RANKS * step + replica))


def train(model, after_backward=lambda: None):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(STEPS):
        optimizer.zero_grad()
        (loss := (model(batch(step, dist.get_rank())) - 1).square().mean()).backward()
        after_backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def square():
    return DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("outer", "inner"))


def ddp():
    return train(DistributedDataParallel(mlp()))


def ddp_with_a_hook():
    (model := DistributedDataParallel(mlp())).register_comm_hook(None, allreduce_hook)
    return train(model)


def fsdp2():
    model, mesh = mlp(), DeviceMesh("cpu", list(range(RANKS)))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return train(model)


def tensor_parallel_under_fsdp2():
    styles = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
    mesh = square()
    return train(fully_shard(parallelize_module(mlp(), mesh["inner"], styles), mesh=mesh["outer"]))


def pipeline():
    """Two stages, each with two replicas."""
    mesh, (replica, position) = square(), divmod(dist.get_rank(), 2)
    part = mlp()[:2] if position == 0 else mlp()[2:]
    model = DistributedDataParallel(part, process_group=mesh.get_group("outer"))
    shapes = [torch.empty(4, width * WIDTH, requires_grad=k > 0) for k, width in enumerate((1, 2, 1))]
    stage = PipelineStage(
        model,
        position,
        2,
        torch.device("cpu"),
        *shapes[position : position + 2],
        group=mesh.get_group("inner"),
    )
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(STEPS):
        optimizer.zero_grad()
        if position == 0:
            schedule.step(batch(step, replica))
        else:
            schedule.step(target=torch.ones(8, WIDTH), losses=(own := []))
            losses += [loss.item() for loss in own]
        optimizer.step()
    return losses or [next(model.parameters()).norm().item()]


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context, tokens, received, sent):
        context.splits = sent, received
        dist.all_to_all_single(
            out := tokens.new_empty(sum(received), WIDTH), tokens.contiguous(), received, sent
        )
        return out

    @staticmethod
    def backward(context, gradient):
        return Exchange.apply(gradient, *context.splits), None, None


class Experts(nn.Module):
    """Each rank has one, and each token goes to the one that the gate likes best."""

    def __init__(self):
        super().__init__()
        self.expert, self.gate = mlp(), nn.Linear(WIDTH, RANKS)

    def forward(self, tokens):
        weight, choice = self.gate(tokens).softmax(-1).max(-1)
        order, sent = choice.argsort(stable=True), choice.bincount(minlength=RANKS)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        there = self.expert(Exchange.apply(tokens[order], received.tolist(), sent.tolist()))
        return Exchange.apply(there, sent.tolist(), received.tolist())[order.argsort()] * weight[:, None]


def mixture_of_experts():
    model = Experts()
    return train(
        model, lambda: [dist.all_reduce(each.grad, dist.ReduceOp.AVG) for each in model.gate.parameters()]
    )


def compiled():
    """One call inside the graph, and one that breaks it."""

    def inside(values):
        dist.all_reduce(doubled := 2 * values)
        return doubled.sin()

    def breaking(values):
        dist.all_reduce(values := values + 1, async_op=True).wait()
        return values.cos()

    torch._dynamo.reset()
    functions = (
        torch.compile(inside, backend="aot_eager", fullgraph=True),
        torch.compile(breaking, backend="eager"),
    )
    return [
        function(batch(step, dist.get_rank())).sum().item() for step in range(2) for function in functions
    ]


PROGRAMS = (tensor_parallel_under_fsdp2, ddp, ddp_with_a_hook, fsdp2, pipeline, mixture_of_experts, compiled)


def main(rank, listener, folder, count, *backends):
    torch.set_num_threads(1)
    host, port = listener.getsockname()
    serving = {"is_master": True, "master_listen_fd": listener.fileno()} if rank == 0 else {}
    store, seen = dist.TCPStore(host, port, RANKS, **serving), {}
    for backend in backends:
        own = dist.PrefixStore(backend, store)
        dist.init_process_group(
            backend, store=own, rank=rank, world_size=RANKS, timeout=timedelta(seconds=100)
        )
        seen[backend] = {"name": dist.get_backend()}
        for program in PROGRAMS[: int(count)]:
            before = planned()
            seen[backend][program.__name__] = [program(), planned() - before]
        if backend == "gloo":
            dist.monitored_barrier()
        dist.barrier()
        dist.destroy_process_group()
    Path(folder, f"rank{rank}.json").write_text(json.dumps(seen))


def planned():
    return sys.modules["synth.runtime"].stats()["planned"] if "synth.runtime" in sys.modules else 0


if __name__ == "__main__":
    server, context = socket.create_server(("127.0.0.1", 0)), multiprocessing.get_context("fork")
    ranks = [context.Process(target=main, args=(k, server, *sys.argv[1:]), daemon=True) for k in range(RANKS)]
    for process in ranks:
        process.start()
    while not any(each.exitcode for each in ranks) and (alive := [each for each in ranks if each.is_alive()]):
        multiprocessing.connection.wait([each.sentinel for each in alive])
    sys.exit(any(process.exitcode for process in ranks))
