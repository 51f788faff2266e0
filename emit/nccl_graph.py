"""Rings as the file that stock NCCL reads from NCCL_GRAPH_FILE.

The file gives the order of the GPUs in one host. NCCL applies it to every host, and joins them in rank order.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from synth.emit.nccl_nics import local_name
from synth.model.errors import NoScheduleError
from synth.model.program import block_bytes_per_s
from synth.model.routes import Routes
from synth.model.topology import LinkKind, Topology, VertexKind

Orders = Sequence[Sequence[int]]

_MOST_CHANNELS = 16  # NCCL doubles them, and older releases hold 32
_PATH_CLASSES = ("LOC", "NVL", "PIX", "PXB", "PXN", "PHB", "SYS")  # from best to worst


@dataclass(frozen=True)
class Numbering:
    """What every host has in common: its GPUs' device numbers, its cabled NICs, and each GPU's own NICs."""

    devices: tuple[int, ...]
    nics: tuple[str, ...]
    own_nics: tuple[tuple[int, ...], ...]


def common_numbering(topology: Topology, routes: Routes, hosts: Sequence[Sequence[int]]) -> Numbering:
    """Raises `NoScheduleError` with the reason if one file cannot serve every host."""
    found = {_numbering(topology, routes, host, len(hosts) > 1) for host in hosts}
    if len(found) > 1:
        raise NoScheduleError("the hosts differ in their GPUs or NICs, and one file must serve them all")
    return found.pop()


def _numbering(topology: Topology, routes: Routes, host: Sequence[int], networked: bool) -> Numbering:
    devices = [device for rank in host if (device := topology.vertices[rank].device) is not None]
    if len(devices) < len(host):
        raise NoScheduleError("the topology does not give its GPUs' device numbers")
    if len(set(devices)) < len(host):
        raise NoScheduleError(
            "the GPUs of several hosts share one fabric, so device numbers do not name them"
        )
    own = [[nic for gpu, nic in routes.own_nics if gpu == rank and networked] for rank in host]
    nics = sorted({nic for each in own for nic in each})
    if networked and not (all(own) and all(topology.vertices[k].kind is VertexKind.NIC for k in nics)):
        raise NoScheduleError("the topology does not show by which NIC each GPU reaches the network")
    names = tuple(local_name(topology.vertices[nic].name) for nic in nics)
    return Numbering(tuple(devices), names, tuple(tuple(map(nics.index, each)) for each in own))


class RingGraph:
    """`orders` hold places in the first host. `exits` lend each ring a NIC, if there are several hosts."""

    def __init__(
        self,
        topology: Topology,
        numbering: Numbering,
        orders: Orders,
        exits: Sequence[int],
        bytes_per_s: float,
    ) -> None:
        self.topology, self.numbering = topology, numbering
        # One channel cannot fill a fast ring or use two NICs, so rings are repeated.
        wanted = round(bytes_per_s / len(orders) / block_bytes_per_s(topology))
        wanted += wanted % 2 * (wanted > 1)  # a spare channel costs less than a missing one
        copies = max(1, min(max(wanted, *map(len, numbering.own_nics)), _MOST_CHANNELS // len(orders)))
        self.orders, self.exits = list(orders) * copies, list(exits) * copies
        self.channel_GBps = bytes_per_s / len(self.orders) / 1e9

    def to_xml(self, routes: Routes, hosts: Sequence[Sequence[int]]) -> str:
        nets = self._nets()
        inside, outside = self._path_classes(routes, hosts)
        crosses, same = any(a != b for a, b in nets), len(set(map(tuple, self.orders))) == 1
        lines = [
            "<!-- Written by synth: ring orders for NCCL_GRAPH_FILE -->",
            '<graphs version="1">',
            f'  <graph id="0" pattern="4" crossnic="{crosses:d}" nchannels="{len(self.orders)}"'
            f' speedintra="{self.channel_GBps:.6g}" speedinter="{self.channel_GBps:.6g}" latencyinter="0"'
            f' typeintra="{inside}" typeinter="{outside}" samechannels="{same:d}">',
        ]
        for channel, order in enumerate(self.orders):
            items = [f'<gpu dev="{self.numbering.devices[place]:#x}"/>' for place in order]
            if nets:
                items = [f'<net dev="{nets[channel][0]:#x}"/>', *items, f'<net dev="{nets[channel][1]:#x}"/>']
            lines.append(f"    <channel>{''.join(items)}</channel>")
        return "\n".join([*lines, "  </graph>", "</graphs>", ""])

    def _nets(self) -> list[tuple[int, int]]:
        """The NICs by which each channel enters and leaves. A GPU with several takes them in turn."""
        own, nets = self.numbering.own_nics, []
        turns: Counter[tuple[int, ...]] = Counter()
        for order, lender in zip(self.orders, self.exits, strict=False):
            entry, leave = own[order[0]], own[lender]
            nets.append((entry[turns[entry] % len(entry)], leave[turns[entry] % len(leave)]))
            turns[entry] += 1
        return nets

    def _path_classes(self, routes: Routes, hosts: Sequence[Sequence[int]]) -> tuple[str, str]:
        """NCCL's names for the worst path between two GPUs of a ring, and from a GPU to its NIC."""

        def links(src: int, dst: int) -> list[int]:
            start, route = routes.links.start, routes.between[src, dst]
            return list(routes.links.column[start[route] : start[route + 1]])

        host, inside, outside = hosts[0], {"LOC"}, {"PIX"}
        above = [
            {k.dst for k in self.topology.links if k.src == gpu and k.kind is LinkKind.HOST} for gpu in host
        ]
        for order in self.orders:
            hops = zip(order, order[1:] if self.exits else [*order[1:], order[0]], strict=False)
            inside |= {self._path_class(links(host[u], host[v]), 1) for u, v in hops}
        for order, lender in zip(self.orders, self.exits, strict=False):
            outside.add(self._path_class(links(host[lender], hosts[1][order[0]]), 2))
            if above[lender] != above[order[-1]]:
                outside.add("PXN")
        return max(inside, key=_PATH_CLASSES.index), max(outside, key=_PATH_CLASSES.index)

    def _path_class(self, route: list[int], hosts: int) -> str:
        """The class of the part of a route that lies in each of the hosts that it passes."""
        local = [link for k in route if (link := self.topology.links[k]).kind is not LinkKind.NETWORK]
        if all(link.kind is LinkKind.FABRIC for link in local):
            return "NVL"
        cpus = {link.dst for link in local if self.topology.vertices[link.dst].kind is VertexKind.CPU}
        if cpus:
            return "SYS" if len(cpus) > hosts else "PHB"
        return "PXB" if len(local) > 2 * hosts else "PIX"
