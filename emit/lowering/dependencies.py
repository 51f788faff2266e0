"""The fourth pass of lowering: operations become steps, which wait for each other across thread blocks."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from synth.emit.lowering.buffers import BUFFERS, INPUT, OUTPUT, Operations
from synth.emit.lowering.messages import Messages
from synth.emit.mscclpp.scratch import PASSES_HELD
from synth.model.arrays import Ints, distinct_columns, first_alike
from synth.model.collective import NONE
from synth.model.program import ThreadBlock, Trail, steps_of


def add_dependencies(
    messages: Messages, operations: Operations, trailing: bool
) -> dict[int, list[ThreadBlock]]:
    """Each rank's thread blocks. With `trailing`, passes take turns in scratch.

    A step holds one wait, so an operation with more has a `nop` before it for each of the others.
    """
    block = messages.block[operations.message]
    waiter, awaited = _hazards(messages, operations, block)
    waits = np.bincount(waiter, minlength=len(block))
    operation = np.repeat(np.arange(len(block)), np.maximum(waits, 1))  # of each step
    own_step = np.cumsum(np.maximum(waits, 1)) - 1
    openers = np.unique(messages.block, return_index=True)[1]  # the first message of each block
    first_step = np.searchsorted(block[operation], np.arange(len(openers) + 1))
    number = np.arange(len(openers)) - first_alike(messages.rank[openers])  # of each block on its GPU

    is_nop, signals = np.ones(len(operation), dtype=bool), np.zeros(len(operation), dtype=bool)
    is_nop[own_step], signals[own_step[awaited]] = False, True
    wait = np.full((2, len(operation)), NONE)
    wait[:, waits[operation] > 0] = number[block[awaited]], own_step[awaited] - first_step[block[awaited]]
    src = np.where(is_nop, [[INPUT], [NONE]], operations.src[:, operation])
    dst = np.where(is_nop, [[OUTPUT], [NONE]], operations.dst[:, operation])
    op = np.where(is_nop, np.array("nop", dtype=object), operations.op[operation])
    chunks = np.where(is_nop, 0, messages.chunks[operations.message[operation]])
    columns = op, BUFFERS[src[0]], src[1], BUFFERS[dst[0]], dst[1], chunks, *wait, signals
    steps = steps_of(column.tolist() for column in columns)

    head, sends = messages.head, messages.sends
    peers = np.where(sends, head.dst, NONE), np.where(sends, NONE, head.src)
    ends = np.array([messages.rank, *peers, messages.channel, head.route])[:, openers].T.tolist()
    users = _scratch_users(messages, operations, number) if trailing else {}
    blocks = defaultdict(list)
    for k, (start, end) in enumerate(pairwise(first_step.tolist())):
        rank, send, recv, channel, route = ends[k]
        trails = (Trail(send, NONE, PASSES_HELD),) if trailing and send != NONE else users.get(k, ())
        blocks[rank].append(ThreadBlock(send, recv, channel, steps[start:end], route, trails))
    return blocks


def _hazards(messages: Messages, operations: Operations, block: Ints) -> tuple[Ints, Ints]:
    """Pairs of operations, sorted: one that waits, and the latest that it waits for in each other block.

    A read follows the last write of its chunks. A write follows the reads since then, which have waited for
    that write, or else the write itself.
    """
    accesses, count = messages.accesses, len(block)
    read = np.flatnonzero(messages.sends[accesses.message] & (accesses.next_write != NONE))
    follows_write = accesses.last_write != NONE
    follows_write[accesses.next_write[read]] = False
    written = np.flatnonzero(follows_write)
    later = accesses.message[np.append(written, accesses.next_write[read])]
    earlier = accesses.message[np.append(accesses.last_write[written], read)]

    waiting = np.full(len(messages.rank), NONE)
    waiting[operations.message[operations.waits]] = np.flatnonzero(operations.waits)
    # A send is done with its chunks after its first operation, and a receive after its last.
    _, first, length = np.unique(operations.message, return_index=True, return_counts=True)
    done = np.where(messages.sends, first, first + length - 1)
    needed = (waiting[later] != NONE) & (messages.block[later] != messages.block[earlier])
    waiter, awaited = np.divmod(np.sort((waiting[later] * count + done[earlier])[needed]), count)
    latest = np.ones(len(waiter), dtype=bool)
    latest[:-1] = (waiter[:-1] != waiter[1:]) | (block[awaited[:-1]] != block[awaited[1:]])
    return waiter[latest], awaited[latest]


def _scratch_users(messages: Messages, operations: Operations, number: Ints) -> dict[int, tuple[Trail, ...]]:
    """The block that fills a slot of scratch trails the last users of the slice that it replaces."""
    accesses = messages.accesses
    block, fills = messages.block[accesses.message], operations.relays[accesses.message]
    filler = np.full(accesses.segment.max(initial=0) + 1, NONE)
    filler[accesses.segment[fills]] = block[fills]
    filler, is_last = filler[accesses.segment], np.diff(accesses.segment, append=NONE) != 0
    last_use = is_last | (messages.sends[accesses.message] & (accesses.next_write == NONE))
    uses = np.array([filler, messages.rank[accesses.message], number[block]])
    trails = defaultdict[int, tuple[Trail, ...]](tuple)
    for own, rank, user in distinct_columns(uses[:, last_use & (filler != NONE) & (filler != block)])[
        0
    ].T.tolist():
        trails[own] += (Trail(rank, user, PASSES_HELD),)
    return trails
