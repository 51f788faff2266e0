"""The table of engines, and the subgroups that an engine can ask for."""

import functools
from types import SimpleNamespace

import pytest
from runtime_plans import saved, tangled_plan

from synth.model.errors import InputError
from synth.runtime import engines

torch = pytest.importorskip("torch")

from synth.runtime import Communicator  # noqa: E402
from synth.runtime.bench.processes import run_ranks  # noqa: E402
from synth.runtime.executor.engine import Engine  # noqa: E402
from synth.runtime.executor.stock_groups import MAX_SUBGROUPS  # noqa: E402


class RowsThenColumns(Engine):
    """An allreduce on a square of four ranks, whatever the plan says."""

    def __init__(self, plan, rank, slices=None):
        self.part = SimpleNamespace(demand=plan.demand, position=rank, codec=None)
        self.subgroups = [(rank & 2, rank | 1), (rank | 2, rank & 1)]

    def connect(self, groups, device):
        self.groups = groups.connect(self.subgroups[:: 1 if self.part.position % 3 else -1], device)

    def run(self, request, workspace):
        for members in self.subgroups:
            self.groups[members].allreduce(request.outputs).wait()


SQUARE = engines.EngineKind(
    name="square",
    load=lambda: RowsThenColumns,
    target="plan",
    refusal=lambda plan: None if plan.demand.ranks == 4 else "it needs four ranks",
    device_types=("cpu",),
)


def test_a_plan_gets_the_first_engine_that_can_run_it(monkeypatch):
    monkeypatch.setattr(engines, "ENGINES", {"square": SQUARE, "p2p": engines.P2P})
    three, four = (tangled_plan("allreduce", ranks, 0) for ranks in (3, 4))
    chosen = [engines.engine_for(*case).name for case in ((four, "cpu"), (three, "cpu"), (four, "cuda"))]
    assert chosen == ["square", "p2p", "p2p"]
    with pytest.raises(InputError, match="needs four ranks"):
        engines.engine_for(three, "cpu", "square")
    with pytest.raises(InputError, match="unknown engine"):
        engines.engine_for(three, "cpu", "round")


def _on_a_new_engine(path, device):
    engines.ENGINES["square"] = SQUARE
    results = []
    for _ in range(2):  # the second finds the first one's keys in the store
        comm = Communicator(path, engine="square")
        comm.all_reduce(tensor := torch.tensor([10**comm.rank]))
        with pytest.raises(InputError, match="limit"):
            comm._groups.require_room([(comm.rank, 9 + k) for k in range(MAX_SUBGROUPS - 1)], "cpu")
        results.append([int(tensor), len(comm._groups)])
        comm.close()
    return results


def test_an_engine_needs_only_its_row(tmp_path):
    job = functools.partial(_on_a_new_engine, saved(tangled_plan("allreduce", 4, 0), tmp_path))
    assert run_ranks(job, 4) == [[[1111, 2]] * 2] * 4
