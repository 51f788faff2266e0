"""Checks a compressed plan: its routes pay for every call, and rounding stays within the plan's error.

A *lossy step* rounds a value to the bounded codec's grid, which changes it by the codec's error at most,
and leaves a value that is already on the grid as it is. A sum's error is at most that of all steps on its
terms' paths together, and so is the error of a minimum or a maximum.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from synth.model.certificate import Certificate
from synth.model.codec import CodecKind
from synth.model.collective import NONE, Phase
from synth.model.diagnostics import Diagnostics
from synth.model.schedule import Schedule
from synth.model.transfers import Transfer


class _Copy(NamedTuple):
    """One rank's copy of a chunk. Copies with the same `maker` and `rounded` have the same bits."""

    maker: object
    steps: int = 0
    rounded: bool = False
    plain: bool = True  # the rank has the values
    framed: bool = False  # and it has them encoded

    def on_grid(self) -> "_Copy":
        return self._replace(steps=self.steps if self.rounded else self.steps + 1, rounded=True)


def check_compression(schedule: Schedule, certificate: Certificate, diagnostics: Diagnostics) -> None:
    if not schedule.compressed.any():
        return
    if (codec := certificate.codec) is None:
        diagnostics.add("no route", "a route compresses, and the plan is not for compression")
        return
    steps = _lossy_steps(schedule, diagnostics, codec.kind is CodecKind.BOUNDED)
    if steps * codec.max_error > certificate.max_error * (1 + 1e-12):
        diagnostics.add(
            "too lossy",
            f"{steps} lossy steps of {codec.max_error:g} each exceed the error of {certificate.max_error:g}",
        )


def lossy_steps_of(schedules: Iterable[Schedule], certificate: Certificate) -> int:
    """The most that go into one element of any result of these schedules."""
    lossy = certificate.codec is not None and certificate.codec.kind is CodecKind.BOUNDED
    return max(_lossy_steps(schedule, Diagnostics()) for schedule in schedules) if lossy else 0


def _lossy_steps(schedule: Schedule, diagnostics: Diagnostics, lossy: bool = True) -> int:
    """The most that go into one element of any result."""
    if not schedule.compressed.any():
        return 0
    most = 0
    for (owner, peer, chunk), moves in _by_chunk(schedule):
        held = _run(schedule, moves, diagnostics, lossy)
        if Phase.BROADCAST in schedule.demand.collective.phases:
            results = [held[rank] for rank in schedule.demand.group_of(owner)]
        else:
            results = [held[owner if peer == NONE else peer]]
        name = f"chunk {chunk} of the shard of rank {owner}"
        if not all(copy.plain for copy in results):
            diagnostics.add("no route", f"no route pays for decoding {name}")
        if lossy and len({(copy.maker, copy.rounded) for copy in results}) > 1:
            diagnostics.add("wrong result", f"the ranks end with different roundings of {name}")
        most = max(most, *(copy.steps for copy in results))
    return most if lossy else 0


def _by_chunk(schedule: Schedule) -> Iterator[tuple[tuple[int, int, int], list[Transfer]]]:
    """Of chunks that take the same transfers, the first."""
    moves: dict[tuple[int, int, int], list[Transfer]] = defaultdict(list)
    edges = {(t.owner, t.peer, edge) for t in schedule.transfers for edge in (t.first, t.first + t.chunks)}
    for t in schedule.transfers:
        for chunk in range(t.first, t.first + t.chunks):
            if (t.owner, t.peer, chunk) in edges:
                moves[t.owner, t.peer, chunk].append(t)
    return iter(moves.items())


def _run(
    schedule: Schedule, moves: list[Transfer], diagnostics: Diagnostics, lossy: bool
) -> dict[int, _Copy]:
    """No rank sends and receives a chunk in one round, so the transfers can be taken in turn."""
    assert schedule.routes is not None and schedule.routes.compression is not None
    owner, held = moves[0].owner, dict[int, _Copy]()
    owner_rounds = lossy and Phase.BROADCAST in schedule.demand.collective.phases
    for position, t in enumerate(moves):
        compressed, encodes, decodes = (schedule.routes.compression[:, t.route] >= 1).tolist()
        source, target = held.get(t.src, _Copy(("rank", t.src))), held.get(t.dst, _Copy(("rank", t.dst)))
        if owner_rounds and t.src == owner:
            if t.reduce:
                diagnostics.add("too lossy", f"rank {owner} rounds its shard, and then has it added to")
            source = source.on_grid()
        if not (source.framed if compressed and not encodes else source.plain) or (
            t.reduce and not (target.plain and (decodes or not compressed))
        ):
            diagnostics.add(
                "no route", f"route {t.route} does not pay for the encoding or decoding that it needs"
            )
        held[t.src] = source._replace(framed=source.framed or compressed)
        sent = source.on_grid() if compressed else source
        arrived = sent._replace(plain=decodes or not compressed, framed=compressed)
        held[t.dst] = _Copy(("sum", position), sent.steps + target.steps) if t.reduce else arrived
    return defaultdict(lambda: _Copy(None), held)
