"""Puts a group of ours around a stock one. All that reaches into torch's registry of groups is here."""

import inspect
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from synth.runtime.backend import NAME
from synth.runtime.backend.group import SynthGroup
from synth.runtime.executor.stock_groups import STOCK_BACKENDS, stock_of

_make_stock = c10d._new_process_group_helper


def create_group(
    options: Any, backend_options: Any, asked: str, device_id: torch.device | None
) -> SynthGroup:
    """For a program that `asked` for "synth", alone or as in "cpu:gloo,cuda:synth"."""
    if asked == NAME:
        backend = "nccl" if dist.is_nccl_available() and torch.cuda.is_available() else "gloo"
    else:
        pairs = (pair.split(":") for pair in asked.split(","))
        backend = ",".join(
            f"{kind}:{STOCK_BACKENDS.get(kind, name) if name == NAME else name}" for kind, name in pairs
        )
    stock, _ = _make_stock(
        options.group_size,
        options.group_rank,
        options.global_ranks_in_group,
        backend,
        options.store,
        options.group_id,
        backend_options=backend_options,
        timeout=options.timeout,
        device_id=device_id,
    )
    _replace(stock, None)  # torch goes on to register ours, under the same name
    return _around(stock, options.global_ranks_in_group)


def intercept() -> None:
    """From now on, a program that asks for gloo or NCCL gets our group, which still goes by their name."""

    @wraps(_make_stock)
    def make(*arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        group, store = _make_stock(*arguments, **keywords)
        if type(group) is dist.ProcessGroup:
            names = {pair.partition(":")[2] for pair in c10d._world.pg_backend_config[group].split(",")}
            if names <= set(STOCK_BACKENDS.values()):
                given = inspect.signature(_make_stock).bind(*arguments, **keywords).arguments
                stock, group = group, _around(group, given["global_ranks_in_group"])
                _replace(stock, group)
        return group, store

    c10d._new_process_group_helper = make


def _around(stock: dist.ProcessGroup, global_ranks: list[int]) -> SynthGroup:
    _batch_on_stock()
    _rendezvous_on_stock()
    return SynthGroup(stock, global_ranks or list(range(stock.size())))


def _replace(stock: dist.ProcessGroup, ours: SynthGroup | None) -> None:
    world = c10d._world
    for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
        entry = table.pop(stock)
        if ours is not None:
            table[ours] = entry
    for groups in world.tags_to_pg.values():
        if stock in groups:
            groups[groups.index(stock) : groups.index(stock) + 1] = [] if ours is None else [ours]
    _answer_to(stock.group_name, ours)


def _answer_to(name: str, group: dist.ProcessGroup | None) -> None:
    """Set the group that C++ finds under the name."""
    c10d._unregister_process_group(name)
    if group is not None:
        c10d._register_process_group(name, group)


@cache
def _batch_on_stock() -> None:
    """`batch_isend_irecv` makes one NCCL group of its messages only on a plain `ProcessGroup`.

    Without that, two ranks that send to each other deadlock. So its first step now hands them to stock.
    """
    check = c10d._check_p2p_op_list

    @wraps(check)
    def check_on_stock(operations: Any) -> None:
        for operation in operations if isinstance(operations, list) else ():
            if isinstance(operation, dist.P2POp):
                operation.group = stock_of(operation.group)
        check(operations)

    c10d._check_p2p_op_list = check_on_stock


@cache
def _rendezvous_on_stock() -> None:
    """Symmetric memory finds a group by name and takes its store in C++, where ours has none."""
    memory = torch._C._distributed_c10d._SymmetricMemory
    rendezvous = memory.rendezvous

    def on_stock(*arguments: Any, **keywords: Any) -> Any:
        ours = {name: group for group, name in c10d._world.pg_names.items() if isinstance(group, SynthGroup)}
        for name, group in ours.items():
            _answer_to(name, group.stock)
        try:
            return rendezvous(*arguments, **keywords)
        finally:
            for name, group in ours.items():
                _answer_to(name, group)

    memory.rendezvous = staticmethod(on_stock)
