"""One run of the staged simulator. A flow's *progress* goes from 0 to 1, as a fluid.

A flow stays one pass behind what has arrived of each flow that it waits for, until all of that has. Links
serve the passes in order, so the flows that can advance share each resource max-min fairly in progress.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from synth.model.arrays import Bools, Floats, Sparse
from synth.simulate.flows import Flows

_FEWEST_STEPS, _MOST_STEPS = 100, 600  # in the estimated time. Few passes need fewer
_SHARING_ROUNDS = 8
_DUST = 1e-9


@dataclass(frozen=True, eq=False, kw_only=True)
class Paces:
    """The arrays are by flow."""

    chunk_bytes: float
    passes: float
    fences_s: Floats  # that all passes of one message take of the sender's GPU
    least_s: Floats  # to send all passes, however idle the links are
    delay_s: Floats  # from the end of sending until the data can be sent on
    estimate_s: float  # of the whole run


class FlowRun:
    def __init__(self, flows: Flows, paces: Paces) -> None:
        busy, sends, count = flows.busy, flows.sends, len(flows.stage)
        width = busy.width + sends.width
        fences = Sparse(
            sends.start, sends.column + busy.width, sends.value * paces.fences_s[sends.row], width
        )
        self._busy = Sparse.beside([replace(busy, value=busy.value * paces.chunk_bytes, width=width), fences])
        self._flows, self._paces, self.work = flows, paces, 0
        self.began, self._first_sent, self.ended = np.full((3, count), math.inf)
        self._now, self._progress, self._rate = 0.0, np.zeros(count), np.zeros(count)
        self._offered_rate = np.full(count, math.inf)

    def finish_s(self) -> float:
        """A step ends when a waiting flow is expected to go on, and is short while rates still change."""
        paces, shortest = self._paces, self._paces.estimate_s / _MOST_STEPS
        while (open_ := np.isinf(self.ended)).any():
            soon, waits = self._now + shortest / 2, np.isinf(self.began)
            starts, _ = self._inputs_arrive(self._first_sent, 1 / paces.passes)
            released, arrival = self._inputs_arrive(self.ended, 1.0)
            events, ready = np.where(waits, starts, released)[open_], open_ & (starts <= soon)
            step = max(events[events > soon].min(initial=math.inf) - self._now, shortest)
            if (ready & waits).any():
                step = shortest  # to learn the rates of those that start
            elif self._rate[open_].any() or (events <= soon).any():
                step = min(
                    step,
                    max(shortest, self._now / 8),
                    paces.estimate_s / min(_FEWEST_STEPS, 4 * paces.passes),
                )
            self._advance(step, np.where(ready, step / paces.least_s, 0.0), arrival <= soon)
            self.work += 1
        return float((self.ended + paces.delay_s).max())

    def _inputs_arrive(self, sent: Floats, mark: float) -> tuple[Floats, Floats]:
        """At the present rates: when this much of each flow's inputs has arrived, and of the flow itself."""
        with np.errstate(divide="ignore", invalid="ignore"):
            own = np.where(np.isinf(sent), self._now + (mark - self._progress) / self._rate, sent)
        own, inputs, (later, earlier) = own + self._paces.delay_s, np.zeros(len(sent)), self._flows.after
        np.maximum.at(inputs, later, own[earlier])
        return inputs, own

    def _advance(self, step: float, most: Floats, arrived: Bools) -> None:
        """`most` is the progress that each flow's connections allow. Some flows have `arrived` in full."""
        wanted = self._allowed(step, np.minimum(most, self._offered_rate * step), arrived)
        granted, offered = self._share(np.minimum(wanted, most), step)
        granted = np.minimum(granted, self._allowed(step, granted, arrived))
        open_, speed, progress = np.isinf(self.ended), np.minimum(offered, most) / step, self._progress
        self.began[(granted > 0) & np.isinf(self.began)] = self._now
        for times, mark in ((self._first_sent, 1 / self._paces.passes), (self.ended, 1.0)):
            reached = np.isinf(times) & (progress + granted >= mark - _DUST)
            times[reached] = self._now + np.minimum((mark - progress[reached]) / speed[reached], step)
        self._rate = np.where(open_, np.where(np.isinf(self.ended), granted / step, speed), self._rate)
        self._offered_rate = np.where(offered > 0, offered / step, math.inf)
        self._progress, self._now = progress + granted, self._now + step

    def _allowed(self, step: float, most: Floats, arrived: Bools) -> Floats:
        """The progress in this step for which each flow has its data, if none makes more than `most`."""
        lag, left, delay_s = 1 / self._paces.passes, 1 - self._progress, self._paces.delay_s
        open_, missing = np.isinf(self.ended), np.zeros(len(left))  # of the data of a flow's inputs
        on_the_way = self._rate * np.maximum(
            np.where(open_, 0.0, self.ended) + delay_s - self._now - step, 0.0
        )
        for later, earlier in self._flows.after_by_stage:
            sent = np.clip(left[earlier] - missing[earlier], 0.0, most[earlier])
            unsent = np.where(
                open_[earlier], left[earlier] + sent * (delay_s[earlier] / step - 1), on_the_way[earlier]
            )
            np.maximum.at(missing, later, np.where(arrived[earlier], 0.0, np.minimum(unsent + lag, 1 - lag)))
        return np.maximum(left - missing, 0.0)

    def _share(self, wanted: Floats, step: float) -> tuple[Floats, Floats]:
        """Raise all grants together. Returns the progress granted, and that on offer."""
        granted, offered = np.zeros((2, len(wanted)))
        open_, room = np.flatnonzero(wanted > 0), np.full(self._busy.width, step)
        for _ in range(_SHARING_ROUNDS):
            if not len(open_):
                break
            busy = self._busy.take(open_)
            level = room / np.maximum(busy.column_sums(np.ones(len(open_))), 1e-300)
            limit = np.minimum.reduceat(level[busy.column], busy.start[:-1])
            more = np.minimum(limit, wanted[open_] - granted[open_])
            offered[open_] = granted[open_] + limit
            granted[open_] += more
            room = np.maximum(room - busy.column_sums(more), 0.0)
            open_ = open_[
                (more == limit) & (np.minimum.reduceat(room[busy.column], busy.start[:-1]) > 1e-3 * step)
            ]
        return granted, offered
