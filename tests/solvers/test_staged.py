"""Staged schedules on clusters with faults, held against the checker of plain schedules and closed forms."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from machines import MAIN

import synth
from synth.check.plans.schedule import _check_switches, check_schedule
from synth.check.verification import check_content
from synth.emit.lowering.channels import ChannelPolicy, assign_channels
from synth.emit.lowering.steps import lower
from synth.model.diagnostics import Diagnostics
from synth.model.router import Router
from synth.model.targets import PLAN
from synth.model.topology_document import topology_from_document
from synth.simulate.connections import RoutedTopology
from synth.simulate.event import EventSimulator
from synth.solvers.levels import Levels
from synth.solvers.staging.by_chunk import chunk_by_chunk

FABRICS = [
    {},
    {"fabric": "switch"},
    {"fabric": "rails-spine", "nodes_per_leaf": 3, "oversubscription": 2},
    {"fabric": "leaf-spine", "nodes_per_leaf": 2, "oversubscription": 4},
    {"fabric": "clos", "nodes_per_leaf": 2, "leaves_per_pod": 2},
]


def faulty_cluster(seed):
    draw = random.Random(seed)
    nodes, host = draw.randint(3, 11), draw.choice(["dgx-h100", "dgx-a100", "mi300x"])
    odd = draw.sample(range(nodes), 2)
    faults = [
        {"fail": f"n{odd[0]}.nic0"},
        {"slow": [f"n{each}.nic{draw.randrange(2)}={draw.uniform(0.05, 0.9):.2f}" for each in odd]},
        {"fail": f"n{odd[0]}.gpu1"},
        {"fail": f"n{odd[0]}.*"},
        {"slow": f"n{odd[0]}.gpu2:n{odd[0]}.{'gpu0' if host == 'mi300x' else 'nvswitch'}=0.1"},
    ]
    options = FABRICS[seed % len(FABRICS)] | draw.choice(faults)
    return synth.load_topology(host, nodes=nodes, node_gpus="0-3", **options)


def staged(topo, collective, **options):
    return synth.solve(topo, collective, target="plan", method="staged", **options)


def share(solution):
    return solution.algbw_GBps / solution.bound.algbw_GBps


@pytest.mark.parametrize("seed", range(30))
def test_every_transfer_of_the_stages_passes_the_plain_check(seed):
    topology, collective = faulty_cluster(seed), (*MAIN, "broadcast", "reduce")[seed % 6]
    schedule = staged(topology, collective, size="16MiB", max_chunks=64).plan.schedules[0].schedule
    plain, faults = replace(schedule, transfers=schedule.table), Diagnostics()
    check_schedule(plain, topology, Router(topology, PLAN.route_policy), faults)
    assert faults.messages() == []
    rank = seed % topology.gpus
    assert list(schedule.transfers_of(rank)) == list(plain.transfers_of(rank))


@pytest.mark.parametrize("collective", MAIN)
@pytest.mark.parametrize(
    "odd",
    [
        {"nodes": 17, "fail": "n3.nic1"},
        {"nodes": 17, "slow": "n3.nic1=0.3"},
        {"nodes": 17, "fail": "n3.gpu1:n3.nvswitch"},
        {"nodes": 19, "fabric": "leaf-spine", "nodes_per_leaf": 4, "oversubscription": 3},
    ],
)
def test_an_odd_machine_keeps_most_of_the_healthy_share(odd, collective):
    healthy = {key: value for key, value in odd.items() if key not in ("fail", "slow")} | {"nodes": 16}
    found = synth.solve("dgx-h100", collective, target="plan", **odd)
    assert found.method == "staged"
    assert share(found) >= 0.93 * share(staged("dgx-h100", collective, **healthy))


def test_a_healthy_allgather_is_along_the_rails_and_then_in_the_hosts():
    (entry,) = staged("dgx-h100", "allgather", nodes=4).plan.schedules
    assert entry.schedule.staged.outline() == ["allgather on 8 groups", "broadcast on 32 groups"]


def test_a_dead_nic_costs_allgather_an_eighth_and_allreduce_almost_nothing():
    """The odd host takes in all but its own part through 7 NICs. In an allreduce it need only be a leaf."""
    options = {"nodes": 40, "fail": "n7.nic2", "nominal": True}
    gather, reduce = (
        synth.solve("dgx-h100", each, target="plan", **options) for each in ("allgather", "allreduce")
    )
    assert gather.bound.algbw_GBps == pytest.approx(7 * 50 * 40 / 39)
    assert reduce.bound.algbw_GBps == pytest.approx((40 * 8 - 1) * 50 / (2 * 39))
    assert min(each.link_algbw_GBps / each.bound.algbw_GBps for each in (gather, reduce)) > 0.97


def test_a_plan_grows_with_the_gpus_and_not_with_their_square():
    small, large = (staged("dgx-h100", "allgather", nodes=nodes, fail="n0.nic1") for nodes in (17, 136))
    assert len(large.plan_json) < 12 * len(small.plan_json)
    assert check_content(large.plan_json.encode(), None).diagnostics.messages() == []


@pytest.mark.parametrize("collective", ["allreduce", "alltoall"])
def test_a_saved_plan_is_evaluated_repaired_and_drawn(collective, tmp_path):
    machine = {"nodes": 17, "slow": "n3.nic1=0.3"}
    solution = synth.solve("dgx-h100", collective, target="plan", **machine)
    plan = solution.save(tmp_path).plan
    assert synth.evaluate(plan, "dgx-h100", **machine).time_us == pytest.approx(solution.time_us)
    repaired = synth.repair(plan, slow="n5.nic4=0.1")
    unrepaired = synth.evaluate(plan, repaired.plan.topology)
    assert repaired.method == "staged" and unrepaired.time_us > 3 * repaired.time_us
    synth.save_report(solution, report=tmp_path / "report.html")
    assert "hops" in (tmp_path / "report.html").read_text()


def test_levels_are_found_in_a_flat_graph_with_shuffled_ranks():
    gpus = [f"g{k}" for k in range(24)]
    links = [(gpu, f"host{k // 4}", 300) for k, gpu in enumerate(gpus)]
    links += [(gpu, f"nic{k}", 25) for k, gpu in enumerate(gpus)]
    links += [(f"nic{k}", f"leaf{k // 12}", 2.5 if k == 5 else 25) for k in range(24)]
    links += [("leaf0", "spine", 50), ("leaf1", "spine", 50)]
    random.Random(0).shuffle(gpus)
    switches = sorted({end for link in links for end in link[:2]} - set(gpus))
    entries = [{"from": a, "to": b, "bandwidth": f"{rate}GB/s"} for a, b, rate in links]
    topology = topology_from_document({"gpus": gpus, "switches": switches, "links": entries})
    number = np.array([int(gpu[1:]) for gpu in gpus])
    for group, size in zip(Levels.of(topology).groups, (4, 12), strict=True):
        assert np.array_equal(group[:24, None] == group[:24], number[:, None] // size == number // size)
    found = staged(topology, "allreduce")
    assert found.link_algbw_GBps == pytest.approx(50, rel=0.02)  # the buffer crosses once in each direction


@pytest.mark.parametrize("collective", ["allgather", "reducescatter", "allreduce", "broadcast"])
def test_two_sites_come_close_to_the_bound_with_latency(collective):
    found = staged("dgx-h100", collective, nodes=4, sites=2, site_rate="400Gb/s", site_latency="10ms")
    crossing = 2**30 * (0.5 if collective in ("allgather", "reducescatter") else 1)
    assert found.bound.latency_time_us == pytest.approx(10_000 + crossing / 50e3, rel=1e-3)
    assert 1 < found.time_us / found.bound.latency_time_us < 1.2


def test_a_tree_of_aggregating_switches_beats_any_schedule_without_them():
    machine = {"nodes": 6, "fabric": "leaf-spine", "nodes_per_leaf": 2}
    found = staged("dgx-h100", "allreduce", all_routes=True, sharp=True, **machine)
    assert (
        found.algbw_GBps > 1.1 * synth.bound("dgx-h100", "allreduce", all_routes=True, **machine).algbw_GBps
    )
    assert sum("in switches" in each for each in found.plan.schedules[0].schedule.staged.outline()) == 4

    plain_spine = tuple(
        replace(v, reduce=False) if v.name == "spine" else v for v in found.plan.topology.vertices
    )
    proof = replace(found.plan.certificate, topology=replace(found.plan.topology, vertices=plain_spine))
    faults = Diagnostics()
    _check_switches(
        found.plan.schedules[0].schedule,
        replace(found.plan, certificate=proof),
        Router(proof.topology, proof.route_policy),
        faults,
    )
    assert "branches where no switch can" in faults.messages()[0]


@pytest.mark.parametrize("collective", ["allgather", "reducescatter", "allreduce"])
def test_the_flows_agree_with_a_simulation_of_every_message(collective):
    """Chunks can take only so many channels and passes, so the event simulator is the slower."""
    found = staged("dgx-h100", collective, nodes=4)
    schedule, topology = chunk_by_chunk(found.plan.schedules[0].schedule), found.plan.topology
    channels = assign_channels(schedule, PLAN, ChannelPolicy(phases_apart=True))
    gpus = lower(schedule, channels, PLAN, False, range(topology.gpus), ())
    machine = RoutedTopology(topology, Router(topology, PLAN.route_policy).routes(), schedule.symmetry)
    simulator = EventSimulator(gpus, schedule.chunks, machine, lambda size_bytes: 64)
    assert simulator.predict(2**30, PLAN.protocols[0]).time_us == pytest.approx(found.time_us, rel=0.08)


def test_a_runtime_gets_the_stages_chunk_by_chunk():
    found = synth.solve("dgx-h100", "allgather", nodes=3, slow="n0.nic1=0.5", method="staged")
    assert found.exports and found.link_algbw_GBps > 0.85 * found.bound.algbw_GBps


def test_a_workload_of_one_collective_is_staged_too(tmp_path):
    path = tmp_path / "step.json"
    entry = {"name": "dp", "collective": "allreduce", "size": "1GiB", "groups": [list(range(136))]}
    path.write_text(json.dumps({"collectives": [entry]}))
    found = synth.solve("dgx-h100", workload=path, nodes=17, fail="n0.nic1")
    plan = found.save(tmp_path / "out").plan
    assert found.method == "staged" and synth.verify(plan).ok
    assert synth.evaluate(plan, found.plan.topology).time_us == pytest.approx(found.time_us)


def test_a_machine_without_rails_is_told_so():
    with pytest.raises(synth.InputError, match="rails on which every host reaches every other"):
        staged("dgx-a100", "allgather", nodes=6, fabric="ring")


def test_hosts_behind_a_slow_uplink_send_and_receive_an_allreduce_once():
    machine = {"nodes": 18, "fabric": "leaf-spine", "nodes_per_leaf": 2, "slow": "leaf3:spine=0.1"}
    found = staged("dgx-h100", "allreduce", nominal=True, **machine)
    assert found.link_algbw_GBps == pytest.approx(2 * 8 * 50 * 0.1, rel=0.01)


@pytest.mark.parametrize("collective", ["allgather", "allreduce"])
def test_unequal_sites_come_close_too(collective):
    found = staged("dgx-h100", collective, sites="12,5", site_rate="400Gb/s", site_latency="10ms")
    assert found.time_us < 1.2 * found.bound.latency_time_us


def test_stages_that_break_an_incast_limit_give_way_to_the_other_methods(tmp_path):
    (path := tmp_path / "narrow.yaml").write_text("incast: 2\n")
    machine = {"nodes": 65, "node_gpus": "0-1", "transport": path}
    assert synth.solve("dgx-h100", "allgather", target="plan", **machine).method != "staged"
    with pytest.raises(synth.InputError, match="needs an incast limit of"):
        staged("dgx-h100", "allgather", **machine)


def test_a_time_limit_that_has_passed_still_gives_whole_stages():
    machine = {"nodes": 17, "fail": "n0.nic1", "target": "plan"}
    assert share(synth.solve("dgx-h100", "allreduce", time_limit=1e-3, **machine)) > 0.8


def test_an_alltoall_is_not_staged_on_a_rail_whose_ends_have_no_route():
    links = [{"from": "b", "to": end, "bandwidth": "10GB/s"} for end in "ac"]
    path = topology_from_document({"gpus": ["b", "a", "c"], "links": links})
    assert synth.solve(path, "alltoall", target="plan").method != "staged"
