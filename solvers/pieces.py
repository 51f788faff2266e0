"""From chunks on columns to transfers, each of which knows what it waits for but not yet when it runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from synth.model.collective import NOBODY, Shape
from synth.solvers.quotient import Column, Quotient


class Hop(NamedTuple):
    """Consecutive chunks of a commodity crossing one arc. `after` lists earlier hops."""

    arc: int
    commodity: int
    first: int
    chunks: int
    reduce: bool
    after: tuple[int, ...]


def shard_chunks(counts: Counter[Column]) -> Counter[int]:
    """The number of chunks of each commodity."""
    chunks: Counter[int] = Counter()
    for column, count in counts.items():
        chunks[column.commodity] += count * (column.phase == 0)
    return chunks


def cut_into_hops(quotient: Quotient, counts: Counter[Column], grain: int) -> list[Hop]:
    """Chunks on the same column travel together, `grain` at most. Hops follow those that they wait for."""
    hops: list[Hop] = []
    at_owner: dict[tuple[int, int], list[int]] = {}  # per chunk, the hops that complete its reduction
    for column, first, chunks in _pieces(counts, grain):
        shape, keys = quotient.phases[column.phase], [(column.commodity, first + k) for k in range(chunks)]
        parent, levels = quotient.parents[column.phase], quotient.levels(column)
        order = sorted(range(len(levels)), key=levels.__getitem__, reverse=shape is Shape.MERGE)
        owner = quotient.commodities[column.commodity].owner
        arrivals: dict[int, list[int]] = defaultdict(list)
        arrivals[owner] = sorted({hop for key in keys for hop in at_owner.get(key, ())})
        for position in order:
            arc = column.arcs[position]
            if arc != NOBODY:
                far = int(quotient.network.arcs.dst[arc]) if shape is Shape.PATH else position
                src, dst = (far, parent[arc]) if shape is Shape.MERGE else (parent[arc], far)
                hops.append(
                    Hop(arc, column.commodity, first, chunks, shape is Shape.MERGE, tuple(arrivals[src]))
                )
                arrivals[dst].append(len(hops) - 1)
        if shape is Shape.MERGE:
            at_owner.update(dict.fromkeys(keys, arrivals[owner]))
    return hops


def _pieces(counts: Counter[Column], grain: int) -> Iterator[tuple[Column, int, int]]:
    """(column, first chunk, chunks). A commodity's columns take turns, so that every link starts early."""
    shards = defaultdict(list)
    for column, count in counts.items():
        parts = -(-count // grain)
        for part in range(parts):
            size = count // parts + (part < count % parts)
            shards[column.phase, column.commodity].append(((part + 0.5) / parts, column, size))
    for _, pieces in sorted(shards.items()):
        first = 0
        for _, column, size in sorted(pieces):
            yield column, first, size
            first += size
