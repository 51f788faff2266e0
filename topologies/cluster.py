"""Copies of hosts, joined by a fabric."""

import re
from collections import Counter, defaultdict
from dataclasses import astuple, replace
from typing import TYPE_CHECKING

from synth.model.errors import InputError, NoScheduleError, unknown
from synth.model.text import listing
from synth.model.topology import MAX_GPUS, Topology, Vertex, VertexKind
from synth.model.topology_builder import TopologyBuilder
from synth.topologies.edits import copy_into
from synth.topologies.hardware import NETWORK_HOP_LATENCY_S
from synth.topologies.hosts.nics import port_efficiency, ports
from synth.topologies.network.fabrics import FABRICS, LAYOUT_OPTIONS, Network, Port
from synth.topologies.network.sites import cable_sites, divide_hosts
from synth.topologies.notes import warn
from synth.topologies.nvls import resized_switch, switch_members
from synth.topologies.options import SITE_OPTIONS, Options

if TYPE_CHECKING:  # a built-in fabric starts sooner without the readers
    from synth.topologies.network.read_ibnetdiscover import Subnet
    from synth.topologies.network.read_slurm import SlurmLayout

_ALIASES = {"rail": "rails", "rail-spine": "rails-spine", "one-switch": "switch", "fat-tree": "clos"}


def fabric_name(text: str) -> str | None:
    """The built-in fabric that the text names, if any."""
    name = re.sub(r"[_\s+]", "-", text.lower())
    return name if name in FABRICS else _ALIASES.get(name)


def build_cluster(hosts: list[Topology], options: Options) -> Topology:
    """Join the hosts. A single host stands for as many copies as the options ask for."""
    fabric = fabric_name(options.fabric or "rails")
    if fabric is None:
        from synth.topologies.network.fabric_files import read_fabric_file
        from synth.topologies.network.read_ibnetdiscover import Subnet

        layout = read_fabric_file(options.fabric or "")
        options.refuse(SITE_OPTIONS, "a fabric file, which lists its own switches")
        if isinstance(layout, Subnet):
            return _subnet_cluster(hosts, layout, options)
        return _slurm_cluster(hosts, layout, options)
    unused = [name for name in (*LAYOUT_OPTIONS, "hosts") if name not in FABRICS[fabric].options]
    options.refuse(unused, f"the fabric '{fabric}': choose another with --fabric")
    hosts = _copies(hosts, options.nodes or len(hosts))
    sites = divide_hosts(len(hosts), options)
    if len(hosts) == 1:
        return hosts[0]
    names = [f"n{k}" for k in range(len(hosts))]
    size = options.nvlink_domain
    network = _place(hosts, names, _racks(sites, size) if size else None, options)
    network.builder.assumptions.append(f"{FABRICS[fabric].description} (--fabric).")
    if network.hosts:
        cable_sites(network, FABRICS[fabric], sites)
    return network.builder.build()


def _racks(sites: list[range], size: int) -> list[str]:
    """For each host, its NVLink domain of at most `size` hosts. None reaches beyond a site."""
    racks = [site[first : first + size] for site in sites for first in range(0, len(site), size)]
    return [f"rack{k}" for k, rack in enumerate(racks) for _ in rack]


def _slurm_cluster(hosts: list[Topology], layout: "SlurmLayout", options: Options) -> Topology:
    from synth.topologies.network.slurm_fabric import cable_slurm, racks_of

    options.refuse(LAYOUT_OPTIONS[1:], "a Slurm topology")
    names, size = _choose_hosts(layout.hosts, layout.hosts, options), options.nvlink_domain
    domains = racks_of(layout, names, size) if size else None
    network = _place(_copies(hosts, len(names)), names, domains, options)
    if domains and layout.plugin != "block":
        _note_guessed_racks(network, names, domains, "the order of the file")
    if network.hosts:
        cable_slurm(network, layout, names)
    return network.builder.build()


def _subnet_cluster(hosts: list[Topology], subnet: "Subnet", options: Options) -> Topology:
    from synth.topologies.network.subnet_fabric import cable_subnet, compute_hosts, racks_by_name

    options.refuse(LAYOUT_OPTIONS, "the output of ibnetdiscover, which lists every cable")
    usual, notes = compute_hosts(subnet, min(len(ports(host)) for host in hosts))
    names, size = _choose_hosts(list(subnet.hosts), usual, options), options.nvlink_domain
    domains = racks_by_name(subnet, names, size) if size else None
    network = _place(_copies(hosts, len(names)), names, domains, options)
    if not options.hosts:
        network.builder.assumptions += notes
    if domains:
        _note_guessed_racks(network, names, domains, "the hosts' names")
    if network.hosts:
        cable_subnet(network, subnet, names)
    return network.builder.build()


def _choose_hosts(listed: list[str], usual: list[str], options: Options) -> list[str]:
    """The hosts of the job, in rank order: those of `--hosts` among the `listed`, or the `usual` ones."""
    from synth.topologies.network.read_slurm import expand_hosts

    hosts = usual
    if options.hosts:
        known, hosts = dict.fromkeys(listed), expand_hosts(",".join(options.hosts))
        for host in hosts:
            if host not in known:
                raise unknown("host", host, known)
    if not 0 < (options.nodes or len(hosts)) <= len(hosts):
        raise InputError(f"only {len(hosts)} hosts are listed: check --nodes and --hosts")
    return hosts[: options.nodes]


