"""The compact form agrees with the expanded one: groups, routes, proofs, verdicts and times."""

import dataclasses
import json
import random
from collections import Counter

import numpy as np
import pytest
from machines import GB, a100_links, shuffled, torus_links

import synth
from synth.check.bounds.certificate import proven_bytes_per_s
from synth.check.plans.schedule import check_schedule
from synth.emit.lowering.channels import ChannelPolicy, assign_channels
from synth.emit.lowering.steps import lower
from synth.model.certificate import Certificate
from synth.model.collective import Demand
from synth.model.diagnostics import Diagnostics
from synth.model.router import Router, runtime_routes
from synth.model.routes import RoutePolicy
from synth.model.symmetry import Symmetry
from synth.model.targets import PLAN
from synth.simulate.connections import RoutedTopology
from synth.simulate.event import EventSimulator
from synth.simulate.fixed_step import FixedStepSimulator, Stream
from synth.simulate.traffic import Traffic
from synth.solvers.symmetry.colouring import ColouredGraph
from synth.solvers.symmetry.groups import folded_group

ROUTING = RoutePolicy.NEAR_NICS
MACHINES = {
    "rails": lambda: synth.load_topology("dgx-a100", nodes=6),
    "clos": lambda: synth.load_topology(
        "perlmutter", nodes=12, fabric="clos", nodes_per_leaf=2, leaves_per_pod=3
    ),
    "one NIC a host": lambda: synth.load_topology("ndv2", nodes=5),
    "flat": lambda: shuffled(a100_links(5)),
    "torus": lambda: shuffled(torus_links(6, 8)),
}


def symmetry_of(topology):
    graph = ColouredGraph.of(topology, np.arange(len(topology.links)), Router(topology, ROUTING).own_nics)
    return folded_group(graph, small=0).symmetry(topology.gpus, len(topology.vertices))


def test_carrying_follows_a_generator_that_overflows_into_another():
    """Turns of a ring of 12, by 4 and by 1: four single turns make the first generator."""
    ranks = np.arange(12)
    turns = Symmetry(12, (tuple((ranks + 4) % 12), tuple((ranks + 1) % 12)), (3, 4))
    assert turns.is_sound
    for source, target in np.ndindex(12, 12):
        assert (turns.act(ranks, source, target) == (ranks + target - source) % 12).all()


@pytest.mark.parametrize(
    ("generators", "orders"),
    [
        ([(1, 0, 2, 3)], [2]),
        ([(1, 2, 3, 0)], [2]),
        ([(1, 0, 3, 2)] * 2, [2, 2]),
        ([(1, 2, 3, 0), (1, 0, 3, 2)], [2, 2]),
    ],
)
def test_what_is_no_free_commutative_group_is_unsound(generators, orders):
    assert not Symmetry(4, tuple(generators), tuple(orders)).is_sound


@pytest.mark.parametrize(
    ("build", "elements"),
    [
        (lambda: shuffled(a100_links(40)), 320),
        (lambda: shuffled(torus_links(6, 8, 10)), 480),
        (lambda: synth.load_topology("dgx-h100", nodes=48, fabric="clos", leaves_per_pod=4), 384),
        (lambda: synth.load_topology("dgx-a100", nodes=9, slow=["n*.nic0=0.5"]), 9),
        (lambda: synth.load_topology("dgx-a100", nodes=9, slow=["n0.nic0=0.5"]), 1),
    ],
)
def test_the_group_is_found_in_the_graph(build, elements):
    symmetry = symmetry_of(build())
    assert (len(symmetry), symmetry.is_sound) == (elements, True)


@pytest.mark.parametrize("name", MACHINES)
def test_the_representatives_routes_give_all_the_others(name):
    topology = MACHINES[name]()
    few, whole = runtime_routes(topology, ROUTING, symmetry_of(topology)), runtime_routes(topology, ROUTING)
    assert len(few) * 5 <= len(whole)
    probe = np.random.default_rng(0).random(len(topology.links))
    expanded, carried = few.expanded(), few.links_from(few.find(whole.src, whole.dst), whole.src)
    assert expanded.between == whole.between
    assert expanded.latency_s == pytest.approx(whole.latency_s)
    for links in (expanded.links, carried):
        assert links.row_sums(probe) == pytest.approx(whole.links.row_sums(probe))


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.parametrize("collective", ["allgather", "reducescatter", "allreduce", "alltoall"])
def test_random_weights_prove_the_same_with_and_without_the_symmetry(name, collective):
    topology = MACHINES[name]()
    few, whole = runtime_routes(topology, ROUTING, symmetry_of(topology)), runtime_routes(topology, ROUTING)
    orbit, draw = few.symmetry.resource_orbit, np.random.default_rng(1)
    for zeros in (0.0, 0.5):
        weights = (draw.random(orbit.max() + 1) * (draw.random(orbit.max() + 1) > zeros))[orbit]
        certificate = Certificate(
            topology=topology,
            demands=(Demand.named(collective, topology.gpus),),
            route_policy=ROUTING,
            weights=weights,
            bytes_per_s=0.0,
        )
        assert proven_bytes_per_s(certificate, few) == pytest.approx(proven_bytes_per_s(certificate, whole))


