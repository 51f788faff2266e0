"""What messages load if the switches on their way copy or add, as NVLS, SHARP and EPIC do."""

from typing import NamedTuple

import numpy as np

from synth.model.arrays import Bools, Floats, Ints, Sparse, first_alike
from synth.model.topology import Topology, Work


class SwitchLoads(NamedTuple):
    loads: Sparse  # messages by resources: how much of the resource a byte takes
    able: Bools  # for each message, whether all vertices at which its tree branches can do that


def switch_loads(topology: Topology, links: Sparse, root: Ints, tree: Ints, reduces: Bools) -> SwitchLoads:
    """The routes of one tree's messages join, so each link carries their data once.

    A tree that branches where no switch can copy or add is charged as separate messages.

    Args:
        topology: The machine.
        links: Messages by links: the pairs' own routes.
        root: Of each message, the rank that sends the copies or gets the sum.
        tree: Equal for the messages that carry the same chunks from one root, or to it.
        reduces: Of each message.
    """
    row, vertices, tree = links.row, len(topology.vertices), first_alike(tree)
    same = first_alike(tree[row], links.column)
    part: Floats = links.value / np.bincount(same)[same]
    tail, head = topology.link_ends[:, links.column]
    inner, outer = np.where(reduces[row], [head, tail], [tail, head])  # nearer the root, and farther
    places, place = np.unique(tree[row] * vertices + [inner, outer], return_inverse=True)
    place = place.reshape(2, -1)
    surplus = np.bincount(place[0], part, len(places)) - np.bincount(place[1], part, len(places))
    branches = (surplus[place[0]] > 1e-9) & (inner != root[row])
    can = np.array([(each.multicast, each.reduce) for each in topology.vertices])[inner, reduces[row] * 1]
    able = np.bincount(tree[row], branches & ~can, links.height)[tree] == 0

    efficiency, own = np.ones(links.height), np.array([each.efficiency for each in topology.vertices])
    np.minimum.at(efficiency, tree[row[branches]], own[inner[branches]])
    value = np.where(able[row], part / efficiency[tree[row]], links.value)
    loads = Sparse(links.start, links.column, value, links.width).times(topology.link_resources)
    engine = topology.engine_of(Work.REDUCE)[inner]
    adds = branches & reduces[row] & able[row] & (engine >= 0)
    return SwitchLoads(
        loads.plus(Sparse.of(row[adds], engine[adds], part[adds], links.height, loads.width)), able
    )
