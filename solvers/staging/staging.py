"""Staged schedules for one collective on one cluster."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Floats
from synth.model.certificate import Certificate
from synth.model.collective import Participants, Phase
from synth.model.pair_loads import PairLoads
from synth.model.router import Router
from synth.model.routes import MAX_ROUTES, RoutePolicy
from synth.model.schedule import Schedule
from synth.model.schedule_document import MAX_CHUNKS
from synth.solvers.baselines.cluster import NotApplicableError
from synth.solvers.deadline import Deadline
from synth.solvers.levels import Levels
from synth.solvers.params import CLOSE_TO_BOUND, MAX_SHARD_CHUNKS, STAGED_SHARE
from synth.solvers.staging.assembly import assembled, in_chunks, row_times
from synth.solvers.staging.host_classes import fabric_share
from synth.solvers.staging.lanes import FINE_CHUNKS, Lanes, Shape
from synth.solvers.staging.rails import Rails
from synth.solvers.staging.relays import RelayShares, relay_shares
from synth.solvers.staging.shares import Shares, best_shares

log = logging.getLogger(__name__)

FAN_OUT = 8
"""The most members of a group on a rail. A further level costs a hop, and a further peer a fence."""
_MOST_HELPERS = 32  # of a patch


class StagedRouting(NamedTuple):
    schedule: Schedule
    share: float  # the bound's time over that of the busiest row


class Staging:
    """The linear program's solution, which can be rounded to any number of chunks.

    Raises:
        NotApplicableError: If the machine or the collective has no stages.
    """

    def __init__(
        self, router: Router, bound: Certificate, deadline: Deadline, levels: Levels | None = None
    ) -> None:
        topology, demand, bound_bytes_per_s = router.topology, bound.demand, bound.bytes_per_s
        rails = Rails(router, levels or Levels.of(topology))
        collective, self._demand, self.rails = demand.collective, demand, rails
        self.aim = STAGED_SHARE
        """The share that will do. It is less if NVLink sets the time, as the bound counts on all of that."""
        self._attempt = cache(self._with_count)  # so that sizes which round alike share their schedule
        self._shares: Shares | RelayShares
        if Phase.UNICAST not in collective.phases:
            self._shares = _best_shape(rails, bound, deadline)
            times, lanes = _fine_times(self._shares), self._shares.lanes
            self.share = 1 / float(times.max())
            if times[lanes.classes.on_fabric].max(initial=0.0) * self.share > CLOSE_TO_BOUND:
                self.aim *= fabric_share(topology)
        elif collective.owners is collective.peers is Participants.EVERY and demand.ranks**2 <= MAX_ROUTES:
            self._shares = relay_shares(rails, demand, bound_bytes_per_s)
            # The program leaves the network between the hosts out, so the loads are taken from a schedule.
            fine = PairLoads.of(self._shares.schedule(self._shares.in_chunks(MAX_SHARD_CHUNKS)))
            self.share = bound.time_s(1) / fine.time_s(router, topology)
            if not self.share:
                raise NotApplicableError("it needs rails on which every host reaches every other")
        else:
            raise NotApplicableError("it serves alltoall on up to 1,024 GPUs, and neither gather nor scatter")
        if (most := _incast(rails)) and self._senders() > most:
            raise NotApplicableError(
                f"it needs an incast limit of {self._senders()}, and the transport's is {most}"
            )

    def _senders(self) -> int:
        """The most that send to one GPU over the network."""
        src, dst, _ = PairLoads.of(
            self._attempt(MAX_SHARD_CHUNKS if self._demand.collective.sharded else MAX_CHUNKS)[1]()
        )
        return int(np.bincount(dst[self.rails.host[src] != self.rails.host[dst]]).max())

    def rounded(self, counts: Sequence[int]) -> StagedRouting:
        """With the first of the rising counts that loses next to nothing, or else the best.

        A count is of the chunks in a shard, or in a buffer that has no equal shards.
        """
        best: tuple[float, Callable[[], Schedule]] | None = None
        for count in counts:
            found = self._attempt(count)
            best = found if best is None or found[0] > best[0] else best
            if best[0] >= self.share * (1 + CLOSE_TO_BOUND) / 2:
                break
        assert best
        return StagedRouting(best[1](), best[0])

    def _with_count(self, count: int) -> tuple[float, Callable[[], Schedule]]:
        shares = self._shares
        if isinstance(shares, RelayShares):
            chunks = shares.in_chunks(count)
            kept = min(1.0, shares.time(shares.shares) / shares.time(chunks))
            return self.share * kept, cache(lambda: shares.schedule(chunks))
        counts = in_chunks(shares, count * self._demand.parts)
        return 1 / float(row_times(shares.lanes, counts).max()), cache(
            lambda: assembled(shares.lanes, counts)
        )


def _best_shape(rails: Rails, bound: Certificate, deadline: Deadline) -> Shares:
    """Levels spare the uplinks, and so do near helpers. Without levels, hosts are loaded most evenly."""
    senders = _incast(rails)
    # With a shard for each rank, all must still send or receive the whole buffer.
    in_switch = (
        bound.in_switch and bound.route_policy is RoutePolicy.ALL and not bound.demand.collective.sharded
    )
    fan_out, most_helpers = (2, 1) if senders and senders < _MOST_HELPERS else (FAN_OUT, _MOST_HELPERS)
    first = Shape(
        by_level=True, near_helpers=False, fan_out=fan_out, most_helpers=most_helpers, in_switch=in_switch
    )
    can_spare = bound.demand.collective.variable_shares and bool(rails.behind_slow_uplink.any())
    first = replace(first, spare_slow=can_spare)
    shapes = [first, replace(first, spare_slow=False)]
    if len(rails.groups):
        shapes += [
            replace(first, near_helpers=not rails.healthy.all()),
            replace(first, by_level=False, spare_slow=False),
        ]
    found: list[tuple[float, Shares]] = []  # a later shape must be clearly better than the first
    for shape in dict.fromkeys(shapes):
        # The first program is quick, and far from its optimum until its last rounds.
        lanes = Lanes(rails, bound.demand, shape, bound.bytes_per_s)
        shares = best_shares(lanes, deadline if found else Deadline())
        time = _fine_times(shares).max()
        found.append((time / (CLOSE_TO_BOUND if found else 1), shares))
        log.debug("staged: %s reaches %.2f%% of the bound", shape, 100 / time)
        if time * CLOSE_TO_BOUND <= 1 or deadline.passed():
            break
    return min(found, key=lambda each: each[0])[1]


def _incast(rails: Rails) -> int | None:
    transport = rails.topology.transport
    return transport.incast if transport else None


def _fine_times(shares: Shares) -> Floats:
    return row_times(shares.lanes, in_chunks(shares, FINE_CHUNKS))