def test_a_certificate_cannot_hide_a_link_behind_a_false_symmetry(tmp_path):
    path = synth.solve("ring:144", "allgather", target="plan").save(tmp_path).certificate
    document = json.loads(path.read_text())
    assert document["symmetry"] and synth.verify(path).ok
    document["topology"]["links"][70]["bandwidth"] = "500GB/s"
    path.write_text(json.dumps(document))
    assert "does not leave the machine as it is" in synth.verify(path).errors[0]


def faults_of(schedule, topology):
    faults = Diagnostics()
    check_schedule(schedule, topology, runtime_routes(topology, ROUTING), faults)
    return {message.partition(":")[0] for message in faults.messages()}


@pytest.mark.parametrize("collective", ["allgather", "allreduce", "alltoall"])
def test_the_verdict_is_that_of_the_expanded_schedule(collective):
    plan = synth.solve("perlmutter", collective, nodes=3, target="plan", method="column-generation").plan
    schedule, draw = plan.schedules[0].schedule, random.Random(0)
    assert len(schedule.symmetry) == 12
    assert not faults_of(schedule, plan.topology) and not faults_of(schedule.expanded(), plan.topology)
    own = Counter(schedule.transfers_of(5))
    assert own == Counter(t for t in schedule.expanded().transfers if 5 in (t.src, t.dst))
    for _ in range(8):
        transfers = list(schedule.transfers)
        del transfers[draw.randrange(len(transfers))]
        broken = dataclasses.replace(schedule, transfers=tuple(transfers))
        assert (
            faults_of(broken, plan.topology)
            == faults_of(broken.expanded(), plan.topology)
            == {"wrong result"}
        )


@pytest.mark.parametrize(
    ("topo", "collective", "size", "options"),
    [
        ("dgx-a100", "allgather", "512MiB", {"nodes": 3}),
        ("dgx-a100", "allreduce", "384MiB", {"nodes": 3}),
        ("torus:4x4", "alltoall", "256MiB", {}),
        ("perlmutter", "reducescatter", "256MiB", {"nodes": 4, "slow": ["n0.nic0=0.3"]}),
    ],
)
def test_both_simulators_agree_on_both_forms(topo, collective, size, options):
    options = options | {"nominal": True, "method": "column-generation"}
    solution = synth.solve(topo, collective, size=size, target="plan", max_chunks=32, **options)
    topology, entry = solution.plan.topology, solution.plan.schedules[0]
    compact, routes = entry.schedule, runtime_routes(topology, ROUTING)
    channels, predictions = assign_channels(compact, PLAN, ChannelPolicy()), []
    for schedule, copies in ((compact, 1), (compact.expanded(), len(compact.symmetry))):
        machine, channel = (
            RoutedTopology(topology, routes, schedule.symmetry),
            np.repeat(channels.channel, copies),
        )
        gpus = lower(compact, channels, PLAN, True, schedule.symmetry.representatives)
        stream = Stream.of_plan(Traffic.of(schedule, channel, machine), schedule.chunks, lambda _: 1)
        in_arrays = FixedStepSimulator([stream], machine)
        for simulator in (EventSimulator(gpus, schedule.chunks, machine), in_arrays):
            predictions.append(simulator.predict(entry.size_bytes, PLAN.protocols[0]))
    for other in predictions[1:]:
        assert other.link_time_s == pytest.approx(predictions[0].link_time_s)
        assert other.time_s == pytest.approx(predictions[0].time_s, rel=0.03)
    assert predictions[2].time_s == pytest.approx(predictions[0].time_s, rel=0.01)
    assert predictions[0].link_algbw_GBps * GB <= solution.plan.certificate.bytes_per_s * (1 + 1e-9)
