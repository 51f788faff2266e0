"""A staged schedule's trees or paths as columns, so that its links can be scheduled for a runtime's file."""

from collections import Counter

import numpy as np

from synth.model.arrays import Ints, first_alike, split_at_edges
from synth.model.collective import NONE, Phase
from synth.model.schedule import Schedule
from synth.solvers.network import Network
from synth.solvers.proposal import Routing
from synth.solvers.quotient import Column, Quotient


def as_routing(outward: Schedule, network: Network) -> Routing:
    """`outward` has only the stages that copy, even if its collective reduces. `network` has every route."""
    demand, table = outward.demand, outward.table
    transfer, run, offset = split_at_edges(first_alike(table.owner, table.peer), table.first, table.chunks)
    last = np.append(transfer[1:] != transfer[:-1], True)
    size = np.where(last, table.chunks[transfer], np.roll(offset, -1)) - offset
    _, first, run = np.unique(run, return_index=True, return_inverse=True)
    owner, peer, chunks = table.owner[transfer[first]], table.peer[transfer[first]], size[first]
    src, dst = table.src[transfer], table.dst[transfer]
    if Phase.UNICAST in demand.collective.phases:
        ways = np.full((1, len(first), 3), NONE)
        ways[0, run, table.round[transfer]] = network.arcs.find(src, dst)
    else:
        ways, owner = _trees(run, src, dst, network, demand.collective.phases, demand.ranks)
    used = np.unique(ways[ways != NONE])
    quotient = Quotient(network.take(used), demand, [])
    number = {(each.owner, each.peer): k for k, each in enumerate(quotient.commodities)}
    counts = Counter[Column]()
    for phase, own in enumerate(np.where(ways == NONE, NONE, np.searchsorted(used, ways)).tolist()):
        for arcs, shard, count in zip(own, np.array([owner, peer]).T.tolist(), chunks.tolist(), strict=True):
            kept = arcs if shard[1] == NONE else [arc for arc in arcs if arc != NONE]
            counts[Column(number[shard[0], shard[1]], phase, tuple(kept))] += count
    return Routing(quotient, counts)


def _trees(
    run: Ints, src: Ints, dst: Ints, network: Network, phases: tuple[Phase, ...], ranks: int
) -> tuple[Ints, Ints]:
    """Phases by runs by ranks, and each run's root. A rank's parent is the first to bring it the run."""
    root, parent = src[np.unique(run, return_index=True)[1]], np.full((run.max() + 1, ranks), NONE)
    first = np.unique(run * ranks + dst, return_index=True)[1]
    parent[run[first], dst[first]] = src[first]
    parent[np.arange(len(root)), root] = NONE
    near, far = np.broadcast_arrays(np.maximum(parent, 0), np.arange(ranks))
    arcs = [network.arcs.find(*((far, near) if phase is Phase.REDUCE else (near, far))) for phase in phases]
    return np.where(parent == NONE, NONE, np.array(arcs)), root
