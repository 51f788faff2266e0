"""Network switches that multicast and reduce, as with SHARP."""

from dataclasses import replace

from synth.model.errors import InputError
from synth.model.topology import Topology, VertexKind
from synth.topologies.edits import noting

_NOTE = "Every network switch multicasts and reduces (--sharp)."


def with_aggregation(topology: Topology) -> Topology:
    """A switch keeps the `reduce_rate` and `efficiency` that its file states."""
    vertices = list(topology.vertices)
    cabled = set(topology.link_ends[:, topology.network_links].ravel().tolist())
    switches = [k for k in cabled if vertices[k].kind is VertexKind.SWITCH]
    if not switches:
        if not cabled and any(vertex.port_bytes_per_s for vertex in vertices):
            return topology  # one host of a cluster
        raise InputError("--sharp does not apply to a machine with no switch on links of the kind 'network'")
    for k in switches:
        vertices[k] = replace(vertices[k], multicast=True, reduce=True)
    return noting(replace(topology, vertices=tuple(vertices)), _NOTE)
