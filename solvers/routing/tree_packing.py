"""Greedy tree packing as a routing method, for a problem with too many trees for a linear program."""

import logging
from collections import Counter
from functools import cache, partial

import numpy as np

from synth.model.arrays import Floats, Ints, cumcount
from synth.model.collective import NONE, Phase
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.transfers import TransferTable
from synth.solvers.params import LONG_SCHEDULE_TRANSFERS, MAX_ROUTED_TRANSFERS, MIN_GAIN
from synth.solvers.pricing.packing import columns_of, least_loaded
from synth.solvers.pricing.pricing import PricedQuotient, Pricing
from synth.solvers.pricing.time_expanded import PackedTrees
from synth.solvers.proposal import Routing
from synth.solvers.quotient import Quotient
from synth.solvers.rounding.chunk_counts import (
    Rounded,
    chunks_per_unit,
    fewest_chunks,
    integrality_bound,
    transfers_per_count,
)
from synth.solvers.routing.instance import Instance
from synth.solvers.scheduling.links import shares_of, used_routes

log = logging.getLogger(__name__)


def packed_routing(instance: Instance, priced: PricedQuotient, counts: list[int]) -> Rounded | None:
    """Of the rising counts, the first that comes close to the bound, or else the best that fits."""
    quotient, prices, bound = priced
    if not bound:
        return None
    phase_transfers = transfers_per_count(quotient) // len(quotient.phases)
    counts = [count for count in counts if count * phase_transfers <= MAX_ROUTED_TRANSFERS // 2] or counts[:1]
    if quotient.demand.collective.rooted:  # every host may be as tight as the root, so greed needs leeway
        counts = counts[-1:]
    ceiling = cache(partial(integrality_bound, priced))

    def attempt(count: int) -> Rounded:
        chunks, least = [count] * len(quotient.commodities), bound * chunks_per_unit(quotient, count)
        if quotient.demand.collective.variable_shares:
            chunks = to_cheapest_owners(quotient, Pricing.at(quotient, prices).shard_costs(), count)
        aim = least / min(ceiling(count), 1 - MIN_GAIN)
        packed = least_loaded(quotient, chunks, prices, aim, instance.deadline)
        share = least / float(packed.load.max())
        log.debug("tree packing: %d chunks reach %.2f%% of the bound", count, 100 * share)
        return Rounded(routing=routing_of(quotient, instance.symmetry, packed), share=share)

    return fewest_chunks(counts, attempt, instance.deadline, fits=instance.fits, ceiling=ceiling)


def to_cheapest_owners(quotient: Quotient, cost: Floats, chunks: int, held: Ints | int = 0) -> list[int]:
    """Deal out chunks of an allreduce to the commodities of least `cost`, from domain to domain.

    Each chunk goes to one that has the fewest, counting those that are already `held`.
    """
    cheapest = np.random.default_rng(0).permutation(np.flatnonzero(cost <= cost.min() * (1 + 1e-6)))
    domain = quotient.network.domains[[quotient.commodities[k].owner for k in cheapest]]
    cheapest, dealt = cheapest[np.argsort(cumcount(domain), kind="stable")], np.zeros(len(cost), np.int64)
    for _ in range(chunks):
        dealt[cheapest[np.argmin((held + dealt)[cheapest])]] += 1
    return dealt.tolist()


def routing_of(quotient: Quotient, symmetry: Symmetry, packed: PackedTrees) -> Routing:
    """A long one keeps the order in which its trees grew."""
    long = packed.arc.size > LONG_SCHEDULE_TRANSFERS
    return Routing(quotient, columns_of(packed), _schedule_of(quotient, symmetry, packed) if long else None)


def _schedule_of(quotient: Quotient, symmetry: Symmetry, packed: PackedTrees) -> Schedule:
    phase, chunk, rank = np.nonzero(packed.arc != NONE)
    arc, tick = packed.arc[phase, chunk, rank], packed.tick[phase, chunk, rank]
    reduce = np.array([kind is Phase.REDUCE for kind in quotient.phases])[phase]
    rounds = np.unique(np.where(reduce, -tick, tick), return_inverse=True)[1]
    commodity, arcs = packed.commodity, quotient.network.arcs
    owner = np.array([each.owner for each in quotient.commodities])[commodity]
    first = cumcount(commodity)
    route, routes = used_routes(quotient.network, arc)
    ones = np.ones(len(arc), dtype=np.int64)
    transfers = TransferTable(
        round=rounds,
        src=arcs.src[arc],
        dst=arcs.dst[arc],
        owner=owner[chunk],
        peer=NONE * ones,
        first=first[chunk],
        chunks=ones,
        reduce=reduce.astype(np.int64),
        route=route,
    ).take(np.argsort(rounds, kind="stable"))
    shares = shares_of(quotient, symmetry, Counter(commodity.tolist()))
    return Schedule(quotient.demand, shares, symmetry, transfers, routes)
