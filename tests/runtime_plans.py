"""Plans for the executor's tests."""

import functools
import random
from itertools import pairwise

import numpy as np

import synth
from synth.model.certificate import Certificate
from synth.model.collective import NONE, Demand, Phase
from synth.model.plan import Plan, SizedSchedule
from synth.model.plan_document import plan_to_json
from synth.model.routes import RoutePolicy
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.topology_document import topology_from_document
from synth.model.transfers import Transfer


def two_nodes(per_node):
    gpus = [f"{node}{k}" for node in "ab" for k in range(per_node)]
    links = [{"from": gpu, "to": gpu[0], "bandwidth": "300GB/s", "kind": "fabric"} for gpu in gpus]
    links += [{"from": gpu, "to": "net", "bandwidth": "25GB/s", "kind": "network"} for gpu in gpus]
    return topology_from_document({"gpus": gpus, "switches": ["a", "b", "net"], "links": links})


def random_graph(ranks, seed):
    rng = random.Random(seed)
    pairs = {(rng.randrange(rank), rank) for rank in range(1, ranks)}
    pairs |= {tuple(sorted(rng.sample(range(ranks), 2))) for _ in range(ranks // 2)}
    links = [
        {"from": a, "to": b, "bandwidth": f"{rng.choice([5, 10, 25, 50])}GB/s"} for a, b in sorted(pairs)
    ]
    return topology_from_document({"gpus": list(range(ranks)), "links": links})


@functools.cache
def solved(topology, collective, size="1MiB"):
    """The solver's plan. A rooted collective has root 1, so that a root taken for 0 shows."""
    root = 1 if Demand.named(collective, 2).collective.rooted else None
    return synth.solve(topology, collective, size=size, target="plan", root=root).plan


def saved(plan, folder, name=None):
    path = folder / f"{name or plan.demand.collective.name}.plan.json"
    path.write_text(plan_to_json(plan))
    return path


def plan_of(*schedules, limits=(2**40,)):
    """Wraps schedules, each serving sizes up to its limit, on a star. The certificate proves nothing."""
    demand = schedules[0].demand
    gpus = [f"g{rank}" for rank in range(demand.ranks)]
    links = [{"from": gpu, "to": "hub", "bandwidth": "1GB/s"} for gpu in gpus]
    topology = topology_from_document({"gpus": gpus, "switches": ["hub"], "links": links})
    certificate = Certificate(
        topology=topology,
        demands=(demand,),
        route_policy=RoutePolicy.ONE_NIC,
        weights=np.zeros(len(topology.capacity)),
        bytes_per_s=1e9,
    )
    lows = [0, *(limit + 1 for limit in limits)]
    return Plan(
        certificate,
        tuple(
            SizedSchedule(s, max(1, low), low, high)
            for s, low, high in zip(schedules, lows, limits, strict=False)
        ),
    )


def schedule_of(collective, ranks, shares, transfers, root=None):
    transfers = sorted((Transfer(*transfer) for transfer in transfers), key=lambda transfer: transfer.round)
    return Schedule(Demand.named(collective, ranks, root), tuple(shares), Symmetry(ranks), tuple(transfers))


def tangled_plan(collective, ranks, seed):
    """Each phase cuts each shard anew and sends every piece along a random tree: right, but not sensible."""
    rng = random.Random(seed)
    demand = Demand.named(collective, ranks)
    if demand.collective.rooted:
        demand = Demand.named(collective, ranks, rng.randrange(ranks))
    owners = demand.members(demand.collective.owners)
    shares = [5 * (rank in owners) for rank in range(ranks)]
    if demand.collective.variable_shares:
        shares = [3, *(rng.randrange(5) for _ in range(ranks - 1))]
    transfers = []
    for owner, peer in demand.shards():
        for phase, shape in enumerate(demand.collective.phases):
            cuts = sorted({0, shares[owner], rng.randint(0, shares[owner]), rng.randint(0, shares[owner])})
            for first, stop in pairwise(cuts):
                for number, src, dst in _hops(shape, owner, peer, ranks, rng):
                    transfers.append(
                        (
                            phase * ranks + number,
                            src,
                            dst,
                            owner,
                            peer,
                            first,
                            stop - first,
                            shape is Phase.REDUCE,
                        )
                    )
    rng.shuffle(transfers)
    return plan_of(schedule_of(collective, ranks, shares, transfers, demand.root))


def _hops(shape, owner, peer, ranks, rng):
    others = [rank for rank in range(ranks) if rank not in (owner, peer)]
    rng.shuffle(others)
    if peer != NONE:
        path = [owner, *others[: rng.randrange(3)], peer]
        return [(number, *pair) for number, pair in enumerate(pairwise(path))]
    depth, edges = {owner: 0}, []
    for child in others:
        parent = rng.choice(list(depth))
        depth[child] = depth[parent] + 1
        edges.append(
            (depth[parent], parent, child)
            if shape is Phase.BROADCAST
            else (ranks - 1 - depth[child], child, parent)
        )
    return edges
