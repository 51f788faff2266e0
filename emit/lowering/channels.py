"""The first pass of lowering: which channel carries each transfer.

A connection is a sending block, a channel and a receiving block. One block cannot fill a fast link and
works strictly in order, so a busy pair of GPUs gets several connections.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from synth.model.arrays import Floats, first_alike
from synth.model.collective import NONE, Demand, Phase
from synth.model.errors import NoScheduleError
from synth.model.schedule import Schedule
from synth.model.targets import MAX_CONNECTIONS, PLAN_BLOCKS, Target


class DoesNotFitError(NoScheduleError):
    def __init__(self, target: Target, needed: int, limit: int, what: str) -> None:
        self.cause = f"the schedule needs {needed:,} {what} and {target.name} allows {limit:,}"
        super().__init__(f"{self.cause}: use --target plan")


@dataclass(frozen=True)
class ChannelPolicy:
    """How to spread transfers over connections."""

    connection_chunks: float = 0.0  # add connections until none carries more, or blocks run out
    sum_cost: float = 1.0  # a chunk that is added up counts as so many, since its receiver is slower
    by_stage: bool = False  # give each consecutive transfers, which suits many passes, or else take turns
    merge: bool = False  # send neighbouring shards that leave together as one message
    phases_apart: bool = False  # so that the next pass's reduction need not wait for this pass's broadcast


@dataclass(frozen=True, eq=False, kw_only=True)
class Channels:
    """The defaults suit a schedule that is not lowered."""

    channel: Sequence[int] = ()  # of each transfer of the schedule
    channels: int = 0
    copy_blocks: int = 0  # for the shard that a rank keeps
    merge: bool = False


@dataclass(eq=False, kw_only=True)
class _Pair:
    """The transfers of one orbit of GPU pairs. A copy has no transfers, and an end on every rank."""

    ends: list[int]  # representatives
    peer: int = NONE  # of the first end
    sizes: list[int]  # of its transfers
    load: float
    connections: int
    most: int


def keeps_own_shard(demand: Demand) -> bool:
    """Whether an out-of-place call must copy a shard from a rank's input to its own output."""
    return Phase.REDUCE not in demand.collective.phases


