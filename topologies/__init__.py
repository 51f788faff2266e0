"""Built-in machines, fabrics and readers."""

from synth.topologies.builtin import builtin_machines
from synth.topologies.graphs import from_networkx, to_networkx
from synth.topologies.load import load_topology
from synth.topologies.save import save_topology

__all__ = ["builtin_machines", "from_networkx", "load_topology", "save_topology", "to_networkx"]
