"""The search around one seed: best first, over points that differ from a good one in one coordinate."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

from synth.emit.lowering.channels import ChannelPolicy
from synth.model.collective import Phase
from synth.model.costs import block_bytes_per_s, costs_on
from synth.model.program import Protocol
from synth.model.schedule import Schedule
from synth.solvers.params import BANDWIDTH_SIZE_BYTES, SMALL_MACHINE_RANKS
from synth.solvers.scheduling.links import PriorityRule
from synth.solvers.scheduling.message_times import MessageTimes
from synth.solvers.scheduling.seeds import FixedSeed, PipelinedSeed, RoutedSeed, Seed
from synth.tuning import params
from synth.tuning.candidate import Candidate, Scored, file_charge
from synth.tuning.evaluator import Evaluator
from synth.tuning.floors import Floor, connections_of, link_time_s, longest_chain

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Point:
    """All that is tuned but the protocol, of which each point takes the fastest."""

    pieces: int
    priority: PriorityRule
    # With a headroom of 1, a channel just carries its load in the busiest link's time. None gives each
    # instance channels of its own, as NCCL and TACCL do.
    headroom: float | None = math.inf
    by_stage: bool = False
    phases_apart: bool = True
    merge: bool = False


@dataclass(frozen=True, kw_only=True)
class Move:
    point: Point
    work: float  # that it is expected to take
    rank: float = 0.0  # the least goes first
    protocol: Protocol | None = None  # the only one to try
    change: object = None  # from the point that it starts at


def searches_around(evaluator: Evaluator, seed: Seed, piece_bytes: float | None) -> list["LocalSearch"]:
    """One for each start of the seed's own or, if it has none, one that starts at `piece_bytes`."""
    if isinstance(seed, PipelinedSeed):
        return [LocalSearch(evaluator, seed, *start) for start in seed.starts]
    return [LocalSearch(evaluator, seed, piece_bytes)]


