"""What stock NCCL can take besides the plan: ring orders and a tuner configuration."""

from synth.emit.nccl_graph import Numbering, RingGraph, common_numbering
from synth.emit.nccl_nics import stands_for_a_device
from synth.emit.nccl_tuner import Communicator, to_tuner_config
from synth.model.errors import NoScheduleError
from synth.model.routes import Routes
from synth.model.topology import Topology
from synth.results import Companion, Setup
from synth.solvers.rings import Hosts, Rings, hosts_of, pack_host_rings, pack_rings

_GRAPH, _TUNER = "nccl-graph.xml", "nccl-tuner.conf"
_NO_RING = "no ring through all GPUs was found"


def nccl_setup(topology: Topology, routes: Routes) -> Setup:
    hosts = hosts_of(topology)
    notes = ["Stock NCCL loads no schedule. This one reaches it through the plan, as sends and receives."]
    files, variables = [], dict[str, str]()
    rings: Rings | None
    try:
        numbering = common_numbering(topology, routes, hosts)
        rings = _rings_of_one_host(topology, routes, hosts)
    except NoScheduleError as error:
        notes.append(f"There is no {_GRAPH}: {error}.")
        rings = pack_rings(topology, routes)
    else:
        graph = RingGraph(topology, numbering, rings.orders, rings.exits, rings.bytes_per_s)
        files.append(_graph(graph, routes, hosts))
        variables, advice = _nic_settings(numbering)
        notes += [
            f"{_GRAPH} binds every communicator of a process: each must hold all GPUs of its hosts.",
            *advice,
        ]
    if rings:
        files.append(_tuner(topology, routes, hosts, rings))
        notes.append(
            f"{_TUNER} needs NCCL's example plugin: build plugins/tuner/example and set NCCL_TUNER_PLUGIN."
            " It overrules NCCL's own choice, NVLS included, so measure with and without it."
        )
    else:
        notes.append(f"There is no {_TUNER}: its rules would force rings, and {_NO_RING}.")
    return Setup(tuple(files), variables, tuple(notes))


def _rings_of_one_host(topology: Topology, routes: Routes, hosts: Hosts) -> Rings:
    rings = pack_rings(topology, routes) if len(hosts) == 1 else pack_host_rings(topology, routes, hosts)
    if rings is None:
        raise NoScheduleError(_NO_RING + " that takes the same way through every host" * (len(hosts) > 1))
    return rings


def _graph(graph: RingGraph, routes: Routes, hosts: Hosts) -> Companion:
    count = len(graph.orders)
    total = graph.channel_GBps * count
    description = f"{count} ring{'s' * (count > 1)}, whose links allow a busbw of {total:.6g} GB/s"
    return Companion(_GRAPH, graph.to_xml(routes, hosts), "NCCL_GRAPH_FILE", description)


def _nic_settings(numbering: Numbering) -> tuple[dict[str, str], list[str]]:
    """NCCL numbers the NICs that it may use, so it must be given just those that the rings count."""
    if not numbering.nics:
        return {}, []
    variables = {"NCCL_IB_MERGE_NICS": "0"}
    numbered = f"{_GRAPH} numbers the NICs {','.join(numbering.nics)} from 0"
    if all(map(stands_for_a_device, numbering.nics)):
        variables["NCCL_IB_HCA"] = "=" + ",".join(numbering.nics)
        return variables, [f"{numbered}: check that NCCL_DEBUG=INFO lists them in that order."]
    return variables, [
        f"{numbered}: name just those devices in NCCL_IB_HCA, and check their order with NCCL_DEBUG=INFO."
    ]


def _tuner(topology: Topology, routes: Routes, hosts: Hosts, rings: Rings) -> Companion:
    communicator = Communicator(topology.gpus, len(hosts), rings.bytes_per_s, float(routes.latency_s.max()))
    description = "a modelled choice of NCCL's algorithm and protocol by size, with no routes"
    return Companion(_TUNER, to_tuner_config(communicator), "NCCL_TUNER_CONFIG_FILE", description)
