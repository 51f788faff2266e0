"""The configuration of NCCL's example tuner plugin: which of NCCL's own algorithms runs at which size."""

import math
from dataclasses import dataclass
from itertools import groupby

from synth.model.program import NVLINK_LATENCY_S, PROTOCOLS, Protocol

_COLLECTIVES = ("allreduce", "allgather", "reducescatter", "broadcast", "reduce")
_LARGEST = 2**64 - 1
_SMALL_BYTES = 64 * 2**10  # up to here, a communicator that we know nothing of gets the low-latency protocol
_TREE_EFFICIENCY = 0.92  # NCCL's figure for a tree beside a ring


@dataclass(frozen=True)
class Communicator:
    ranks: int
    nodes: int
    ring_bytes_per_s: float
    network_latency_s: float  # of a hop between nodes


def to_tuner_config(communicator: Communicator) -> str:
    lines = [
        "# Written by synth for NCCL's example tuner plugin. The sizes are modelled, not measured.",
        "# collective,min_bytes,max_bytes,algorithm,protocol,channels,nodes,ranks",
        "# 0 channels keeps NCCL's own choice. The first rule that matches and is available wins.",
    ]
    for collective in _COLLECTIVES:
        for low, high, algorithm, protocol in _bands(collective, communicator):
            lines.append(
                f"{collective},{low},{high},{algorithm},{protocol},0,{communicator.nodes},{communicator.ranks}"
            )
    lines.append("# Every other call. Without a rule, the plugin would give it one channel.")
    for collective in _COLLECTIVES:
        lines.append(f"{collective},0,{_SMALL_BYTES},ring,ll,0,-1,-1")
        lines.append(f"{collective},0,{_LARGEST},ring,simple,0,-1,-1")
    return "\n".join([*lines, ""])


def _bands(collective: str, communicator: Communicator) -> list[tuple[int, int, str, str]]:
    """The fastest choice at each power of two, which serves down to the power before it."""
    algorithms = ("ring", "tree")[: 2 if collective == "allreduce" and communicator.nodes > 1 else 1]
    choices = [(algorithm, protocol) for algorithm in algorithms for protocol in PROTOCOLS.values()]

    def fastest(size: int) -> tuple[str, Protocol]:
        return min(choices, key=lambda choice: _time_s(collective, choice[0], choice[1], size, communicator))

    bands: list[tuple[int, int, str, str]] = []
    for (algorithm, protocol), sizes in groupby((2**k for k in range(10, 37)), fastest):
        bands.append((bands[-1][1] + 1 if bands else 0, max(sizes), algorithm, protocol.name.lower()))
    return [*bands[:-1], (bands[-1][0], _LARGEST, *bands[-1][2:])]


def _time_s(collective: str, algorithm: str, protocol: Protocol, size: int, comm: Communicator) -> float:
    """Latency plus bandwidth, in the form of NCCL's own cost model."""
    laps = 2 if collective == "allreduce" else 1
    if algorithm == "tree":
        between = math.ceil(math.log2(comm.nodes))
        hops, share = comm.ranks / comm.nodes - 1 + between, 1 / _TREE_EFFICIENCY
    else:
        between, hops = comm.nodes - 1, comm.ranks - 1
        share = 1.0 if collective in ("broadcast", "reduce") else hops / comm.ranks
    latency_s = hops * protocol.step_s + between * max(0.0, comm.network_latency_s - NVLINK_LATENCY_S)
    return protocol.launch_s + laps * (latency_s + share * size / comm.ring_bytes_per_s / protocol.efficiency)
