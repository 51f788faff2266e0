"""A staged schedule's groups as flows. The connections of a flow advance together.

Groups of one stage are one flow if they wait for the same stages, and their messages are about as long and
as slow. So the flows do not grow with the machine. Messages between two ranks in one stage travel as one.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.model.arrays import Bools, Floats, Ints, Sparse, distinct_columns, fingerprints, first_alike
from synth.model.costs import Costs
from synth.model.staged import Staged
from synth.simulate.connections import Connections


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
        root = np.where(messages.reduces[messages.group], messages.dst, messages.src)
        tree = first_alike(messages.group, root)
        once = np.where(messages.in_switch[messages.group], 1 / np.bincount(tree)[tree], 1.0)  # for the root
        traits = np.zeros((3, len(messages.stage)))
        for trait, values in zip(traits, (alone_s / part, bundled, connections.latency_s), strict=True):
            np.maximum.at(trait, messages.group, values * 1.0)
        sizes = np.round(
            np.log2(np.maximum(traits / np.maximum(traits.max(axis=1, keepdims=True), 1e-300), 2**-8))
        )
        (later, earlier), stage = staged.after, messages.stage
        waiter, awaited = distinct_columns(np.array([later, stage[earlier]]))[0]
        of_group = distinct_columns(
            np.array([stage, fingerprints(waiter, len(stage), awaited), *sizes.astype(np.int64)])
        )[1]
        flow, count = of_group[messages.group], int(of_group.max()) + 1
        first = np.unique(of_group, return_index=True)[1]

        def most(values: Floats | Ints | Bools) -> Floats:
            found = np.zeros(count)
            np.maximum.at(found, flow, values * 1.0)
            return found

        def by_gpu(*ends: Ints) -> Sparse:
            rows, gpus = np.tile(flow, len(ends)), np.concatenate(ends)
            return _busiest(
                Sparse.of(
                    rows,
                    gpus,
                    np.tile(part, len(ends))
                    * np.concatenate([np.where(end == root, once, 1.0) for end in ends]),
                    count,
                    ranks,
                )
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
            busy=_busiest(summed),
            sends=by_gpu(messages.src),
            ends=by_gpu(messages.src, messages.dst),
            chunks=most(bundled),
            alone_s=most(alone_s / part),
            latency_s=most(connections.latency_s),
            networked=most(connections.networked) > 0,
            reduces=messages.reduces[first],
            addends=most(np.where(serial, senders[target], 1)),
        )


def _busiest(loads: Sparse) -> Sparse:
    """Of the resources that the same flows use, only the busiest in all, and the busiest of each flow."""
    users = fingerprints(loads.column, loads.width, loads.row)
    total, kept = loads.column_sums(np.ones(loads.height)), np.zeros(loads.width, dtype=bool)
    order = np.argsort(-total, kind="stable")
    kept[order[np.unique(users[order], return_index=True)[1]]] = True
    order = np.lexsort((-total[loads.column], -loads.value))
    alike = first_alike(loads.row[order], users[loads.column[order]])
    kept[loads.column[order[alike]]] = True
    left = kept[loads.column]
    return Sparse.of(
        loads.row[left],
        (kept.cumsum() - 1)[loads.column[left]],
        loads.value[left],
        loads.height,
        int(kept.sum()),
    )
