"""Rechecks a certificate with arithmetic alone: no solver, and none of the solver's code."""

import heapq
import math

import numpy as np

from synth.model.arrays import Floats
from synth.model.certificate import Certificate
from synth.model.collective import Shape
from synth.model.faults import Faults
from synth.model.routes import Routes, Routing


def check_certificate(certificate: Certificate, routes: Routes, faults: Faults) -> None:
    """`routes` are the runtime's. They play no part in a certificate over all routes."""
    proven = proven_bytes_per_s(certificate, routes)
    if not math.isclose(proven, certificate.bytes_per_s, rel_tol=1e-7):
        claimed = certificate.bytes_per_s
        faults.add(
            "bad certificate", f"it claims {claimed / 1e9:.6g} GB/s, and its weights prove {proven / 1e9:.6g}"
        )


def proven_bytes_per_s(certificate: Certificate, routes: Routes) -> float:
    topology, demand = certificate.topology, certificate.demand
    if not certificate.weights.any():
        return math.inf
    link_cost = topology.link_resources.row_sums(
        certificate.weights / certificate.weights.sum() / topology.capacity
    )
    if certificate.routing is Routing.ALL:
        out: list[list[tuple[int, float]]] = [[] for _ in topology.vertices]
        for link, price in zip(topology.links, link_cost.tolist(), strict=True):
            out[link.src].append((link.dst, price))
        cost = np.array([_cheapest_paths(out, demand.ranks, gpu) for gpu in range(demand.ranks)])
    else:
        cost = np.full((demand.ranks, demand.ranks), math.inf)
        cost[routes.src, routes.dst] = routes.links.row_sums(link_cost)

    owner, peer = np.array(demand.shards()).T
    shard_cost = np.zeros(len(owner))
    for shape in demand.collective.phases:
        if shape is Shape.PATH:
            shard_cost += _relayed(cost)[owner, peer]
        else:
            shard_cost += _cheapest_trees(cost if shape is Shape.SPREAD else cost.T)[owner]
    seconds_per_byte = shard_cost.min() if demand.collective.free_shares else shard_cost.sum() / demand.parts
    return float(1 / seconds_per_byte) if seconds_per_byte > 0 else math.inf


def _cheapest_paths(out: list[list[tuple[int, float]]], gpus: int, source: int) -> list[float]:
    """From one GPU to each other, through switches alone."""
    cost = [math.inf] * len(out)
    queue = [(0.0, source)]
    while queue:
        so_far, vertex = heapq.heappop(queue)
        if cost[vertex] == math.inf:
            cost[vertex] = so_far
            for head, price in out[vertex] if vertex == source or vertex >= gpus else ():
                if cost[head] == math.inf:
                    heapq.heappush(queue, (so_far + price, head))
    return cost[:gpus]


def _relayed(cost: Floats) -> Floats:
    """Floyd-Warshall: the cheapest way between each pair when GPUs relay."""
    cost = cost.copy()
    for relay in range(len(cost)):
        np.minimum(cost, cost[:, relay, None] + cost[relay], out=cost)
    return cost


def _cheapest_trees(arc_cost: Floats) -> Floats:
    """The cost of the cheapest spanning tree from each root (Chu-Liu and Edmonds, along one path).

    Every tree enters each set of ranks that lacks its root, so it pays that set's cheapest arc in.
    Follow cheapest arcs backwards, charge each set on the way, and merge the sets of any cycle.
    """
    ranks = len(arc_cost)
    finite = np.isfinite(arc_cost)
    unpaid = np.where(finite, arc_cost, (arc_cost[finite].max(initial=0.0) or 1.0) * ranks * 4)
    np.fill_diagonal(unpaid, math.inf)
    total, group, path = np.zeros(ranks), np.arange(ranks), [0]
    while (outside := group != path[-1]).any():
        last = path[-1]
        source = int(unpaid[:, last].argmin())
        charge = float(unpaid[source, last])
        total[outside] += charge
        unpaid[:, last] -= charge
        if source not in path:
            path.append(source)
            continue
        cycle = path[path.index(source) + 1 :]
        del path[-len(cycle) :]
        for member in cycle:
            unpaid[source] = np.minimum(unpaid[source], unpaid[member])
            unpaid[:, source] = np.minimum(unpaid[:, source], unpaid[:, member])
            unpaid[member] = unpaid[:, member] = math.inf
            group[group == member] = source
        unpaid[source, source] = math.inf
    return total
