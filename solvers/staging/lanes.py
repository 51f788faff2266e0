"""The columns of the staged linear program, with what they load and how the cheapest are found.

A *lane* is a part of the buffer that crosses the network on one rail, among the hosts of its *core*. In each
host it spreads down trees from the gateway. A host outside the core, or a GPU that its own host cannot feed,
gets the lane by a *patch*: from many *helpers* of the core, a little from each, on any rail.

All is said of the broadcast. A reduction runs the same stages backwards.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce

import numpy as np

from synth.model.arrays import Bools, Floats, Ints, Sparse
from synth.model.collective import NONE, Demand, Phase
from synth.model.switch_loads import switch_loads
from synth.solvers.staging.core import Core, core_stages, nested, switched_core
from synth.solvers.staging.host_classes import HostClasses
from synth.solvers.staging.rails import Rails

SOURCE, PATCH = -2, -3  # in a tree, for a GPU's parent. NONE stands for a place without a GPU
FINE_CHUNKS = 2**24
_SAMPLED_HELPERS = 4


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The choices that are not the linear program's."""

    by_level: bool  # data enters each leaf, pod or site once
    near_helpers: bool  # they are under the odd host's own leaf
    fan_out: int  # the most members of a group on a rail
    most_helpers: int  # of a patch
    in_switch: bool  # switches may copy and add
    spare_slow: bool = False  # groups behind a slow uplink only receive from the core


@dataclass(frozen=True, eq=False)
class Lane:
    rail: int
    core: Bools  # by class, as is the next
    helpers: Bools
    in_switch: bool = False  # across the core


