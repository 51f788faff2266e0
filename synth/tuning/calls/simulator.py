"""A schedule's time when the stock library carries it out in one of its ways."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from synth.model.certificate import Certificate
from synth.model.plan import StockCalls, Way
from synth.model.program import Protocol
from synth.model.router import Router
from synth.model.routes import Routes
from synth.model.schedule import Schedule
from synth.model.topology import Topology
from synth.simulate.executor import predict_executor
from synth.simulate.prediction import Message, Prediction, Simulator
from synth.stock import StockModel
from synth.stock.host import CannotRunError
from synth.stock.sends import Sends
from synth.tuning.calls.timing import StagesTiming


class CallsModel:
    """On one machine, whose pairs take these `routes`."""

    def __init__(self, topology: Topology, proof: Certificate, routes: Routes | Router) -> None:
        self.stock, self._proof, self._routes = StockModel(topology), proof, routes
        self._timing = cache(self._timing_of)

    def _timing_of(self, schedule: Schedule) -> StagesTiming | None:
        try:
            return StagesTiming(schedule, self.stock)
        except CannotRunError:
            return None

    def predict(self, schedule: Schedule, calls: StockCalls, size_bytes: int) -> Prediction:
        """The time is infinite where the library cannot run it. Sends leave the links' time at 0."""
        stock, never = self.stock, Prediction(size_bytes, math.inf, 0.0, 0)
        if calls.way is Way.STAGES:
            timing = self._timing(schedule)
            return timing.predict(size_bytes, calls.slices) if timing else never
        if calls.way is Way.STOCK:
            own = stock.call(schedule.demand, size_bytes)
            if own.time_us is None:
                return never
            return Prediction(size_bytes, _at_most_s(own.time_us), own.link_time_us / 1e6, 0)
        sent = predict_executor(
            [schedule], size_bytes, self._proof, stock.topology, self._routes, Sends(stock.cluster)
        )
        return replace(never, time_s=sent.time_us / 1e6) if sent else never


def _at_most_s(time_us: float) -> float:
    """In seconds, and never rounded up: stock's speed-up over itself must not fall below 1."""
    time_s = time_us / 1e6
    return math.nextafter(time_s, 0.0) if time_s * 1e6 > time_us else time_s


class CallsSimulator:
    """A `Simulator`. Its messages are those of the schedule as one `kernel`, stretched to the calls' time."""

    def __init__(self, model: CallsModel, schedule: Schedule, calls: StockCalls, kernel: Simulator) -> None:
        self._model, self._schedule, self._calls, self._kernel = model, schedule, calls, kernel
        self.machine, self.connections, self.names = kernel.machine, kernel.connections, kernel.names
        self.step_count, self.work = kernel.step_count, 0

    def floor_s(self, size_bytes: int, protocol: Protocol) -> float:
        return 0.0

    def predict(
        self, size_bytes: int, protocol: Protocol, sent: list[Message] | None = None, beat_s: float = math.inf
    ) -> Prediction:
        found = self._model.predict(self._schedule, self._calls, size_bytes)
        if sent is not None or self._calls.way is Way.SENDS:
            as_kernel = self._kernel.predict(size_bytes, protocol, sent)
            found = replace(found, link_time_s=found.link_time_s or as_kernel.link_time_s)
            if sent:
                sent[:] = _stretched(sent, found.time_s / as_kernel.time_s)
        return found


def _stretched(sent: Sequence[Message], factor: float) -> list[Message]:
    return [(connection, start * factor, end * factor, size) for connection, start, end, size in sent]
