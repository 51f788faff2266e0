"""Finds the cable at fault on a route, by trying other routes that share a part of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.repairs.job import Job
from synth.runtime.adaptive.localisation import LinkMap, Pair

SLOW_BELOW = 0.6  # of a route's nominal rate
SLOW_BELOW_HOST_LIMIT = 0.25  # of the fastest route, when the hosts cannot drive any at its nominal rate
MAX_CONTROLS, MAX_LOST_PAIRS = 4, 16
MAX_COMPARED = 64  # routes, for each cable of a survey


@dataclass(frozen=True)
class Finding:
    """What is wrong on the route of `probe_pair`. A dead route that no cable explains has no factors."""

    probe_pair: Pair
    bytes_per_s: float
    factors: Mapping[int, float]  # for each cable at fault, the part of its rate that is left


class Diagnosis:
    """Localises faults on `link_map` by asking `job` for probes."""

    def __init__(self, job: Job, link_map: LinkMap) -> None:
        self._job, self._link_map = job, link_map
        self._rate = np.full(len(link_map.names), np.inf)
        np.minimum.at(self._rate, link_map.cable_of, link_map.nominal)
        links, topology = link_map.routes.links, link_map.topology
        shares = links.times(topology.link_resources)
        slowest_s = np.full(links.height, 1e-30)
        np.maximum.at(slowest_s, shares.row, shares.value / topology.capacity[shares.column])
        self._nominal = 1 / slowest_s

    def cables(self, pair: Pair) -> dict[int, float]:
        """The part of the pair's traffic on each cable. A pair without a route crosses none that we know."""
        route = self._link_map.routes.between.get(pair)
        return {} if route is None else dict(self._link_map.crossings.take(np.array([route])).lists()[0])

    def allowed(self, pair: Pair, factors: Mapping[int, float]) -> float:
        """The pair's rate if cables have these factors of theirs."""
        limits = [
            factors[k] * self._rate[k] / share for k, share in self.cables(pair).items() if k in factors
        ]
        return min(limits, default=np.inf)

    def survey(self) -> dict[Pair, float]:
        """Measure routes over every cable, many at once. Returns those that seem slow, the worst first."""
        pairs, between = list(self._cover), self._link_map.routes.between
        rates = dict(zip(pairs, self._job.probe(pairs, list(self._cover.values())), strict=True))
        slow = sorted(self._slow(rates), key=lambda pair: rates[pair] / self._nominal[between[pair]])
        return {pair: rates[pair] for pair in slow}

    @cached_property
    def _cover(self) -> dict[Pair, int]:
        """Pairs with the number of their round, in which no other has their ranks. They cross every cable.

        A cable takes a route that it limits as much as any, in the first round that has room for one.
        """
        crossings, routes = self._link_map.crossings, self._link_map.routes
        order = np.argsort(crossings.column, kind="stable")
        starts = np.searchsorted(crossings.column[order], np.arange(len(self._rate) + 1))
        wanted, cover, busy = np.isfinite(self._rate), dict[Pair, int](), list[np.ndarray]()
        for cable in np.argsort(self._rate, kind="stable"):
            entries = order[starts[cable] : starts[cable + 1]]
            if not wanted[cable] or not len(entries):
                continue
            load = crossings.value[entries] * self._nominal[crossings.row[entries]]
            rows = crossings.row[entries][load >= load.max() / 2]
            src, dst = routes.src[rows], routes.dst[rows]
            number = next(
                (k for k, taken in enumerate(busy) if not (taken[src] | taken[dst]).all()), len(busy)
            )
            if number == len(busy):
                busy.append(np.zeros(self._link_map.topology.gpus, dtype=bool))
            free = rows[~(busy[number][src] | busy[number][dst])][:MAX_COMPARED]
            crossed = crossings.take(free)
            best = np.bincount(crossed.row, np.where(wanted[crossed.column], 1.0, -1.0)).argmax()
            pair = int(routes.src[free[best]]), int(routes.dst[free[best]])
            cover[pair], busy[number][list(pair)] = number, True
            wanted[crossed.column[crossed.row == best]] = False
        return cover

    def localise_slow(self, probe_pair: Pair, faulty: Collection[int]) -> Finding | None:
        """Measure a route before and after its controls. None if it is not slow."""
        if not self.cables(probe_pair):
            return None
        pairs = [probe_pair, *self._controls(probe_pair, faulty), probe_pair]
        rates: dict[Pair, float] = {}
        for pair, rate in zip(pairs, self._job.probe(pairs), strict=True):
            rates[pair] = max(rate, rates.get(pair, 0.0))
        slow = self._slow(rates)
        if probe_pair not in slow:
            return None
        factors = self._blame(probe_pair, rates, slow)
        return Finding(probe_pair, rates[probe_pair], factors) if factors else None

    def localise_dead(self, lost: Sequence[Pair], faulty: Collection[int]) -> list[Finding]:
        """Findings for pairs that could not connect, if they still cannot."""
        between = self._link_map.routes.between
        probe_pairs = [pair if pair in between else (pair[1], pair[0]) for pair in lost[:MAX_LOST_PAIRS]]
        controls = [pair for probe_pair in probe_pairs for pair in self._controls(probe_pair, faulty)]
        pairs = list(dict.fromkeys(probe_pairs + controls))
        rates = {pair: float(alive) for pair, alive in zip(pairs, self._job.reach(pairs), strict=True)}
        dead = [pair for pair in pairs if not rates[pair]]
        findings: list[Finding] = []
        for probe_pair in probe_pairs:
            explained = any(finding.factors.keys() & self.cables(probe_pair) for finding in findings)
            if probe_pair in dead and not explained:
                findings.append(Finding(probe_pair, 0.0, self._blame(probe_pair, rates, dead)))
        return findings

    def _controls(self, probe_pair: Pair, faulty: Collection[int]) -> list[Pair]:
        """For each cable, the route that shares least else with the pair's. Then one that shares none."""
        crossings, routes, own = self._link_map.crossings, self._link_map.routes, self.cables(probe_pair)
        if not own:
            return []

        def count(cables: Collection[int]) -> np.ndarray:
            return np.bincount(crossings.row[np.isin(crossings.column, list(cables))], minlength=len(routes))

        shared, usable = count(own), count(set(faulty) - own.keys()) == 0
        unlike = np.abs(np.log(self._nominal / self._nominal[routes.between[probe_pair]]))
        order = np.lexsort((unlike, shared))
        wanted = [
            (count([cable]) > 0) & (shared < len(own)) for cable in sorted(own, key=self._rate.__getitem__)
        ]
        firsts = [order[(usable & mask)[order]][:1].tolist() for mask in (shared == 0, *wanted)]
        chosen = list(dict.fromkeys(route for first in firsts for route in first))[: 1 + MAX_CONTROLS]
        return [(int(routes.src[route]), int(routes.dst[route])) for route in chosen]

    def _slow(self, rates: Mapping[Pair, float]) -> list[Pair]:
        """Slow beside the nominal rate only if another route shows that the hosts can do better."""
        limits = {pair: SLOW_BELOW * self._nominal[self._link_map.routes.between[pair]] for pair in rates}
        shown = max((rate for pair, rate in rates.items() if rate >= limits[pair]), default=0.0)
        by_hosts = SLOW_BELOW_HOST_LIMIT * max(rates.values(), default=0.0)
        return [
            pair
            for pair, limit in limits.items()
            if rates[pair] < (limit if shown >= limit else min(limit, by_hosts))
        ]

    def _blame(self, probe_pair: Pair, rates: Mapping[Pair, float], slow: Sequence[Pair]) -> dict[int, float]:
        """Of the cables that no faster route crosses, those on most slow routes, and of those the tightest.

        Cables that nothing tells apart are all blamed, since the plan must avoid whichever it is.
        """
        own = self.cables(probe_pair)
        cleared = {cable for pair in rates if pair not in slow for cable in self.cables(pair)}
        merit = {
            cable: (sum(cable in self.cables(pair) for pair in slow), share / self._rate[cable])
            for cable, share in own.items()
            if cable not in cleared and (np.isfinite(self._rate[cable]) or not rates[probe_pair])
        }
        return {
            cable: float(rates[probe_pair] * own[cable] / self._rate[cable])
            for cable in merit
            if merit[cable] == max(merit.values())
        }
