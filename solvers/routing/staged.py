"""Staged schedules as a routing method."""

import logging
from collections.abc import Iterator

from synth.model.schedule_document import MAX_SHARD_CHUNKS as MAX_CHUNKS
from synth.model.symmetry import Symmetry
from synth.solvers.params import BANDWIDTH_SIZE_BYTES, FEW_OWNERS, MAX_SHARD_CHUNKS, STAGED_SHARE
from synth.solvers.proposal import Proposal
from synth.solvers.routing.instance import Instance
from synth.solvers.staging.columns import as_routing
from synth.solvers.staging.staging import Staging

log = logging.getLogger(__name__)


def lacks_symmetry(instance: Instance) -> bool:
    """Whether the other methods would need a tree of its own for many an owner, or for every chunk."""
    demand = instance.problem.demand
    return (
        instance.variant.bound.is_unlisted
        or demand.collective.rooted
        or len(instance.symmetry.representatives) > FEW_OWNERS
    )


def as_stages(instance: Instance, size_bytes: int) -> Iterator[Proposal]:
    """It meets its aim where the other methods would take long, and could gain little."""
    schedule, share = instance.once(_rounded, _most_chunks(instance, size_bytes))
    enough = share >= STAGED_SHARE and size_bytes >= BANDWIDTH_SIZE_BYTES and lacks_symmetry(instance)
    yield Proposal(schedules=(schedule,), share=share, meets_aim=enough, kept=None)


def as_columns(instance: Instance, size_bytes: int) -> Iterator[Proposal]:
    yield from instance.once(_columns, _most_chunks(instance, size_bytes))


def _most_chunks(instance: Instance, size_bytes: int) -> int:
    demand = instance.problem.demand
    limit = MAX_SHARD_CHUNKS if demand.collective.sharded else MAX_CHUNKS
    return min(instance.target.most_chunks(demand, size_bytes), limit)


def _staging(instance: Instance) -> Staging:
    bound = instance.variant.bound
    with instance.deadline.stage("paths"):
        log.info("staging")
        return bound.staging or Staging.of(bound.router, bound.base or bound.certificate, instance.deadline)


def _rounded(instance: Instance, most: int) -> tuple:
    staging, demand = instance.once(_staging), instance.problem.demand
    if demand.collective.sharded:
        counts = sorted({*instance.counts(most), *range(1, min(most, 8) + 1)})
    else:
        counts = sorted({min(demand.ranks << power, most) for power in range(most.bit_length())})
    with instance.deadline.stage("paths"):
        return staging.rounded(counts)


def _columns(instance: Instance, most: int) -> list[Proposal]:
    import os

    staging, ranks = instance.once(_staging), instance.problem.demand.ranks
    counts = [int(os.environ["CNT"])] if "CNT" in os.environ else instance.counts(most)
    outward, share = staging.rounded(counts, outward=True)
    routing = as_routing(outward, instance.variant.bound.network)
    if not instance.fits(routing):
        return []
    return [
        Proposal(routings=(routing,), symmetry=Symmetry(ranks), share=share, meets_aim=share >= STAGED_SHARE)
    ]