class Lanes:
    def __init__(self, rails: Rails, demand: Demand, shape: Shape, unit_bytes_per_s: float) -> None:
        self.rails, self.demand, self.shape = rails, demand, shape
        self._forward = [phase is Phase.BROADCAST for phase in demand.collective.phases]
        has_root = np.arange(rails.hosts) == (NONE if demand.root is None else rails.host[demand.root])
        leaf = rails.groups[0] if shape.near_helpers else np.zeros(rails.hosts, dtype=np.int64)
        leaf = np.where(np.isin(leaf, leaf[~rails.healthy]), leaf, NONE)
        self.classes = classes = HostClasses(rails, [has_root, leaf], unit_bytes_per_s)
        self.has_root, self._leaf = has_root[classes.first], leaf[classes.first]
        self.healthy = rails.healthy[classes.first] & ~self.has_root
        self._unevenness: dict[object, float] = {}
        self._levels = cache(self._levels_of)
        self.all = self._choices()

    def _choices(self) -> list[Lane]:
        """For each rail, cores without the hosts that are slowest on it. The first of each rail has all."""
        lanes, classes = {}, self.classes
        for rail, rate in enumerate(classes.port_rate[:, classes.first]):
            if not rate[self.has_root].all():
                continue
            rates = np.sort(rate.repeat(classes.size * (rate > 0)))
            cores = [
                rate >= least for least in rates[np.linspace(0, len(rates), 8, endpoint=False).astype(int)]
            ]
            for core in (*cores, self.healthy & (rate > 0)):
                core = core | self.has_root
                mostly_healthy = 2 * classes.size[core & self.healthy].sum() >= classes.size[core].sum()
                helpers = core & self.healthy if mostly_healthy else core
                if helpers.any():
                    lanes[rail, core.tobytes()] = Lane(rail, core, helpers)
        switched = (replace(lane, in_switch=True) for lane in lanes.values() if self.shape.in_switch)
        return [*lanes.values(), *(lane for lane in switched if self._switched_core_usage(lane))]

    def core(self, lane: Lane, chunks: int) -> Core:
        rails, hosts = self.rails, np.flatnonzero(lane.core[self.classes.of_host])
        root = None if self.demand.root is None else int(np.searchsorted(hosts, rails.host[self.demand.root]))
        if lane.in_switch:
            return switched_core(rails.gateway[lane.rail, hosts], chunks, root or 0)
        return core_stages(
            rails.gateway[lane.rail, hosts],
            self._levels(tuple(hosts.tolist()), self.is_regrouped(lane)),
            chunks,
            root,
            spared=rails.behind_slow_uplink[hosts] & self.shape.spare_slow,
            owned=self.demand.collective.sharded,
        )

    def is_regrouped(self, lane: Lane) -> bool:
        """A core that lacks few hosts is grouped as all hosts are, so its gateways need no further peers."""
        return bool(self.classes.size[~lane.core].sum() >= self.shape.fan_out)

    def _levels_of(self, hosts: tuple[int, ...], regrouped: bool) -> Ints:
        grouped = np.array(hosts) if regrouped else np.arange(self.rails.hosts)
        groups = self.rails.groups[: None if self.shape.by_level else 0, grouped]
        return nested(groups, len(grouped), self.shape.fan_out)[:, np.isin(grouped, hosts)]

    def unevenness(self, lane: Lane, chunks: int) -> float:
        """How many times as much the busiest gateway sends as the mean one, with so many chunks."""
        if (key := (lane.core.tobytes(), lane.in_switch, chunks)) not in self._unevenness:
            core, sent = self.core(lane, chunks), np.zeros(self.demand.ranks)
            for sends in (stage.sends for stage in (*core.scatters, *core.allgathers) if not stage.in_switch):
                np.add.at(sent, sends.src, sends.stop - sends.start)
            senders = (
                np.count_nonzero(sent)
                if self.demand.collective.rooted
                else self.classes.size[lane.core].sum()
            )
            self._unevenness[key] = float(sent.max() * senders / sent.sum()) if sent.any() else 1.0
        return self._unevenness[key]

    @cached_property
    def core_usage(self) -> Sparse:
        """Lanes by rows."""
        columns = [np.zeros((4, 0), dtype=np.int64)]
        for number, core in enumerate(
            self.core(lane, FINE_CHUNKS) for lane in self.all if not lane.in_switch
        ):
            for _, src, dst, start, stop in (stage.sends for stage in (*core.scatters, *core.allgathers)):
                columns.append(np.array([np.full(len(src), number), src, dst, stop - start]))
        lane, src, dst, chunks = np.hstack(columns)
        switched = [
            usage for each in self.all if each.in_switch and (usage := self._switched_core_usage(each))
        ]
        return reduce(
            Sparse.stack,
            switched,
            self._crossing(lane, len(self.all) - len(switched), src, dst, chunks / FINE_CHUNKS),
        )

    def _switched_core_usage(self, lane: Lane) -> Sparse | None:
        stages = self.core(lane, 1).allgathers
        return (
            self._switched_usage(int(stages[0].blocks.root[0]), stages[0].members.rank, 1) if stages else None
        )

    def _switched_usage(self, root: int, members: Ints, times: int) -> Sparse | None:
        """One line, by rows. None unless switches can serve the root and the members in every phase."""
        far = members[members != root]
        near, reduces = np.full(len(far), root), ~np.repeat(self._forward, len(far))
        src, dst = np.hstack([[near, far] if forward else [far, near] for forward in self._forward])
        routes = self.rails.router.between(src, dst)
        if len(far) < 2 or ((rows := routes.find(src, dst)) == NONE).any():
            return None
        loads, able = switch_loads(
            self.rails.topology, routes.links.take(rows), np.full(len(src), root), reduces * 1, reduces
        )
        total = Sparse.of(0 * loads.row, loads.column, loads.value, 1, loads.width)
        return self.classes.on_rows(total, np.array([times])) if able.all() else None

    @cached_property
    def switched_stars(self) -> dict[tuple[int, int], Sparse]:
        """By class and place: the usage if the host's switch copies a lane from there to all its GPUs."""
        classes, stars = self.classes, {}
        for target, ranks in enumerate(classes.ranks[classes.first] if self.shape.in_switch else ()):
            for place, rank in enumerate(ranks[ranks != NONE].tolist()):
                stars[target, place] = self._switched_usage(rank, ranks[ranks != NONE], classes.size[target])
        return {key: usage for key, usage in stars.items() if usage}

    def _crossing(
        self, line: Ints, lines: int, src: Ints, dst: Ints, part: Floats, own: bool = True
    ) -> Sparse:
        """Lines by rows, from the pairs of each line. Resources of the hosts count only if `own`."""
        ranks = self.demand.ranks
        ends = np.hstack([[src, dst] if forward else [dst, src] for forward in self._forward])
        pairs, pair = np.unique(ends[0] * ranks + ends[1], return_inverse=True)
        usage = self.classes.on_rows(self.rails.loads(*np.divmod(pairs, ranks)), np.ones(len(pairs)))
        if not own:
            usage = Sparse(
                usage.start,
                usage.column,
                usage.value * (self.classes.row_class == NONE)[usage.column],
                usage.width,
            )
        phases = len(self._forward)
        return Sparse.of(np.tile(line, phases), pair, np.tile(part, phases), lines, len(pairs)).times(usage)

    def helpers(self, lane: Lane, rail: int, target: int) -> Bools:
        """The classes that can patch the lane into a host of the `target` class, over this rail."""
        able = lane.helpers & (self.classes.gateway[rail] != NONE)
        near = able & (self._leaf == self._leaf[target])
        return near if self.shape.near_helpers and near.any() else able

    @cached_property
    def _helper_usage(self) -> Sparse:
        """Rails by classes, as one axis, by rows: a byte from one helper."""
        return reduce(Sparse.plus, (self.classes.port_usage[not forward] for forward in self._forward))

    @cached_property
    def _patch_usage(self) -> Sparse:
        """Likewise, a byte into every host of the class. The way through the network is that of a sample."""
        classes, gateway, draw = self.classes, self.rails.gateway, np.random.default_rng(0)
        columns, host_leaf = [np.zeros((3, 0), dtype=np.int64)], self._leaf[classes.of_host]
        for target, host in enumerate(classes.first.tolist() if len(self.rails.groups) else ()):
            others = np.arange(self.rails.hosts) != host
            near = others & (host_leaf == host_leaf[host])
            sample = draw.choice(np.flatnonzero(near if near.any() else others), _SAMPLED_HELPERS)
            rail, which = np.nonzero((gateway[:, sample] != NONE) & (gateway[:, [host]] != NONE))
            columns.append(
                np.array([rail * len(classes) + target, gateway[rail, sample[which]], gateway[rail, host]])
            )
        line, src, dst = np.hstack(columns)
        between = self._crossing(line, classes.gateway.size, src, dst, 1 / np.bincount(line)[line], own=False)
        usage = reduce(Sparse.plus, (classes.port_usage[forward] for forward in self._forward), between)
        return Sparse(
            usage.start, usage.column, usage.value * classes.size[usage.row % len(classes)], usage.width
        )

    def _helper_shares(self, lane: Lane, rail: int, target: int) -> Floats:
        hosts = self.classes.size * self.helpers(lane, rail, target)
        return hosts / max(hosts.sum(), 1)

    def tree_usage(self, lane: Lane, target: int, parent: Ints) -> tuple[Ints, Floats]:
        """Rows and their times, if all hosts of a class spread the whole lane down this tree."""
        classes, child = self.classes, np.flatnonzero(parent >= 0)
        arcs = classes.local_arcs[target]
        lines = [
            arcs[parent[child], child] if forward else arcs[child, parent[child]] for forward in self._forward
        ]
        parts = [(classes.local_usage.take(np.concatenate(lines)), np.ones(len(child) * len(lines)))]
        for rail in classes.patched_rails(target, parent == PATCH):
            shares = self._helper_shares(lane, rail, target) * classes.size[target]
            parts.append((self._patch_usage.take(np.array([rail * len(classes) + target])), np.ones(1)))
            parts.append(
                (self._helper_usage.take(rail * len(classes) + np.flatnonzero(shares)), shares[shares > 0])
            )
        rows, row = np.unique(np.concatenate([usage.column for usage, _ in parts]), return_inverse=True)
        times = np.concatenate([usage.value * times[usage.row] for usage, times in parts])
        return rows, np.bincount(row, times).astype(float)

    def costs(self, prices: Floats) -> tuple[Floats, Floats]:
        """Classes by places by places: an arc's cost. Lanes by classes by places: a patch's."""
        classes = self.classes
        arcs = np.append(classes.local_usage.row_sums(prices), np.inf)[classes.local_arcs]
        arcs = sum((arcs if forward else arcs.mT for forward in self._forward), np.zeros(1))
        own, helper = (
            each.row_sums(prices).reshape(-1, len(classes))
            for each in (self._patch_usage, self._helper_usage)
        )
        patches = np.full((len(self.all), len(classes), classes.places + 1), np.inf)
        for number, (shares, leaf) in enumerate(self._helpers_by_leaf):
            mean = np.where(shares.any(axis=2), (shares * helper).sum(axis=2), np.inf)[leaf].T
            patches[number, np.arange(len(classes)), classes.gateway] = own + mean * classes.size
            patches[number, self.all[number].helpers | self.has_root] = np.inf
        return arcs, patches[..., :-1]

    @cached_property
    def _helpers_by_leaf(self) -> list[tuple[Floats, Ints]]:
        """For each lane: leaves by rails by classes of helper, and each class's leaf."""
        _, targets, leaf = np.unique(
            self._leaf * self.shape.near_helpers, return_index=True, return_inverse=True
        )
        rails = range(len(self.classes.gateway))
        return [
            (
                np.array([[self._helper_shares(lane, rail, target) for rail in rails] for target in targets]),
                leaf,
            )
            for lane in self.all
        ]

    @cached_property
    def sources(self) -> Ints:
        """Lanes by classes: the place that has the lane with no patch, or NONE."""
        sources = np.array([np.where(lane.core, self.classes.gateway[lane.rail], NONE) for lane in self.all])
        if self.demand.root is not None:
            sources[:, self.has_root] = self.classes.place[self.demand.root]
        return sources
