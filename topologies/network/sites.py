"""Several sites, each with a fabric of its own, whose top switches are joined."""

from dataclasses import replace
from itertools import accumulate, combinations, pairwise

from synth.model.errors import InputError
from synth.model.text import listing
from synth.model.topology import LinkKind
from synth.topologies.changes import bounded
from synth.topologies.hardware import NIC_EFFICIENCY, SITE_LATENCY_S
from synth.topologies.network.fabrics import Fabric, Network
from synth.topologies.notes import gigabytes, warn
from synth.topologies.options import SITE_OPTIONS, Options


def divide_hosts(hosts: int, options: Options) -> list[range]:
    """The hosts of each site. Where they do not divide equally, the first sites have one more."""
    if options.sites is None:
        options.refuse(SITE_OPTIONS, "a single site: add --sites")
        return [range(hosts)]
    counts = options.sites
    if len(counts) == 1:
        (sites,) = counts
        if sites > hosts:
            raise InputError(f"{sites} sites need as many hosts, and there are {hosts}: raise --nodes")
        counts = tuple(hosts // sites + (k < hosts % sites) for k in range(sites))
    if sum(counts) != hosts:
        raise InputError(f"--sites lists {sum(counts)} hosts, and there are {hosts}: check it and --nodes")
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


def cable_sites(network: Network, fabric: Fabric, sites: list[range]) -> None:
    """Each top switch is linked to its like in every other site, so rails that are apart stay apart."""
    if len(sites) == 1:
        fabric.cable(network)
        return
    parts = [
        replace(network, hosts=network.hosts[site.start : site.stop], prefix=f"site{k}.", tops=[])
        for k, site in enumerate(sites)
    ]
    for part in parts:
        fabric.cable(part)
    if not parts[0].tops:
        raise InputError("--sites joins switches, and this fabric has none: choose another with --fabric")
    spans = listing(f"n{site[0]}" + f" to n{site[-1]}" * (len(site) > 1) for site in sites)
    division = "; each of a site's rails has an equal part of that link" * (len(parts[0].tops) > 1)
    network.builder.assumptions.append(
        f"The sites hold {spans}. Every two have a link between their top switches{division} (--sites)."
    )
    bytes_per_s, latency_s = _rate(network), _latency(network)
    for near, far in combinations(parts, 2):
        tops = [top for top in near.tops if top in far.tops]
        for top in tops:
            share = bounded(bytes_per_s / len(tops))
            network.builder.link(near.prefix + top, far.prefix + top, share, latency_s, LinkKind.NETWORK)


def _rate(network: Network) -> float:
    options = network.options
    if options.site_rate:
        return options.site_rate * (NIC_EFFICIENCY if options.effective and not options.transport else 1)
    rate = max(port.bytes_per_s for ports in network.hosts for port in ports)
    text = f"The link between two sites carries {gigabytes(rate)}, as one NIC does (--site-rate)."
    warn(network.builder.assumptions, text)
    return rate


def _latency(network: Network) -> float:
    if network.options.site_latency is not None:
        return network.options.site_latency
    text = f"Sites are {SITE_LATENCY_S * 1e3:g} ms apart, as over 100 km of fibre (--site-latency)."
    warn(network.builder.assumptions, text)
    return SITE_LATENCY_S
