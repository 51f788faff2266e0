"""The first two stages for a machine whose pairs are many: cuts, which need no list of its routes."""

from contextlib import suppress

import numpy as np

from synth.model.collective import Phase
from synth.model.errors import NoScheduleError
from synth.model.problem import Problem
from synth.model.router import Router
from synth.model.routes import MAX_ROUTES, RoutePolicy
from synth.model.targets import UNLIMITED
from synth.solvers.arcs.arc_generation import MAX_ORBITS, machine_group
from synth.solvers.backends.graph import Digraph
from synth.solvers.baselines.cluster import NotApplicableError
from synth.solvers.bounds.dual_bound import DualBound
from synth.solvers.bounds.level_cuts import level_bound
from synth.solvers.deadline import Deadline
from synth.solvers.levels import Levels
from synth.solvers.network import Network
from synth.solvers.params import MAX_LISTED_RANKS
from synth.solvers.staging.staging import Staging
from synth.solvers.symmetry.groups import SemiregularGroup


def unlisted_bound(problem: Problem, deadline: Deadline, solving: bool) -> DualBound | None:
    """None where the routes are to be listed: if that is quick or needed, or if no stages meet the cuts.

    Args:
        problem: Of one collective or of a workload.
        deadline: The user's time limit.
        solving: Whether a schedule is wanted, and not only the bound.
    """
    topology, policy, ranks = problem.topology, problem.route_policy, problem.topology.gpus
    if (
        problem.has_groups
        or problem.compression
        or ranks <= MAX_LISTED_RANKS
        or problem.method not in (None, "staged")
    ):
        return None
    demand, listable = problem.demand, ranks * (ranks - 1) <= MAX_ROUTES
    restricted = problem.initial is not None and problem.initial.usable is not None
    # Stages do not spread an alltoall's flows over hashed paths, and need their own number of chunks.
    restricted |= Phase.UNICAST in demand.collective.phases and len(topology.hashed_links) > 0
    restricted |= problem.target.max_chunks < UNLIMITED
    switched = policy.uses_switches and not problem.target.stock_calls  # whose schedules use none
    if listable and (switched or restricted or (solving and problem.target.exports)):
        return None
    router, levels = Router(topology, policy), Levels.of(topology)
    by_symmetry = not demand.collective.rooted and policy is not RoutePolicy.ALL
    by_symmetry &= listable or Phase.UNICAST not in demand.collective.phases
    if apart := _apart(router):
        if listable:
            return None
        raise NoScheduleError(f"{apart}: add a link between them, or leave one out")
    certificate, staging = level_bound(topology, demand, policy, levels, router.usable_links), None
    with suppress(NotApplicableError), deadline.stage("paths"):
        staging = (
            Staging(router, certificate, deadline, levels) if solving or listable or by_symmetry else None
        )
    tight = staging is not None and staging.share >= staging.aim
    if listable and not tight:
        return None
    by_symmetry &= not (tight and problem.target.stock_calls)  # which takes nothing but stages
    if by_symmetry and (listable or not tight) and (staging is None or staging.rails.healthy.all()):
        group, hosts = machine_group(topology, router), int(levels.groups[0].max()) + 1
        if len(group) >= (hosts if tight else ranks / MAX_ORBITS):
            return None
    nothing = np.zeros(0, dtype=np.int64)
    routes = router.between(nothing, nothing)
    return DualBound(
        certificate=certificate,
        routes=routes,
        active=Network.of(topology, policy, routes),
        symmetries=SemiregularGroup(),
        given_router=router,
        staging=staging,
    )


def _apart(router: Router) -> str | None:
    topology = router.topology
    graph = Digraph(len(topology.vertices), *topology.link_ends[:, router.usable_links])
    part = graph.strong_components()[: topology.gpus]
    if (other := int((part != part[0]).argmax())) == 0:
        return None
    ranks = (other, 0) if other in graph.reachable(0) else (0, other)
    return " cannot reach ".join(f"{topology.vertices[rank].name} (rank {rank})" for rank in ranks)
