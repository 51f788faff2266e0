"""From shares to whole chunks, and from those to the stages of a schedule."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, product, zip_longest

import numpy as np

from synth.model.arrays import Bools, Floats, Ints, join
from synth.model.collective import NONE, Phase
from synth.model.group_stages import Blocks, GroupStages, Layout, Members, Stage
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.solvers.rounding.rounding import apportion
from synth.solvers.staging.core import Core, Holders, sends
from synth.solvers.staging.lanes import PATCH, Lanes
from synth.solvers.staging.layout import place
from synth.solvers.staging.patches import Patch, patch_stages
from synth.solvers.staging.shares import HostTree, Shares


def in_chunks(shares: Shares, chunks: int) -> dict[HostTree, int]:
    """Of so many in the whole buffer. Where it can, a lane takes equally many from each host."""
    lanes, by_lane = shares.lanes, defaultdict[int, dict[int, list[HostTree]]](lambda: defaultdict(list))
    for tree in shares.trees:
        by_lane[tree.lane][tree.host_class].append(tree)
    unit = math.gcd(chunks, lanes.rails.hosts) if lanes.demand.collective.sharded else 1
    volumes = [sum(shares.trees[tree] for tree in next(iter(own.values()))) for own in by_lane.values()]
    counts: dict[HostTree, int] = {}
    for own, units in zip(by_lane.values(), apportion(volumes, chunks // unit), strict=True):
        for trees in own.values() if units and len(own) == len(lanes.classes) else ():
            counts |= zip(trees, apportion([shares.trees[tree] for tree in trees], units * unit), strict=True)
    return {tree: count for tree, count in sorted(counts.items(), key=lambda item: item[0].lane) if count}


def row_times(lanes: Lanes, counts: dict[HostTree, int]) -> Floats:
    """In units of the bound."""
    chunks = _lane_chunks(counts)
    mean, most = np.zeros((2, len(lanes.all)))
    for lane, count in chunks.items():
        mean[lane], most[lane] = count, count * lanes.unevenness(lanes.all[lane], count)
    in_network = lanes.classes.row_class == NONE
    load = np.where(in_network, lanes.core_usage.column_sums(mean), lanes.core_usage.column_sums(most))
    for tree, count in counts.items():
        load[tree.usage[0]] += tree.usage[1] * count
    return load / chunks.total()


def _lane_chunks(counts: dict[HostTree, int]) -> Counter[int]:
    chunks = Counter[int]()
    for tree, count in counts.items():
        chunks[tree.lane] += count * (tree.host_class == 0)
    return chunks


def assembled(lanes: Lanes, counts: dict[HostTree, int]) -> Schedule:
    """A reduction runs the outward stages backwards."""
    demand, chunks = lanes.demand, _lane_chunks(counts)
    phases = demand.collective.phases
    starts = zip(chunks, np.cumsum([0, *chunks.values()]).tolist(), strict=False)
    cores = {lane: lanes.core(lanes.all[lane], chunks[lane]).shifted(start) for lane, start in starts}
    rooted, early, late, patches = _host_stages(lanes, counts, cores)
    total, across = chunks.total(), _side_by_side([core.allgathers for core in cores.values()])[::-1]
    fed = patch_stages(
        lanes.rails,
        patches,
        total * len(demand.collective.phases) / len(lanes.rails.gateway),
        lanes.shape.most_helpers,
    )
    scatters = _side_by_side([core.scatters for core in cores.values()])
    outward = [*rooted, *scatters, *across, *fed.from_holders, *fed.to_relays, *fed.from_relays]
    outward += [*early, *fed.after_trees, *late]
    stages = []
    if Phase.REDUCE in phases:  # a relay has already passed on its own part, so it adds nothing
        stages += [
            _back(each) if each in fed.from_relays else replace(each, reduces=True) for each in outward[::-1]
        ]
    if Phase.BROADCAST in phases:
        stages += outward
    owner = demand.root or 0
    layout, shares = (
        Layout(*np.array([[owner], [0], [total]])),
        [total * (rank == owner) for rank in range(demand.ranks)],
    )
    if demand.collective.sharded:
        holders = Holders(*map(np.concatenate, zip(*(core.holders for core in cores.values()), strict=True)))
        shares = [total // demand.ranks] * demand.ranks
        layout, first = place(lanes.classes, holders, shares[0])
        stages = [*stages, *map(_back, first[::-1])] if Phase.REDUCE in phases else [*first, *stages]
    return Schedule(
        demand, tuple(shares), Symmetry(demand.ranks), GroupStages(layout=layout, stages=tuple(stages))
    )


def _back(stage: Stage) -> Stage:
    """The same copies the other way."""
    _, src, dst, start, stop = stage.sends
    return sends(dst, src, start, stop - start)


def _host_stages(
    lanes: Lanes, counts: dict[HostTree, int], cores: dict[int, Core]
) -> tuple[list[Stage], list[Stage], list[Stage], list[Patch]]:
    """The trees from the root, those from the core's gateways, those below patches, and the patches."""
    classes, together = lanes.classes, defaultdict[tuple[int, int], dict[HostTree, int]](dict)
    for tree, count in counts.items():
        together[tree.lane, tree.host_class][tree] = count
    rooted, early, late, patches = list[list[Stage]](), list[list[Stage]](), [], []
    for (lane, host_class), own in together.items():
        core, ranks = cores[lane], classes.ranks[classes.of_host == host_class]
        holders = core.allgathers[0].blocks if core.allgathers and not lanes.all[lane].in_switch else None
        edges = np.array([core.holders.start[0], core.holders.start[0] + sum(own.values())])
        # With few holders of a block, a patch is spread evenly only if it takes a part of every block.
        if (
            holders
            and any(PATCH in tree.parent for tree in own)
            and 0 < (holders.start == edges[0]).sum() < lanes.shape.fan_out
        ):
            edges = np.union1d(edges, holders.start)
        for tree, runs in zip(own, _dealt(edges, list(own.values())), strict=True):
            patched = tree.parent == PATCH
            for _ in range(int(tree.level.max())):
                patched |= (tree.parent >= 0) & patched[np.maximum(tree.parent, 0)]
            (rooted if lanes.has_root[host_class] else early).append(
                _tree_stages(tree, ~patched, ranks, runs)
            )
            late.append(_tree_stages(tree, patched, ranks, runs))
            entry = classes.gateway[:, host_class]
            for rail in classes.patched_rails(host_class, tree.parent == PATCH):
                able = lanes.helpers(lanes.all[lane], rail, host_class)[classes.of_host]
                patches += [Patch(rank, rail, runs, able, holders) for rank in ranks[:, entry[rail]].tolist()]
    return _side_by_side(rooted), _side_by_side(early), _side_by_side(late), patches


