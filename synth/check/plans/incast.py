"""A transport's incast limit: how many different GPUs send to one GPU over the network, in a whole call."""

from collections.abc import Sequence

import numpy as np

from synth.model.arrays import Ints, distinct_columns
from synth.model.collective import NONE
from synth.model.pair_loads import routes_for
from synth.model.router import Router
from synth.model.routes import Routes
from synth.model.schedule import Schedule
from synth.model.topology import Topology


def senders_per_gpu(schedules: Sequence[Schedule], topology: Topology, source: Routes | Router) -> Ints:
    """Of schedules that run together. What a switch adds up arrives as one stream, and is not counted."""
    wire, pairs = topology.network_links.astype(float), []
    for schedule in schedules:
        src, dst, route = distinct_columns(schedule.sent.ways)[0]
        if schedule.routes is None:
            routes = routes_for(schedule, source)
            src, dst = schedule.symmetry.images(src).ravel(), schedule.symmetry.images(dst).ravel()
            remote = np.append(routes.links.row_sums(wire) > 0, False)[routes.find(src, dst)]
            pairs.append((dst * topology.gpus + src)[remote])
        else:
            via, _, adds = schedule.routes.switching
            remote = ((schedule.routes.links.row_sums(wire) > 0) & ((via == NONE) | (adds == 0)))[route]
            src, dst = schedule.symmetry.images(src[remote]), schedule.symmetry.images(dst[remote])
            pairs.append((dst * topology.gpus + src).ravel())
    return np.bincount(np.unique(np.concatenate(pairs)) // topology.gpus, minlength=topology.gpus)


def incast_fault(schedules: Sequence[Schedule], topology: Topology, source: Routes | Router) -> str | None:
    transport = topology.transport
    if transport is None or transport.incast is None:
        return None
    senders = senders_per_gpu(schedules, topology, source)
    if senders.max() <= transport.incast:
        return None
    return (
        f"{senders.max()} GPUs send to rank {senders.argmax()} over the network,"
        f" and {transport.name} allows {transport.incast}"
    )
