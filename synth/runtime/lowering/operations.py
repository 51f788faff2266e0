"""One rank's part of a schedule as operations on buffers, in chunks, so that it holds for every size."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import partial
from itertools import groupby
from typing import NamedTuple

from synth.model.collective import NONE, Demand, Participants, Phase
from synth.model.errors import FaultyFileError
from synth.model.group_demand import GroupDemand
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.transfers import Transfer

ShardName = tuple[int, int]  # its owner and its peer


class Buffer(IntEnum):
    INPUT = 0  # never written
    OUTPUT = 1
    SCRATCH = 2


class Kind(Enum):
    SEND = auto()  # places: source
    RECEIVE = auto()  # target
    COPY = auto()  # source, target
    REDUCE = auto()  # held, received, target
    ROUND = auto()  # source, target: to the bounded codec's grid


class Coding(NamedTuple):
    """Of a message. A send may `reuse` the frame of an earlier message, and a relay need not decode."""

    coded: bool = False
    reuses: int = NONE
    decodes: bool = True


class Place(NamedTuple):
    """In the input or output, `position` is a part. In scratch, it is the slot of chunk `origin`."""

    buffer: Buffer
    position: int
    origin: int = 0
    shard: ShardName = NONE, NONE


class Operation(NamedTuple):
    """A message of a round, or a copy or reduction that comes before that round's messages."""

    kind: Kind
    round: int
    chunks: range  # counted within a part
    places: tuple[Place, ...]
    needs: tuple[int, ...] = ()  # the messages that must be over first, by position in the list
    peer: int = NONE
    coding: Coding = Coding()


@dataclass(frozen=True)
class Lowered:
    """A *part* is one shard if the collective is sharded, and otherwise the whole buffer."""

    operations: tuple[Operation, ...]
    rounds: int  # of the whole schedule
    part_chunks: int
    slots: tuple[ShardName, ...]  # of scratch: the shard that each holds a chunk of


def lower(schedule: Schedule, rank: int, lossy: bool = False) -> Lowered:
    """Raises `FaultyFileError` if the rank would send a chunk that it lacks, or end without one.

    If compression is `lossy`, an owner rounds what it spreads, so that all ranks end with the same bits.
    """
    return _Lowering(schedule, rank, lossy).run()


def reduces(demand: Demand) -> bool:
    """Whether every rank contributes to every shard."""
    return Phase.REDUCE in demand.collective.phases


def group_position(demand: Demand, rank: int) -> tuple[Demand, int]:
    """The call that the rank takes part in and its position there, which is NONE if it only relays."""
    if not isinstance(demand, GroupDemand):
        return demand, rank
    call, position = demand.places[:, rank].tolist()
    return demand.calls[call].demand, position


def shard_bytes(schedule: Schedule, owner: int, peer: int) -> int:
    """Of an alltoallv."""
    demand = schedule.demand
    assert isinstance(demand, GroupDemand)
    call, position = demand.places
    matrix = demand.calls[call[owner]].matrix
    assert matrix is not None
    return int(matrix[position[owner], position[peer]])


def buffer_parts(demand: Demand, rank: int) -> tuple[int, int]:
    """The number of parts in the rank's input and in its output. Zero if it has no such buffer."""
    if rank == NONE:
        return 0, 0
    collective = demand.collective
    givers = Participants.EVERY if reduces(demand) else collective.owners
    takers = {
        Phase.BROADCAST: Participants.EVERY,
        Phase.REDUCE: collective.owners,
        Phase.UNICAST: collective.peers,
    }
    counts = [
        (demand.parts if whole else 1) if who is Participants.EVERY or rank == demand.root else 0
        for who, whole in zip((givers, takers[collective.phases[-1]]), demand.whole_buffers, strict=True)
    ]
    return counts[0], counts[1]


class _Shard:
    """The rank's copy of one shard. A chunk stays in the input until it changes, and then lives at home."""

    def __init__(self, name: str, chunks: range, source: Place | None, home: Place | None) -> None:
        self.name, self.chunks, self.source, self.home = name, chunks, source, home
        self.moved: set[int] = set()
        self.receives: dict[int, list[int]] = {}
        self.sends: dict[int, list[int]] = {}
        self.frames: dict[range, int] = {}  # the message whose frame has the present value of these chunks
        self.rounded: set[int] = set()

    def write(self, chunks: range) -> None:
        self.moved.update(chunks)
        self.rounded.difference_update(chunks)
        self.frames = {
            run: k for run, k in self.frames.items() if run.stop <= chunks.start or chunks.stop <= run.start
        }

    def before_reading(self, chunks: range) -> tuple[int, ...]:
        return _listed(self.receives, chunks)

    def before_writing(self, chunks: range) -> tuple[int, ...]:
        """Sends from the input count too, since home is the input in a call in place."""
        return _listed(self.receives, chunks) + _listed(self.sends, chunks)


