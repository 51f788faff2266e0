"""Trading peers for depth: drop arcs until no GPU needs more connections than the target has blocks."""

import random
from collections import Counter, defaultdict
from itertools import chain, zip_longest

import numpy as np

from synth.model.errors import NoScheduleError
from synth.solvers.quotient import Quotient

_ATTEMPTS = 8


def with_few_peers(quotient: Quotient, most: int) -> Quotient:
    """Keep whole orbits of arcs, so that each GPU sends on at most `most` and receives on at most `most`."""
    network, arcs = quotient.network, quotient.network.arcs
    if max(np.bincount(arcs.src).max(), np.bincount(arcs.dst).max()) <= most:
        return quotient
    first = np.unique(quotient.arc_orbit, return_index=True)[1]
    src, dst = quotient.rank_orbit[arcs.src[first]].tolist(), quotient.rank_orbit[arcs.dst[first]].tolist()
    speed = np.round(np.log2(network.slowest[first] + 1e-30) / 2).tolist()
    for attempt in range(_ATTEMPTS):
        # Each sender takes its arcs from every class of speed in turn, so that no kind of link goes unused.
        classes = defaultdict(list)
        for orbit in random.Random(attempt).sample(range(len(first)), len(first)):
            classes[src[orbit], speed[orbit]].append(orbit)
        sending: Counter[int] = Counter()
        receiving: Counter[int] = Counter()
        kept = []
        for orbit in chain.from_iterable(zip_longest(*sorted(classes.values(), key=len))):
            if orbit is not None and sending[src[orbit]] < most and receiving[dst[orbit]] < most:
                sending[src[orbit]] += 1
                receiving[dst[orbit]] += 1
                kept.append(orbit)
        sparse = network.take(np.flatnonzero(np.isin(quotient.arc_orbit, kept)))
        if sparse.unreachable_pair(quotient.demand) is None:
            return Quotient(sparse, quotient.demand, quotient.generators)
    raise NoScheduleError(
        f"a GPU needs more than {most} peers, which the target cannot connect: use --target plan"
    )