def _dealt(edges: Ints, counts: list[int]) -> list[list[range]]:
    """So many chunks for each, in equal parts of every interval between the edges."""
    left, runs = np.array(counts), [list[range]() for _ in counts]
    for start, stop in pairwise(edges.tolist()):
        parts = apportion(left.tolist(), stop - start)
        for own, ends in zip(runs, pairwise(accumulate(parts, initial=start)), strict=True):
            own += [range(*ends)] * (ends[0] < ends[1])
        left -= parts
    return runs


def _tree_stages(tree: HostTree, fed: Bools, ranks: Ints, runs: list[range]) -> list[Stage]:
    """Level by level, to the `fed` places in each host. `ranks` is hosts by places."""
    stages, fed, spans = [], fed & (tree.parent >= 0), np.array([(run.start, len(run)) for run in runs]).T
    for level in np.unique(tree.level[fed]).tolist():
        child = np.flatnonzero(fed & (tree.level == level))
        roots, parents = ranks[:, np.unique(tree.parent[child])].ravel(), ranks[:, tree.parent[child]].ravel()
        group, member = join(roots, parents)
        blocks = Blocks(
            np.arange(len(roots)).repeat(len(runs)), roots.repeat(len(runs)), *np.tile(spans, len(roots))
        )
        stages.append(
            Stage(
                reduces=False,
                blocks=blocks,
                members=Members(group, ranks[:, child].ravel()[member]),
                in_switch=tree.in_switch,
            )
        )
    return stages


def _side_by_side(pipelines: Sequence[Sequence[Stage]]) -> list[Stage]:
    """The first stages of all as one stage, and so on. Those in switches are a stage of their own."""
    merged = []
    for row, in_switch in product(zip_longest(*pipelines), (False, True)):
        if not (stages := [stage for stage in row if stage and stage.in_switch == in_switch]):
            continue
        firsts = np.cumsum([0, *(stage.groups for stage in stages)])
        blocks = (s.blocks._replace(group=s.blocks.group + k) for s, k in zip(stages, firsts, strict=False))
        members = (
            s.members._replace(group=s.members.group + k) for s, k in zip(stages, firsts, strict=False)
        )
        merged.append(
            Stage(
                reduces=False,
                blocks=Blocks(*map(np.concatenate, zip(*blocks, strict=True))),
                members=Members(*map(np.concatenate, zip(*members, strict=True))),
                in_switch=in_switch,
            )
        )
    return merged
