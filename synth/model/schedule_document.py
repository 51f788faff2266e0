"""A schedule, its routes and its symmetry as they stand in a plan's JSON."""

from dataclasses import replace
from typing import Any

import numpy as np

from synth.model import fields
from synth.model.arrays import Floats
from synth.model.collective import NONE, Demand
from synth.model.errors import InputError
from synth.model.routes import Route, RoutePolicy, Routes
from synth.model.schedule import Schedule
from synth.model.staged_document import read_staged, staged_document
from synth.model.symmetry import Symmetry
from synth.model.topology import Topology
from synth.model.transfers import Transfer, TransferTable

MAX_CHUNKS = 2**16  # in a shard


def resource_key(topology: Topology, resource: int) -> list[int] | int:
    """A link as its two vertices, any other resource as its position after the links."""
    if resource < len(topology.links):
        return [topology.links[resource].src, topology.links[resource].dst]
    return resource - len(topology.links)


def by_resource(entries: object, what: str, topology: Topology, resources: int) -> dict[int, float]:
    """Read [key, number] pairs, where the key is that of `resource_key` for one of the first `resources`."""
    found = {}
    for entry in fields.sequence(entries, what):
        key, value = fields.row(entry, what, 2)
        if isinstance(key, list):
            src, dst = fields.integers(key, what, 2, 0, len(topology.vertices) - 1)
            resource = topology.link_between.get((src, dst), resources)
        else:
            resource = len(topology.links) + fields.integer(key, what, 0, resources)
        if resource >= resources or resource in found:
            raise InputError(f"'{what}' names {key} twice, or the topology has no such link")
        found[resource] = fields.number(value, what)
    return found


def symmetry_document(symmetry: Symmetry) -> dict[str, Any]:
    return {"generators": symmetry.generators, "orders": symmetry.orders}


def schedule_document(schedule: Schedule, topology: Topology) -> dict[str, Any]:
    """Without its symmetry."""
    if schedule.staged is not None:
        return {"shares": schedule.shares} | staged_document(schedule.staged)
    document: dict[str, Any] = {
        "shares": schedule.shares,
        "transfers": {name: column.tolist() for name, column in schedule.table.columns.items()},
    }
    if schedule.routes is not None:
        document["routes"] = [
            [[resource_key(topology, link), share] for link, share in route]
            for route in schedule.routes.links.lists()
        ]
        document["route_latency_s"] = schedule.routes.latency_s.tolist()
        if schedule.routes.switches is not None:
            document["route_switches"] = schedule.routes.switches.tolist()
        if schedule.routes.compression is not None:
            document["route_coding"] = schedule.routes.compression.tolist()
    return document


def schedule_fields(entry: object, keys: tuple[str, ...], route_policy: RoutePolicy) -> dict[str, Any]:
    """A schedule lists its routes if it chooses them, or if it needs more of them than the runtime's."""
    if isinstance(entry, dict) and entry.keys() & {"stages", "relays"}:
        return fields.mapping(
            entry, (*keys, "shares", *(("relays",) if "relays" in entry else ("layout", "stages")))
        )
    listed = route_policy is RoutePolicy.ALL or (isinstance(entry, dict) and "routes" in entry)
    if not listed:
        return fields.mapping(entry, (*keys, "shares", "transfers"))
    required = (*keys, "shares", "transfers", "routes", "route_latency_s")
    return fields.mapping(entry, required, ("route_switches", "route_coding"))


def read_schedule(part: dict[str, Any], demand: Demand, symmetry: Symmetry, topology: Topology) -> Schedule:
    shares = fields.integers(part["shares"], "shares", demand.ranks, 0, MAX_CHUNKS)
    if "transfers" not in part:
        if symmetry.orders:
            raise InputError("a staged schedule has no symmetry")
        return Schedule(demand, shares, symmetry, read_staged(part, shares))
    route_count = len(fields.sequence(part.get("routes", []), "routes"))
    transfers = _transfers(part["transfers"], demand.ranks, route_count)
    routes = _routes(part, transfers, topology) if "routes" in part else None
    return Schedule(demand, shares, symmetry, transfers, routes)


def read_symmetry(part: dict[str, Any], topology: Topology) -> Symmetry:
    ranks, vertices = topology.gpus, len(topology.vertices)
    listed = fields.sequence(part["generators"], "generators")
    generators = tuple(fields.integers(entry, "generators", vertices, 0, vertices - 1) for entry in listed)
    if any(len(set(generator)) < vertices or max(generator[:ranks]) >= ranks for generator in generators):
        raise InputError("a generator is not a permutation that takes GPUs to GPUs")
    orders = fields.integers(part["orders"], "orders", len(generators), 2, ranks)
    if sum(np.log2(orders)) > np.log2(ranks) + 1e-9:
        raise InputError("the symmetry has more elements than there are ranks")
    return Symmetry(ranks, generators, orders)


def _transfers(value: object, ranks: int, routes: int) -> TransferTable:
    columns = fields.mapping(value, Transfer._fields)
    count = len(fields.sequence(columns["round"], "round"))
    limits = {
        "round": (0, count),
        "peer": (NONE, ranks - 1),
        "first": (0, MAX_CHUNKS),
        "chunks": (1, MAX_CHUNKS),
        "reduce": (0, 1),
        "route": (0 if routes else NONE, routes - 1),
    }
    rows = {
        name: fields.integers(columns[name], name, count, *limits.get(name, (0, ranks - 1)))
        for name in Transfer._fields
    }
    return TransferTable(**{name: np.array(row, dtype=np.int64) for name, row in rows.items()})


def _routes(part: dict[str, Any], transfers: TransferTable, topology: Topology) -> Routes:
    ends = {transfer.route: (transfer.src, transfer.dst) for transfer in transfers}
    latencies = fields.row(part["route_latency_s"], "route_latency_s", len(part["routes"]))
    found = []
    for index, (entries, latency_s) in enumerate(zip(part["routes"], latencies, strict=True)):
        if index not in ends:
            raise InputError(f"no transfer takes route {index}")
        shares = by_resource(entries, "routes", topology, len(topology.links))
        found.append((*ends[index], Route(fields.number(latency_s, "route_latency_s"), shares)))
    routes = Routes.of(found, len(topology.links))
    if "route_coding" in part:
        routes = replace(routes, compression=_compression(part["route_coding"], len(found), topology))
    if "route_switches" not in part:
        return routes
    limits = (NONE, len(topology.vertices) - 1), (1, topology.gpus), (0, 1)
    rows = zip(fields.row(part["route_switches"], "route_switches", len(limits)), limits, strict=True)
    return replace(
        routes,
        switches=np.array([fields.integers(row, "route_switches", len(found), *ends) for row, ends in rows]),
    )


def _compression(value: object, routes: int, topology: Topology) -> Floats:
    rows = (fields.row(row, "route_coding", routes) for row in fields.row(value, "route_coding", 3))
    compression = np.array([[fields.number(item, "route_coding") for item in row] for row in rows])
    if topology.codec is None or not np.isin(compression[0], (0, 1)).all():
        raise InputError("'route_coding' needs a codec in the topology, and a first row of 0 and 1")
    return compression