class LocalSearch:
    def __init__(
        self,
        evaluator: Evaluator,
        seed: Seed,
        piece_bytes: float | None,
        priority: PriorityRule | None = None,
    ) -> None:
        """It starts at pieces of about `piece_bytes` or, given none, at a size that suits such a seed."""
        self.evaluator, self.seed, self._first_priority = evaluator, seed, priority or seed.priorities[0]
        self.is_fixed = isinstance(seed, FixedSeed)
        self.found: dict[Point, Scored] = {}
        self.best: Scored | None = None
        self.piece_bytes = piece_bytes  # of the best
        self.failures = 0  # tries since the last one that gained
        self._failed = Counter[object]()  # the same, by kind of change
        self._tried: set[Point] = set()
        self._most_pieces = min(seed.most_pieces, seed.whole_bytes / params.LEAST_PIECE_BYTES)

    @cached_property
    def link_time_s(self) -> float:
        seed = self.seed
        if isinstance(seed, RoutedSeed):
            return seed.link_time_s
        if not self.is_fixed:
            return seed.proposal.time_s
        return link_time_s(self._uncut, self.evaluator.machine(self._uncut), seed.size_bytes)

    @cached_property
    def floor_s(self) -> float:
        """A time that no point beats."""
        protocols = self.evaluator.protocols_at(self.seed.size_bytes)
        return min(self._floor.time_s(protocol, self.evaluator.problem) for protocol in protocols)

    def gap_s(self, time_s: float) -> float:
        """Between a time and the floor, as far as tuning may be hoped to close it."""
        gap_s = max(time_s - self.floor_s, 0.0)
        # A fixed algorithm with too few instances may be several times as slow as it will be.
        rising = self.is_fixed and self.best and not self.failures and 2 * self.link_time_s > self.floor_s
        return gap_s if rising else min(gap_s, params.MOST_GAP * time_s)

    def cost(self, scored: Scored) -> float:
        """A fixed algorithm is tuned as its baseline is, for time. Its file's length only breaks ties."""
        if not self.is_fixed:
            return scored.cost
        cost = scored.prediction.time_s + (scored.cost - scored.prediction.time_s) * 1e-3
        return cost if scored.candidate.loadable else cost * (1 + params.CLEAR_GAIN)

    def next_move(self, most_work: float) -> Move | None:
        """A change that has gained nothing at other points waits behind those that are still untried."""
        penalty_s = params.FAILURE_PENALTY * self.gap_s(self.best.prediction.time_s) if self.best else 0.0
        moves = (move for move in self._moves if move.work <= most_work and move.point not in self._tried)
        return min(moves, key=lambda move: move.rank + penalty_s * self._failed[move.change], default=None)

    def pipelining_move(self) -> Move | None:
        """To pieces that fill the pipeline, if the links set the floor and no such cut has been tried."""
        pieces = self._pieces_near(self._block_bytes / params.PIPELINE_DEPTH)
        if 2 * self.link_time_s <= self.floor_s or any(each.pieces >= pieces for each in self._tried):
            return None
        moves = (move for move in self._moves if move.point.pieces == pieces)
        return min(moves, key=lambda move: move.rank, default=None)

    def optimising_moves(self) -> list[Move]:
        """From the best point to its orders that CP-SAT has improved."""
        point, best = next(pair for pair in self.found.items() if pair[1] is self.best)
        work = best.candidate.simulator.step_count + best.prediction.messages + params.WORK_PER_ORDER
        points = (replace(point, priority=each) for each in self.seed.optimised(point.priority))
        return [
            Move(point=each, work=work, protocol=best.protocol) for each in points if each not in self._tried
        ]

    def close(self) -> None:
        self._moves.clear()

    def make(self, move: Move, rival: Scored | None) -> None:
        """Try the move's point. `rival` is the best of all seeds."""
        point, size_bytes = move.point, self.seed.size_bytes
        self._tried.add(point)
        self._failed[move.change] += 1
        schedules = self.seed.schedules(point.pieces, point.priority)
        if self.best and rival and not self.is_fixed and self._least_cost(schedules) > rival.cost:
            return
        candidate = self.evaluator.candidate(schedules, self._policy(point, schedules[0]), size_bytes)
        if candidate is None:
            if not self.best:
                self._moves.extend(replace(move, point=each) for each in self._smaller(point))
            elif point.pieces > max(each.pieces for each in self.found):  # nor will a finer cut fit
                self._moves[:] = (each for each in self._moves if each.point.pieces <= point.pieces)
                self._most_pieces = point.pieces
        elif same := [old for old, each in self.found.items() if each.candidate is candidate]:
            if point.pieces not in {old.pieces for old in same} or point.headroom == params.HEADROOMS[0]:
                self._keep(point, self.found[same[0]])  # since a finer cut of it may differ
        else:
            self.failures += 1
            if scored := self._simulated(candidate, move.protocol):
                method, time_us = self.seed.proposal.method, scored.prediction.time_us
                log.debug("%s in %d pieces: %.1f us predicted", method, point.pieces, time_us)
                if not self.best or self.cost(scored) < self.cost(self.best) * (1 - params.LEAST_GAIN / 2):
                    self.failures = self._failed[move.change] = 0
                self._keep(point, scored)

    def _simulated(self, candidate: Candidate, only: Protocol | None) -> Scored | None:
        """None if it is too slow to be worth searching around."""
        size_bytes = self.seed.size_bytes
        beat_s = self.best.prediction.time_s * params.NEAR if self.best else math.inf
        protocols = [only] if only else self.evaluator.protocols_at(size_bytes)
        floors_s = {protocol: self._floor.time_s(protocol, self.evaluator.problem) for protocol in protocols}
        return self.evaluator.fastest(candidate, self.seed.proposal, size_bytes, floors_s, beat_s)

    def _keep(self, point: Point, scored: Scored) -> None:
        self.found[point], cost = scored, self.cost(scored)
        if self.best is None or cost < self.cost(self.best):
            self.best, self.piece_bytes = scored, self.seed.whole_bytes / point.pieces
        steps, messages = scored.candidate.simulator.step_count, scored.prediction.messages
        for position, each in enumerate(self._neighbours(point)):
            growth = each.pieces / point.pieces
            work = steps * growth + max(messages, steps * growth / 2)
            merges = each.merge and not point.merge  # such a program is simulated whole
            leap = work / params.WORK_PER_GAIN if growth > 2 else 0.0  # a costly one waits
            move = Move(
                point=each,
                work=work * len(scored.candidate.schedules[0].symmetry) if merges else work,
                rank=cost * (1 + leap) + params.MOVE_PENALTY * self.gap_s(cost) * position,
                protocol=scored.protocol if growth == 1 and not merges else None,
                change=frozenset(vars(each).items() - vars(point).items())
                if growth == 1
                else (growth, point.headroom if growth > 1 else None),
            )
            self._moves.append(move)

    def _neighbours(self, point: Point) -> Iterator[Point]:
        """The likeliest to gain come first."""
        seed, piece_bytes = self.seed, self.seed.whole_bytes / point.pieces
        # The time often rises with a few pieces and falls again with many, so one move goes straight there.
        deep = self._block_bytes / params.PIPELINE_DEPTH
        sizes: tuple[float, ...] = (
            piece_bytes / 2,
            piece_bytes * 2,
            *(each for each in (deep, deep / 2) if each < piece_bytes),
            piece_bytes / 4,
            piece_bytes * 4,
        )
        orders = [replace(point, priority=each) for each in seed.priorities]
        if isinstance(seed, PipelinedSeed) and self._first_priority.on_blocks:  # its tries are long
            sizes, orders = sizes[:2], []
        cuts = [replace(point, pieces=self._pieces_near(each)) for each in sizes]
        spreads = list(self._spreads(point)) if self.evaluator.target.exports else []
        kinds = ([each for each in kind if each != point] for kind in (cuts[2:], spreads, orders))
        in_turn = (each for row in zip_longest(*kinds) for each in row if each)
        return (each for each in dict.fromkeys([*cuts[:2], *in_turn]) if each != point)

    def _spreads(self, point: Point) -> Iterator[Point]:
        """Other ways to put the transfers on channels."""
        phases, seed = self.evaluator.demand.collective.phases, self.seed
        if point.merge:
            return
        other_phases = [replace(point, phases_apart=not point.phases_apart)] if len(phases) > 1 else []
        if self.is_fixed:  # in a long schedule the phases follow each other, and may share their channels
            yield from other_phases
        yield replace(point, headroom=params.HEADROOMS[0])
        yield replace(point, headroom=None if self.is_fixed else math.inf)
        if seed.whole_bytes < params.MERGED_BELOW_BYTES and phases != (Phase.REDUCE,):
            yield Point(pieces=1, priority=seed.priorities[0], merge=True)
        if seed.whole_bytes / point.pieces > self.evaluator.protocols[0].payload_bytes:  # it takes passes
            yield replace(point, by_stage=not point.by_stage)
        yield from other_phases
        yield from (replace(point, headroom=each) for each in params.HEADROOMS[1:])

    def _smaller(self, point: Point) -> list[Point]:
        """What may fit the target where the point does not."""
        return [
            replace(point, phases_apart=False),
            replace(point, pieces=max(1, point.pieces // 2), phases_apart=True),
            replace(point, pieces=1, headroom=params.HEADROOMS[0]),
        ]

    def _pieces_near(self, piece_bytes: float) -> int:
        nearest = round(math.log2(max(1.0, self.seed.whole_bytes / piece_bytes)))
        nearest = max(nearest, (self.seed.least_pieces - 1).bit_length())
        return 1 << min(nearest, int(max(1, self._most_pieces)).bit_length() - 1)

    @cached_property
    def _moves(self) -> list[Move]:
        """At first, only that to the starting point."""
        seed = self.seed
        pieces, headroom = self._pieces_near(self._first_piece_bytes()), None if self.is_fixed else math.inf
        start = Point(pieces=pieces, priority=self._first_priority, headroom=headroom)
        if start.priority.on_blocks and self.evaluator.target.exports:  # its order counts on few connections
            start = replace(start, headroom=params.HEADROOMS[0], phases_apart=False)
        work: float = 4 * pieces * sum(len(each.transfers) for each in seed.proposal.schedules)
        if isinstance(seed, PipelinedSeed):
            work = seed.work_in(pieces)
        return [Move(point=start, work=work)] if seed.most_pieces >= 1 else []

    def _first_piece_bytes(self) -> float:
        seed, evaluator, given = self.seed, self.evaluator, self.piece_bytes
        if self.is_fixed and 2 * self.link_time_s > self.floor_s:
            # Instances to fill the links, rounded up, if each has a thread block of its own to every peer.
            return min(given or math.inf, self._block_bytes / self._least_sent / math.sqrt(2))
        if given or self.is_fixed:
            return given or seed.whole_bytes
        if not isinstance(seed, RoutedSeed):
            return self._block_bytes / params.PIPELINE_DEPTH
        # Large chunks seldom gain from travelling together, so only a small machine starts with that.
        chunk_bytes = seed.whole_bytes / seed.shard_chunks
        large = chunk_bytes >= evaluator.protocols[0].payload_bytes / 2
        return chunk_bytes if large and evaluator.demand.ranks > SMALL_MACHINE_RANKS else seed.whole_bytes

    def _policy(self, point: Point, schedule: Schedule) -> ChannelPolicy:
        if point.merge:
            return ChannelPolicy(math.inf, merge=True)
        if point.headroom is None:
            chunks = self._least_sent * math.ceil(schedule.chunks / self._uncut.chunks / point.pieces)
        else:
            chunks = self._block_bytes / point.headroom / (self.seed.size_bytes / schedule.chunks)
        sum_cost = 1.0 if point.headroom is None else self._sum_cost
        return ChannelPolicy(chunks, sum_cost, by_stage=point.by_stage, phases_apart=point.phases_apart)

    def _least_cost(self, schedules: tuple[Schedule, ...]) -> float:
        steps = 2 * sum(len(each.transfers) for each in schedules)
        listed = len(schedules[0].symmetry) if self.evaluator.target.exports else 1
        return self.floor_s * file_charge(steps * listed)

    @property
    def _block_bytes(self) -> float:
        """What one thread block moves in the busiest link's time."""
        return self.link_time_s * block_bytes_per_s(self.evaluator.topology)

    @cached_property
    def _sum_cost(self) -> float:
        """How many times as long a connection needs for a large call's message if it is added up."""
        evaluator = self.evaluator
        times = MessageTimes.of(evaluator.topology, evaluator.target, evaluator.protocols[0].payload_bytes)
        large = self.seed.size_bytes >= BANDWIDTH_SIZE_BYTES
        return times.connection_s(reduces=True) / times.connection_s(reduces=False) if large else 1.0

    @cached_property
    def _least_sent(self) -> float:
        """The chunks of one instance on its least busy connection."""
        return float(connections_of(self._uncut)[2].min())

    @cached_property
    def _uncut(self) -> Schedule:
        seed = self.seed
        return (seed.proposal.schedules or seed.schedules(1, seed.priorities[0]))[0]

    @cached_property
    def _floor(self) -> Floor:
        evaluator, size_bytes, link_s = self.evaluator, self.seed.size_bytes, self.link_time_s
        if evaluator.problem.has_groups:
            return Floor(link_s)
        costs = costs_on(evaluator.topology, evaluator.protocols[0])
        if costs.networked_fabric_share < 1:
            link_s = link_time_s(self._uncut, evaluator.machine(self._uncut), size_bytes, costs)
        if size_bytes >= BANDWIDTH_SIZE_BYTES:
            return Floor(link_s)
        return Floor(link_s, *longest_chain(self._uncut, evaluator.machine(self._uncut)))
