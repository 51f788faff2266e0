"""Drives a call over torch.distributed, with one group of untagged sends and receives per step."""

import contextlib
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from synth.runtime.call import Call
from synth.runtime.errors import communicating
from synth.runtime.steps import Step

UNUSED_TAG = 2**31 - 1


@dataclass
class _Posted:
    """Each request is waited for once: on gloo, a second wait would block until the timeout."""

    requests: list[dist.Work]
    activity: str

    def wait(self) -> None:
        with communicating(self.activity):
            while self.requests:
                self.requests.pop().wait()


def drive(call: Call, group: dist.ProcessGroup) -> None:
    try:
        call.begin()
        for step in call.program.steps.values():
            call.prepare(step)
            if step.receives or step.sends:
                _post(call, step, group)
        call.end()
    except BaseException:
        if call.request.device.type == "cpu":
            _hang_up(group)
        raise


def _hang_up(group: dist.ProcessGroup) -> None:
    """Close this rank's connections: its peers then fail at once, and nothing more lands in its tensors.

    gloo has no call for that, but it does so when a receive times out, and nobody sends with this tag.
    """
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))


def _post(call: Call, step: Step, group: dist.ProcessGroup) -> None:
    """Receives go first: gloo tells the sender of each, and that notice must not queue behind our data."""
    messages, rank = step.receives + step.sends, call.request.plan.rank
    functions = [dist.irecv] * len(step.receives) + [dist.isend] * len(step.sends)
    batch = [
        dist.P2POp(function, call.payload(message), group=group, group_peer=message.peer)
        for function, message in zip(functions, messages, strict=True)
    ]
    activity = f"rank {rank}'s exchange with its peers"
    with communicating(activity):
        requests = dist.batch_isend_irecv(batch)
    if len(requests) == len(messages):
        for message, request in zip(messages, requests, strict=True):
            call.in_flight[message.number] = _Posted(
                [request], f"rank {rank}'s exchange with rank {message.peer}"
            )
    else:  # NCCL answers for the group as a whole
        call.in_flight |= dict.fromkeys((message.number for message in messages), _Posted(requests, activity))
