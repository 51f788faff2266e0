"""The networks between hosts. Interchangeable spines are one vertex, with the sum of their rates."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import NamedTuple

from synth.model.errors import InputError
from synth.model.topology import LinkKind, Vertex
from synth.model.topology_builder import TopologyBuilder
from synth.topologies.options import Options

DOWN_PORTS = 32  # half of a 64-port switch
LAYOUT_OPTIONS = ("oversubscription", "nodes_per_leaf", "leaves_per_pod")


class Port(NamedTuple):
    nic: str
    bytes_per_s: float


@dataclass
class Network:
    """A cluster whose hosts are in the builder, and the means to cable them."""

    builder: TopologyBuilder
    hosts: list[list[Port]]
    options: Options
    latency_s: float
    efficiency: float  # the part of a cable's speed that it carries
    prefix: str = ""  # of the names of its switches
    tops: list[str] = field(default_factory=list)  # the switches with none above them, without the prefix

    def cable(self, a: str, b: str, bytes_per_s: float) -> None:
        self.builder.link(a, b, bytes_per_s, self.latency_s, LinkKind.NETWORK)

    def add_switches(
        self,
        leaf_of: Callable[[int, int], str],
        parents: dict[str, list[str]],
        built_for: dict[str, float] | None = None,
    ) -> None:
        """Cable port k of host h to `leaf_of(h, k)`, and each switch in use to its parents.

        A leaf's uplinks are sized for the rate that it was built for, by default that of the fullest leaf.
        """
        load: dict[str, float] = defaultdict(float)
        for host, ports in enumerate(self.hosts):
            for k, (nic, rate) in enumerate(ports):
                self._plug(nic, leaf_of(host, k), rate)
                load[leaf_of(host, k)] += rate
        used = dict.fromkeys(load)
        load |= built_for or dict.fromkeys(load, max(load.values()))
        ratios = self.options.oversubscription or ()
        tier: dict[str, int] = defaultdict(int)
        for switch in reversed(list(TopologicalSorter(parents).static_order())):
            ratio = ratios[tier[switch]] if tier[switch] < len(ratios) else 1
            for parent in parents.get(switch, []):
                uplink = load[switch] / ratio / len(parents[switch])
                load[parent] += uplink
                tier[parent] = max(tier[parent], tier[switch] + 1)
                if switch in used:
                    self._plug(self.prefix + switch, parent, uplink)
                    used[parent] = None
        self.tops += [switch for switch in used if not parents.get(switch)]
        self._note_tiers(max(tier.values(), default=0), len(ratios))

    def _plug(self, lower: str, switch: str, bytes_per_s: float) -> None:
        if (name := self.prefix + switch) not in self.builder.vertices:
            self.builder.add(Vertex(name))
        self.cable(lower, name, bytes_per_s)

    def _note_tiers(self, tiers: int, ratios: int) -> None:
        if ratios > tiers:
            raise InputError(
                f"--oversubscription gives {ratios} ratios, and the fabric has {tiers} tiers of uplinks"
            )
        if ratios < tiers:
            which = "The upper uplinks" if ratios else "Uplinks"
            self.builder.assumptions.append(
                f"{which} carry as much as can enter the switch (--oversubscription)."
            )

    def nodes_per_leaf(self, ports_per_node: int) -> int:
        if self.options.nodes_per_leaf:
            return self.options.nodes_per_leaf
        nodes = max(DOWN_PORTS // ports_per_node, 1)
        self.builder.assumptions.append(f"A leaf switch serves {nodes} hosts (--nodes-per-leaf).")
        return nodes

    def fewest_ports(self) -> int:
        return min(map(len, self.hosts))


def _rails(network: Network) -> None:
    network.add_switches(lambda _, k: f"rail{k}", {})


def _switch(network: Network) -> None:
    network.add_switches(lambda *_: "network", {})


def _rails_spine(network: Network) -> None:
    size = network.nodes_per_leaf(1)

    def rail(host: int, k: int) -> str:
        return f"rail{k}" if len(network.hosts) <= size else f"leaf{host // size}.rail{k}"

    rails = [rail(host, k) for host, ports in enumerate(network.hosts) for k in range(len(ports))]
    network.add_switches(rail, {name: ["spine"] for name in rails})


def _leaf_spine(network: Network) -> None:
    _leaves(network, lambda _: "spine", {})


def _clos(network: Network) -> None:
    size = network.options.leaves_per_pod or DOWN_PORTS
    if not network.options.leaves_per_pod:
        network.builder.assumptions.append(f"A pod holds {size} leaf switches (--leaves-per-pod).")
    pods = {f"pod{k}": ["core"] for k in range(math.ceil(len(network.hosts) / size))}
    _leaves(network, lambda leaf: f"pod{leaf // size}", pods)


def _leaves(network: Network, parent: Callable[[int], str], upper: dict[str, list[str]]) -> None:
    size = network.nodes_per_leaf(max(map(len, network.hosts)))
    leaves = {f"leaf{k}": [parent(k)] for k in range(math.ceil(len(network.hosts) / size))}
    network.add_switches(lambda host, _: f"leaf{host // size}", leaves | upper)


def _direct(network: Network) -> None:
    _without_switches(network, list(range(1, len(network.hosts))))


def _ring(network: Network) -> None:
    _without_switches(network, sorted({1, len(network.hosts) - 1}) if len(network.hosts) > 1 else [])


def _without_switches(network: Network, offsets: list[int]) -> None:
    """Each host divides its NICs among the hosts that lie these offsets further on."""
    count = len(network.hosts)
    each, spare = divmod(network.fewest_ports(), len(offsets) or 1)
    if not each:
        raise InputError(
            f"cabling each host to {len(offsets)} others takes as many NICs, and a host has "
            f"{network.fewest_ports()}: raise --nics or choose another --fabric"
        )
    if spare:
        network.builder.assumptions.append(f"The last {spare} NICs of each host are left over (--nics).")
    for host, ports in enumerate(network.hosts):
        for group, offset in enumerate(offsets):
            if host + offset < count:
                far = network.hosts[host + offset][(len(offsets) - 1 - group) * each :]
                for a, b in zip(ports[group * each :][:each], far, strict=False):
                    network.cable(a.nic, b.nic, min(a.bytes_per_s, b.bytes_per_s))


class Fabric(NamedTuple):
    description: str
    cable: Callable[[Network], None]
    options: tuple[str, ...] = ()


FABRICS = {
    "rails": Fabric("NIC k of every host is on switch k, and those switches are not joined", _rails),
    "rails-spine": Fabric(
        "NIC k of every host is on rail k, under a spine", _rails_spine, LAYOUT_OPTIONS[:2]
    ),
    "switch": Fabric("Every NIC is on one switch", _switch),
    "leaf-spine": Fabric(
        "All NICs of a host are on one leaf, under a spine", _leaf_spine, LAYOUT_OPTIONS[:2]
    ),
    "clos": Fabric("All NICs of a host are on one leaf, in a pod, under a core", _clos, LAYOUT_OPTIONS),
    "direct": Fabric("Every pair of hosts is cabled NIC to NIC", _direct),
    "ring": Fabric("Each host is cabled NIC to NIC to the one before and the one after", _ring),
}
