"""Rings over direct links between GPUs, packed greedily as NCCL's search does."""

import random
from collections import Counter

from synth.topologies.survey import hops_from

Pair = tuple[int, int]
MAX_CHANNELS = 32


def pack_rings(gpus: list[int], rates: dict[Pair, float], closed: bool) -> dict[Pair, float]:
    """The part of the data that each pair carries, or nothing if no ring is found.

    Every ring carries the same. One that need not be `closed` leaves through the network.
    """
    count = len(gpus)
    if len(rates) == count * (count - 1) and len(set(rates.values())) == 1:  # a full mesh divides evenly
        return dict.fromkeys(rates, 1 / (count - 1))
    if not rates:
        return {}
    totals = dict.fromkeys(gpus, 0.0)
    for (src, _), rate in rates.items():
        totals[src] += rate
    speeds = sorted(set(rates.values()), reverse=True)
    best_rate, best = 0.0, list[list[Pair]]()
    for attempt in range(max(1, 128 // count)):
        for speed in speeds[:-1][:: max(1, len(speeds) // 4)] + speeds[-1:]:
            room = {pair: int(rate / speed + 1e-9) for pair, rate in rates.items()}
            rings = _fill(gpus, room, closed, random.Random(attempt))
            if len(rings) * speed > best_rate:
                best_rate, best = len(rings) * speed, rings
        if best_rate >= min(totals.values()) * (1 - 1e-9) > 0:
            break
    return {pair: uses / len(best) for pair, uses in Counter(p for ring in best for p in ring).items()}


def _fill(gpus: list[int], room: dict[Pair, int], closed: bool, rng: random.Random) -> list[list[Pair]]:
    """Take rings, each also backwards, while the links have `room` for more channels."""
    rings: list[list[Pair]] = []
    while len(rings) < MAX_CHANNELS and (order := _tour(gpus, room, closed, rng)):
        forward = list(zip(order, order[1:] + order[: int(closed)], strict=False))
        before = len(rings)
        for ring in (forward, [(dst, src) for src, dst in forward]):
            if all(room.get(pair) for pair in ring):
                rings.append(ring)
                room.update({pair: room[pair] - 1 for pair in ring})
        if len(rings) == before:
            break
    return rings


def _tour(gpus: list[int], room: dict[Pair, int], closed: bool, rng: random.Random) -> list[int]:
    """A Hamiltonian cycle or path, by Posa's method: extend a path, and rotate it where it is stuck."""
    out: dict[int, list[int]] = {gpu: [] for gpu in gpus}
    into: dict[int, list[int]] = {gpu: [] for gpu in gpus}
    for (src, dst), channels in room.items():
        if channels:
            out[src].append(dst)
            into[dst].append(src)
    if closed and not all(out.values()):
        return []
    one_way = any(channels and not room.get((dst, src)) for (src, dst), channels in room.items())
    path, seen, hops = [gpus[0]], {gpus[0]}, dict[int, int]()
    passed = Counter(into[gpus[0]])  # how many of each GPU's peers are on the path
    for _ in range(len(gpus) + min(40 * len(gpus), 2**23 // len(gpus))):  # a rotation takes linear time
        end = path[-1]
        if free := [gpu for gpu in out[end] if gpu not in seen]:
            onward = {gpu: len(out[gpu]) - passed[gpu] for gpu in free}
            path.append(min(free, key=lambda gpu: (-room[end, gpu], onward[gpu], rng.random())))
            seen.add(path[-1])
            passed.update(into[path[-1]])
            hops = {}
        elif len(path) == len(gpus) and (not closed or path[0] in out[end]):
            return path
        elif one_way or not out[end]:
            path = [rng.choice(gpus)]
            seen, passed = set(path), Counter(into[path[0]])
        elif rng.random() < 1 / len(gpus):
            path.reverse()
            hops = {}
        else:  # mostly towards the GPUs that are left, or else the start
            hops = hops or hops_from([gpu for gpu in gpus if gpu not in seen] or path[:1], out)
            places = [path.index(gpu) + 1 for gpu in out[end]]
            after = min(places, key=lambda k: hops.get(path[k], 0) + rng.expovariate(0.5))
            path[after:] = path[after:][::-1]
    return []