def _note_guessed_racks(network: Network, names: list[str], domains: list[str], source: str) -> None:
    racks = defaultdict(list)
    for name, domain in zip(names, domains, strict=True):
        racks[domain].append(name)
    if spans := [f"{rack[0]} to {rack[-1]}" for rack in racks.values() if len(rack) > 1]:
        text = f"The file gives no NVLink domains. By {source} they are {listing(spans)} (--nvlink-domain)."
        warn(network.builder.assumptions, text)


def _copies(hosts: list[Topology], count: int) -> list[Topology]:
    if len(hosts) not in (1, count):
        raise InputError(
            f"the file lists {len(hosts)} hosts of several kinds, so they cannot be made {count}"
        )
    copies = count // len(hosts)
    if (gpus := copies * sum(host.gpus for host in hosts)) > MAX_GPUS:
        raise InputError(f"{count:,} hosts make {gpus:,} GPUs, and the limit is {MAX_GPUS:,}: lower --nodes")
    return hosts * copies


def _place(hosts: list[Topology], names: list[str], domains: list[str] | None, options: Options) -> Network:
    """Add the hosts, uncabled. Those in one NVLink domain get the same fabric switch."""
    kinds = list(dict.fromkeys(host.name for host in hosts))
    builder = TopologyBuilder(f"{'+'.join(kinds)[:150]} x{len(hosts)}")
    cabled = {}  # of each kind of host: all that its vertices have but their names
    for host in {id(host): host for host in hosts}.values():
        builder.assumptions += host.assumptions
        cabled[id(host)] = [astuple(replace(vertex, port_bytes_per_s=None))[1:] for vertex in host.vertices]
    efficiencies = [1.0 if options.transport else port_efficiency(host) for host in hosts]
    host_ports = []
    switches = _domain_switches(hosts, domains) if domains else [{}] * len(hosts)
    for k, (host, name, efficiency) in enumerate(zip(hosts, names, efficiencies, strict=True)):
        vertices = {
            index: Vertex(f"{name}.{vertex.name}", *cabled[id(host)][index])
            for index, vertex in enumerate(host.vertices)
        }
        copy_into(builder, host, vertices | switches[k], rename=f"{name}: ".__add__)
        host_ports.append([Port(vertices[nic].name, rate * efficiency) for nic, rate in ports(host).items()])
    efficiency = min(efficiencies)
    builder.stated_ports = builder.achieved_rates and efficiency == 1
    if domains:
        builder.assumptions.append(
            "The hosts of a rack or block share their NVLink switches (--nvlink-domain)."
        )
    if not all(host_ports):
        _require_one_domain(hosts, names, domains or names, host_ports.index([]))
        host_ports = []
    if host_ports and efficiency < 1:
        builder.assumptions.append(f"NICs deliver {efficiency:.0%} of their rate (--nominal, --transport).")
    return Network(builder, host_ports, options, _hop_latency(builder, options), efficiency)


def _domain_switches(hosts: list[Topology], domains: list[str]) -> list[dict[int, Vertex]]:
    """For each host, the switch of its domain, under the index of its own."""
    own = {id(host): _only_switch(host) for host in {id(host): host for host in hosts}.values()}
    sizes: Counter[str] = Counter()
    for host, domain in zip(hosts, domains, strict=True):
        sizes[domain] += own[id(host)][1]
    shared: dict[str, Vertex] = {}
    switches = []
    for host, domain in zip(hosts, domains, strict=True):
        index, members = own[id(host)]
        if domain not in shared:
            switch = resized_switch(host, host.vertices[index], members, sizes[domain])
            shared[domain] = replace(switch, name=f"{domain}.{switch.name}")
        switches.append({index: shared[domain]})
    return switches


def _only_switch(host: Topology) -> tuple[int, int]:
    """The host's NVLink switch, and the number of GPUs on it."""
    switches = [
        row for row in switch_members(host).items() if host.vertices[row[0]].kind is VertexKind.SWITCH
    ]
    if len(switches) != 1:
        raise InputError("--nvlink-domain needs hosts whose GPUs are on one NVLink switch")
    return switches[0]


def _require_one_domain(hosts: list[Topology], names: list[str], domains: list[str], bare: int) -> None:
    """A host without a NIC reaches only its own NVLink domain."""
    for other, domain in enumerate(domains):
        if domain != domains[bare]:
            a, b = (f"{names[k]}.{hosts[k].vertices[0].name}" for k in (bare, other))
            raise NoScheduleError(
                f"{a} cannot reach {b}, since its host has no NIC: add --nics and --nic-rate"
            )


def _hop_latency(builder: TopologyBuilder, options: Options) -> float:
    if options.network_latency is not None:
        return options.network_latency
    builder.assumptions.append(
        f"Each network hop takes {NETWORK_HOP_LATENCY_S * 1e6:g} us (--network-latency)."
    )
    return NETWORK_HOP_LATENCY_S
