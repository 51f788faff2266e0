"""`synth repair`: what it keeps, what it reaches, and what it reads."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from runtime_plans import saved, solved, tangled_plan, two_nodes

import synth
from synth.cli import cli
from synth.model.collective import COLLECTIVES
from synth.model.pair_loads import connections
from synth.model.problem import Initial
from synth.repairs.rates_file import read_rates
from synth.repairs.repairing import repaired
from synth.solvers.deadline import Deadline

MACHINE = two_nodes(3)


def healthy(collective, machine=MACHINE, **options):
    return synth.solve(machine, collective, target="plan", **options).plan


def verifies(repair, folder):
    return synth.verify(repair.save(folder / "new").plan).ok


def test_a_slow_nic_among_256_gpus_costs_few_trees_and_no_new_connection():
    old = healthy("allgather", "dgx-a100", nodes=32, nominal=True, method="column-generation")
    repair = synth.repair(old, slow="n0.nic0=0.1", method="warm-start")
    # Node 0 takes in 248 of 256 shards through seven NICs of 25 GB/s and one of 2.5.
    assert repair.bound.algbw_GBps == pytest.approx(177.5 * 256 / 248)
    assert repair.link_algbw_GBps >= 0.97 * repair.bound.algbw_GBps
    changes = repair.changes
    assert changes.data_kept > 0.75 and changes.connections_changed < 0.05 * len(connections(old))
    assert changes.unrepaired_link_algbw_GBps == pytest.approx(changes.old_bound_algbw_GBps / 10, rel=0.1)


def test_a_staged_plan_is_staged_again_on_the_same_connections():
    old = healthy("allgather", "dgx-a100", nodes=32, nominal=True)
    repair = synth.repair(old, slow="n0.nic0=0.1")
    assert repair.method == "staged" and repair.changes.connections_added == 0
    assert repair.algbw_GBps >= 0.95 * repair.bound.algbw_GBps


def test_it_changes_fewer_connections_than_a_fresh_solve():
    old = healthy("allgather", "dgx-a100", nodes=6, nominal=True, method="column-generation")
    fresh = healthy("allgather", old.topology, slow="n1.nic2=0.1")
    repair = synth.repair(old, slow="n1.nic2=0.1", method="warm-start")
    assert repair.changes.connections_changed == len(connections(old) ^ connections(repair.plan))
    assert repair.changes.connections_changed < len(connections(old) ^ connections(fresh)) / 2


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_every_collective_after_every_kind_of_change(collective, tmp_path):
    old = healthy(collective, **{"root": 4} if COLLECTIVES[collective].rooted else {})
    for change in ({"slow": "a1:net=0.2"}, {"fail": "b2:net"}, {"fail": "a0"}):
        repair = synth.repair(old, **change)
        assert repair.plan.topology.links == synth.load_topology(MACHINE, **change).links
        assert repair.link_algbw_GBps >= 0.95 * repair.bound.algbw_GBps and verifies(repair, tmp_path)
    assert repair.changes.removed_gpus == ("a0",) and repair.plan.demand.root in (None, 3)


@pytest.mark.parametrize("collective", ["allgather", "allreduce", "alltoall"])
def test_a_change_that_costs_nothing_keeps_everything(collective):
    changes = synth.repair(healthy(collective), slow="a0:a=0.99").changes
    assert (changes.data_kept, changes.connections_changed) == (1, 0)


@pytest.mark.parametrize("method", ["warm-start", "unchanged", "column-generation", "ring"])
def test_a_method_can_be_forced(method, tmp_path):
    old = healthy("allgather")
    repair = synth.repair(old, slow="a1:net=0.2", method=method)
    assert repair.method == method and verifies(repair, tmp_path)
    assert method != "unchanged" or connections(repair.plan) == connections(old)


def test_the_command_forces_a_method_or_says_why_not(tmp_path):
    plan = synth.solve(MACHINE, "allgather", target="plan").save(tmp_path / "old").plan

    def run(*options):
        return CliRunner().invoke(cli, ["repair", str(plan), "--out", str(tmp_path / "new"), *options])

    forced = run("--slow", "a1:net=0.2", "--method", "Warm_Start", "--json")
    assert json.loads(forced.stdout)["method"] == "warm-start"
    for method, why in (
        ("unchanged", "the GPUs of the old plan"),
        ("library", "a fault library"),
        ("x", "unknown method"),
    ):
        refused = run("--fail", "a0", "--method", method)
        assert refused.exit_code == 2 and why in refused.stderr


def test_the_plan_of_one_collective_has_no_group_demands():
    assert healthy("allgather").group_demands == []


@pytest.mark.parametrize("collective", ["allreduce", "scatter"])
def test_a_plan_that_another_program_wrote(collective, tmp_path):
    repair = synth.repair(tangled_plan(collective, 4, 3), slow="g2=0.5", time_limit=5)
    assert verifies(repair, tmp_path)


def test_a_node_goes_by_its_name_and_a_target_gets_its_files(tmp_path):
    old = healthy("allgather", "perlmutter", nodes=3)
    repair = synth.repair(old, fail="N1", target="msccl")
    assert repair.changes.removed_gpus == tuple(f"n1.gpu{k}" for k in range(4))
    exports = repair.save(tmp_path).exports
    assert len(exports) == 2 and all(synth.verify(path, ranks=8).chosen for path in exports)


def test_every_schedule_of_a_range_keeps_its_sizes(tmp_path):
    old = healthy("allgather", two_nodes(2), sizes="1MiB..1GiB")
    repair = synth.repair(old, fail="a0:net")
    before, after = ([(e.min_bytes, e.max_bytes) for e in plan.schedules] for plan in (old, repair.plan))
    assert before == after and len(before) > 1 and verifies(repair, tmp_path)


def test_a_plan_for_study_is_solved_afresh():
    machine = two_nodes(2)
    able = [replace(v, multicast=True, reduce=True) if v.name in ("a", "b") else v for v in machine.vertices]
    old = healthy("allreduce", replace(machine, vertices=tuple(able)), all_routes=True)
    repair = synth.repair(old, slow="a0:net=0.5")
    assert repair.plan.certificate.in_switch and repair.changes.data_kept == 0
    with pytest.raises(synth.InputError, match="gets no library"):
        synth.build_library(old)


def test_pairs_that_are_barred_stay_unused_although_they_have_routes():
    old, usable = healthy("allgather"), np.ones((6, 6), dtype=bool)
    usable[:2, 3:] = usable[3:, :2] = False
    plan = repaired(Initial(plan=old, usable=usable), MACHINE, Deadline(3)).plan
    assert all("a2" in pair for pair in connections(plan) if pair[0][0] != pair[1][0])


def test_the_command_writes_a_new_plan_and_leaves_the_old(tmp_path):
    old = saved(healthy("allgather"), tmp_path)
    before, rates = old.read_bytes(), tmp_path / "rates.csv"
    rates.write_text("from,to,rate\na0,net,5GB/s\n")

    def run(*arguments):
        return CliRunner().invoke(cli, ["repair", str(old), *map(str, arguments)])

    found = json.loads(run("--rates", rates, "--out", tmp_path / "new", "--json").stdout)
    assert found["bound_algbw_GBps"] == pytest.approx(55 * 2) and synth.verify(found["plan"]).ok
    assert found["changes"]["old_bound_algbw_GBps"] == pytest.approx(75 * 2) and found["exports"] == []
    assert "it cannot run" in run("--fail", "a0:net", "--out", tmp_path / "new").stdout
    for arguments, status, phrase in [
        (["--slow", "a0=0.5", "--out", tmp_path], 2, "holds the old plan"),
        ([], 2, "say what has changed"),
        (["--fail", "net"], 1, "cannot reach"),
        (["--fail", "nett"], 2, "did you mean net?"),
    ]:
        result = run(*arguments)
        assert result.exit_code == status and phrase in result.stderr
    assert old.read_bytes() == before


def test_a_root_that_is_gone():
    with pytest.raises(synth.NoScheduleError, match="the root, a1, is gone"):
        synth.repair(solved(MACHINE, "broadcast"), fail="a1")


def rates_in(text, folder):
    (folder / "rates").write_bytes(text.encode())
    return {MACHINE.resource_name(k): rate / 1e9 for k, rate in read_rates(folder / "rates", MACHINE).items()}


@pytest.mark.parametrize(
    "text",
    [
        "a0,net,2.5GB/s\nnet,a0,5GB/s\nb1,net,0",
        "\ufeffLink rates, by iperf, Monday\r\n\r\n"
        "From;To;Rate (GB/s)\r\nA0;NET;2,5\r\n;;\r\nnet;a0;5\r\nb1;net;0E+00\r\n",
        "Link rates, by iperf, Monday\na0 net 2,5GB/s\nnet a0 5GB/s\nb1 net dead",
        "rate (GB/s),to,from\n2.5,net,a0\n5,a0,net\n0,net,b1",
        "# measured\n0 net 20 Gb/s\nnet   a0   40Gbps\nb1 net down\n",
        "note\tbandwidth_Gbps\tdst\tsrc\n\t20\tnet\ta0\nagain\t40\ta0\tnet\n\t0\tnet\tb1\n",
        "| from | to | rate |\n|---|---|--:|\n"
        "| a0 | net | 2500 MB/s |\n| net | a0 | 5GB/s |\n| b1 | net | 0GB/s |",
    ],
)
def test_rates_as_people_save_them(text, tmp_path):
    assert rates_in(text, tmp_path) == {"a0 -> net": 2.5, "net -> a0": 5, "b1 -> net": 0, "net -> b1": 0}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "lists no link"),
        ("a0,net,5", "line 1: the rate '5' needs a unit"),
        ("a0,net,2,5GB/s", "decimals with a point"),
        ("a0;net;2,500MB/s", "ambiguous"),
        ("a0,b0,5GB/s", "no link leads from a0 to b0"),
        ("x0,nit,5GB/s\na0,net,1GB/s", "line 1: unknown GPU"),
        ("a0,net,1GB/s\na1,net", "line 2: a row needs"),
        ("a0,net,1GB/s\na0,net,2GB/s", "line 1 already gave"),
        ("a0,net,-1GB/s", "must be from"),
    ],
)
def test_rates_that_cannot_be_read(text, phrase, tmp_path):
    with pytest.raises(synth.InputError, match=phrase):
        rates_in(text, tmp_path)
