"""Pricing that pays for height: trees whose arcs are cheap, and whose longest chain of hops is short.

The cheapest tree of bounded height is NP-hard to find, so many trees are improved at once by local search.
"""

import numpy as np

from synth.model.arrays import Floats, Ints, cumcount
from synth.model.collective import NONE

_STEPS = 6  # of the local search, for each set of costs


class ShortTrees:
    """A batch of trees is an array of trees by vertices, with each vertex's arc from its parent or NONE.

    Args:
        vertices: How many there are.
        near, far: Each arc's end nearer the root, and its other end.
        length: Of each arc, above zero. A tree's height is the length of its longest path from the root.
    """

    def __init__(self, vertices: int, near: Ints, far: Ints, length: Floats) -> None:
        self.near, self.length = np.append(near, 0), np.append(length, 0.0)  # the last stands for NONE
        place = cumcount(far)
        self._into = np.full((vertices, place.max() + 1), NONE)
        self._into[far, place] = np.arange(len(far))
        self._draw = np.random.default_rng(0)

    def shortest(self, roots: Ints) -> Ints:
        """The tree of shortest paths from each root, by Bellman and Ford's method."""
        is_root = np.arange(len(self._into)) == roots[:, None]
        length = np.where(self._into == NONE, np.inf, self.length[self._into])
        distance = np.where(is_root, 0.0, np.inf)
        while True:
            offers = distance[:, self.near[self._into]] + length
            if np.array_equal(nearer := np.minimum(distance, offers.min(axis=2)), distance):
                return np.where(is_root, NONE, self._chosen(offers))
            distance = nearer

    def heights(self, trees: Ints) -> Floats:
        return self.distances(trees)[0].max(axis=1)

    def distances(self, trees: Ints) -> tuple[Floats, Floats]:
        """Each vertex's from the root, and the greatest in its subtree. Those on a cycle are infinite."""
        distance, jumps = self.length[trees].ravel(), self._jumps(trees)
        for jump in jumps:
            distance = distance + distance[jump]
        distance[trees.ravel()[jumps[-1]] != NONE] = np.inf
        deepest = distance.copy()
        for jump in jumps:
            np.maximum.at(deepest, jump, deepest.copy())
        return distance.reshape(trees.shape), deepest.reshape(trees.shape)

    def improved(self, trees: Ints, cost: Floats) -> Ints:
        """Trees with the same roots, for none of which its arcs' cost plus its height is more."""
        cost = np.append(cost, 0.0)
        distance, deepest = self.distances(trees)
        total = cost[trees].sum(axis=1) + distance.max(axis=1)
        for _ in range(_STEPS):
            others = self._neighbours(trees, distance, deepest, cost)
            other_distance, other_deepest = self.distances(others)
            other_total = cost[others].sum(axis=1) + other_distance.max(axis=1)
            kept = (other_total > total)[:, None]
            trees, total = np.where(kept, trees, others), np.minimum(total, other_total)
            distance, deepest = (
                np.where(kept, distance, other_distance),
                np.where(kept, deepest, other_deepest),
            )
        return trees

    def _neighbours(self, trees: Ints, distance: Floats, deepest: Floats, cost: Floats) -> Ints:
        """Each vertex is given a time by which it is due, and takes its cheapest arc that arrives by then.

        The times lie between the tree's own and the latest that a height allows, which is drawn near its
        own. A vertex that can wait may so hang below another, and a tree that must shrink breaks its longest
        paths at one level.
        """
        draw, count = self._draw, len(trees)
        height = distance.max(axis=1, keepdims=True)
        hops = draw.choice([-1.0, -0.01, 0.0, 0.0, 1.0, 2.0, 4.0], (count, 1))
        change = hops * self.length[trees].mean()
        waits = (draw.random(trees.shape) ** draw.choice([1, 4, 16], (count, 1))).ravel()
        for jump in self._jumps(trees):  # no vertex waits less than its parent
            waits = np.maximum(waits, waits[jump])
        part = np.where(change < 0, distance > height * draw.random((count, 1)), waits.reshape(trees.shape))
        due = np.where(trees == NONE, 0.0, distance + part * (height + change - deepest))
        near, length = self.near[self._into], self.length[self._into]
        late = (due[:, near] + length - due[:, :, None]) / height[:, :, None]
        scale = cost.max() or 1.0
        offers = np.where(self._into == NONE, np.inf, cost[self._into] / scale) + 1e-6 * late
        offers += np.where(late > 1e-9, np.where(self._into == trees[:, :, None], 2.0, 4.0), 0.0)
        moves = (trees != NONE) & (draw.random(trees.shape) < draw.choice([1.0, 1.0, 0.4], (count, 1)))
        return np.where(moves, self._chosen(offers), trees)

    def _chosen(self, offers: Floats) -> Ints:
        return self._into[np.arange(len(self._into)), offers.argmin(axis=2)]

    def _jumps(self, trees: Ints) -> list[Ints]:
        """In the flattened batch: each vertex's ancestor 1, 2, 4 ... levels up, or its root."""
        count, vertices = trees.shape
        parent = np.where(trees == NONE, np.arange(vertices), self.near[trees])
        jumps = [(parent + np.arange(count)[:, None] * vertices).ravel()]
        while 2 ** (len(jumps) - 1) < vertices and not np.array_equal(jumps[-1][jumps[-1]], jumps[-1]):
            jumps.append(jumps[-1][jumps[-1]])
        return jumps