def _runs(chunks: range, without: set[int]) -> list[range]:
    runs = [list(run) for left_out, run in groupby(chunks, without.__contains__) if not left_out]
    return [range(run[0], run[-1] + 1) for run in runs]


def _listed(messages: dict[int, list[int]], chunks: range) -> tuple[int, ...]:
    return tuple(sorted({message for chunk in chunks for message in messages.get(chunk, ())}))


class _Lowering:
    def __init__(self, schedule: Schedule, rank: int, lossy: bool) -> None:
        self.schedule, self.rank = schedule, rank
        self.coded_routes = set(schedule.sent.route[schedule.compressed].tolist())
        self.owner_rounds = (
            lossy and self.coded_routes and Phase.BROADCAST in schedule.demand.collective.phases
        )
        self.part_chunks = schedule.chunks // schedule.demand.parts
        self.operations: list[Operation] = []
        self.slots: list[ShardName] = []
        self.calls: dict[int, Schedule] = {}
        self.transfers = list(schedule.transfers_of(rank))
        self.shards = {key: self._shard(*key, ends_here=True) for key in self._results()}
        self.results = list(self.shards.values())
        self.touched: dict[tuple[int, int], range] = {}
        for transfer in self.transfers:
            key = transfer.owner, transfer.peer
            if key not in self.shards:
                self.shards[key] = self._shard(*key, ends_here=False)
            run = self._locate(transfer)[1]
            old = self.touched.get(key, run)
            self.touched[key] = range(min(old.start, run.start), max(old.stop, run.stop))

    def run(self) -> Lowered:
        rounds = sorted(set(self.schedule.sent.round.tolist()))
        position = {number: index for index, number in enumerate(rounds)}
        for number, transfers in groupby(self.transfers, lambda transfer: transfer.round):
            self._round(position[number], list(transfers))
        for shard in self.results:
            # Nothing waits for these copies, so they run while the first messages travel.
            self._bring_home(shard, shard.chunks, 1, "ends without")
        self._spare_decoding()
        return Lowered(tuple(self.operations), len(rounds), self.part_chunks, tuple(self.slots))

    def _spare_decoding(self) -> None:
        """A frame that lands in scratch and is only forwarded stays as it is."""
        read = {need for each in self.operations if each.coding.reuses == NONE for need in each.needs}
        for index, each in enumerate(self.operations):
            relayed = each.kind is Kind.RECEIVE and each.places[0].buffer is Buffer.SCRATCH
            if each.coding.coded and relayed and index not in read:
                self.operations[index] = each._replace(coding=Coding(True, decodes=False))

    def _results(self) -> list[ShardName]:
        """The shards that the rank must end with, its own included."""
        rank, group = self.rank, self.schedule.demand.group_of(self.rank)
        demand, position = group_position(self.schedule.demand, rank)
        if not buffer_parts(demand, position)[1]:
            return []
        last = demand.collective.phases[-1]
        owners = (
            [rank] if last is Phase.REDUCE else [group[k] for k in demand.members(demand.collective.owners)]
        )
        if demand.collective.uneven:
            owners = [owner for owner in owners if owner == rank or shard_bytes(self.schedule, owner, rank)]
        return [(owner, rank if last is Phase.UNICAST else NONE) for owner in owners]

    def _offsets(self, owner: int, peer: int) -> tuple[int, int]:
        """As `Schedule.offsets`, in the buffers of the shard's own group."""
        demand, shares = self.schedule.demand, self.schedule.shares
        if not isinstance(demand, GroupDemand):
            return self.schedule.offsets(owner, peer)
        index, position = demand.places[:, owner].tolist()
        if index not in self.calls:
            call = demand.calls[index]
            own = tuple(shares[rank] for rank in call.group)
            self.calls[index] = Schedule(call.demand, own, Symmetry(len(own)), ())
        return self.calls[index].offsets(position, peer if peer == NONE else group_position(demand, peer)[1])

    def _shard(self, owner: int, peer: int, ends_here: bool) -> _Shard:
        demand = self.schedule.demand
        (source, first), (result, _) = (divmod(at, self.part_chunks) for at in self._offsets(owner, peer))
        starts_here = owner == self.rank or (reduces(demand) and self.rank in demand.group_of(owner))
        return _Shard(
            f"the shard of rank {owner}" + ("" if peer == NONE else f" for rank {peer}"),
            range(first, first + self.schedule.shares[owner]),
            Place(Buffer.INPUT, source, 0, (owner, peer)) if starts_here else None,
            Place(Buffer.OUTPUT, result, 0, (owner, peer)) if ends_here else None,
        )

    def _locate(self, transfer: Transfer) -> tuple[_Shard, range]:
        shard = self.shards[transfer.owner, transfer.peer]
        return shard, shard.chunks[transfer.first : transfer.first + transfer.chunks]

    def _scratch(self, transfer: Transfer, chunks: range) -> Place:
        self.slots += [(transfer.owner, transfer.peer)] * len(chunks)
        return Place(Buffer.SCRATCH, len(self.slots) - len(chunks), chunks.start, self.slots[-1])

    def _home(self, transfer: Transfer) -> Place:
        shard = self._locate(transfer)[0]
        if shard.home is None:
            shard.home = self._scratch(transfer, self.touched[transfer.owner, transfer.peer])
        return shard.home

    def _round(self, number: int, transfers: list[Transfer]) -> None:
        """A receive lands at home only if it overwrites chunks that nothing else in the round touches."""
        located = [self._locate(transfer) for transfer in transfers]
        uses = Counter((shard, chunk) for shard, chunks in located for chunk in chunks)
        staged = []
        for transfer, (shard, chunks) in zip(transfers, located, strict=True):
            coding = Coding(transfer.route in self.coded_routes)
            receive = partial(Operation, Kind.RECEIVE, number, chunks, peer=transfer.src, coding=coding)
            if transfer.src == self.rank:
                self._send(transfer, number, coding)
            elif transfer.reduce or any(uses[shard, chunk] > 1 for chunk in chunks):
                staged.append((transfer, len(self.operations)))
                self.operations.append(receive((self._scratch(transfer, chunks),)))
            else:
                operation = receive((self._home(transfer),), shard.before_writing(chunks))
                shard.write(chunks)
                self._message(operation, shard, shard.receives)
        for transfer, message in staged:
            self._absorb(transfer, message, number + 1)

    def _send(self, transfer: Transfer, number: int, coding: Coding) -> None:
        shard, chunks = self._locate(transfer)
        if self.owner_rounds and transfer.owner == self.rank:
            for run in _runs(chunks, shard.rounded):
                places = self._held(shard, run, number, "sends, but lacks,"), self._home(transfer)
                self.operations.append(Operation(Kind.ROUND, number, run, places, shard.before_writing(run)))
                shard.write(run)
                shard.rounded.update(run)
        source = self._held(shard, chunks, number, "sends, but lacks,")
        coding = Coding(True, shard.frames.get(chunks, NONE)) if coding.coded else coding
        needs = shard.before_reading(chunks)
        send = Operation(Kind.SEND, number, chunks, (source,), needs=needs, peer=transfer.dst, coding=coding)
        self._message(send, shard, shard.sends)

    def _message(self, operation: Operation, shard: _Shard, register: dict[int, list[int]]) -> None:
        if operation.coding.coded:
            shard.frames.setdefault(operation.chunks, len(self.operations))
        for chunk in operation.chunks:
            register.setdefault(chunk, []).append(len(self.operations))
        self.operations.append(operation)

    def _absorb(self, transfer: Transfer, message: int, number: int) -> None:
        """Reduce or copy a message from where it landed into the shard's home."""
        shard, chunks = self._locate(transfer)
        places = (*self.operations[message].places, self._home(transfer))
        if transfer.reduce:
            places = (self._held(shard, chunks, number, "reduces into, but lacks,"), *places)
        kind = Kind.REDUCE if transfer.reduce else Kind.COPY
        self.operations.append(
            Operation(kind, number, chunks, places, (message, *shard.before_writing(chunks)))
        )
        shard.write(chunks)

    def _held(self, shard: _Shard, chunks: range, number: int, fault: str) -> Place:
        """One place that holds all the chunks."""
        if shard.source is not None and shard.moved.isdisjoint(chunks):
            return shard.source
        self._bring_home(shard, chunks, number, fault)
        assert shard.home is not None
        return shard.home

    def _bring_home(self, shard: _Shard, chunks: range, number: int, fault: str) -> None:
        """These copies wait for nothing: no message has used home yet, and in place they are skipped."""
        for run in _runs(chunks, shard.moved):
            if shard.source is None or shard.home is None:
                chunk = run.start - shard.chunks.start
                raise FaultyFileError(f"rank {self.rank} {fault} chunk {chunk} of {shard.name}")
            self.operations.append(Operation(Kind.COPY, number, run, (shard.source, shard.home)))
            shard.moved.update(run)
