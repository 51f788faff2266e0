"""What one message costs the thread blocks at its ends, as the simulator will charge it."""

from dataclasses import dataclass

import numpy as np

from synth.model.arrays import Floats
from synth.model.costs import costs_on
from synth.model.targets import Target
from synth.model.topology import Topology


def sending_together(target: Target) -> float:
    """How many connections usually share a full link. A plan has as many as it can use, and a file a few."""
    return 1.5 if target.exports else 6.0


@dataclass(frozen=True, kw_only=True)
class MessageTimes:
    flags_s: float  # at each end, during which the connection sends nothing
    send_s: float  # at least. A slow or busy link makes it longer
    copy_s: float  # of a receiver that keeps the data
    sum_s: float  # of one that adds it to its own

    @staticmethod
    def of(topology: Topology, target: Target, size_bytes: float) -> "MessageTimes":
        """On the protocol that fills the links."""
        protocol = target.protocols[0]
        costs = costs_on(topology, protocol)
        flags_s, moved_s = protocol.slices * costs.slice_s, size_bytes / costs.copy_bytes_per_s
        copy_s = flags_s + (moved_s if protocol.depth or target.staged else 0.0)
        # Without fused steps, the data is received first and then added in a step of its own.
        own_step_s = 0.0 if target.fused or target.staged else costs.slice_s + moved_s
        return MessageTimes(
            flags_s=flags_s,
            send_s=flags_s + size_bytes / costs.send_bytes_per_s,
            copy_s=copy_s,
            sum_s=copy_s + own_step_s + size_bytes / costs.add_bytes_per_s,
        )

    def connection_s(self, reduces: bool) -> float:
        """From one message to the next on a connection, which the slower end sets."""
        return max(self.send_s, self.sum_s if reduces else self.copy_s)

    def hop_s(self, link_s: Floats, reduces: bool) -> Floats:
        """Until the receiver can pass the data on. It begins once half of it has crossed the links."""
        sent_s, taken_s = (
            np.maximum(link_s + self.flags_s, self.send_s),
            self.sum_s if reduces else self.copy_s,
        )
        return np.maximum(sent_s + taken_s / 2, sent_s / 2 + taken_s)
