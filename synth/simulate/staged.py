"""The simulator of staged schedules: the model of the other two, on flows and not on single messages.

docs/how-it-works/cost-model.md states it. Every stage is cut into the same number of passes.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from synth.model.arrays import Floats, Sparse
from synth.model.costs import Costs, costs_on
from synth.model.program import Protocol
from synth.model.schedule import Schedule
from synth.model.targets import MAX_CONNECTIONS, PLAN_BLOCKS
from synth.simulate.connections import Connections, RoutedTopology
from synth.simulate.flow_run import FlowRun, Paces
from synth.simulate.flows import Flows
from synth.simulate.prediction import Message, Prediction

_MOST_PASSES = 1024
_LEAST_MESSAGE_BYTES = 512


class StagedSimulator:
    """A `Simulator`. It runs the passes and channels that an estimate finds best for the size."""

    def __init__(self, schedule: Schedule, machine: RoutedTopology) -> None:
        assert schedule.staged is not None
        self._staged, self._chunks, self.machine = schedule.staged, schedule.chunks, machine
        self._sent = sent = schedule.sent
        self.connections = Connections.of(
            np.array([*sent.ways, np.zeros(len(sent), dtype=np.int64)]), machine
        )
        if (messages := self._staged.messages).in_switch.any():
            loads = messages.switch_loads(machine.topology, machine.routes).loads
            self.connections = replace(self.connections, loads=loads)
        self.names, self.work, self.step_count = [""] * len(sent), 0, 2 * len(sent)
        self._link_s = self.connections.link_time_s(sent.chunks.astype(float))
        self._flows, self._run = cache(self._flows_for), cache(self._run_at)

    def _flows_for(self, costs: Costs) -> Flows:
        """Under a transport, a pair has the connections that its load calls for."""
        connections, chunks = self.connections, self._sent.chunks.astype(float)
        if (transport := self.machine.topology.transport) is None:
            return Flows.of(self._staged, connections, connections.busy(chunks), costs)
        rate = min(transport.connection_bytes_per_s, costs.block_bytes_per_s)
        wanted = np.ceil(2 * chunks / rate / (self._link_s or math.inf))
        channels = np.where(connections.networked, np.clip(wanted, 1, MAX_CONNECTIONS), 1).astype(np.int64)
        message = np.arange(len(chunks)).repeat(channels)
        busy = replace(connections, loads=connections.loads.take(message)).busy((chunks / channels)[message])
        mean = Sparse.of(message, np.arange(len(message)), 1 / channels[message], len(chunks), len(message))
        return Flows.of(self._staged, connections, mean.times(busy), costs)

    def _run_at(self, chunk_bytes: float, protocol: Protocol, costs: Costs) -> tuple[FlowRun, float]:
        flows = self._flows(costs)
        finish_s = (run := FlowRun(flows, _Pacing(flows, chunk_bytes, protocol, costs).best())).finish_s()
        self.work += run.work
        return run, finish_s

    def floor_s(self, size_bytes: int, protocol: Protocol) -> float:
        launch_s = self.connections.launch_s(costs_on(self.machine.topology, protocol))
        return launch_s + self._link_s * size_bytes / self._chunks

    def predict(
        self, size_bytes: int, protocol: Protocol, sent: list[Message] | None = None, beat_s: float = math.inf
    ) -> Prediction:
        costs, chunk_bytes = costs_on(self.machine.topology, protocol), size_bytes / self._chunks
        flows, (run, finish_s) = self._flows(costs), self._run(chunk_bytes, protocol, costs)
        time_s = self.connections.launch_s(costs) + finish_s
        if sent is not None:
            began, ended = run.began[flows.of_message].tolist(), run.ended[flows.of_message].tolist()
            sent += zip(
                range(len(began)), began, ended, (self._sent.chunks * chunk_bytes).tolist(), strict=True
            )
        return Prediction(size_bytes, time_s, self._link_s * chunk_bytes, run.work)


@dataclass(frozen=True, eq=False)
class _Pacing:
    """The costs of the flows at one size, by their passes and channels."""

    flows: Flows
    chunk_bytes: float
    protocol: Protocol
    costs: Costs

    def best(self) -> Paces:
        """More passes fill the pipeline sooner and more channels shorten a message. Both cost fences."""
        offers, size = [], self.flows.chunks * self.chunk_bytes
        for channels in self._channel_choices():
            longest = float((size / channels).max())
            least = math.ceil(longest / self.protocol.payload_bytes)
            most = max(least, min(_MOST_PASSES, longest / _LEAST_MESSAGE_BYTES))
            fenced = self._link_s / (self.flows.sends.column_sums(channels).max() * self._fence_s or math.inf)
            tried = np.geomspace(least, most, 1 + int(2 * math.log2(most / least))).round()
            own: list[Paces] = []
            for passes in np.unique(
                np.append(tried, np.clip(int(fenced) or most, least, int(most)))
            ).tolist():
                own.append(self._paces(channels, passes))
                if len(own) > 3 and own[-4].estimate_s < min(each.estimate_s for each in own[-3:]):
                    break
            offers.append(min(own, key=lambda each: each.estimate_s))
        return min(offers, key=lambda each: each.estimate_s)

    def _fits(self, channels: Floats) -> bool:
        ends = self.flows.ends
        return ends.column_sums(channels).max() <= max(
            PLAN_BLOCKS, 2 * ends.column_sums(channels * 0 + 1).max()
        )

    def _window(self, channels: Floats, passes: float) -> Floats:
        """The passes that can be on their way. Over a long route, further connections take passes in turn."""
        depth = self.protocol.depth
        wanted = np.ceil(2 * self.flows.latency_s * passes / depth / (self._link_s or math.inf))
        turns = np.clip(wanted, 1, MAX_CONNECTIONS // channels)
        while turns.max() > 1 and not self._fits(channels * turns):
            turns = np.maximum(turns // 2, 1)
        return depth * turns

    @property
    def _fence_s(self) -> float:
        return self.protocol.slices * self.costs.fence_s

    def _channel_choices(self) -> list[Floats]:
        """In proportion to the time for which a flow would keep one connection busy, while blocks last.

        That is measured against the flow with the most messages, so an odd host does not starve the rest.
        """
        flows, need = self.flows, self.flows.chunks / self.costs.block_bytes_per_s
        usual = need[(need * np.bincount(flows.of_message)).argmax()]
        choices = [np.ones(len(need))]
        enough = np.ceil(need * self.chunk_bytes * (1 + flows.reduces) / (self._link_s or math.inf))
        for most in (1, 2, 3, 4, 6, 8, 12, 16, 24, MAX_CONNECTIONS):
            channels = np.clip(np.ceil(need / usual * most - 1e-9), 1, np.clip(enough, most, MAX_CONNECTIONS))
            if most > 1 and not self._fits(channels):
                break
            choices.append(channels)
        return choices

    @cached_property
    def _stage_s(self) -> Floats:
        """For each flow, what its stage needs of the busiest of its resources."""
        busy, found = self.flows.busy, np.zeros(len(self.flows.stage))
        cell = self.flows.stage[busy.row] * busy.width + busy.column
        np.maximum.at(found, busy.row, np.bincount(cell, busy.value)[cell])
        return found * self.chunk_bytes

    @cached_property
    def _burst(self) -> Floats:
        """For each flow, the most messages that one GPU sends in it."""
        found = np.zeros(len(self.flows.stage))
        np.maximum.at(found, self.flows.sends.row, self.flows.sends.value)
        return found

    @cached_property
    def _link_s(self) -> float:
        return float(
            self.flows.busy.column_sums(np.full(len(self.flows.stage), self.chunk_bytes)).max(initial=0.0)
        )

    def _paces(self, channels: Floats, passes: float) -> Paces:
        flows, costs, protocol = self.flows, self.costs, self.protocol
        size = flows.chunks * self.chunk_bytes / channels / passes
        slices_s, fence_s = protocol.slices * costs.slice_s, self._fence_s
        send_s = np.maximum(
            size / costs.send_bytes_per_s, flows.alone_s * self.chunk_bytes / channels / passes
        )
        copy_s = size / costs.copy_bytes_per_s + flows.reduces * size / costs.add_bytes_per_s
        proxy_s = flows.networked * (costs.proxy_s + size / protocol.slices / costs.send_bytes_per_s)
        tail_s = np.maximum(copy_s * protocol.head, copy_s - send_s * (1 - protocol.head))
        travel_s = flows.latency_s + proxy_s + costs.slice_s + tail_s + costs.dependency_s
        cycle_s = np.maximum(send_s, copy_s) + slices_s + costs.dependency_s
        window = self._window(channels, passes)
        waits = (passes - 1) // window  # for room in the connections
        least_s = np.maximum(
            (passes - 1) * cycle_s + send_s,
            waits * (send_s + slices_s + travel_s) + (passes - waits * window) * send_s,
        )
        posting_s = np.maximum(slices_s, self._burst * channels * fence_s)
        delay_s = posting_s + travel_s + (flows.addends - 1) * (copy_s + slices_s + costs.dependency_s)
        fences_s = channels * passes * fence_s
        steady_s = max(self._link_s, least_s.max(), flows.sends.column_sums(fences_s).max())
        one_pass_s = self._longest_chain(np.maximum(self._stage_s / passes, send_s) + delay_s)
        return Paces(
            chunk_bytes=self.chunk_bytes,
            passes=passes,
            fences_s=fences_s,
            least_s=least_s,
            delay_s=delay_s,
            estimate_s=(
                steady_s - min(self._later_latency_s, steady_s - max(self._stage_s.max(), least_s.max()))
            )
            * (1 - 1 / passes)
            + one_pass_s,
        )

    @cached_property
    def _later_latency_s(self) -> float:
        """Of a chain's routes but the longest. A link that serves several stages is at work meanwhile."""
        return self._longest_chain(self.flows.latency_s) - float(self.flows.latency_s.max())

    def _longest_chain(self, takes_s: Floats) -> float:
        end_s = takes_s.copy()
        for later, earlier in self.flows.after_by_stage:
            np.maximum.at(end_s, later, end_s[earlier] + takes_s[later])
        return float(end_s.max())
