"""From chunks on columns to transfers, each of which knows what it waits for but not yet when it runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from synth.model.collective import Phase
from synth.solvers.quotient import Column, Quotient


class Hop(NamedTuple):
    """Consecutive chunks of a commodity crossing one arc. `after` lists earlier hops."""

    arc: int
    commodity: int
    first: int
    chunks: int
    reduce: bool
    after: tuple[int, ...]
    place: float  # of its piece in the order of the shard's pieces, from 0 up to 1


def cut_into_hops(
    quotient: Quotient, counts: Counter[Column], piece_chunks: int, together: bool = False
) -> list[Hop]:
    """Chunks on the same column travel together, in pieces of at most `piece_chunks` largest chunks."""
    hops: list[Hop] = []
    at_owner: dict[tuple[int, int], list[int]] = {}  # per chunk, the hops that complete its reduction
    src_of, dst_of = quotient.network.arcs.src.tolist(), quotient.network.arcs.dst.tolist()
    in_order = {column: _in_order(quotient, column) for column in counts}
    longest = (piece_chunks / quotient.sizes).astype(int).tolist()
    for column, first, chunks, place in _pieces(counts, longest, together):
        merges, owner = (
            quotient.phases[column.phase] is Phase.REDUCE,
            quotient.commodities[column.commodity].owner,
        )
        keys = [(column.commodity, first + k) for k in range(chunks if len(quotient.phases) > 1 else 0)]
        givers = quotient.demand.group_of(owner)
        members = set(givers) if merges and len(givers) < quotient.demand.ranks else givers
        arrivals: dict[int, list[int]] = defaultdict(list)
        arrivals[owner] = sorted({hop for key in keys for hop in at_owner.get(key, ())})
        for arc in in_order[column]:
            src, dst = src_of[arc], dst_of[arc]
            # A rank that only relays a sum has no part of its own, so it keeps the first that comes.
            relays = merges and dst not in members
            after = (*arrivals[src], *(arrivals[dst][:1] if relays else []))
            reduce = merges and (not relays or bool(arrivals[dst]))
            hops.append(Hop(arc, column.commodity, first, chunks, reduce, after, place))
            arrivals[dst].append(len(hops) - 1)
        if merges:
            at_owner.update(dict.fromkeys(keys, arrivals[owner]))
    return hops


def _in_order(quotient: Quotient, column: Column) -> list[int]:
    """The arcs, each after those that bring its data."""
    levels, merges = quotient.levels(column), quotient.phases[column.phase] is Phase.REDUCE
    used = [position for position, level in enumerate(levels) if level]
    return [column.arcs[position] for position in sorted(used, key=levels.__getitem__, reverse=merges)]


def _pieces(
    counts: Counter[Column], longest: list[int], together: bool
) -> Iterator[tuple[Column, int, int, float]]:
    """(column, first chunk, chunks, place). A shard's columns take turns, so that every link starts early."""
    shards = defaultdict(list)
    for column, count in counts.items():
        parts = -(-count // longest[column.commodity])
        for part in range(parts):
            size = (count + parts - 1 - part) // parts
            shards[column.phase, column.commodity].append(((part + 0.5) / parts, column, size))
    for _, pieces in sorted(shards.items()):
        first, total = 0, sum(size for _, _, size in pieces)
        for turn, column, size in sorted(pieces, key=(lambda piece: piece[1]) if together else None):
            yield column, first, size, turn if together else first / total
            first += size
