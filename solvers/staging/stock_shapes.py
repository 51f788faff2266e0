"""Staged schedules that suit the stock library, whose calls are dear and fastest on equal blocks."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from synth.model.arrays import Floats
from synth.model.certificate import Certificate
from synth.model.collective import NONE, Demand, Participants, Phase
from synth.model.relay_stages import RelayStages
from synth.model.router import Router
from synth.model.routes import MAX_ROUTES
from synth.model.schedule import Schedule
from synth.model.schedule_document import MAX_CHUNKS
from synth.model.symmetry import Symmetry
from synth.solvers.baselines.cluster import NotApplicableError
from synth.solvers.deadline import Deadline
from synth.solvers.levels import Levels
from synth.solvers.params import CLOSE_TO_BOUND
from synth.solvers.rounding.rounding import apportion
from synth.solvers.staging.assembly import assembled
from synth.solvers.staging.host_trees import cheap_trees
from synth.solvers.staging.lanes import Lanes, Shape
from synth.solvers.staging.rails import Rails
from synth.solvers.staging.shares import HostTree
from synth.solvers.staging.staging import FAN_OUT, Staging

_COUNTS = 32  # of chunks, that rounding tries
_MOST_LEVELS = 3  # of a rail. Each is one more call, and one more communicator


def stock_shapes(
    router: Router, bound: Certificate, most_chunks: int, deadline: Deadline, known: Staging | None = None
) -> Iterator[Schedule]:
    """The plainest first. Only a cluster whose hosts or links differ gets the linear program's patches.

    Args:
        router: Of the cluster.
        bound: Of the collective.
        most_chunks: In a shard, or in a buffer that has no equal shards.
        deadline: The user's time limit.
        known: The linear program's solution, if the bound has found it.

    Raises:
        NotApplicableError: If the machine has no rails.
    """
    topology, demand, most = router.topology, bound.demand, min(most_chunks, MAX_CHUNKS)
    rails = known.rails if known else Rails(router, Levels.of(topology))
    if Phase.UNICAST in demand.collective.phases:
        yield from _by_receivers_rail(rails, demand)
    else:
        for shape in _shapes(rails):
            with suppress(NotApplicableError):
                yield from _without_patches(Lanes(rails, demand, shape, bound.bytes_per_s), most)
    if not (rails.healthy.all() and np.array_equal(topology.capacity, topology.described_capacity)):
        unit = 1 if demand.collective.sharded else demand.ranks
        counts = sorted({min(most, unit * count) for count in range(1, _COUNTS + 1)})
        with suppress(NotApplicableError):
            yield (known or Staging(router, bound, deadline, rails.levels)).rounded(counts).schedule


def _shapes(rails: Rails) -> Iterator[Shape]:
    """A rail as one group, as far as its pairs can be listed, then in equal levels, and in the network's."""
    hosts, fan_outs = rails.hosts, []
    for levels in range(1, _MOST_LEVELS + 1):
        least = math.ceil(hosts ** (1 / levels) - 1e-9)
        fan_out = next((k for k in range(least, 2 * least) if hosts % k == 0), least)
        if len(rails.host) * fan_out <= MAX_ROUTES // 4 and fan_out ** (levels - 1) < hosts:
            fan_outs.append(max(2, fan_out))
    shape = Shape(by_level=False, near_helpers=False, fan_out=FAN_OUT, most_helpers=1, in_switch=False)
    yield from (replace(shape, fan_out=each) for each in dict.fromkeys(fan_outs))
    if len(rails.groups):
        yield replace(shape, by_level=True, fan_out=max(2, int(np.bincount(rails.groups[0]).max()), FAN_OUT))


def _without_patches(lanes: Lanes, most_chunks: int) -> Iterator[Schedule]:
    """Equal shares on all rails and on the fastest, and shares by each rail's slowest port."""
    classes, rails = lanes.classes, lanes.rails
    if not (whole := [number for number, lane in enumerate(lanes.all) if lane.core.all()]):
        return
    arcs, patches = lanes.costs(np.zeros(len(classes.row_class)))
    present = classes.ranks[classes.first] != NONE
    trees = cheap_trees(arcs, patches + np.inf, lanes.sources, present, np.ones(len(classes)), classes.places)
    if not (usable := [lane for lane in whole if np.isfinite(trees.cost[lane]).all()]):
        return
    rate = classes.port_rate[[lanes.all[lane].rail for lane in usable]].min(axis=1)
    wanted = np.ones(len(rate)), 1.0 * (rate >= CLOSE_TO_BOUND * rate.max()), rate
    unused = np.zeros(0, dtype=np.int64), np.zeros(0)
    tree = partial(HostTree, most_hops=classes.places, usage=unused)
    for units in filter(None, dict.fromkeys(_rounded(each, lanes, most_chunks) for each in wanted)):
        counts = {
            tree(lane=lane, host_class=k, parent=parent, level=trees.level[lane, k]): count * rails.hosts
            for lane, count in zip(usable, units, strict=True)
            for k, parent in enumerate(trees.parent[lane] if count else ())
        }
        yield assembled(lanes, counts)


def _rounded(amounts: Floats, lanes: Lanes, most_chunks: int) -> tuple[int, ...]:
    """Each lane's chunks in a host: the fewest that load the busiest lane about as little as any do."""
    hosts, parts = lanes.rails.hosts, lanes.demand.parts
    least = math.lcm(hosts, parts) // hosts
    totals = [least * k for k in range(1, _COUNTS + 1) if least * k * hosts <= most_chunks * parts]
    found = [np.array(apportion(amounts.tolist(), total)) for total in totals]
    times = [(each[each > 0] / amounts[each > 0]).max() / each.sum() for each in found]
    good = (each for each, time in zip(found, times, strict=True) if CLOSE_TO_BOUND * time <= min(times))
    return tuple(map(int, next(good, ())))


def _by_receivers_rail(rails: Rails, demand: Demand) -> Iterator[Schedule]:
    """An alltoall in each host, then one on each rail, if every GPU is on a rail that joins all hosts."""
    gateway, ranks, collective = rails.gateway, demand.ranks, demand.collective
    among_all = collective.owners is collective.peers is Participants.EVERY
    if among_all and ranks**2 <= MAX_ROUTES and gateway.size == ranks and (gateway != NONE).all():
        rail = np.argsort(gateway.ravel()) // rails.hosts
        chunks = np.tile(np.eye(len(gateway), dtype=np.int64), (len(gateway), 1, 1))
        stages = RelayStages(host=rails.host, rank_class=rail, gateway=gateway, chunks=chunks)
        yield Schedule(demand, (1,) * ranks, Symmetry(ranks), stages)
