"""A program's connections laid over a topology: who receives each, and which resources it loads."""

from dataclasses import dataclass

import numpy as np

from synth.model.arrays import Floats, Ints, Sparse
from synth.model.collective import NOBODY
from synth.model.errors import FaultyFileError, NoScheduleError
from synth.model.program import SENDS, Block, Gpu, block_bytes_per_s
from synth.model.routes import Routes
from synth.model.schedule import Symmetry
from synth.model.topology import Topology


@dataclass(frozen=True, eq=False)
class Machine:
    """A topology with its routes. Under a symmetry, each listed rank stands for its whole orbit."""

    topology: Topology
    routes: Routes
    symmetry: Symmetry

    def route_loads(self, src: Ints, dst: Ints, route: Ints) -> tuple[Sparse, Floats]:
        """Each pair's share of every resource, summed over its images, and its latency.

        `route` is NOBODY for the pair's own route, and otherwise picks one of `routes`.
        """
        if route.max(initial=NOBODY) == NOBODY:
            index = self._own_routes(self.symmetry.table[:, src], self.symmetry.table[:, dst])
            images = self.routes.links.take(index.ravel())
            links = Sparse.of(images.row % len(src), images.column, images.value, len(src), images.width)
            return links.times(self.topology.link_resources), self.routes.latency_s[index].max(axis=0)
        links = self.routes.links.take(route)
        for generator, order in zip(self.symmetry.generators, self.symmetry.orders, strict=True):
            between = self.topology.link_between
            moved = np.array(
                [between.get((generator[k.src], generator[k.dst]), NOBODY) for k in self.topology.links]
            )
            if (moved == NOBODY).any():
                raise FaultyFileError("the schedule's symmetry takes a link to a place that has none")
            columns = [links.column]
            for _ in range(order - 1):
                columns.append(moved[columns[-1]])
            rows, values = np.tile(links.row, order), np.tile(links.value, order)
            links = Sparse.of(rows, np.concatenate(columns), values, links.height, links.width)
        return links.times(self.topology.link_resources), self.routes.latency_s[route]

    def _own_routes(self, src: Ints, dst: Ints) -> Ints:
        table = np.full((self.topology.gpus, self.topology.gpus), NOBODY, dtype=np.int32)
        table[self.routes.src, self.routes.dst] = np.arange(len(self.routes))
        index = table[src, dst].astype(np.int64)
        if (index == NOBODY).any():
            u, v = (int(ends[index == NOBODY][0]) for ends in (src, dst))
            names = self.topology.vertices[u].name, self.topology.vertices[v].name
            raise NoScheduleError(
                f"rank {u} sends to rank {v}, but no route leads from {names[0]} to {names[1]}"
            )
        return index


class Connections:
    """Blocks are numbered across the listed GPUs, and connections in the order of their sending blocks."""

    def __init__(self, gpus: dict[int, Gpu], machine: Machine) -> None:
        self.blocks: list[Block] = []
        self.first_block: list[int] = []  # of each block's GPU
        ranks: list[int] = []
        for rank, gpu in gpus.items():
            self.first_block += [len(self.blocks)] * len(gpu.blocks)
            self.blocks += gpu.blocks
            ranks += [rank] * len(gpu.blocks)
        sent = [sum(step.chunks for step in block.steps if step.op in SENDS) for block in self.blocks]
        self.sender = [index for index, chunks in enumerate(sent) if chunks]
        table = [(ranks[k], self.blocks[k].send, self.blocks[k].route) for k in self.sender]
        src, dst, route = np.array(table, dtype=np.int64).reshape(-1, 3).T

        # What the peer does with the connection, its representative does with the matching image.
        home = machine.symmetry.representative[dst]
        receivers = {(ranks[k], block.recv, block.channel): k for k, block in enumerate(self.blocks)}
        ends = zip(home.tolist(), machine.symmetry.carry(src, dst, home).tolist(), self.sender, strict=True)
        self.receiver = [
            receivers.get((rank, peer, self.blocks[k].channel), NOBODY) for rank, peer, k in ends
        ]

        loads, latency_s = machine.route_loads(src, dst, route)
        self.latency_s: list[float] = latency_s.tolist()
        self.busy = _distinct_resources(loads, machine.topology.capacity)
        """Connections by resources: seconds for which a byte keeps the resource busy."""
        chunks = np.array([sent[k] for k in self.sender], dtype=float)
        self.link_s_per_chunk_byte = float(self.busy.column_sums(chunks).max(initial=0.0))
        self.block_bytes_per_s = block_bytes_per_s(machine.topology)


def _distinct_resources(loads: Sparse, capacity: Floats) -> Sparse:
    """Seconds per byte, keeping the slowest of any resources that the same connections load alike."""
    seconds = Sparse(loads.start, loads.column, loads.value / capacity[loads.column], loads.width)
    total = seconds.column_sums(np.ones(seconds.height))
    used = np.argsort(-total, kind="stable")[: np.count_nonzero(total)]
    probes = np.random.default_rng(0).random((2, seconds.height))
    patterns = np.array([np.round(seconds.column_sums(probe)[used] / total[used], 11) for probe in probes])
    kept = used[np.sort(np.unique(patterns, axis=1, return_index=True)[1])] if len(used) else used
    return seconds.transposed().take(kept).transposed()
