"""The stages on one rail: an allgather among its gateways, level by level from the top.

Within a group, each chunk is first held by one gateway, and the groups below take equal turns at that.
So a gateway receives every chunk once, and sends no more than that, however uneven the groups are.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from synth.model.arrays import Bools, Ints, cumcount, join, sums_before
from synth.model.group_stages import Blocks, Members, Stage


class Holders(NamedTuple):
    """Chunks divided among ranks."""

    rank: Ints
    start: Ints  # rising
    chunks: Ints


@dataclass(frozen=True, eq=False)
class Core:
    holders: Holders  # at the start
    scatters: list[Stage]  # from a root
    allgathers: list[Stage]  # from the lowest level up, which is the reverse of their order

    def shifted(self, chunks: int) -> "Core":
        """So much further along the line."""

        def moved(stages: list[Stage]) -> list[Stage]:
            return [
                replace(each, blocks=each.blocks._replace(start=each.blocks.start + chunks))
                for each in stages
            ]

        return Core(
            self.holders._replace(start=self.holders.start + chunks),
            moved(self.scatters),
            moved(self.allgathers),
        )


def core_stages(
    gateways: Ints, levels: Ints, chunks: int, root: int | None, *, spared: Bools, owned: bool
) -> Core:
    """Spread so many chunks to all `gateways`, from where `Core.holders` has them.

    Args:
        gateways: Ranks.
        levels: Levels by gateways, as `nested` gives them. Data enters a group once.
        chunks: Of the line.
        root: The position of the gateway that has all chunks, if one does. Its group scatters them over the
            rest of the next larger group, and so on up.
        spared: A group that has only such gateways takes no turn, so its uplink carries each chunk once.
        owned: The gateways' hosts own the chunks. The top groups then take turns by their sizes, so that
            few chunks must cross between them before the first stage.
    """
    stride = chunks + 1
    if root is not None:
        shell = (levels != levels[:, [root]]).sum(axis=0)  # the first level that holds it with the root
        levels = np.where(np.arange(len(levels))[:, None] < shell, levels, levels.max() + 1 + shell)
    order = np.argsort(levels[0])
    keys, rank, allgathers = levels[0, order] * stride, gateways[order], []  # each group's holders, by start
    for lower, upper in pairwise(levels):
        parent, child = np.unique(np.array([upper, lower]), axis=1)
        parent_of = np.zeros(child.max() + 1, dtype=np.int64)
        parent_of[child] = parent
        segments = np.unique(parent_of[keys // stride] * stride + keys % stride)
        group, start = np.divmod(segments, stride)
        stop = np.where(np.diff(group, append=-1), chunks, np.roll(start, -1))
        segment, each = join(group, parent)
        member = rank[np.searchsorted(keys, child[each] * stride + start[segment], side="right") - 1]
        turns = np.bincount(lower)[child] if owned and (upper == upper[0]).all() else np.ones_like(child)
        willing = np.bincount(lower, ~spared)[child] > 0
        turns *= willing | (np.bincount(parent, willing)[parent] == 0)
        count, turns = np.bincount(parent)[parent[each]], turns // np.gcd.reduce(turns)
        size = np.subtract(*(_dealt(end[segment], parent, turns, each) for end in (stop, start)))
        first = start[segment] + sums_before(segment, size)
        shared, number = count > 1, np.cumsum(np.bincount(segment) > 1)[segment] - 1
        sent = shared & (size > 0)
        if sent.any():
            blocks = Blocks(number[sent], member[sent], first[sent], size[sent])
            allgathers.append(
                Stage(reduces=False, blocks=blocks, members=Members(number[shared], member[shared]))
            )
        keys, rank = (group[segment] * stride + first)[size > 0], member[size > 0]
    shells = [
        Holders(rank[own], keys[own] % stride, np.diff(keys[own] % stride, append=chunks))
        for own in (keys // stride == each for each in np.unique(keys // stride))
    ]
    scatters = [_scatter(inner, outer, chunks) for inner, outer in pairwise(shells)]
    return Core(shells[0], scatters, allgathers)


def _dealt(chunks: Ints, parent: Ints, turns: Ints, child: Ints) -> Ints:
    """How many of the first `chunks` each `child` gets, if those of a parent are dealt one at each turn."""
    before, total = sums_before(parent, turns)[child], np.bincount(parent, turns).astype(np.int64)
    laps, rest = np.divmod(chunks, total[parent[child]])
    return laps * turns[child] + np.clip(rest - before, 0, turns[child])


def switched_core(gateways: Ints, chunks: int, root: int) -> Core:
    """One gateway holds all chunks, and the switches copy them to the others."""
    rank, start, size = np.array([[gateways[root]], [0], [chunks]])
    stage = Stage(
        reduces=False,
        blocks=Blocks(0 * rank, rank, start, size),
        members=Members(0 * gateways, gateways),
        in_switch=True,
    )
    return Core(Holders(rank, start, size), [], [stage] * (len(gateways) > 1))


def sends(src: Ints, dst: Ints, start: Ints, chunks: Ints) -> Stage:
    """A stage whose groups are pairs."""
    order = np.lexsort((start, dst, src))
    src, dst = src[order], dst[order]
    new = np.append(True, (np.diff(src) != 0) | (np.diff(dst) != 0))
    blocks = Blocks(new.cumsum() - 1, src, start[order], chunks[order])
    return Stage(reduces=False, blocks=blocks, members=Members(np.arange(new.sum()), dst[new]))


def _scatter(src: Holders, dst: Holders, chunks: int) -> Stage:
    start = np.union1d(src.start, dst.start)
    senders, receivers = (
        each.rank[np.searchsorted(each.start, start, side="right") - 1] for each in (src, dst)
    )
    return sends(senders, receivers, start, np.diff(start, append=chunks))


def nested(groups: Ints, count: int, fan_out: int) -> Ints:
    """Levels by hosts, from each alone to all together: the `groups`, and more where those pass `fan_out`."""
    levels = [np.arange(count)]
    for upper in (*groups, np.zeros(count, dtype=np.int64)):
        while True:
            group, unit = np.unique(np.array([upper, levels[-1]]), axis=1)
            units = np.bincount(group)[group]
            if units.max() == 1:
                break
            left = math.ceil(math.log(units.max(), fan_out) - 1e-9)
            sizes, size = np.unique(units, return_inverse=True)
            parts = np.array([_parts(each, left, fan_out) for each in sizes.tolist()])[size]
            # Equal groups stand together, as only unequal ones cut each other's blocks finer.
            (small, larger), place = np.divmod(units, parts), cumcount(group)
            part = np.maximum(place // (small + 1), (place - larger) // small)
            joined = np.zeros(unit.max() + 1, dtype=np.int64)
            joined[unit] = np.unique(group * count + part, return_inverse=True)[1]
            levels.append(joined[levels[-1]])
    return np.array(levels)


def _parts(units: int, levels: int, fan_out: int) -> int:
    """Into how many groups the lowest of so many levels joins the units. Equal groups are preferred."""
    least, most = -(-units // fan_out), fan_out ** (levels - 1)
    return next((parts for parts in range(least, min(most, units) + 1) if units % parts == 0), least)
