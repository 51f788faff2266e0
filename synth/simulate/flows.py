"""A staged schedule's groups as flows. The connections of a flow advance together.

Groups of one stage that load their links alike and wait for the same flows are one flow. So the flows grow
with the odd hosts, and not with the machine. Messages between the same two ranks in one stage travel as one.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.model.arrays import Bools, Floats, Ints, Sparse, distinct_columns, fingerprints, first_alike
from synth.model.costs import Costs
from synth.model.staged import Staged
from synth.simulate.connections import Connections, distinct_resources


@dataclass(frozen=True, eq=False, kw_only=True)
class Flows:
    """They are numbered by stage. Times are for a chunk of one byte."""

    of_message: Ints
    stage: Ints
    after: Ints  # two rows: a flow, rising, and one that it waits for
    busy: Sparse  # flows by resources: seconds
    sends: Sparse  # flows by GPUs: messages
    ends: Sparse  # the same, sent or received
    chunks: Floats  # of its longest message
    alone_s: Floats  # that its slowest message needs of its links
    latency_s: Floats
    networked: Bools
    reduces: Bools
    addends: Floats  # that one rank adds to the same chunks, one after another

    @cached_property
    def after_by_stage(self) -> list[Ints]:
        return np.split(self.after, np.flatnonzero(np.diff(self.stage[self.after[0]])) + 1, axis=1)

    @staticmethod
    def of(staged: Staged, connections: Connections, busy: Sparse, costs: Costs) -> "Flows":
        """`connections` and the rows of `busy` are the messages."""
        messages, ranks = staged.messages, connections.topology.gpus
        busy = connections.derated(busy, costs)
        seconds = busy.value * messages.chunks[busy.row]
        alone_s = np.zeros(busy.height)
        np.maximum.at(alone_s, busy.row, seconds)
        bundle = first_alike(messages.src, messages.dst, messages.stage[messages.group])
        bundled = np.bincount(bundle, messages.chunks)[bundle]
        part = messages.chunks / bundled
        traits = np.round(np.log(alone_s + 1e-300), 6), messages.chunks, connections.latency_s
        of_group = _merged(staged, fingerprints(messages.group, len(messages.stage), *traits))
        flow, count = of_group[messages.group], int(of_group.max()) + 1
        first = np.unique(of_group, return_index=True)[1]

        def most(values: Floats | Ints | Bools) -> Floats:
            found = np.zeros(count)
            np.maximum.at(found, flow, values * 1.0)
            return found

        def by_gpu(*ends: Ints) -> Sparse:
            rows, gpus = np.tile(flow, len(ends)), np.concatenate(ends)
            return distinct_resources(
                Sparse.of(rows, gpus, np.tile(part, len(ends)), count, ranks), np.ones(ranks)
            )

        _, target, senders = np.unique(
            messages.group * ranks + messages.dst, return_inverse=True, return_counts=True
        )
        serial = (messages.reduces & ~messages.in_switch)[messages.group]
        summed = Sparse.of(flow[busy.row], busy.column, seconds, count, busy.width)
        return Flows(
            of_message=flow,
            stage=messages.stage[first],
            after=distinct_columns(of_group[staged.after])[0],
            busy=distinct_resources(summed, np.ones(busy.width)),
            sends=by_gpu(messages.src),
            ends=by_gpu(messages.src, messages.dst),
            chunks=most(bundled),
            alone_s=most(alone_s / part),
            latency_s=most(connections.latency_s),
            networked=most(connections.networked) > 0,
            reduces=messages.reduces[first],
            addends=most(np.where(serial, senders[target], 1)),
        )


def _merged(staged: Staged, looks: Ints) -> Ints:
    """The flow of each group. `looks` is equal for groups whose messages are alike."""
    stage, (later, earlier), flow = staged.messages.stage, staged.after, np.zeros(len(looks), dtype=np.int64)
    for number in np.unique(stage).tolist():
        own, waits = np.flatnonzero(stage == number), stage[later] == number
        waiter, awaited = distinct_columns(np.array([later[waits] - own[0], flow[earlier[waits]]]))[0]
        alike = first_alike(looks[own], fingerprints(waiter, len(own), awaited))
        flow[own] = flow.max() + bool(own[0]) + np.unique(alike, return_inverse=True)[1]
    return flow
