"""The job shop that link scheduling solves, its lower bound, and list scheduling."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.model.collective import NONE


@dataclass(frozen=True, eq=False, kw_only=True)
class Jobs:
    """Hop k holds each machine of `holds[k]` for the time given, and has arrived `length[k]` after it starts.

    The machines are the rows, and after them those that have no queue: connections, and the partial sums,
    which take one reduction at a time. A hop comes after those that it waits for.
    """

    holds: list[list[tuple[int, float]]]
    length: list[float]
    after: Sequence[Sequence[int]]
    rows: int
    machines: int

    def finish(self, starts: Sequence[float]) -> float:
        return max(start + length for start, length in zip(starts, self.length, strict=True))

    @cached_property
    def followers(self) -> list[list[int]]:
        followers: list[list[int]] = [[] for _ in self.length]
        for job, after in enumerate(self.after):
            for earlier in after:
                followers[earlier].append(job)
        return followers

    @cached_property
    def tails(self) -> list[float]:
        """The longest chain that begins with each hop."""
        tail = list(self.length)
        for job in reversed(range(len(tail))):
            for earlier in self.after[job]:
                tail[earlier] = max(tail[earlier], self.length[earlier] + tail[job])
        return tail

    @cached_property
    def busiest(self) -> float:
        """The time for which the busiest machine is held."""
        load = [0.0] * self.machines
        for held in self.holds:
            for machine, time in held:
                load[machine] += time
        return max(load)

    @cached_property
    def lower_bound(self) -> float:
        """No machine starts before its first hop can, or ends before what must follow its last."""
        head, tails = [0.0] * len(self.length), self.tails
        first, load, rest = [np.inf] * self.machines, [0.0] * self.machines, [np.inf] * self.machines
        for job, after in enumerate(self.after):
            head[job] = max((head[earlier] + self.length[earlier] for earlier in after), default=0.0)
            for machine, time in self.holds[job]:
                first[machine] = min(first[machine], head[job])
                load[machine] += time
                rest[machine] = min(rest[machine], tails[job] - time)
        return max([*tails, *(sum(span) for span in zip(first, load, rest, strict=True) if span[1])])

    def reversed(self) -> "Jobs":
        """The same shop with time running backwards, and so with its hops listed from the last."""
        last = len(self.length) - 1
        after = [[last - job for job in own] for own in self.followers[::-1]]
        return Jobs(
            holds=self.holds[::-1],
            length=self.length[::-1],
            after=after,
            rows=self.rows,
            machines=self.machines,
        )


def list_schedule(jobs: Jobs, due: list[float], queue_depth: float) -> list[float]:
    """When machines are free, start the ready hop that is due first. A blocked hop queues at its blocker."""
    count = len(jobs.length)
    by_rank = sorted(range(count), key=due.__getitem__)
    rank = np.argsort(by_rank).tolist()
    unmet, ready, starts = [len(after) for after in jobs.after], [0.0] * count, [0.0] * count
    free, busy = [0.0] * jobs.machines, [0.0] * jobs.machines
    queues: list[list[int]] = [[] for _ in free]
    events = sorted((0.0, rank[job], NONE) for job in range(count) if not unmet[job])  # a hop, or a machine
    while events:
        now, offers = events[0][0], list[tuple[int, int]]()
        while events and events[0][0] <= now * (1 + 1e-12):
            now, place, machine = heapq.heappop(events)
            if machine == NONE or queues[machine]:
                heapq.heappush(
                    offers, (place if machine == NONE else heapq.heappop(queues[machine]), machine)
                )
        while offers:
            place, woken = heapq.heappop(offers)
            job = by_rank[place]
            blocker = next((machine for machine, _ in jobs.holds[job] if free[machine] > now), NONE)
            if blocker != NONE:
                heapq.heappush(queues[blocker], place)
            else:
                starts[job], end = now, now + jobs.length[job]
                for machine, time in jobs.holds[job]:
                    busy[machine] = max(busy[machine], now) + time
                    end = max(end, busy[machine])
                    backlog = queue_depth * jobs.length[job] if machine < jobs.rows else 0.0
                    free[machine] = busy[machine] - backlog
                    if free[machine] > now:
                        heapq.heappush(events, (free[machine], 0, machine))
                for follower in jobs.followers[job]:
                    ready[follower] = max(ready[follower], end)
                    unmet[follower] -= 1
                    if not unmet[follower]:
                        heapq.heappush(events, (ready[follower], rank[follower], NONE))
            if woken != NONE and free[woken] <= now and queues[woken]:
                heapq.heappush(offers, (heapq.heappop(queues[woken]), woken))
    return starts


def justified(jobs: Jobs, starts: list[float]) -> list[float]:
    """Forward-backward improvement: schedule from the end in the order of the ends, and then from the start.

    A list schedule keeps its links busy at first and drains badly. The backward pass finds what to hold back.
    """
    shortest = starts
    for shop in (jobs.reversed(), jobs):
        length = shop.length[::-1]
        starts = list_schedule(
            shop, [-start - time for start, time in zip(starts, length, strict=True)][::-1], 0.0
        )
    return min(shortest, starts, key=jobs.finish)
