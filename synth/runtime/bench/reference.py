"""Test data, and the results that a plan must give on it, worked out without any plan."""

import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from synth.model.collective import Demand
from synth.model.workload import Call
from synth.runtime.executor.averaging import divide
from synth.runtime.executor.reductions import REDUCTIONS
from synth.runtime.lowering.operations import buffer_parts, reduces
from synth.runtime.workload_communicator import Lengths

Action = Callable[[], object]

_EXACT_UP_TO = {torch.float16: 2048, torch.bfloat16: 256, torch.int8: 127, torch.uint8: 255}


def sample(demand: Demand, rank: int, part_elements: int, dtype: torch.dtype, op: str) -> torch.Tensor:
    """The rank's input: seeded whole numbers whose reduction is exact in any order."""
    return draw_input(demand, buffer_parts(demand, rank)[0] * part_elements, dtype, op, rank)


def draw_input(demand: Demand, elements: int, dtype: torch.dtype, op: str, seed: int) -> torch.Tensor:
    """As `sample`, of any length. The ranks of one call give consecutive seeds."""
    draw = functools.partial(
        torch.randint, size=(elements,), dtype=torch.int32, generator=torch.Generator().manual_seed(seed)
    )
    limit = _EXACT_UP_TO.get(dtype, 2**24)
    if reduces(demand) and op == "product":
        return (2 * draw(2) - 1).to(dtype)
    if not reduces(demand) or op not in ("sum", "avg"):
        return draw(limit + 1).to(dtype)
    if limit >= demand.ranks:
        return draw(limit // demand.ranks + 1).to(dtype)
    # Even ones would add up to too much, so the ranks take turns to give one.
    return ((torch.arange(elements) + seed) % math.ceil(demand.ranks / limit) == 0).to(dtype)


def off_grid(data: torch.Tensor, max_error: float) -> torch.Tensor:
    """Whole numbers scaled by a power of two, so that a bounded codec must round them."""
    if not max_error or not data.is_floating_point():
        return data
    exponent = min(math.frexp(max_error)[1] - 3, 4)
    return data * 2.0 ** max(exponent, math.frexp(torch.finfo(data.dtype).tiny)[1])


def count_wrong(output: torch.Tensor, expected: torch.Tensor, ranks: int, max_error: float = 0) -> int:
    """Only compressed results may differ, by their error and by the rounding of sums."""
    if max_error:
        rounding = ranks * torch.finfo(output.dtype).eps
        return int((~torch.isclose(output.double(), expected.double(), rtol=rounding, atol=max_error)).sum())
    return int((output != expected).sum())


def torch_collective(
    demand: Demand,
    output: torch.Tensor,
    input: torch.Tensor,
    op: str,
    group: dist.ProcessGroup | None = None,
    *,
    native_average: bool = False,
) -> Action:
    """A call of torch's own collective. Only its first run gives the right output.

    An average is a sum and a division, unless it is to be `native_average`.
    """
    divides = reduces(demand) and op == "avg" and not native_average
    name, root, ranks = demand.collective.name, demand.root, demand.ranks
    at_root = dist.get_rank(group) == root
    torch_op = getattr(dist.ReduceOp, "SUM" if divides else op.upper())
    if not demand.collective.sharded and len(input):  # torch has these in place only
        output = output.copy_(input) if len(output) else input.clone()
    # torch 2.13 renamed these two.
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def parts(whole: torch.Tensor) -> list[torch.Tensor] | None:
        return list(whole.view(ranks, len(whole) // ranks)) if at_root else None

    collective = {
        "allgather": lambda: all_gather(output, input, group),
        "reducescatter": lambda: reduce_scatter(output, input, torch_op, group),
        "allreduce": lambda: dist.all_reduce(output, torch_op, group),
        "alltoall": lambda: dist.all_to_all_single(output, input, group=group),
        "broadcast": lambda: dist.broadcast(output, group=group, group_src=root),
        "reduce": lambda: dist.reduce(output, op=torch_op, group=group, group_dst=root),
        "gather": lambda: dist.gather(input, parts(output), group=group, group_dst=root),
        "scatter": lambda: dist.scatter(output, parts(input), group=group, group_src=root),
    }[name]

    def call() -> None:
        collective()
        if divides:  # not every backend averages every dtype
            divide(output, ranks)

    return call


def torch_call(
    call: Call, group: dist.ProcessGroup, lengths: Lengths, given: torch.Tensor, op: str
) -> tuple[torch.Tensor, Action]:
    """The right output of a workload's `call`, and the action that gave it.

    torch sorts a group's ranks, and with them the parts.
    """
    order = sorted(range(len(call.group)), key=call.group.__getitem__)
    outputs, inputs = ([side[k] for k in order] if len(side) > 1 else side for side in lengths)
    output = given.new_empty(sum(outputs))
    if len(inputs) > 1:
        parts = given.split(lengths.inputs)
        given = torch.cat([parts[k] for k in order])
    action: Action
    if call.demand.collective.uneven:
        action = functools.partial(dist.all_to_all_single, output, given, outputs, inputs, group)
    else:
        root = None if call.demand.root is None else order.index(call.demand.root)
        action = torch_collective(Demand(call.demand.collective, len(order), root), output, given, op, group)
    action()
    if len(outputs) <= 1:
        return output.clone(), action
    placed = dict(zip(order, output.split(outputs), strict=True))
    return torch.cat([placed[k] for k in range(len(order))]), action


def by_definition(demand: Demand, inputs: list[torch.Tensor], op: str) -> list[torch.Tensor]:
    """Every rank's output from every rank's input, by tensor arithmetic in one process."""
    ranks = demand.ranks
    if reduces(demand):
        whole = functools.reduce(REDUCTIONS[op], inputs)
        if op == "avg":
            divide(whole, ranks)
    elif demand.collective.name == "alltoall":
        whole = torch.stack(inputs).view(ranks, ranks, -1).transpose(0, 1).flatten()
    else:
        whole = torch.cat(inputs)
    scattered = demand.collective.name == "alltoall" or not demand.whole_buffers[1]
    results = whole.chunk(ranks) if scattered else [whole] * ranks
    return [result if buffer_parts(demand, rank)[1] else whole[:0] for rank, result in enumerate(results)]
