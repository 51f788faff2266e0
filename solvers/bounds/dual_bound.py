"""The bound: the best prices on the problem contracted by its whole group."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from synth.model.arrays import Floats, Ints
from synth.model.certificate import Certificate
from synth.model.collective import Demand, Phase
from synth.model.problem import Problem
from synth.model.router import Router
from synth.model.routes import RoutePolicy, Routes
from synth.model.symmetry import Symmetry
from synth.model.topology import Topology
from synth.solvers.arcs.arc_generation import ArcGeneration
from synth.solvers.arcs.free_routing import with_cheaper_routes
from synth.solvers.bounds.claims import best_certificate
from synth.solvers.contraction import Contraction, contract, symmetries_of
from synth.solvers.deadline import Deadline
from synth.solvers.network import Network
from synth.solvers.pricing.pricing import Pricing
from synth.solvers.quotient import Quotient
from synth.solvers.relaxation.concurrent import ConcurrentFlow, ConcurrentRouting
from synth.solvers.relaxation.master import ONCE
from synth.solvers.relaxation.prices import optimal_prices, unlimited
from synth.solvers.relaxation.switch_trees import SwitchTrees
from synth.solvers.staging.staging import Staging
from synth.solvers.symmetry.groups import SemiregularGroup, Symmetries

_IN_CUT = 0.05  # of the largest dual: a resource with less is taken for noise
_MOST_ARC_ORBITS = 3_000  # that are variables of one linear program


@dataclass(frozen=True, eq=False, kw_only=True)
class DualBound:
    """A certificate, with what proving it has found that path selection can use."""

    certificate: Certificate
    routes: Routes  # the runtime's, or none of them if a partition proves the bound
    active: Network  # enough of the arcs to meet the bound
    symmetries: Symmetries | SemiregularGroup  # of `active`
    base: Certificate | None = None  # for `active` alone, if the other counts on switches or a codec
    relaxation: tuple[ConcurrentFlow, ConcurrentRouting] | None = None  # of a workload
    given_router: Router | None = None
    staging: Staging | None = None  # if it was needed to show that the bound is tight

    @property
    def is_unlisted(self) -> bool:
        """Whether routes are found only for the pairs that a schedule connects."""
        return self.certificate.partition is not None

    @cached_property
    def router(self) -> Router:
        return self.given_router or Router(self.certificate.topology, self.certificate.route_policy)

    @property
    def route_source(self) -> Routes | Router:
        return self.router if self.is_unlisted else self.routes

    @cached_property
    def listed_routes(self) -> Routes:
        return self.router.routes() if self.is_unlisted else self.routes

    @cached_property
    def network(self) -> Network:
        """With every pair's route."""
        if self.listed_routes is self.active.arcs:
            return self.active
        return Network.of(self.active.topology, self.active.route_policy, self.listed_routes.expanded())


def prove_bound(contraction: Contraction, deadline: Deadline) -> DualBound:
    """The second stage.

    Args:
        contraction: The problem, with its arcs and its symmetry.
        deadline: Once it passes, the best weights so far prove a weaker bound.
    """
    problem = contraction.problem
    if not problem.has_groups:
        return _with_switches(_forwarding_bound(contraction, deadline), deadline)
    flow = ConcurrentFlow(contraction, deadline)
    with deadline.stage("paths"):
        routing = flow.select(dict.fromkeys(range(len(problem.demands)), ONCE))
    offers = offered_weights(flow, routing)
    blank = Certificate(
        topology=problem.topology,
        demands=problem.demands,
        workload=problem.workload,
        route_policy=problem.route_policy,
        weights=offers[0],
        bytes_per_s=np.inf,
        symmetry=flow.routes.symmetry.group if flow.routes.symmetry else None,
    )
    return DualBound(
        certificate=best_certificate(blank, flow.routes, offers, routing.time * flow.unit_s),
        routes=flow.routes,
        active=flow.network,
        symmetries=contraction.symmetries,
        relaxation=(flow, routing),
    )


def forwarding_bound(
    topology: Topology, demand: Demand, policy: RoutePolicy, deadline: Deadline
) -> DualBound:
    """The bound of one collective where switches only forward."""
    return _forwarding_bound(
        contract(Problem(topology=topology, demands=(demand,), route_policy=policy)), deadline
    )


