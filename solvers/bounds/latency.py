"""A bound that also counts the links' latencies."""

import numpy as np

from synth.model.arrays import orbits
from synth.model.certificate import Certificate
from synth.model.collective import Participants, Phase
from synth.model.routes import RoutePolicy
from synth.solvers.backends.graph import Digraph
from synth.solvers.bounds.dual_bound import DualBound
from synth.solvers.bounds.level_cuts import level_latency_s

_MOST_SEARCHED_ARCS = 300_000


def latency_bound_s(bound: DualBound, size_bytes: int) -> float:
    """A bound with latencies: data must reach the farthest rank, and the last byte must still travel."""
    certificate, arcs, demand = bound.certificate, bound.routes, bound.certificate.demand
    bandwidth_s = size_bytes / certificate.bytes_per_s
    if certificate.route_policy is RoutePolicy.ALL or arcs.symmetry or bound.is_unlisted:
        src, dst = certificate.topology.link_ends
        latency_s = certificate.topology.link_latency_s
    else:
        src, dst, latency_s = arcs.src, arcs.dst, arcs.latency_s
    toward_root = Phase.REDUCE in demand.collective.phases or demand.collective.peers is Participants.ROOT
    graph = Digraph(len(certificate.topology.vertices), *((dst, src) if toward_root else (src, dst)))
    orbit = orbits(demand.ranks, [g[: demand.ranks] for g in bound.symmetries.generators()])
    sources = np.unique(orbit, return_index=True)[1].tolist() if demand.root is None else [demand.root]
    sources = sources[: max(1, _MOST_SEARCHED_ARCS // len(src))]  # the farthest from any of them is a bound
    return max(
        float(graph.distances(sources, latency_s)[:, : demand.ranks].max()),
        bandwidth_s + float(latency_s.min()),
        _with_priced_latencies_s(certificate, bandwidth_s),
        0.0 if certificate.compressed else level_latency_s(certificate, size_bytes),
    )


def _with_priced_latencies_s(certificate: Certificate, bandwidth_s: float) -> float:
    """The least time in which the priced resources, each idle for its latency at the end, do their work.

    Their weighted busy time is the largest over those that are taken in order of latency, so each such
    group gives a time, and the least of these holds.
    """
    topology, latency_s = certificate.topology, np.zeros(len(certificate.weights))
    of_links = [link.latency_s for link in topology.links]
    of_shared = [min(of_links[k] for k in shared.links) for shared in topology.shared]
    latency_s[: len(of_links) + len(of_shared)] = of_links + of_shared
    priced = np.flatnonzero(certificate.weights > 0)
    priced = priced[np.argsort(latency_s[priced], kind="stable")]
    weights = certificate.weights[priced]
    return float(((bandwidth_s + np.cumsum(weights * latency_s[priced])) / np.cumsum(weights)).min())
