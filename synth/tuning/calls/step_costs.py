"""What each step of the engine `staged` takes alone, by the model of stock."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Floats
from synth.model.collective import ALLTOALLV, COLLECTIVES, Demand
from synth.model.workload import Call
from synth.runtime.staged.steps import Calls, GroupCall, Sends
from synth.stock import StockModel, sends
from synth.stock.cluster import PARTS, Load
from synth.stock.communicator import Run

_REFERENCE_BYTES = 2**24  # of a chunk. Loads are taken where they matter, in a large call
_SIDE_BY_SIDE = 16  # collectives of one NCCL group, each on a channel of its own


class Timed(NamedTuple):
    time_s: float
    wire: float  # what the protocol puts on the links for each byte of data


def _among_others(run: Run, time_us: float, link_s: float) -> Timed:
    """With the step's other calls, the busiest link needs `link_s`, and this one's overhead comes on top."""
    own_us = max(run.terms[: len(PARTS)])
    wire = run.links_us / own_us if own_us else 1.0
    return Timed(time_us / 1e6 + max(0.0, link_s - own_us / 1e6) * wire, wire)


class CallsCost:
    """Of a step of collectives. Among calls that are alike, only those on the slowest links are timed."""

    def __init__(self, step: Calls, stock: StockModel) -> None:
        self._stock, alike, loads = stock, defaultdict(list), []
        for call in step.calls:
            stated, turns = _stated(call, _REFERENCE_BYTES)
            run, _ = stock.run(stated)
            kind = call.collective, turns, stock.communicator(call.members).shape, run.terms[len(PARTS) :]
            alike[kind].append((run.terms, call))
            loads.append((turns / _REFERENCE_BYTES, run.load))
        self._slowest = dict.fromkeys(
            max(own, key=lambda each: each[0][part])[1]
            for own in alike.values()
            for part in range(len(PARTS))
        )
        self.busy_s: Floats = stock.cluster.resource_seconds(Load.sum(loads))
        """Of each resource, for chunks of one byte."""
        self._link_s = float(self.busy_s.max())

    def at(self, chunk_bytes: int) -> Timed:
        found = []
        for stated, turns in (_stated(call, chunk_bytes) for call in self._slowest):
            each = _among_others(*self._stock.run(stated), self._link_s * chunk_bytes / turns)
            found.append(each._replace(time_s=turns * each.time_s))
        return max(found)


def _stated(call: GroupCall, chunk_bytes: int) -> tuple[Call, int]:
    """One call for the pieces that run side by side, and how many such follow each other."""
    ranks, matrix = len(call.members), call.matrix
    if matrix is None:
        turns, collective = math.ceil(len(call.pieces) / _SIDE_BY_SIDE), COLLECTIVES[call.collective]
        demand = Demand(collective, ranks, 0 if collective.rooted else None)
        return Call("", demand, call.members, call.chunks * chunk_bytes // turns), turns
    size_bytes = int(matrix.max()) * ranks * chunk_bytes
    if call.pair_chunks:
        return Call("", Demand(COLLECTIVES["alltoall"], ranks), call.members, size_bytes), 1
    return Call("", Demand(ALLTOALLV, ranks), call.members, size_bytes, matrix * chunk_bytes), 1


class SendsCost:
    """Of a batch on the group of all ranks, where each peer gets few thread blocks."""

    def __init__(self, step: Sends, stock: StockModel) -> None:
        ranks = stock.topology.gpus
        pairs, pair = np.unique(step.src * ranks + step.dst, return_inverse=True)
        chunks = np.bincount(pair, step.chunks).astype(float)
        self._run = stock.communicator(range(ranks)).sends(*np.divmod(pairs, ranks), chunks)
        self._peer_us = 1e6 * chunks.max() / sends.Sends(stock.cluster).peer_bytes_per_s
        self.busy_s: Floats = stock.cluster.resource_seconds(self._run.load)

    def at(self, chunk_bytes: int) -> Timed:
        terms = self._run.terms
        terms = terms._replace(gpu_links_us=max(terms.gpu_links_us, self._peer_us))
        scaled = {name: getattr(terms, name) * chunk_bytes for name in (*terms._fields[:3], "sent_bytes")}
        run = self._run._replace(terms=terms._replace(**scaled))
        return _among_others(run, run.time_us, 0.0)
