"""Routes for small sizes when the exact model is too large: each rank gets each chunk as early as it can."""

import heapq
from collections import Counter

from synth.model.collective import NOBODY, Shape
from synth.model.program import PROTOCOLS
from synth.solvers.quotient import Column, Quotient


def earliest_arrivals(quotient: Quotient, chunks: Counter[int], chunk_bytes: float) -> Counter[Column]:
    return sum((_in_phase(quotient, k, chunks, chunk_bytes) for k in range(len(quotient.phases))), Counter())


def _in_phase(quotient: Quotient, phase: int, chunks: Counter[int], chunk_bytes: float) -> Counter[Column]:
    """Dijkstra by arrival time, in which an arc also waits for the work that its rows already have."""
    network, shape = quotient.network, quotient.phases[phase]
    near, far = (ends.tolist() for ends in network.ends(shape))
    out: list[list[int]] = [[] for _ in range(quotient.demand.ranks)]
    for arc, rank in enumerate(near):
        out[rank].append(arc)
    delay_s, usage = (network.arcs.latency_s + PROTOCOLS["LL"].step_s).tolist(), quotient.usage_lists
    unit_s = chunk_bytes * quotient.commodities[0].copies / network.unit_bytes_per_s
    busy_s = [0.0] * quotient.rows

    def arrival(arc: int, ready_s: float) -> float:
        waits = (max(ready_s, busy_s[row]) + time * unit_s for row, time in usage[arc])
        # Among equals, spare the rows that are busiest.
        return max(waits, default=ready_s) + delay_s[arc] + 1e-3 * sum(busy_s[row] for row, _ in usage[arc])

    def occupy(arc: int) -> None:
        for row, time in usage[arc]:
            busy_s[row] += time * unit_s

    counts: Counter[Column] = Counter()
    for commodity in (
        k for turn in range(max(chunks.values())) for k, count in chunks.items() if turn < count
    ):
        owner, peer, _ = quotient.commodities[commodity]
        arc_into, ready_s = {owner: NOBODY}, {owner: 0.0}
        queue = sorted((arrival(arc, 0.0), arc) for arc in out[owner])
        while peer not in arc_into and len(arc_into) < len(out):
            expected_s, arc = heapq.heappop(queue)
            if far[arc] in arc_into:
                continue
            if (time_s := arrival(arc, ready_s[near[arc]])) > expected_s:
                heapq.heappush(queue, (time_s, arc))
                continue
            arc_into[far[arc]], ready_s[far[arc]] = arc, time_s
            if shape is not Shape.PATH:
                occupy(arc)
            for onward in out[far[arc]]:
                if far[onward] not in arc_into:
                    heapq.heappush(queue, (arrival(onward, time_s), onward))
        counts[column := quotient.column(commodity, phase, arc_into)] += 1
        for arc in column.arcs if shape is Shape.PATH else ():
            occupy(arc)
    return counts
