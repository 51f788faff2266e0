"""The bound: the best prices on the problem contracted by its whole group."""

from dataclasses import dataclass

import numpy as np

from synth.model.arrays import Floats
from synth.model.certificate import Certificate
from synth.model.collective import Demand, Shape, Who
from synth.model.errors import NoScheduleError
from synth.model.routes import Routes, Routing, runtime_routes
from synth.model.topology import Topology
from synth.solvers.any_route import with_cheaper_routes
from synth.solvers.cuts import cut_prices
from synth.solvers.deadline import Deadline
from synth.solvers.graphs import Digraph
from synth.solvers.network import Network
from synth.solvers.pricing import Pricing
from synth.solvers.quotient import Quotient
from synth.solvers.selection import best_prices
from synth.solvers.symmetry import Symmetries


@dataclass(frozen=True, eq=False)
class Proof:
    """A certificate, with the network on which it can be met and that network's symmetries."""

    certificate: Certificate
    network: Network
    symmetries: Symmetries


def prove_bound(topology: Topology, demand: Demand, routing: Routing, deadline: Deadline) -> Proof:
    network = _first_network(topology, routing)
    network.require_reachable(demand)
    best: Certificate | None = None
    while True:
        symmetries = Symmetries(network, demand)
        quotient = Quotient(network, demand, symmetries.generators())
        if not quotient.rows:
            raise _unlimited()
        weights = quotient.lift(optimal_prices(quotient, deadline))
        wider = with_cheaper_routes(network, weights) if routing is Routing.ALL else None
        # The bound is what the weights prove over every route, whether or not the search is at its end.
        whole = Quotient(wider, demand, quotient.generators) if wider else quotient
        time = Pricing(whole, whole.network.busy.row_sums(weights)).lower_bound()
        if time > 0 and (best is None or quotient.bytes_per_s(time) <= best.bytes_per_s):
            best = Certificate(topology, demand, routing, weights, quotient.bytes_per_s(time))
        if best and (wider is None or deadline.passed()):
            return Proof(best, network, symmetries)
        if wider is None:
            raise _unlimited()
        network = wider


def optimal_prices(quotient: Quotient, deadline: Deadline) -> Floats:
    return (best_prices if Shape.PATH in quotient.phases else cut_prices)(quotient, deadline)


def latency_bound_s(proof: Proof, size_bytes: int) -> float:
    """A bound with latencies: data must reach the farthest rank, and the last byte must still travel."""
    certificate, arcs, demand = proof.certificate, proof.network.arcs, proof.certificate.demand
    bandwidth_s = size_bytes / certificate.bytes_per_s
    if certificate.routing is Routing.ALL:
        links = certificate.topology.links
        src, dst, latency_s = map(np.array, zip(*((k.src, k.dst, k.latency_s) for k in links), strict=True))
    else:
        src, dst, latency_s = arcs.src, arcs.dst, arcs.latency_s
    toward_root = Shape.MERGE in demand.collective.phases or demand.collective.peers is Who.ROOT
    graph = Digraph(len(certificate.topology.vertices), *((dst, src) if toward_root else (src, dst)))
    sources = proof.symmetries.ranks_apart() if demand.root is None else [demand.root]
    return max(
        float(graph.distances(sources, latency_s)[:, : demand.ranks].max()),
        bandwidth_s + float(latency_s.min()),
    )


def _first_network(topology: Topology, routing: Routing) -> Network:
    if routing is not Routing.ALL:
        arcs = runtime_routes(topology, routing)
        return Network(topology, routing, arcs, np.zeros(len(arcs), dtype=np.int64))
    empty = Network(topology, routing, Routes.of([], len(topology.links)), np.zeros(0, dtype=np.int64))
    return with_cheaper_routes(empty, np.ones(len(topology.capacity))) or empty


def _unlimited() -> NoScheduleError:
    return NoScheduleError("nothing limits this collective: give the links between the GPUs finite rates")
