"""Widest paths over some kinds of link, for many pairs of vertices at once.

The widest path wins, then the shortest. Traffic is striped over the paths of that length that are more than
half as wide, as hardware does over NVSwitch planes and spines.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce

import numpy as np

from synth.model.arrays import Bools, Floats, Index, Ints, Sparse, components, first_alike, join, ranges
from synth.model.collective import NONE
from synth.model.routes import Routes
from synth.model.topology import LinkKind, Topology, VertexKind

_BATCH_LINKS = 500_000  # that the searches of one batch can reach, added up
_CACHED_BATCHES = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class _Labels:
    """A *label* is the paths of one length from a start to a vertex, if they are wider than all shorter."""

    key: Ints  # the start, times the number of vertices, plus the vertex
    width: Floats
    latency_s: Floats
    ways: Sparse  # labels by links: the part of the traffic that arrives on the link
    parent: Ints  # for each entry of `ways`, the label that it extends

    @cached_property
    def _by_key(self) -> tuple[Ints, Ints]:
        return (order := np.argsort(self.key, kind="stable")), self.key[order]

    def find(self, keys: Ints, enough: Floats) -> Ints:
        """The first label that is wide `enough`, or else the widest, or NONE."""
        order, ordered = self._by_key
        at, end = np.searchsorted(ordered, keys), np.searchsorted(ordered, keys, side="right")
        open_ = np.flatnonzero(at + 1 < end)
        while len(
            open_ := open_[(at[open_] + 1 < end[open_]) & (self.width[order[at[open_]]] < enough[open_])]
        ):
            at[open_] += 1
        return np.where(at < end, order[np.minimum(at, len(order) - 1)], NONE)

    def links(self, labels: Ints) -> Sparse:
        distinct, which = np.unique(labels, return_inverse=True)
        ways, reached = self.ways, Sparse.identity(len(self.key)).take(distinct)
        parents = Sparse(ways.start, self.parent, ways.value, len(self.key))
        total = reached.times(ways)
        while len((reached := reached.times(parents)).column):
            total = total.plus(reached.times(ways))
        return total.take(which)


class WidestPaths:
    """GPUs and the `closed` kinds of vertex end a path.

    A source with one link shares the search from that link's far end, and no search goes on to a vertex
    with one link that only ends paths. So the cost does not grow with the NICs on a switch.
    """

    def __init__(self, topology: Topology, kinds: Collection[LinkKind], closed: Collection[VertexKind] = ()):
        vertices, links = len(topology.vertices), len(topology.links)
        self.forwards: Bools = ~topology.vertices_of(VertexKind.GPU, *closed)
        self.used: Ints = np.flatnonzero(topology.links_of(*kinds))
        self._tail, self._head = topology.link_ends
        self._latency_s, self._width = topology.link_latency_s, np.minimum(topology.link_width, 1e30)
        tail, head = topology.link_ends[:, self.used]
        self.component = components(vertices, tail, head)

        self._first, self._last = self._only(tail, head), self._only(head, tail)
        self._last[self.forwards] = self._first[self.forwards] = NONE
        searched = self.used[self._last[head] == NONE]
        self._out = Sparse.of(self._tail[searched], searched, np.ones(len(searched)), vertices, links)

        shares = self._first != NONE
        self._origin = np.where(shares, np.append(self._head, 0)[self._first], np.arange(vertices))
        self._origin_width = np.append(self._width, np.inf)[self._first]
        self._start = first_alike(self._origin, self._origin_width)
        cost = np.bincount(self.component[self._tail[searched]], minlength=vertices)[self.component] + 1
        self._batch = np.cumsum(cost * (self._start == np.arange(vertices))) // _BATCH_LINKS
        self._labels = lru_cache(_CACHED_BATCHES)(self._search)

    def _only(self, near: Ints, far: Ints) -> Ints:
        """Each vertex's one link, if that joins it to a vertex that forwards."""
        only = np.full(len(self.forwards), NONE)
        alone = (np.bincount(near, minlength=len(only))[near] == 1) & self.forwards[far]
        only[near[alone]] = self.used[alone]
        return only

    def between(self, src: Ints, dst: Ints) -> tuple[Ints, Routes]:
        """The positions of the pairs that a path joins, and their routes. A vertex's to itself is empty."""
        count, same = len(self._width), np.flatnonzero(src == dst)
        empty = Sparse(np.zeros(len(same) + 1, np.int64), np.zeros(0, np.int64), np.zeros(0), count)
        found, parts = [same], [Routes(src[same], dst[same], np.zeros(len(same)), empty)]
        asked = np.flatnonzero((self.component[src] == self.component[dst]) & (src != dst))
        batch = self._batch[self._start[src[asked]]]
        for number in np.unique(batch).tolist():
            pairs, labels = asked[batch == number], self._labels(number)
            first, last = self._first[src[pairs]], self._last[dst[pairs]]
            before = np.where(last == NONE, dst[pairs], self._tail[last])
            enough = np.where(last == NONE, np.inf, self._width[last])
            label = labels.find(self._start[src[pairs]] * len(self.forwards) + before, enough)
            pairs, first, last, label = (each[label != NONE] for each in (pairs, first, last, label))
            own_s = np.append(self._latency_s, 0.0)
            links = Sparse.beside([_one_each(first, count), labels.links(label), _one_each(last, count)])
            latency_s = own_s[first] + labels.latency_s[label] + own_s[last]
            found.append(pairs)
            parts.append(Routes(src[pairs], dst[pairs], latency_s, links))
        order = np.argsort(np.concatenate(found), kind="stable")
        return np.concatenate(found)[order], reduce(Routes.stack, parts).take(order)

    def among(self, sources: Ints, targets: Ints) -> Routes:
        """From every source to every target that it reaches."""
        source, target = join(self.component[sources], self.component[targets])
        return self.between(sources[source], targets[target])[1]

    def _search(self, batch: int) -> _Labels:
        """Grow paths one hop at a time, keeping a vertex again only when the longer path is wider."""
        vertices, out = len(self.forwards), self._out
        starts = np.flatnonzero((self._start == np.arange(vertices)) & (self._batch == batch))
        keys, widths = [starts * vertices + self._origin[starts]], [self._origin_width[starts]]
        latencies, nothing = [np.zeros(len(starts))], np.zeros(0, dtype=np.int64)
        ways, base, frontier = [(nothing, nothing, np.zeros(0), nothing)], 0, np.arange(len(starts))
        while len(frontier):
            start, vertex = np.divmod(keys[-1][frontier], vertices)
            degree = np.diff(out.start)[vertex]
            link, parent = out.column[ranges(out.start[vertex], degree)], frontier.repeat(degree)
            key, which = np.unique(start.repeat(degree) * vertices + self._head[link], return_inverse=True)
            width, best = np.minimum(widths[-1][parent], self._width[link]), np.zeros(len(key))
            np.maximum.at(best, which, width)
            known = Index(np.concatenate(keys)[::-1]).find(key)  # the latest, which is the widest
            wider = best > np.append(np.concatenate(widths)[::-1], 0.0)[known]
            taken = wider[which] & (width > best[which] / 2)
            label, link, parent, width = (
                each[taken] for each in ((wider.cumsum() - 1)[which], link, parent, width)
            )
            latency_s = np.zeros(np.count_nonzero(wider))
            np.maximum.at(latency_s, label, latencies[-1][parent] + self._latency_s[link])
            ways.append(
                (base + len(keys[-1]) + label, link, width / np.bincount(label, width)[label], base + parent)
            )
            base += len(keys[-1])
            keys.append(key[wider])
            widths.append(best[wider])
            latencies.append(latency_s)
            frontier = np.flatnonzero(self.forwards[keys[-1] % vertices])
        label, link, share, parent = map(np.concatenate, zip(*ways, strict=True))
        order, key = np.argsort(label, kind="stable"), np.concatenate(keys)
        first = np.searchsorted(label[order], np.arange(len(key) + 1))
        return _Labels(
            key=key,
            width=np.concatenate(widths),
            latency_s=np.concatenate(latencies),
            ways=Sparse(first, link[order], share[order], len(self._width)),
            parent=parent[order],
        )


def _one_each(link: Ints, links: int) -> Sparse:
    """A row for each link, which is empty for NONE."""
    given = link != NONE
    return Sparse(np.append(0, given.cumsum()), link[given], np.ones(np.count_nonzero(given)), links)
