"""The efficiency of an NVSwitch's multicast and reduction, which depends on how many GPUs take part."""

from collections import Counter
from dataclasses import replace

from synth.model.topology import Topology, Vertex
from synth.topologies.hardware import find_model


def group_efficiency(model_efficiency: float, members: int) -> float:
    """NVSwitch addresses all `members` of a group, so a GPU's own copy makes the trip too."""
    return round(model_efficiency * members / (members + 1), 4)


def switch_members(topology: Topology) -> Counter[int]:
    """How many GPUs are on each switch of the GPUs' fabric, by vertex."""
    src, dst = topology.link_ends[:, topology.fabric_links]
    return Counter(dst[(src < topology.gpus) & (dst >= topology.gpus)].tolist())


def resized_switch(topology: Topology, switch: Vertex, before: int, after: int) -> Vertex:
    """A `switch` of the `topology` that joined `before` GPUs, once it joins `after`.

    Only the figure of the GPU model changes. One that a file states is kept.
    """
    if switch.efficiency == 1 or not after:
        return switch
    for gpu_type in topology.gpu_types:
        model = find_model(gpu_type.model or "")
        if model and switch.efficiency == group_efficiency(model.switch_efficiency, before):
            return replace(switch, efficiency=group_efficiency(model.switch_efficiency, after))
    return switch
