"""The problem as it was posed, and its transforms. Each is solved if it could beat the best so far."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from synth.compression import compression_variants
from synth.exports import limits_for
from synth.model.arrays import Bools
from synth.model.errors import NoScheduleError
from synth.model.problem import Problem
from synth.model.routes import RoutePolicy
from synth.solvers.bounds.dual_bound import DualBound, forwarding_bound
from synth.solvers.deadline import Deadline
from synth.solvers.symmetry.groups import SemiregularGroup
from synth.solvers.variant import Variant
from synth.tuning.size_ranges import Incumbent

_FILLED = 0.9  # of the predicted time, for which the busiest link is busy


def variants(problem: Problem, bound: DualBound, best: Incumbent, deadline: Deadline) -> Iterator[Variant]:
    """`best` must be brought up to date before the next one is asked for."""
    posed = as_posed(problem, bound)
    yield posed
    if problem.route_policy is RoutePolicy.ALL and not (
        problem.has_groups or problem.initial or bound.is_unlisted
    ):
        yield from _on_runtime_routes(posed, best, deadline)
    if problem.compression:
        yield from compression_variants(posed, best, deadline)


def as_posed(problem: Problem, bound: DualBound) -> Variant:
    routed = bound
    if problem.target.runtime and bound.base:  # lowered files and sends cannot use a switch
        routed = replace(bound, certificate=bound.base, base=None)
    if problem.initial and problem.initial.usable is not None:
        routed = _between(routed, problem.initial.usable)
    return Variant(problem=problem, bound=routed, certificate=bound.certificate, target=limits_for(problem))


def _between(bound: DualBound, usable: Bools) -> DualBound:
    """With only the arcs of pairs that can still talk."""
    allowed = usable[bound.network.arcs.src, bound.network.arcs.dst]
    if allowed.all():
        return bound
    network = bound.network.take(np.flatnonzero(allowed))
    network.require_reachable(bound.certificate.demand)
    return DualBound(
        certificate=bound.certificate, routes=network.arcs, active=network, symmetries=SemiregularGroup()
    )


def _on_runtime_routes(posed: Variant, best: Incumbent, deadline: Deadline) -> list[Variant]:
    """Slow detours raise the link limit a little, and can take far longer to fill."""
    if best.last.link_time_s <= _FILLED * best.last.time_s and not deadline.passed():
        with suppress(NoScheduleError):
            return [replace(posed, bound=_runtime_bound(posed.bound, deadline), margin=1 / _FILLED)]
    return []


def _runtime_bound(free: DualBound, deadline: Deadline) -> DualBound:
    """For `--all-routes`, kept to the runtime's routes. Its certificate holds only for those."""
    own = forwarding_bound(
        free.certificate.topology, free.certificate.demand, RoutePolicy.NEAR_NICS, deadline
    )
    network = replace(own.active, route_policy=RoutePolicy.ALL)
    certificate = replace(own.certificate, route_policy=RoutePolicy.ALL)
    return replace(own, certificate=certificate, routes=network.arcs, active=network)
