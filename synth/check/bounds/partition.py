"""What a certificate's weights prove by its partition, with no routes."""

import numpy as np

from synth.model.arrays import Bools
from synth.model.certificate import Certificate
from synth.model.collective import NONE, Participants, Phase


def seconds_per_byte(certificate: Certificate, usable: Bools) -> float:
    """A transfer between parts pays at least the cheapest of the `usable` links into its receiver's part.

    If the partition is not inward, read all links backwards. The vertices in no part are one more.
    """
    topology, demand, partition = certificate.topology, certificate.demand, certificate.partition
    assert partition
    part = np.where(partition.part == NONE, partition.part.max() + 1, partition.part)
    tail, head = part[topology.link_ends[:: 1 if partition.inward else -1]]
    link_cost = topology.link_resources.row_sums(
        certificate.weights / certificate.weights.sum() / topology.capacity
    )
    entering, crosses = np.full(part.max() + 1, np.inf), usable & (tail != head)
    np.minimum.at(entering, head[crosses], link_cost[crosses])
    entering[np.isinf(entering)] = 0.0

    def count(who: Participants) -> np.ndarray:
        return np.bincount(part[demand.members(who)], minlength=len(entering))

    collective, owners = demand.collective, count(demand.collective.owners)
    if Phase.UNICAST in collective.phases:
        peers = count(collective.peers)
        receivers, senders = (peers, owners) if partition.inward else (owners, peers)
        return float(entering @ (receivers * (senders.sum() - senders))) / demand.parts
    with_ranks = np.unique(part[: demand.ranks])
    able = [
        k
        for k, each in enumerate(topology.vertices)
        if certificate.in_switch and (each.multicast or each.reduce)
    ]
    cheapest = entering[np.union1d(with_ranks, part[able])].min()
    cost = np.zeros(len(entering))  # of a shard, by its owner's part
    for phase in collective.phases:
        if partition.inward == (phase is Phase.BROADCAST):  # the tree enters every other part
            cost += entering[with_ranks].sum() - entering
        elif len(with_ranks) > 1:  # an arc leaves every other part, and one of them enters the owner's
            cost += entering + (len(with_ranks) - 2) * cheapest
    return float(cost[owners > 0].min() if collective.variable_shares else cost @ owners / demand.parts)
