"""The engine `staged` on a model of NCCL and CUDA: who waits for whom, and on which stream."""

from collections import Counter, defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
from staged_plans import STAGED_COLLECTIVES, cluster, shaped_plans

from synth.runtime.lowering.operations import buffer_parts
from synth.runtime.staged.slices import MOST_STREAMS

torch = pytest.importorskip("torch")

from synth.runtime.executor.call import Workspace  # noqa: E402
from synth.runtime.executor.request import Request  # noqa: E402
from synth.runtime.staged import engine as staged  # noqa: E402

CPU, SLICES = torch.device("cpu"), 6
FAULTY = cluster(4, 3, slow=("n1.nic0:rail0=0.1", "n2.nic2:rail2=0.3"))


class Stream:
    device = CPU

    def __init__(self, gpu):
        self.gpu = gpu

    def wait_stream(self, other):
        self.gpu.log.append(("follows", self, other))


class Gpu:
    """One rank's kernels in the order of their launch. A kernel is a subgroup and a list of calls."""

    def __init__(self, rank):
        self.rank, self.kernels, self.log, self.current = rank, [], [], Stream(self)

    def connect(self, wanted, device):
        return {members: Communicator(self, members) for members in wanted}

    def streams(self, device, count):
        return []

    def launch(self, members, calls):
        self.kernels.append((members, calls))
        self.log.append(("launches", self.current, number := len(self.kernels)))
        return SimpleNamespace(wait=lambda: self.log.append(("waits", self.current, number)))


