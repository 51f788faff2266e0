"""Ours against the baselines where they come closest, and the parts that keep it level with them."""

from dataclasses import replace

import pytest
from baseline_settings import evaluator_for, faults_of, setting
from machines import random_switched

import synth
from synth.comparison.tuning import tuned_baseline
from synth.emit.msccl.reader import read_xml
from synth.model.collective import Demand
from synth.model.diagnostics import Diagnostics
from synth.model.targets import TARGETS
from synth.solvers.baselines import textbook
from synth.solvers.baselines.cluster import Cluster
from synth.solvers.baselines.flows import by_depth, in_instances, recut
from synth.solvers.deadline import Deadline
from synth.solvers.proposal import Goal
from synth.solvers.routing.selection import PathSelection
from synth.tuning.floors import Floor, link_time_s, longest_chain


@pytest.mark.parametrize(
    ("topo", "options", "collective", "size", "baseline", "behind"),
    [
        ("dgx-a100", {"nodes": 2}, "allgather", 2**28, "hierarchical", 0.01),
        (
            "ndv2",
            {},
            "allgather",
            2**26,
            "ring",
            0.035,
        ),  # its 384 chunks do not divide the size
        (random_switched(3), {}, "reducescatter", 2**12, "taccl", 0.015),
    ],
    ids=["hierarchical", "six rings", "order"],
)
def test_ours_is_level_with_a_close_baseline(topo, options, collective, size, baseline, behind):
    found = synth.compare(topo, collective, size=size, baselines=baseline, nominal=True, **options)
    assert found.times_ours(found.entries[1], size) >= 1 / (1 + behind)
    assert (found.solution.ranges[0].chunks // found.solution.problem.demand.parts).bit_count() == 1


def test_instances_in_lockstep_keep_ours_near_taccl_on_an_irregular_graph():
    """TACCL is no seed of ours, and is 3% faster here. A wave of pieces would be 9% behind it."""
    found = synth.compare(random_switched(9), "allreduce", size=2**18, baselines="taccl")
    assert found.times_ours(found.entries[1], 2**18) >= 1 / 1.035


@pytest.mark.parametrize("collective", ["allgather", "reducescatter", "allreduce"])
def test_six_rings_are_recut_into_a_power_of_two(collective):
    cluster, demand = setting("ndv2", collective)
    rings = in_instances(next(textbook.ring(cluster, demand)), 2)
    cut = recut(rings, (512,) * 8)
    assert (rings.shares, faults_of(cluster, cut)) == ((12,) * 8, [])
    assert {transfer.chunks for transfer in cut.transfers} == {42, 43}


def test_rounds_by_depth_are_the_fewest_and_stay_correct():
    cluster, demand = setting("ring:5", "allreduce")
    ring = next(textbook.ring(cluster, demand))
    serial = replace(ring, transfers=tuple(t._replace(round=k) for k, t in enumerate(ring.transfers)))
    assert faults_of(cluster, by_depth(serial)) == []
    assert by_depth(serial).transfers[-1].round + 1 == 2 * 4


@pytest.mark.parametrize("algorithm", [textbook.direct, textbook.halving_doubling, textbook.hierarchical])
def test_on_a_turned_cluster_one_rank_stands_for_all(algorithm):
    cluster, demand = setting("perlmutter", "allreduce", nodes=4, fabric="switch")
    for form in algorithm(Cluster(cluster.network, rotates_gpus=True), demand):
        assert (len(form.symmetry), faults_of(cluster, form)) == (16, [])


@pytest.mark.parametrize("size", [2**10, 2**18, 2**22])
def test_no_algorithm_beats_its_floor(size):
    topology, target = synth.load_topology("switch:4"), TARGETS["msccl"]
    evaluator = evaluator_for(topology, Demand.named("allreduce", 4), target)
    selection = PathSelection(evaluator.variant, evaluator.fits, Deadline())
    proposals = list(selection.select_paths(size)[Goal.TEXTBOOK])
    assert len(proposals) > 3
    for proposal in proposals:
        schedule, best = proposal.schedules[0], tuned_baseline(evaluator, "any", proposal.schedules, size)
        machine = evaluator.machine(schedule)
        floor = Floor(link_time_s(schedule, machine, size), *longest_chain(schedule, machine))
        assert floor.link_time_s < floor.time_s(best.protocol, evaluator.problem) <= best.prediction.time_s


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ('s="0"', 's="0400"'),
        ('cnt="1"', 'cnt="-1"'),
        ("<tb ", '<tb id="9"><step s="0"></step></tb><tb '),
        ("</tb>", '<x><step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" STEP/></x></tb>'),
        ("</tb>", '<step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" STEP/>' * 1030 + "</tb>"),
    ],
    ids=["sound", "octal", "negative", "mixed", "nested", "crowded"],
)
def test_steps_read_in_bulk_are_those_read_one_by_one(old, new):
    text = synth.solve("ring:4", "allreduce", size="1KiB").exports[0].text
    assert old in text
    text = text.replace(old, new.replace("STEP", 'cnt="1" depid="-1" deps="-1" hasdep="0"'), 1)
    bulk, single = Diagnostics(), Diagnostics()
    program = read_xml(text.encode(), None, bulk)[0]
    assert program.gpus == read_xml(text.replace('"/>', '" />').encode(), None, single)[0].gpus
    assert bulk.messages() == single.messages()


def test_a_tiny_call_is_no_slower_than_one_of_twice_the_size():
    """Fewest hops would cross each NIC eight times as often, which TACCL's schedule beats by 7%."""
    small, larger = (
        synth.solve("ndv2", "allgather", nodes=4, size=s, nominal=True).time_us for s in ("4KiB", "8KiB")
    )
    assert small <= larger