def _forwarding_bound(contraction: Contraction, deadline: Deadline) -> DualBound:
    network, symmetries, demand = contraction.network, contraction.symmetries, contraction.problem.demand
    if isinstance(symmetries, SemiregularGroup):
        return _by_arc_generation(network, symmetries, demand, deadline)
    topology, route_policy = network.topology, network.route_policy
    best: Certificate | None = None
    while True:
        quotient = _quotient(network, demand, symmetries.generators())
        trees = route_policy is not RoutePolicy.ALL and Phase.UNICAST not in quotient.phases
        if trees and len(network.arcs) > _MOST_ARC_ORBITS and quotient.arc_orbit.max() > _MOST_ARC_ORBITS:
            return _by_arc_generation(network, SemiregularGroup(), demand, deadline)
        weights = quotient.lift(optimal_prices(quotient, deadline))
        wider = with_cheaper_routes(network, weights) if route_policy is RoutePolicy.ALL else None
        # The bound is what the weights prove over every route, whether or not the search is at its end.
        whole = Quotient(wider, demand, quotient.generators) if wider else quotient
        time = Pricing(whole, whole.network.busy.row_sums(weights)).lower_bound()
        if time > 0 and (best is None or quotient.bytes_per_s(time) <= best.bytes_per_s):
            best = Certificate(
                topology=topology,
                demands=(demand,),
                route_policy=route_policy,
                weights=weights,
                bytes_per_s=quotient.bytes_per_s(time),
            )
        if best and (wider is None or deadline.passed()):
            return DualBound(certificate=best, routes=network.arcs, active=network, symmetries=symmetries)
        if wider is None:
            raise unlimited()
        network, symmetries = wider, symmetries_of(wider, demand)


def _by_arc_generation(
    listed: Network, group: SemiregularGroup, demand: Demand, deadline: Deadline
) -> DualBound:
    """Solve on some of the routes, until no other would be of use at the prices."""
    topology, routes = listed.topology, listed.arcs
    symmetry = routes.symmetry.group if routes.symmetry else None
    generation = ArcGeneration(listed, symmetry or Symmetry(demand.ranks), demand)
    generation.network.require_reachable(demand)
    while True:
        quotient = _quotient(generation.network, demand, group.generators())
        weights = quotient.lift(optimal_prices(quotient, deadline))
        time = restricted = Pricing(quotient, quotient.network.busy.row_sums(weights)).lower_bound()
        while generation.add_cheaper(weights):
            pass
        if generation.network is not quotient.network:
            quotient = Quotient(generation.network, demand, group.generators())
            time = Pricing(quotient, quotient.network.busy.row_sums(weights)).lower_bound()
        if time > 0 and (time >= restricted * (1 - 1e-9) or deadline.passed()):
            proven = quotient.bytes_per_s(time)
            certificate = Certificate(
                topology=topology,
                demands=(demand,),
                route_policy=listed.route_policy,
                weights=weights,
                bytes_per_s=proven,
                symmetry=symmetry,
            )
            return DualBound(
                certificate=certificate, routes=routes, active=generation.network, symmetries=group
            )
        if restricted <= 0:
            raise unlimited()


def _quotient(network: Network, demand: Demand, generators: list[Ints]) -> Quotient:
    quotient = Quotient(network, demand, generators)
    if not quotient.rows:
        raise unlimited()
    return quotient


def _with_switches(bound: DualBound, deadline: Deadline) -> DualBound:
    """The bound that also holds if switches multicast and reduce."""
    plain = bound.certificate
    able = any(vertex.multicast or vertex.reduce for vertex in plain.topology.vertices)
    if not able or not plain.route_policy.uses_switches or Phase.UNICAST in plain.demand.collective.phases:
        return bound
    trees = SwitchTrees(bound.active, plain.demand, bound.symmetries.semiregular_subgroup(False), deadline)
    best = best_certificate(replace(plain, in_switch=True), bound.routes, [plain.weights, *trees.weights])
    return replace(bound, certificate=best, base=plain)


def offered_weights(flow: ConcurrentFlow, routing: ConcurrentRouting) -> list[Floats]:
    """Some of these should prove the routing's time: its duals, the cuts that they mark, or equal ones."""
    routes, capacity = flow.routes, flow.network.topology.capacity
    cuts = [np.where(each > _IN_CUT * each.max(), capacity, 0.0) for each in routing.weights[:2]]
    offers = [*routing.weights[:6], *cuts, np.isfinite(capacity).astype(float)]
    if routes.symmetry and not routes.listable:  # a checker then needs equal weights across the symmetry
        orbit = routes.symmetry.resource_orbit
        offers = [(np.bincount(orbit, each) / np.bincount(orbit))[orbit] for each in offers]
    return [each / each.sum() for each in offers]
