"""Which helpers feed each patch, and when.

A helper that holds a block before the core's last stage sends it at that time, so the patch hardly lengthens
the pipeline. For another rail it first hands the block to that rail's gateway, which is then a *relay*.
Where no such helper is free, a gateway sends once its host's tree has brought it the block.
"""

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Bools, Ints
from synth.model.collective import NONE
from synth.model.group_stages import Blocks, Members, Stage
from synth.solvers.staging.core import sends
from synth.solvers.staging.rails import Rails

_HELPERS_PER_LANE = 48  # a patch then adds about 2% to the time of each


class Patch(NamedTuple):
    rank: int  # that is fed
    rail: int
    runs: list[range]  # of the line
    helpers: Bools  # by host
    holders: Blocks | None  # of the lane's last stage, if it has any


class PatchStages(NamedTuple):
    """Each has one stage or none."""

    to_relays: list[Stage]
    from_relays: list[Stage]
    from_holders: list[Stage]
    after_trees: list[Stage]


def patch_stages(rails: Rails, patches: list[Patch], port_chunks: float, most_helpers: int) -> PatchStages:
    """Each run goes to the helpers that have had the least. A gateway sends about `port_chunks` anyway."""
    load, rows = np.zeros(len(rails.host)), PatchStages([], [], [], [])._asdict()
    relayed: dict[int, list[range]] = defaultdict(list)  # a relay has room for one partial sum of a chunk
    on_rail = (
        np.bincount([each.rail for each in patches], [sum(map(len, each.runs)) for each in patches])
        if patches
        else load
    )
    for number, patch in enumerate(patches):
        gateway, held = rails.gateway[patch.rail], patch.holders
        # Where patches are many, each helper takes several, so they need not be cut as finely.
        quantum = max(
            port_chunks / _HELPERS_PER_LANE,
            on_rail[patch.rail] / patch.helpers.sum() / 4,
            sum(map(len, patch.runs)) / most_helpers,
        )
        for run in (segment for whole in patch.runs for segment in _segments(whole, held)):
            holder = np.zeros(0, dtype=np.int64)
            if held is not None:
                covers = (held.start <= run.start) & (run.stop <= held.start + held.chunks)
                holder = held.root[covers & patch.helpers[rails.host[held.root]]]
            sender = gateway[rails.host[holder]]
            free = [
                not any(each.start < run.stop and run.start < each.stop for each in relayed.get(own, ()))
                for own in sender.tolist()
            ]
            able = (sender == holder) | (
                np.array(free, dtype=bool)
                & (rails.local_routes.find(holder, sender) != NONE)
                & (rails.local_routes.find(sender, holder) != NONE)
            )
            early, holder, sender = (
                able.any(),
                holder[able],
                sender[able] if able.any() else gateway[patch.helpers],
            )
            chosen = np.argsort(load[sender], kind="stable")[
                : min(math.ceil(len(run) / quantum), len(run))
            ].tolist()
            edges = [run.start + k * len(run) // len(chosen) for k in range(len(chosen) + 1)]
            for k, (start, stop) in zip(chosen, pairwise(edges), strict=True):
                load[src := int(sender[k])] += stop - start
                kind = "after_trees" if not early else "from_holders" if holder[k] == src else "from_relays"
                rows[kind].append((number, src, patch.rank, start, stop - start))
                if kind == "from_relays":
                    rows["to_relays"].append((number, holder[k], src, start, stop - start))
                    relayed[src].append(range(start, stop))
    to_relays, *gathers = (np.array(own, dtype=np.int64).reshape(-1, 5).T for own in rows.values())
    return PatchStages([sends(*to_relays[1:])] if to_relays.size else [], *map(_gather, gathers))


def _segments(run: range, held: Blocks | None) -> list[range]:
    inside = (
        []
        if held is None
        else np.unique(held.start[(run.start < held.start) & (held.start < run.stop)]).tolist()
    )
    return [range(*ends) for ends in pairwise([run.start, *inside, run.stop])]


def _gather(rows: Ints) -> list[Stage]:
    patch, src, dst, start, chunks = rows
    _, first, group = np.unique(patch, return_index=True, return_inverse=True)
    members = Members(np.arange(len(first)), dst[first])
    return (
        [Stage(reduces=False, blocks=Blocks(group, src, start, chunks), members=members)]
        if len(patch)
        else []
    )
