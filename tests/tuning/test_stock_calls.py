"""The target nccl: what it chooses, and the time that it predicts."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from staged_plans import cluster, in_one_way, shaped_plans

import synth
from synth.cli import cli
from synth.model.collective import Demand
from synth.model.errors import InputError
from synth.model.group_stages import Blocks, GroupStages, Layout, Members, Stage
from synth.model.plan import Way
from synth.model.plan_document import digest, from_document
from synth.runtime.staged.slices import cut
from synth.runtime.staged.steps import MOST_SUBGROUPS, Calls, outline, steps_of
from synth.stock import StockModel
from synth.tuning.calls.timing import StagesTiming

KIB, MIB, GIB = 2**10, 2**20, 2**30
SLOW_NIC = "n1.nic2:rail2=0.1"


def solve(collective, topo="dgx-h100", **options):
    return synth.solve(topo, collective, target="nccl", **options)


@pytest.mark.parametrize("collective", ["allgather", "reducescatter"])
def test_middle_sizes_gain_on_many_hosts_and_no_size_loses(collective):
    found = solve(collective, nodes=16, sizes="64KiB..16GiB")
    stock, sizes = StockModel(found.plan.topology), [64 * KIB << k for k in range(19)]
    speedups = []
    for size in sizes:
        own = next(each.scored for each in found.ranges if size <= each.max_bytes)
        time_us = own.candidate.simulator.predict(size, own.protocol).time_us
        speedups.append(stock.call(found.plan.demand, size).time_us / time_us)
    assert min(speedups) >= 1 and np.exp(np.log(speedups[:9]).mean()) > 1.5
    ends = [(each.min_bytes, each.max_bytes) for each in found.plan.schedules]
    assert [low for low, _ in ends] == [64 * KIB, *(high + 1 for _, high in ends[:-1])]


def test_a_slow_nic_is_planned_around_and_evaluate_and_repair_agree(tmp_path):
    healthy, slow = solve("allgather", nodes=4), solve("allgather", nodes=4, slow=SLOW_NIC)
    seven_nics_us = 0.75 * GIB / (7.1 * 50e3)
    assert seven_nics_us < slow.time_us < slow.stock_time_us / 6
    assert synth.evaluate(slow, "dgx-h100", nodes=4, slow=SLOW_NIC).time_us == pytest.approx(slow.time_us)
    assert synth.evaluate(healthy, "dgx-h100", nodes=4, slow=SLOW_NIC).time_us > 5 * slow.time_us
    repaired = synth.repair(healthy.save(tmp_path).plan, slow=SLOW_NIC)
    assert repaired.plan.is_stock_calls and repaired.time_us == pytest.approx(slow.time_us)


def test_a_healthy_host_gets_the_stock_call_and_a_slow_mesh_gets_sends():
    found = solve("allreduce", "dgx-a100", size="1MiB", method="ring")
    assert (found.method, found.plan.schedules[0].way) == ("stock", Way.STOCK)
    assert 1 <= found.speedup < 1 + 1e-12
    mesh = solve("allgather", "dgx-1", gpus="0,1,2,3", slow="gpu0:gpu1=0.01", method="tree-packing")
    assert mesh.plan.schedules[0].way is Way.SENDS and mesh.speedup > 2
    assert synth.evaluate(mesh, mesh.plan.topology).time_us == pytest.approx(mesh.time_us)


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_bound_holds_for_an_allreduce_in_the_switches(nodes):
    found = solve("allreduce", nodes=nodes, size="16GiB")
    assert "NVLS" in found.bound.stock.how and found.time_us > found.bound.time_us


def test_one_slice_takes_its_calls_in_turn_and_more_slices_overlap_them():
    plan = shaped_plans("allgather", nodes=4)[0]
    stock = StockModel(plan.topology)
    timing = StagesTiming(plan.schedules[0].schedule, stock)
    rail_us = stock.call(Demand.named("allgather", 4), GIB // 8, range(0, 32, 8)).time_us
    host_us = stock.call(Demand.named("allgather", 8), GIB, range(8)).time_us
    copies_us = 2 * (GIB + GIB / 32) / 3350e3  # read and written, at an H100's rate
    assert 20 < timing.predict(GIB, 1).time_us - (rail_us + host_us + copies_us) < 60
    assert max(rail_us, host_us) < timing.predict(GIB, 8).time_us < 0.8 * (rail_us + host_us)


def test_levels_of_a_rail_share_its_nic():
    plan = shaped_plans("allgather", **cluster(16, 1))[1]
    assert outline(steps_of(plan.schedules[0].schedule.staged)) == ["allgather among 4"] * 2
    timing = StagesTiming(plan.schedules[0].schedule, StockModel(plan.topology))
    assert timing.predict(16 * GIB, 32).time_s > 15 * GIB / 50e9


def test_a_hosts_broadcasts_are_one_call_even_without_a_rail():
    plans = shaped_plans("allgather", nodes=4, slow=SLOW_NIC)
    steps = [outline(steps_of(plan.schedules[0].schedule.staged)) for plan in plans]
    assert steps[0] == ["allgather among 4", "allgather among 8"]
    assert ["sends", "allgather among 4", "broadcast among 8"] in steps


def test_a_rank_joins_few_subgroups():
    """Rank 0 broadcasts chunk k to ranks 2k + 1 and 2k + 2."""
    count = MOST_SUBGROUPS + 2
    k = np.arange(count)
    stage = Stage(
        reduces=False,
        blocks=Blocks(k, 0 * k, k, 0 * k + 1),
        members=Members(k.repeat(2), np.arange(2 * count) + 1),
    )
    _, *calls, sends, _ = steps_of(
        GroupStages(layout=Layout(*np.array([[0], [0], [count]])), stages=(stage,))
    )
    assert [type(step) for step in calls] == [Calls] * MOST_SUBGROUPS
    assert sends.dst.tolist() == list(range(2 * MOST_SUBGROUPS + 1, 2 * count + 1))


@pytest.mark.parametrize(
    ("elements", "chunks", "slices"), [(1, 7, 3), (1000, 7, 4), (4096, 1, 4), (99, 128, 2)]
)
def test_slices_cover_a_part_once_with_aligned_chunks(elements, chunks, slices):
    found = cut(elements, 4, chunks, slices)
    assert [k for each in found for k in range(each.start, each.start + each.length)] == list(range(elements))
    assert len(found) <= slices and all(s.width % 4 == 0 and s.length <= s.width * chunks for s in found)


@pytest.mark.parametrize(
    "calls", [{"way": "stages", "slices": 1}, {"way": "stock", "slices": 0}, {"way": "other", "slices": 1}, 3]
)
def test_a_plan_with_bad_calls_is_refused(calls):
    document = json.loads(solve("allgather", "ring:3", size="1KiB", method="ring").plan_json)
    assert document["version"] == 4
    document["schedules"][0]["stock_calls"] = calls
    with pytest.raises(InputError, match="stock_calls"):
        from_document(document | {"sha256": digest(document)})


def test_the_stock_call_keeps_its_sizes_in_a_file(tmp_path):
    plan = shaped_plans("allreduce", nodes=2)[0]
    small = replace(in_one_way(plan, Way.STOCK).schedules[0], max_bytes=MIB)
    large = replace(in_one_way(plan, Way.STAGES, slices=3).schedules[0], size_bytes=GIB, min_bytes=MIB + 1)
    both = replace(plan, schedules=(small, large))
    stock_us = StockModel(plan.topology).call(plan.demand, MIB).time_us
    assert synth.evaluate(both, plan.topology, size=MIB).time_us == pytest.approx(stock_us)
    assert synth.evaluate(both, plan.topology, size=MIB + 4).time_us > stock_us


def test_the_command_names_the_calls(tmp_path):
    def run(*arguments):
        fixed = ["--topo", "dgx-h100", "--nodes", "8", "--collective", "allgather", "--target", "nccl"]
        return CliRunner().invoke(cli, [*arguments, *fixed, "--out", str(tmp_path)], catch_exceptions=False)

    text = run("solve", "--sizes", "1MiB..4MiB", "--report", str(tmp_path / "report.html")).stdout
    assert "allgather among 8" in text and "in stock calls" in text and "kernel" not in text
    found = json.loads(run("solve", "--size", "1MiB", "--json").stdout)
    assert found["stock_calls"]["way"] == "stages" and found["executor_time_us"] == found["time_us"]
    assert "compare with --target plan" in run("compare").output
