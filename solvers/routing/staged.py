"""Staged schedules as a routing method."""

import logging
from collections.abc import Iterator

from synth.model.collective import Phase
from synth.model.pair_loads import PairLoads
from synth.model.schedule import Schedule
from synth.model.schedule_document import MAX_CHUNKS
from synth.solvers.baselines.cluster import NotApplicableError
from synth.solvers.params import (
    BANDWIDTH_SIZE_BYTES,
    FEW_OWNERS,
    FILE_S_PER_TRANSFER,
    MAX_ROUTED_TRANSFERS,
    MAX_SHARD_CHUNKS,
    MIN_GAIN,
    SMALL_MACHINE_RANKS,
    STAGED_SHARE,
)
from synth.solvers.proposal import Proposal
from synth.solvers.routing.instance import Instance
from synth.solvers.staging.by_chunk import chunk_by_chunk
from synth.solvers.staging.staging import StagedRouting, Staging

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
    enough = size_bytes >= BANDWIDTH_SIZE_BYTES and lacks_symmetry(instance)
    enough &= not (
        Phase.UNICAST in instance.problem.demand.collective.phases
        and len(instance.problem.topology.hashed_links)
    )
    enough &= instance.problem.demand.ranks > SMALL_MACHINE_RANKS
    if enough and not instance.variant.bound.is_unlisted:
        enough = _true_share(instance, schedule) >= instance.once(_staging).aim
    yield Proposal(schedules=(schedule,), share=share, meets_aim=enough)
    demand, staging = instance.problem.demand, instance.once(_staging)
    if size_bytes < BANDWIDTH_SIZE_BYTES and not demand.collective.sharded:  # fewer lanes, fewer stages
        counts = {1, min(len(staging.rails.gateway), _most_chunks(instance, size_bytes))}
        yield from (Proposal(schedules=(staging.rounded([count]).schedule,)) for count in sorted(counts))


def as_chunks(instance: Instance, size_bytes: int) -> Iterator[Proposal]:
    """For a runtime's file, where the links are to be filled. The second serves if the first does not fit."""
    if size_bytes >= BANDWIDTH_SIZE_BYTES or instance.forced:
        for schedule, share in instance.once(_for_files, _most_chunks(instance, size_bytes)):
            yield Proposal(schedules=(schedule,), share=share)


def _true_share(instance: Instance, schedule: Schedule) -> float:
    """The linear program knows only the mean of each class, and not the first stage."""
    bound = instance.variant.bound
    if schedule.staged is not None and schedule.staged.messages.in_switch.any():
        return instance.once(_staging).share
    return bound.certificate.time_s(1) / PairLoads.of(schedule).time_s(
        bound.router, instance.problem.topology
    )


def _most_chunks(instance: Instance, size_bytes: int) -> int:
    demand = instance.problem.demand
    limit = MAX_SHARD_CHUNKS if demand.collective.sharded else MAX_CHUNKS
    return min(instance.target.most_chunks(demand, size_bytes), limit)


def _staging(instance: Instance) -> Staging:
    bound = instance.variant.bound
    with instance.deadline.stage("paths"):
        log.info("staging")
        return bound.staging or Staging(bound.router, bound.certificate, instance.deadline)


def _rounded(instance: Instance, most: int) -> StagedRouting:
    staging, demand = instance.once(_staging), instance.problem.demand
    if demand.collective.sharded:
        counts = sorted({*instance.counts(most), *range(1, min(most, 8) + 1)})
    else:
        counts = sorted({min(demand.ranks << power, most) for power in range(most.bit_length())})
    with instance.deadline.stage("paths"):
        return staging.rounded(counts)


def _for_files(instance: Instance, most: int) -> list[StagedRouting]:
    """With the fewest chunks that come close. So few of them load the hosts of a class unevenly."""
    staging, demand = instance.once(_staging), instance.problem.demand
    per_chunk = demand.parts * (demand.ranks - 1) * len(demand.collective.phases)
    # Tuning a file takes about as long as writing and verifying it.
    affordable = instance.deadline.remaining_s / (2 * FILE_S_PER_TRANSFER * len(instance.problem.in_place))
    rising, transfers = list[StagedRouting](), int(min(MAX_ROUTED_TRANSFERS, affordable))
    for count in instance.counts(max(1, min(most, transfers // per_chunk))):
        if count * demand.parts >= len(staging.rails.gateway):
            schedule = staging.rounded([count]).schedule
            if (share := _true_share(instance, schedule)) > (rising[-1].share if rising else 0) + MIN_GAIN:
                rising.append(StagedRouting(schedule, share))
            if share >= STAGED_SHARE:
                break
    if not rising:
        raise NotApplicableError("it needs a chunk for each rail")
    return [each._replace(schedule=chunk_by_chunk(each.schedule)) for each in rising[:-3:-1]]
