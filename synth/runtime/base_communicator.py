"""What the communicators for collectives and for workloads share: the way from requests to messages."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
import torch.distributed as dist

from synth.model.errors import InputError
from synth.runtime.executor.call import Call, Workspace
from synth.runtime.executor.call_queue import queue_of
from synth.runtime.executor.consistency import gather_bytes, require_consistent
from synth.runtime.executor.request import Request
from synth.runtime.executor.stock_groups import device_types_of, stock_of
from synth.runtime.executor.transport import GroupTransport, drive
from synth.runtime.executor.work import Work
from synth.runtime.lowering.steps import CACHED_SIZES

Group: TypeAlias = dist.ProcessGroup | None


class BaseCommunicator:
    """A member of a process group that runs plans on it.

    Args:
        group: By default the world.
        timed: Make the host wait for messages between GPUs, so that their times can be taken.
    """

    def __init__(self, group: Group, *, timed: bool = False) -> None:
        name = type(self).__name__
        if not dist.is_initialized():
            raise InputError(f"call torch.distributed.init_process_group before making a {name}")
        self.group = dist.group.WORLD if group is None else group
        if not isinstance(self.group, dist.ProcessGroup):
            raise InputError(f"this process is not a member of the group: make the {name} on members only")
        self._stock = stock_of(self.group)
        self._device_types = device_types_of(self._stock)
        if not self._device_types:
            raise InputError("the process group's backend must be gloo or nccl")
        self.rank, self.size = self.group.rank(), self.group.size()
        self._queue, self._transport = queue_of(self._stock), GroupTransport(self._stock, timed)
        self._gather = partial(gather_bytes, self._stock, torch.device(self._device_types[0]))
        self._compared: deque[str] = deque(maxlen=CACHED_SIZES)
        self._closed = False

    def close(self) -> None:
        """Finish the calls in flight, and refuse further ones."""
        self._queue.drain()
        self._closed = True

    def _require_ranks(self, ranks: int) -> None:
        if ranks != self.size:
            raise InputError(f"the plan is for {ranks} ranks, and the process group has {self.size}")

    def _submit(
        self, turns: list[list[Request]], signature: str, group: Group, async_op: bool
    ) -> Work | None:
        """Make one call. Its turns run one after another, and the requests of a turn overlap."""
        self._queue.admit()
        requests = [request for turn in turns for request in turn]
        device = requests[0].device
        if self._closed:
            raise InputError(f"this {type(self).__name__} is closed")
        if group is not None and group is not self.group:
            raise InputError(
                "the call's `group` is not the communicator's: make the communicator with that group"
            )
        if device.type not in self._device_types:
            raise InputError(
                f"this group cannot send {device.type} tensors: use gloo for CPUs and nccl for GPUs"
            )
        if signature not in self._compared:
            # This also gives NCCL the call by all ranks that must precede a group's first batch.
            require_consistent(lambda: signature, "the call", self._exchange(device))
            self._connect(requests[0])
            self._compared.append(signature)

        def execute(workspace: Workspace) -> None:
            averages = [request for request in requests if request.averages_in_own_type]
            widen = averages and self._any_rank(any(map(Request.could_overflow, averages)), device)
            for turn in turns:
                self._drive([request.widened() for request in turn] if widen else turn, workspace)

        return self._queue.submit(execute, requests, async_op)

    def _exchange(self, device: torch.device) -> Callable[[bytes], list[bytes]]:
        return partial(gather_bytes, self._stock, device)

    def _connect(self, request: Request) -> None:
        """All ranks are about to make a kind of call for the first time."""

    def _any_rank(self, flag: bool, device: torch.device) -> bool:
        return self._transport.any_rank(flag, device)

    def _drive(self, requests: list[Request], workspace: Workspace) -> None:
        drive(Call(requests, workspace), self._transport)