class Communicator:
    """As ProcessGroupNCCL, it launches a group's calls at the group's end, and returns no work for them."""

    def __init__(self, gpu, members):
        self.gpu, self.members, self.group = gpu, members, None

    def _start_coalescing(self, device):
        assert self.group is None
        self.group = []

    def _end_coalescing(self, device):
        calls, self.group = self.group, None
        return self.gpu.launch(self.members, calls)

    def _call(self, *call):
        return self.gpu.launch(self.members, [call]) if self.group is None else self.group.append(call)

    def _in_place(self, name, whole, own):
        assert len(whole) == len(self.members) * len(own)
        assert own.data_ptr() == whole.data_ptr() + self.members.index(self.gpu.rank) * own.nbytes
        return self._call(name, len(whole))

    def _allgather_base(self, output, input, opts):
        return self._in_place("allgather", output, input)

    def _reduce_scatter_base(self, output, input, opts):
        return self._in_place("reducescatter", input, output)

    def allreduce(self, tensors, opts):
        return self._call("allreduce", len(tensors[0]))

    def broadcast(self, tensors, opts):
        return self._call("broadcast", len(tensors[0]), opts.rootRank)

    def reduce(self, tensors, opts):
        return self._call("reduce", len(tensors[0]), opts.rootRank)

    def alltoall_base(self, output, input, received, sent, opts):
        sent = sent or [len(input) // len(self.members)] * len(self.members)
        received = received or sent
        assert (len(output), len(input)) == (sum(received), sum(sent))
        self._start_coalescing(None)
        for peer, (arriving, leaving) in enumerate(
            zip(output.split(received), input.split(sent), strict=True)
        ):
            self.recv([arriving], peer, 0), self.send([leaving], peer, 0)
        return self._end_coalescing(None)

    def send(self, tensors, peer, tag):
        assert self.group is not None, "outside a group, torch makes a communicator for the pair"
        self._call("send", len(tensors[0]), self.members[peer])

    def recv(self, tensors, peer, tag):
        assert self.group is not None
        self._call("recv", len(tensors[0]), self.members[peer])


def launched(plan, rank, monkeypatch):
    gpu, engine = Gpu(rank), staged.StagedEngine(plan, rank, SLICES)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: gpu.current)
    monkeypatch.setattr(torch.cuda, "set_stream", partial(setattr, gpu, "current"))
    engine.connect(gpu, CPU)
    engine._connections[CPU].streams.extend(Stream(gpu) for _ in range(MOST_STREAMS))
    source, target = (
        torch.empty(100_001 // plan.demand.parts * parts) for parts in buffer_parts(plan.demand, rank)
    )
    engine.run(Request.of(engine.part, target, source, "sum"), Workspace())
    return gpu


@pytest.fixture(autouse=True)
def as_on_nccl(monkeypatch):
    library, cuda = staged.Library, torch.device("cuda", 0)
    monkeypatch.setattr(staged, "Library", lambda group, ranks, _, *rest: library(group, ranks, cuda, *rest))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # idle ones would spin between the many small copies
    yield
    torch.set_num_threads(threads)


def stuck_ranks(queues):
    """The worst that NCCL may do: a GPU runs one kernel at a time, and no message is buffered."""
    queues = [[(members, list(calls)) for members, calls in own] for own in queues]
    moved = True
    while moved:
        moved = False
        for rank, queue in enumerate(queues):
            if not queue:
                continue
            members, calls = queue[0]
            heads = {k: queues[k][0][1] for k in members if queues[k] and queues[k][0][0] == members}
            if calls and calls[0][0] not in ("send", "recv"):
                if len(heads) == len(members) and all(each == calls for each in heads.values()):
                    moved = [queues[k].pop(0) for k in members]
                continue
            for call in [call for call in calls if call[0] == "send" and call[2] in heads]:
                if first := next((c for c in heads[call[2]] if c[0] == "recv" and c[2] == rank), None):
                    assert first[1] == call[1], "a message and its receive differ in length"
                    calls.remove(call), heads[call[2]].remove(first)
                    moved = True
            if not calls:
                moved = queue.pop(0)
    return [rank for rank, queue in enumerate(queues) if queue]


@pytest.mark.parametrize("collective", STAGED_COLLECTIVES)
def test_ranks_launch_in_one_order(collective, monkeypatch):
    seen = set()
    for plan in shaped_plans(collective, **FAULTY):
        queues = [launched(plan, rank, monkeypatch).kernels for rank in range(plan.demand.ranks)]
        assert stuck_ranks(queues) == []
        seen |= {call[0] for own in queues for _, calls in own for call in calls}
    assert "send" in seen


def test_the_model_hangs_if_a_rank_swaps_two_communicators(monkeypatch):
    plan = shaped_plans("allgather", **cluster(2, 2))[0]
    queues = [launched(plan, rank, monkeypatch).kernels for rank in range(4)]
    assert stuck_ranks(queues) == []
    for own in (queues[0], queues[3]):
        own.insert(0, own.pop(next(k for k, kernel in enumerate(own) if kernel[0] != own[0][0])))
    assert stuck_ranks(queues) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("collective", "calls"),
    [
        ("allgather", [("allgather", (1, 4, 7, 10)), ("allgather", (3, 4, 5))]),
        ("reducescatter", [("reducescatter", (3, 4, 5)), ("reducescatter", (1, 4, 7, 10))]),
        ("allreduce", [("reducescatter", (3, 4, 5)), ("allreduce", (1, 4, 7, 10)), ("allgather", (3, 4, 5))]),
    ],
)
def test_a_healthy_cluster_takes_one_call_for_each_level(collective, calls, monkeypatch):
    gpu, by_stream = launched(shaped_plans(collective, **cluster(4, 3))[0], 4, monkeypatch), defaultdict(list)
    for _, stream, number in (event for event in gpu.log if event[0] == "launches"):
        members, ((name, *_),) = gpu.kernels[number - 1]
        by_stream[stream].append((name, members))
    assert list(by_stream.values()) == [calls * 2, calls * 2, calls, calls]


def test_streams_fork_from_the_caller_wait_for_their_own_calls_and_join(monkeypatch):
    gpu = launched(shaped_plans("allreduce", **FAULTY)[-1], 3, monkeypatch)
    forks, calls, joins = gpu.log[:MOST_STREAMS], gpu.log[MOST_STREAMS:-MOST_STREAMS], gpu.log[-MOST_STREAMS:]
    streams = Counter(stream for _, stream, _ in calls)
    assert set(forks) == {("follows", stream, gpu.current) for stream in streams}
    assert set(joins) == {("follows", gpu.current, stream) for stream in streams}
    assert [("waits", *event[1:]) for event in calls[::2]] == calls[1::2]
