"""A staged schedule chunk by chunk, for a runtime's file, whose steps name no more than one shard."""

from dataclasses import replace

import numpy as np

from synth.model.arrays import ranges
from synth.model.group_stages import GroupStages
from synth.model.schedule import Schedule

_REDUCING_LAG = 0.1


def chunk_by_chunk(schedule: Schedule) -> Schedule:
    """The blocks of a stage advance together.

    A thread block that serves two stages does the earlier one's part of a pass first. Sums wait for each
    other, so in a reduction it starts on the later stage once a tenth of that is done.
    """
    staged, table, starts = schedule.staged, schedule.table, np.cumsum([0, *schedule.shares])
    assert isinstance(staged, GroupStages)
    first, layout = ranges(table.first, table.chunks), staged.layout
    table = replace(table.repeated(table.chunks), first=first, chunks=np.ones_like(first))
    place = np.argsort(ranges(starts[layout.owner] + layout.first, layout.chunks))[
        starts[table.owner] + first
    ]
    # The stage with the most blocks is at the top of the cores, and each other block is several of its own.
    edges = np.append(
        max(
            (np.union1d(0, stage.blocks.start) for stage in staged.stages if stage.exchanges),
            key=len,
            default=[0],
        ),
        starts[-1],
    )
    block = np.searchsorted(edges, place, side="right") - 1
    stage_lag = _REDUCING_LAG if table.reduce.any() else 1.0
    due = (place - edges[block] + 0.5) / np.diff(edges)[block] + stage_lag * table.round
    return replace(
        schedule,
        transfers=replace(table, round=np.unique(due, return_inverse=True)[1]).take(np.lexsort((place, due))),
    )
