"""Cheap and shallow trees within hosts, for many lanes and classes at once."""

from typing import NamedTuple

import numpy as np

from synth.model.arrays import Bools, Floats, Ints
from synth.model.collective import NONE
from synth.solvers.staging.lanes import PATCH, SOURCE


class HostTrees(NamedTuple):
    """Lanes by classes. `parent` and `level` have places as their last axis."""

    parent: Ints
    level: Ints  # the hops from the source or from a helper
    cost: Floats  # infinite if a GPU cannot be reached


def cheap_trees(
    arcs: Floats, patches: Floats, sources: Ints, present: Bools, level_cost: Floats, most_hops: int
) -> HostTrees:
    """Prim's greedy rule, which is run again with a liking for GPUs that can forward cheaply.

    Args:
        arcs: Classes by places by places: the cost from one to the other.
        patches: Lanes by classes by places: the cost of feeding that GPU over the network.
        sources: Lanes by classes: the place that already has the data, or NONE.
        present: Classes by places: whether there is a GPU.
        level_cost: For each class, that of each level of a tree.
        most_hops: Within the host, on any way down a tree.
    """
    onward = np.where(np.isfinite(arcs), arcs, 0.0).sum(axis=2)
    plain, relayed = (
        _grown(arcs, patches, sources, present, level_cost, most_hops, liking)
        for liking in (0 * onward, onward)
    )
    better = relayed.cost < plain.cost
    return HostTrees(*(np.where(better.T, b.T, a.T).T for a, b in zip(plain, relayed, strict=True)))


def _grown(
    arcs: Floats,
    patches: Floats,
    sources: Ints,
    present: Bools,
    level_cost: Floats,
    most_hops: int,
    liking: Floats,
) -> HostTrees:
    places, (lane, own) = arcs.shape[1], np.indices(sources.shape)
    is_source, step = sources[..., None] == np.arange(places), level_cost[:, None] / places
    parent, level = np.where(is_source, SOURCE, PATCH), np.where(is_source, 0, 1)
    cost, waiting = np.where(is_source, 0.0, patches), np.broadcast_to(present, patches.shape).copy()
    hops = np.zeros(patches.shape, dtype=np.int64)
    for _ in range(places):
        key = np.where(is_source, -1.0, np.minimum(cost + step * level + liking, 1e300))
        taken = np.where(waiting, key, np.inf).argmin(axis=2)
        waiting[lane, own, taken] = False
        offer, deeper = arcs[own, taken], level[lane, own, taken][..., None] + 1
        further = hops[lane, own, taken][..., None] + 1
        better = waiting & (further <= most_hops) & (offer + step * deeper < cost + step * level)
        cost, level = np.where(better, offer, cost), np.where(better, deeper, level)
        parent, hops = np.where(better, taken[..., None], parent), np.where(better, further, hops)
    level = level * present
    total = np.where(present, cost, 0.0).sum(axis=2) + level_cost * level.max(axis=2)
    return HostTrees(np.where(present, parent, NONE), level, total)
