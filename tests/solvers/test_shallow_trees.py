"""Pricing that pays for height, against every tree of a small graph, and the method that builds on it."""

import itertools

import numpy as np
import pytest
from machines import machine
from pytest import approx

import synth
from synth.model.collective import NONE
from synth.solvers.pricing.short_trees import ShortTrees

VERTICES = 5
NEAR, FAR = np.array(list(itertools.permutations(range(VERTICES), 2))).T


def height(tree, length):
    """By walking up from every vertex. Infinite if a walk never ends."""

    def distance(vertex, steps):
        arc = tree[vertex]
        return 0.0 if arc == NONE else length[arc] + distance(NEAR[arc], steps - 1) if steps else np.inf

    return max(distance(vertex, VERTICES) for vertex in range(VERTICES))


def every_choice_of_parents():
    return np.array(
        list(itertools.product([NONE], *(np.flatnonzero(vertex == FAR) for vertex in range(1, VERTICES))))
    )


def test_heights_are_those_of_a_walk_and_a_cycle_has_none():
    length, choices = 1 + np.random.default_rng(0).random(len(NEAR)), every_choice_of_parents()
    heights = ShortTrees(VERTICES, NEAR, FAR, length).heights(choices)
    assert heights.tolist() == approx([height(tree, length) for tree in choices])
    assert np.isfinite(heights).sum() == VERTICES ** (VERTICES - 2)  # Cayley's formula


@pytest.mark.parametrize("seed", range(5))
def test_local_search_comes_close_to_the_best_of_all_trees(seed):
    length, cost = np.random.default_rng(seed).uniform(0.1, 1.1, (2, len(NEAR)))

    def total(tree):
        return cost[tree[1:]].sum() + height(tree, length)

    trees = ShortTrees(VERTICES, NEAR, FAR, length)
    found = trees.shortest(np.zeros(32, dtype=np.int64))
    assert height(found[0], length) == approx(min(height(tree, length) for tree in every_choice_of_parents()))
    for _ in range(4):
        found = trees.improved(found, cost)
    assert min(map(total, found)) == approx(min(map(total, every_choice_of_parents())), rel=0.02)


def test_the_middle_of_a_chain_owns_the_whole_allreduce():
    """Every owner loads the links alike, but the middle one's sums and results travel half as far."""
    chain = machine(7, [(gpu, gpu + 1, 25) for gpu in range(6)])
    found = synth.solve(chain, "allreduce", method="shallow-trees", size="16MiB")
    assert np.flatnonzero(found.plan.schedules[0].schedule.shares).tolist() == [3]
    assert found.link_algbw_GBps == approx(25)
