"""When each hop runs: an order on every link of the contracted problem, under latency plus bandwidth."""

from collections import Counter
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from synth.model.arrays import Ints, distinct_columns
from synth.model.collective import NONE
from synth.model.costs import block_bytes_per_s
from synth.model.routes import RoutePolicy, Routes
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.targets import PLAN, Target
from synth.model.transfers import Transfer
from synth.solvers.deadline import Deadline
from synth.solvers.network import Network
from synth.solvers.quotient import Column, Quotient, shard_chunks
from synth.solvers.scheduling.job_shop import Jobs, justified, list_schedule
from synth.solvers.scheduling.message_times import MessageTimes, sending_together
from synth.solvers.scheduling.precedence import Hop, cut_into_hops
from synth.solvers.scheduling.windows import optimised

_FEW_HOPS = 64  # that CP-SAT orders in a few milliseconds
_CROWDING = 0.7  # the part of a link's other connections that are sending at any time, when it is full


class Effort(IntEnum):
    """How far an order is improved. Each stage starts from the one before."""

    LISTED = 0
    JUSTIFIED = 1
    OPTIMISED = 2


@dataclass(frozen=True)
class PriorityRule:
    """How to order hops. With no queue a link takes one hop at a time, and only then is an order improved."""

    stagger: float = 0.7  # 1 spreads a shard's chunks over the whole time; 0 sends them all abreast
    queue_depth: float = 2.0  # hop lengths of work that may queue on a row, as on a real port
    on_blocks: bool = False  # time hops as thread blocks run them, which suits long pipelines
    together: bool = False  # a tree's chunks are neighbours, which the executor joins and slices by itself
    effort: Effort = Effort.LISTED


def order_transfers(
    quotient: Quotient,
    symmetry: Symmetry,
    counts: Counter[Column],
    piece_chunks: int,
    size_bytes: int,
    priority: PriorityRule,
    deadline: Deadline,
    target: Target = PLAN,
) -> Schedule:
    """Order the hops by list scheduling, and improve on that as far as the rule asks or it takes no time.

    A hop is due at stagger * (busiest link's time) * (its place in its shard) - (longest chain after it).

    Args:
        quotient, symmetry: The contracted problem, and the group that gives the rest of it.
        counts: The chunks on each tree or path.
        piece_chunks: The most chunks that travel together.
        size_bytes: Of the call, which weighs latency against bandwidth.
        priority: The rule for the order.
        deadline: The user's time limit.
        target: Whose thread blocks will run the schedule.
    """
    per_commodity, demand = shard_chunks(counts), quotient.demand
    shares = shares_of(quotient, symmetry, per_commodity)
    hops = cut_into_hops(quotient, counts, piece_chunks, priority.together)
    chunk_bytes = size_bytes / Schedule(demand, shares, symmetry, ()).chunks
    if priority.on_blocks:
        jobs = _jobs_on_blocks(quotient, symmetry, hops, chunk_bytes, target)
    else:
        jobs = _jobs_on_links(quotient, hops, chunk_bytes)

    # Chunks advance as a wave: a hop is urgent if it is early in its shard, or a long chain follows it.
    stagger_s = jobs.busiest * priority.stagger
    due = [stagger_s * hop.place - tail for hop, tail in zip(hops, jobs.tails, strict=True)]
    starts = list_schedule(jobs, due, priority.queue_depth)
    if not priority.queue_depth:
        if priority.effort >= Effort.JUSTIFIED and not deadline.passed():
            starts = justified(jobs, starts)
        if priority.effort >= Effort.OPTIMISED or (
            len(hops) <= _FEW_HOPS and jobs.finish(starts) > 1.02 * jobs.lower_bound
        ):
            starts = optimised(jobs, starts, deadline)
    return _in_rounds(quotient, symmetry, shares, hops, starts)


def shares_of(quotient: Quotient, symmetry: Symmetry, per_commodity: Counter[int]) -> tuple[int, ...]:
    """The chunks in a shard of each rank."""
    demand = quotient.demand
    if demand.collective.variable_shares:
        per_owner = {quotient.commodities[k].owner: chunks for k, chunks in per_commodity.items()}
        return tuple(per_owner.get(rank, 0) for rank in symmetry.representative.tolist())
    owners = set(demand.members(demand.collective.owners))
    return tuple(per_commodity[0] if rank in owners else 0 for rank in range(demand.ranks))


def used_routes(network: Network, arcs: Ints) -> tuple[Ints, Routes | None]:
    """The `route` of a transfer on each arc, and the schedule's `routes`."""
    plain = network.arcs.switches is None and network.arcs.compression is None
    if plain and network.route_policy is not RoutePolicy.ALL:
        return np.full(len(arcs), NONE), None
    used, route = np.unique(arcs, return_inverse=True)
    return route, network.arcs.take(used)


