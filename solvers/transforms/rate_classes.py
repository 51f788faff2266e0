"""Measured rates differ by a few percent, which hides every symmetry. Grouping them gives it back."""

from dataclasses import replace

import numpy as np

from synth.model.topology import Topology
from synth.solvers.bounds.dual_bound import DualBound, forwarding_bound
from synth.solvers.deadline import Deadline
from synth.solvers.rate_groups import lowest_of_group
from synth.solvers.symmetry.colouring import ColouredGraph
from synth.solvers.symmetry.groups import folded_group

_FEW_TO_GROUP, _GROUPED_SHARE = 16, 0.97  # orbits of GPUs, and the part of the bound that must remain


def nearly_symmetric(bound: DualBound, deadline: Deadline) -> DualBound | None:
    """The bound for the machine with its rates grouped, if that has far more symmetry and costs little."""
    certificate, ranks = bound.certificate, bound.certificate.demand.ranks
    if ranks <= _FEW_TO_GROUP or certificate.symmetry or bound.base or certificate.demand.collective.rooted:
        return None
    if (topology := grouped(certificate.topology)) is None or deadline.passed():
        return None
    own = len(bound.symmetries.semiregular_subgroup(False))
    if own * _FEW_TO_GROUP >= ranks:
        return None
    graph = ColouredGraph.of(topology, np.unique(bound.routes.links.column), bound.routes.own_nics)
    if len(folded_group(graph)) < 4 * own:
        return None
    other = forwarding_bound(topology, certificate.demand, certificate.route_policy, deadline)
    return other if other.certificate.bytes_per_s >= _GROUPED_SHARE * certificate.bytes_per_s else None


def grouped(topology: Topology) -> Topology | None:
    """The machine in which each link has the worst rate and latency of its group, if that changes any."""
    rates = lowest_of_group(topology.capacity).tolist()
    latencies = (-lowest_of_group(-topology.link_latency_s)).tolist()
    links = tuple(
        replace(link, bytes_per_s=rate, latency_s=latency_s)
        for link, rate, latency_s in zip(topology.links, rates, latencies, strict=False)
    )
    shared = tuple(
        replace(capacity, bytes_per_s=rate)
        for capacity, rate in zip(topology.shared, rates[len(links) :], strict=False)
    )
    same = (links, shared) == (topology.links, topology.shared)
    return None if same else replace(topology, links=links, shared=shared)