def assign_channels(
    schedule: Schedule, target: Target, policy: ChannelPolicy, needs: Floats | None = None
) -> Channels:
    """Raises `DoesNotFitError` if the target has too few thread blocks or channels.

    Args:
        schedule: Whose listed transfers get channels. Their images take the same.
        target: Limits the blocks, the channels and the steps of a block.
        policy: How many connections a pair gets, and how they divide its transfers.
        needs: How many times its chunks each transfer counts, where a transport wants more flows.
    """
    symmetry, table = schedule.symmetry, schedule.table
    (sender, peer), receiver = schedule.pairs, symmetry.representative[table.dst]
    apart = policy.phases_apart and target.max_channels > 1 and len(schedule.demand.collective.phases) > 1
    first = first_alike(sender, peer, table.route, table.reduce & apart)
    order, (firsts, counts) = np.argsort(first, kind="stable"), np.unique(first, return_counts=True)

    most = min(MAX_CONNECTIONS, target.max_channels // 2 if apart else target.max_channels)
    per_block, sizes = max(1, target.max_steps // target.steps_per_transfer), table.chunks[order].tolist()
    weighed = (table.chunks * np.where(table.reduce, policy.sum_cost, 1.0))[order].tolist()
    pairs = [
        _Pair(
            ends=[sender.item(k), receiver.item(k)],
            peer=peer.item(k),
            sizes=sizes[start:end],
            load=sum(weighed[start:end]) * (1 if needs is None else needs.item(k)),
            connections=min(most, math.ceil((end - start) / per_block)),
            most=min(most, end - start),
        )
        for k, (start, end) in zip(firsts.tolist(), pairwise([0, *counts.cumsum().tolist()]), strict=True)
    ]
    own = max(schedule.shares) if keeps_own_shard(schedule.demand) else 0
    copy = _Pair(
        ends=symmetry.representatives, sizes=[], load=own, connections=min(own, 1), most=min(own, most)
    )
    _add_connections(
        [*pairs, copy], target, policy.connection_chunks, PLAN_BLOCKS * (1 if needs is None else 2)
    )

    count, dealt = _channel_count(pairs, target), list[int]()
    users: dict[tuple[int, int], list[int]] = defaultdict(lambda: [0] * count)  # by direction and rank
    unused: dict[tuple[int, int], set[int]] = defaultdict(lambda: set(range(count)))
    for pair in pairs:
        sending, receiving, free = (
            users[0, pair.ends[0]],
            users[1, pair.ends[1]],
            unused[pair.ends[0], pair.peer],
        )
        chosen = sorted(sorted(free), key=list(map(max, sending, receiving)).__getitem__)[: pair.connections]
        free.difference_update(chosen)
        for k in chosen:
            sending[k] += 1
            receiving[k] += 1
        dealt += _deal(pair.sizes, chosen, policy.by_stage)
    channel = np.empty(len(order), dtype=np.int64)
    channel[order] = dealt
    return Channels(
        channel=channel.tolist(), channels=count, copy_blocks=copy.connections, merge=policy.merge
    )


def _add_connections(pairs: list[_Pair], target: Target, enough_chunks: float, most_blocks: int) -> None:
    """Give the next connection to the pair whose own carry most, if both ends have a block to spare."""
    blocks = Counter(end for pair in pairs for end in pair.ends * pair.connections)
    if (needed := max(blocks.values())) > target.resident_blocks:
        raise DoesNotFitError(target, needed, target.resident_blocks, "thread blocks on one GPU")
    budget = target.resident_blocks if target.exports else max(most_blocks, 2 * needed)
    queue = sorted((-p.load / p.connections, k) for k, p in enumerate(pairs) if p.connections < p.most)
    while queue and -(level := queue[0][0]) > enough_chunks:
        tied = [heapq.heappop(queue)[1]]
        if target.exports:
            each = pairs[tied[0]].ends.count(pairs[tied[0]].ends[0])  # 2 if both ends lie in one orbit
        else:  # a plan may pass the budget, so that equal pairs stay equal whatever symmetry it is stored by
            each = 1
            while queue and queue[0][0] == level:
                tied.append(heapq.heappop(queue)[1])
        for k in [k for k in tied if max(map(blocks.__getitem__, pairs[k].ends)) + each <= budget]:
            pair = pairs[k]
            for end in pair.ends:
                blocks[end] += 1
            pair.connections += 1
            if pair.connections < pair.most:
                heapq.heappush(queue, (-pair.load / pair.connections, k))


def _channel_count(pairs: list[_Pair], target: Target) -> int:
    """Enough channels that none is more than half full at either end, so that every connection finds one."""
    at_end = Counter(end for pair in pairs for end in list(enumerate(pair.ends)) * pair.connections)
    between = Counter((pair.ends[0], pair.peer) for pair in pairs for _ in range(pair.connections))
    needed = math.ceil(max(at_end.values()) / target.max_peers_per_channel)
    if needed > target.max_channels:
        raise DoesNotFitError(target, needed, target.max_channels, "channels")
    return max(*between.values(), min(2 * needed - 1, target.max_channels))


def _deal(sizes: list[int], channels: list[int], by_stage: bool) -> list[int]:
    """The channel of each of a pair's transfers: in equal runs, or else the one with the least so far."""
    if by_stage or len(channels) == 1:
        return [channels[position * len(channels) // len(sizes)] for position in range(len(sizes))]
    if max(sizes) - min(sizes) <= 1 < min(sizes):  # an even cut, whose rounding must not break the turns
        return [channels[position % len(channels)] for position in range(len(sizes))]
    dealt, loads = [], [(0, k) for k in range(len(channels))]
    for size in sizes:
        load, k = loads[0]
        heapq.heapreplace(loads, (load + size, k))
        dealt.append(channels[k])
    return dealt