def _jobs_on_links(quotient: Quotient, hops: list[Hop], chunk_bytes: float) -> Jobs:
    """A hop takes its link's time, or a thread block's if that is longer, and its latency."""
    network = quotient.network
    block_s = chunk_bytes / block_bytes_per_s(network.topology)
    row_s = chunk_bytes * quotient.commodities[0].copies / network.unit_bytes_per_s
    latency_s, dst = network.arcs.latency_s, network.arcs.dst
    sums: dict[tuple[int, int, int], int] = {}
    holds, length, sizes = [], [], quotient.sizes.tolist()
    for hop in hops:
        size = hop.chunks * sizes[hop.commodity]
        held = [(row, time * row_s * size) for row, time in quotient.usage_lists[hop.arc]]
        if hop.reduce:
            machine = sums.setdefault((hop.commodity, hop.first, dst[hop.arc]), quotient.rows + len(sums))
            held.append((machine, block_s * size))
        holds.append(held)
        length.append(max([block_s * size, *(time for _, time in held)]) + float(latency_s[hop.arc]))
    after = [hop.after for hop in hops]
    return Jobs(
        holds=holds, length=length, after=after, rows=quotient.rows, machines=quotient.rows + len(sums)
    )


def _jobs_on_blocks(
    quotient: Quotient, symmetry: Symmetry, hops: list[Hop], chunk_bytes: float, target: Target
) -> Jobs:
    """One pass over the chunks as thread blocks run it. A hop also holds its share of its pair's connections.

    Connections on one link send together, so on a full link a message takes as long as one from each. A hop
    is given that time, since a block that waits for a late message holds up all that follow it.
    """
    network, arcs = quotient.network, quotient.network.arcs
    arc, commodity, chunks, reduce = np.array([(h.arc, h.commodity, h.chunks, h.reduce) for h in hops]).T
    sent = chunks * quotient.sizes[commodity] * min(chunk_bytes, target.protocols[0].payload_bytes)
    message_bytes = min(float(sent.mean()), target.protocols[0].payload_bytes)
    times, messages = MessageTimes.of(network.topology, target, message_bytes), sent / message_bytes
    used, way = np.unique(arc, return_inverse=True)
    usage = quotient.usage.take(used)
    usage = replace(usage, value=usage.value * message_bytes * quotient.copies[0] / network.unit_bytes_per_s)
    load_s = usage.column_sums(np.bincount(way, messages).astype(float))

    sender = symmetry.representative[arcs.src[used]]
    pair = distinct_columns(np.array([sender, symmetry.act(arcs.dst[used], arcs.src[used], sender)]))[1]
    connection_s = messages * np.where(reduce, times.connection_s(True), times.connection_s(False))
    pair_s = np.bincount(pair[way], connection_s)
    connections = np.ceil(sending_together(target) * pair_s / load_s.max())
    crowd_s = usage.column_sums(connections[pair] * np.bincount(way, connection_s) / pair_s[pair])
    waits_s = np.maximum(crowd_s[usage.column] - usage.value, 0) * (load_s / load_s.max())[usage.column]
    link_s = np.zeros(len(used))
    np.maximum.at(link_s, usage.row, usage.value + _CROWDING * waits_s)
    hop_s = np.where(reduce, times.hop_s(link_s, True)[way], times.hop_s(link_s, False)[way])
    length = messages * hop_s + arcs.latency_s[arc]

    rows, lists, holds = quotient.rows, usage.lists(), []
    sums: dict[tuple[int, int, int], int] = {}
    each = way, messages, rows + pair[way], connection_s / connections[pair[way]], arcs.dst[arc]
    for hop, own, count, machine, held_s, dst in zip(hops, *(x.tolist() for x in each), strict=True):
        held = [*((row, time * count) for row, time in lists[own]), (machine, held_s)]
        if hop.reduce:
            machine = sums.setdefault((hop.commodity, hop.first, dst), rows + len(pair_s) + len(sums))
            held.append((machine, times.sum_s * count))
        holds.append(held)
    after, machines = [hop.after for hop in hops], rows + len(pair_s) + len(sums)
    return Jobs(holds=holds, length=length.tolist(), after=after, rows=rows, machines=machines)


def _in_order(quotient: Quotient, hops: list[Hop], starts: list[float]) -> list[list[int]]:
    """Hops by start. Those that a switch joins go together: copies with the first, sums with the last."""
    order, arcs = sorted(range(len(hops)), key=starts.__getitem__), quotient.network.arcs
    if arcs.switches is None:
        return [[index] for index in order]
    via, groups = arcs.switches[0].tolist(), dict[object, list[int]]()
    for index in order:
        hop = hops[index]
        key = index if via[hop.arc] == NONE else (via[hop.arc], hop.commodity, hop.first, hop.reduce)
        groups[key] = [*(groups.pop(key, []) if hop.reduce else groups.get(key, [])), index]
    return list(groups.values())


def _in_rounds(
    quotient: Quotient, symmetry: Symmetry, shares: tuple[int, ...], hops: list[Hop], starts: list[float]
) -> Schedule:
    """List the hops by start, and open a new round whenever one needs data from the current round."""
    arc = np.array([hop.arc for hop in hops], dtype=np.int64)
    route, routes = used_routes(quotient.network, arc)
    ways = np.array([quotient.network.arcs.src[arc], quotient.network.arcs.dst[arc], route]).T.tolist()
    rounds, current, transfers = [0] * len(hops), 0, []
    for together in _in_order(quotient, hops, starts):
        current = max([current, *(rounds[earlier] + 1 for k in together for earlier in hops[k].after)])
        for index in together:
            rounds[index], hop, (src, dst, way) = current, hops[index], ways[index]
            owner, peer, _ = quotient.commodities[hop.commodity]
            transfers.append(Transfer(current, src, dst, owner, peer, hop.first, hop.chunks, hop.reduce, way))
    return Schedule(quotient.demand, shares, symmetry, tuple(transfers), routes)
