"""The flat form of our topology file, as parsed JSON or YAML. Plans and certificates embed it."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from synth.model import fields
from synth.model.codec import codec_from_document, codec_to_document
from synth.model.errors import InputError
from synth.model.gpu import UNKNOWN_GPU, gpu_type_from_document, gpu_type_to_document
from synth.model.stock_fit import stock_fit_from_document, stock_fit_to_document
from synth.model.topology import Link, LinkKind, Topology, Vertex, VertexKind
from synth.model.topology_builder import TopologyBuilder
from synth.model.transport import transport_from_document, transport_to_document
from synth.model.units import format_latency, format_rate, parse_latency, parse_rate

FORMAT = "synth-topology"
VERSION = 4  # which adds only to the short form

_LISTS = ("gpu_types", "switches", "links", "shared", "assumptions")
WHOLE_MACHINE = ("measured_overheads", "stated_ports", "codec", "applied_transport", "stock_fit")


def topology_from_document(document: object, name: str = "topology") -> Topology:
    """Read the flat form. `name` serves when the document has none."""
    if isinstance(document, dict):
        fields.check_version(document, VERSION)
    top = fields.mapping(document, ("gpus",), ("format", "version", "name", *_LISTS, *WHOLE_MACHINE))

    def section(key: str, read: Callable[[object], Any]) -> Any:
        with fields.inside(key):
            return read(top[key]) if key in top else None

    builder = TopologyBuilder(fields.text(top.get("name", name), "name"))
    builder.gpu_types = fields.entries(top.get("gpu_types", []), "gpu_types", gpu_type_from_document)
    adders = {"gpus": _add_gpu, "switches": _add_switch, "links": _add_link, "shared": _add_shared}
    for key, add in adders.items():
        fields.entries(top.get(key, []), key, partial(add, builder))
    notes = fields.sequence(top.get("assumptions", []), "assumptions")
    builder.assumptions += [fields.text(note, "assumptions") for note in notes]
    builder.achieved_rates = fields.flag(top.get("measured_overheads", False), "measured_overheads")
    builder.stated_ports = fields.flag(top.get("stated_ports", False), "stated_ports")
    builder.codec = section("codec", codec_from_document)
    builder.transport = section("applied_transport", transport_from_document)
    builder.stock_fit = section("stock_fit", stock_fit_from_document)
    return builder.build()


def _add_gpu(builder: TopologyBuilder, entry: object) -> None:
    gpu = fields.mapping(entry if isinstance(entry, dict) else {"name": entry}, ("name",), ("device",))
    device = fields.integer(gpu["device"], "device", 0, 2**20) if "device" in gpu else None
    builder.add(Vertex(fields.text(gpu["name"], "name"), VertexKind.GPU, device))


def _add_switch(builder: TopologyBuilder, entry: object) -> None:
    entry = entry if isinstance(entry, dict) else {"name": entry}
    switch = fields.mapping(
        entry, ("name",), ("kind", "multicast", "reduce", "reduce_rate", "efficiency", "port")
    )
    kind = fields.choice(switch.get("kind", "switch"), "kind", VertexKind)
    if kind is VertexKind.GPU:
        raise InputError("list GPUs under 'gpus'")
    multicast, reduce = (fields.flag(switch.get(key, False), key) for key in ("multicast", "reduce"))
    if "port" in switch and kind is not VertexKind.NIC:
        raise InputError("only a NIC has a 'port': add 'kind: nic'")
    port = parse_rate(switch["port"]) if "port" in switch else None
    if "reduce_rate" in switch and not reduce:
        raise InputError("only a switch that reduces has a 'reduce_rate': add 'reduce: true'")
    rate = parse_rate(switch["reduce_rate"]) if "reduce_rate" in switch else None
    efficiency = fields.number(switch.get("efficiency", 1), "efficiency")
    if not 0.01 <= efficiency <= 1:
        raise InputError(f"'efficiency' must be from 0.01 to 1, not {efficiency:g}")
    name = fields.text(switch["name"], "name")
    builder.add(Vertex(name, kind, None, multicast, reduce, port, rate, efficiency))


def _add_link(builder: TopologyBuilder, entry: object) -> None:
    link = fields.mapping(entry, ("from", "to", "bandwidth"), ("latency", "duplex", "kind"))
    src, dst = fields.text(link["from"], "from"), fields.text(link["to"], "to")
    stated = link["bandwidth"], link.get("latency", "0"), link.get("kind", "plain")
    try:
        figures = _link_figures(*stated)
    except TypeError:  # a list or a mapping cannot be remembered, and gets its message this way
        figures = _link_figures.__wrapped__(*stated)
    builder.link(src, dst, *figures, fields.flag(link.get("duplex", True), "duplex"))


@lru_cache(maxsize=1024, typed=True)  # a large machine has few kinds of link
def _link_figures(bandwidth: object, latency: object, kind: object) -> tuple[float, float, LinkKind]:
    return parse_rate(bandwidth), parse_latency(latency), fields.choice(kind, "kind", LinkKind)


def _add_shared(builder: TopologyBuilder, entry: object) -> None:
    shared = fields.mapping(entry, ("name", "bandwidth", "links"))
    pairs = []
    for pair in fields.sequence(shared["links"], "links"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError("each of 'links' must be a pair [from, to]")
        pairs.append((fields.text(pair[0], "from"), fields.text(pair[1], "to")))
    builder.share(fields.text(shared["name"], "name"), parse_rate(shared["bandwidth"]), pairs)


def topology_to_document(topology: Topology) -> dict[str, Any]:
    """The flat form, from which `topology_from_document` gives back an equal topology."""
    names = [vertex.name for vertex in topology.vertices]
    vertices = [_vertex_entry(vertex) for vertex in topology.vertices]
    shared = [
        {
            "name": capacity.name,
            "bandwidth": format_rate(capacity.bytes_per_s),
            "links": [[names[topology.links[k].src], names[topology.links[k].dst]] for k in capacity.links],
        }
        for capacity in topology.shared
    ]
    gpu_types = () if topology.gpu_types == (UNKNOWN_GPU,) else topology.gpu_types
    # A plan's digest, which names its fault library, covers this number. So it rises only with new content.
    version = 3 if gpu_types or topology.stated_ports or topology.stock_fit else 2
    parts = {
        "gpu_types": [gpu_type_to_document(each) for each in gpu_types],
        "gpus": vertices[: topology.gpus],
        "switches": vertices[topology.gpus :],
        "links": _link_entries(topology, names),
        "shared": shared,
        "assumptions": list(topology.assumptions),
        "measured_overheads": topology.achieved_rates,
        "stated_ports": topology.stated_ports,
        "codec": topology.codec and codec_to_document(topology.codec),
        "applied_transport": topology.transport and transport_to_document(topology.transport),
        "stock_fit": topology.stock_fit and stock_fit_to_document(topology.stock_fit),
    }
    head = {"format": FORMAT, "version": version, "name": topology.name}
    return head | {key: part for key, part in parts.items() if part}


def _vertex_entry(vertex: Vertex) -> str | dict[str, Any]:
    extra: dict[str, Any] = {key: True for key in ("multicast", "reduce") if getattr(vertex, key)}
    if vertex.kind not in (VertexKind.GPU, VertexKind.SWITCH):
        extra["kind"] = vertex.kind.value
    if vertex.device is not None:
        extra["device"] = vertex.device
    if vertex.port_bytes_per_s is not None:
        extra["port"] = format_rate(vertex.port_bytes_per_s)
    if vertex.reduce_bytes_per_s is not None:
        extra["reduce_rate"] = format_rate(vertex.reduce_bytes_per_s)
    if vertex.efficiency != 1:
        extra["efficiency"] = vertex.efficiency
    return {"name": vertex.name} | extra if extra else vertex.name


def _link_entries(topology: Topology, names: list[str]) -> list[dict[str, Any]]:
    """One entry serves a link and its reverse, if they are alike."""
    (src, dst), colours = topology.link_ends, topology.link_colours
    reverse = topology.find_links(dst, src)
    duplex = (reverse >= 0) & (colours[reverse] == colours)
    listed = np.flatnonzero(~duplex | (src < dst))
    _, first, look = np.unique((2 * colours + duplex)[listed], return_index=True, return_inverse=True)
    figures = [_stated_figures(topology.links[k], duplex[k]) for k in listed[first]]
    rows = zip(src[listed].tolist(), dst[listed].tolist(), look.tolist(), strict=True)
    return [{"from": names[a], "to": names[b], **figures[k]} for a, b, k in rows]


def _stated_figures(link: Link, duplex: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"bandwidth": format_rate(link.bytes_per_s)}
    if link.latency_s:
        entry["latency"] = format_latency(link.latency_s)
    if link.kind is not LinkKind.PLAIN:
        entry["kind"] = link.kind.value
    if not duplex:
        entry["duplex"] = False
    return entry
