"""The quality of whole solves. Link loads are recounted from the XML."""

import random
from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from machines import MAIN, ROOTED, machine, random_graph, random_switched, star
from pytest import approx
from xml_files import sent_shares

import synth
from synth.model.topology import Link


def a100_link_limit_GBps(text):
    """NVLink at 300 GB/s inside a node, and a NIC of 25 for each GPU on its own rail."""
    seconds = Counter()
    for (src, dst), share in sent_shares(text).items():
        inside = src // 8 == dst // 8
        assert inside or src % 8 == dst % 8
        for end in (("out", src), ("in", dst)):
            seconds[inside, end] += share / (300 if inside else 25)
    return 1 / max(seconds.values())


def direct_link_limit_GBps(text, topology):
    rates = {(link.src, link.dst): link.bytes_per_s / 1e9 for link in topology.links}
    return min(rates[pair] / share for pair, share in sent_shares(text).items())


@pytest.mark.parametrize("collective", MAIN)
@pytest.mark.parametrize("nodes", [1, 2, 3, 4, 8])
def test_a100_clusters(nodes, collective):
    solution = synth.solve("dgx-a100", collective, nodes=nodes, nominal=True)
    bound = solution.bound.algbw_GBps
    for file in solution.exports:
        assert a100_link_limit_GBps(file.text) == approx(solution.link_algbw_GBps)
    assert 0.99 * bound <= solution.link_algbw_GBps <= bound * (1 + 1e-9)
    assert 0.85 * bound <= solution.algbw_GBps < solution.link_algbw_GBps


@pytest.mark.parametrize("collective", MAIN)
def test_dgx1(collective):
    solution = synth.solve("dgx-1", collective, nominal=True)
    limit = direct_link_limit_GBps(solution.exports[0].text, solution.plan.topology)
    assert limit >= 0.98 * solution.bound.algbw_GBps


@pytest.mark.parametrize("target", ["msccl-azure", "rccl"])
@pytest.mark.parametrize("collective", MAIN)
def test_tighter_loaders_keep_the_bandwidth(target, collective):
    solution = synth.solve("dgx-a100", collective, nodes=2, target=target, nominal=True)
    for file in solution.exports:
        assert a100_link_limit_GBps(file.text) >= 0.98 * solution.bound.algbw_GBps
        root = ElementTree.fromstring(file.text)
        assert root.get("coll") == collective
        assert max(map(len, root.iter("tb"))) <= 64
        if target == "rccl":
            assert max(map(len, root)) <= 64
            assert {step.get("type") for step in root.iter("step")} <= {"s", "r", "cpy", "re", "nop"}


def test_allreduce_with_one_slow_gpu():
    """Reduce-scatter and then allgather would give 85.7."""
    solution, sent, received = synth.solve(star(150, *[300] * 7), "allreduce"), Counter(), Counter()
    for (src, dst), share in sent_shares(solution.exports[0].text).items():
        sent[src] += share
        received[dst] += share
    assert min((300 if gpu else 150) / max(sent[gpu], received[gpu]) for gpu in range(8)) >= 145
    assert solution.algbw_GBps > 125


@pytest.mark.parametrize("seed", range(16))
def test_random_small_graphs(seed, tmp_path):
    graph, collective = random_graph(200 + seed), (MAIN + ROOTED)[seed % 8]
    solution = synth.solve(graph, collective, root=seed % graph.gpus if collective in ROOTED else None)
    saved, bound = solution.save(tmp_path), solution.bound.algbw_GBps
    assert all(synth.verify(path).ok for path in (saved.plan, saved.certificate, *saved.exports))
    assert solution.algbw_GBps < solution.link_algbw_GBps <= bound * (1 + 1e-9)
    assert solution.link_algbw_GBps >= 0.95 * bound
    for file in solution.exports:
        assert direct_link_limit_GBps(file.text, graph) == approx(solution.link_algbw_GBps)


@pytest.mark.parametrize("collective", ["allgather", "allreduce", "alltoall"])
def test_an_irregular_graph_of_24(collective):
    graph = random_graph(7, gpus=24, duplex=True, extra=50)
    solution = synth.solve(graph, collective, layout="out-of-place")
    assert direct_link_limit_GBps(solution.exports[0].text, graph) >= 0.95 * solution.bound.algbw_GBps


@pytest.mark.parametrize("seed", range(12))
def test_small_sizes_never_beat_the_latency_bound(seed):
    graph, size = random_switched(seed), random.Random(seed).choice([1, 480, 61440, 2**22])
    solution = synth.solve(graph, (MAIN + ROOTED)[seed % 8], size=size, all_routes=seed % 3 == 0)
    assert solution.time_us > solution.bound.latency_time_us >= solution.bound.time_us


@pytest.mark.parametrize("seed", range(4))
def test_study_plans_meet_their_bound(seed, tmp_path):
    solution = synth.solve(random_switched(seed), MAIN[seed], all_routes=True)
    assert solution.link_algbw_GBps >= 0.98 * solution.bound.algbw_GBps
    assert not solution.exports
    assert "No runtime can follow" in solution.notes[0]
    saved = solution.save(tmp_path)
    assert synth.evaluate(saved.plan, solution.plan.topology).time_us == approx(solution.time_us)


def shuffled(topology, seed):
    new = random.Random(seed).sample(range(topology.gpus), topology.gpus)
    new += range(topology.gpus, len(topology.vertices))
    links = [Link(new[k.src], new[k.dst], k.bytes_per_s, k.latency_s, k.kind) for k in topology.links]
    vertices = [vertex for _, vertex in sorted(zip(new, topology.vertices, strict=True))]
    return replace(topology, name="unnamed", vertices=tuple(vertices), links=tuple(links))


@pytest.mark.parametrize(("name", "nodes"), [("dgx-a100", 4), ("torus:3x5", 1)])
def test_symmetry_is_found_in_shuffled_ranks(name, nodes):
    graph = shuffled(synth.load_topology(name, nodes=nodes, nominal=True), seed=1)
    solution = synth.solve(graph, "allgather", size="16GiB", target="plan", method="column-generation")
    assert len(solution.plan.schedules[0].schedule.symmetry) == graph.gpus
    assert (
        solution.link_algbw_GBps
        >= 0.99 * synth.bound(name, "allgather", nodes=nodes, nominal=True).algbw_GBps
    )


def test_more_peers_than_blocks_become_a_deeper_tree():
    solution = synth.solve("switch:64", "allgather", layout="in-place", nominal=True)
    assert max(map(len, ElementTree.fromstring(solution.exports[0].text))) <= 108
    assert solution.link_algbw_GBps == approx(300 * 64 / 63)


def test_a_hub_with_too_many_spokes_is_sent_to_the_plan():
    hub = machine(60, [(0, spoke, 10) for spoke in range(1, 60)])
    with pytest.raises(synth.NoScheduleError, match=r"peers.*--target plan"):
        synth.solve(hub, "allgather")


@pytest.mark.parametrize(
    ("name", "collective", "chunks"), [("ring:5", "allreduce", 1), ("ring:6", "allgather", 6)]
)
def test_chunks_divide_power_of_two_calls_where_the_ranks_allow(name, collective, chunks):
    root = ElementTree.fromstring(synth.solve(name, collective).exports[0].text)
    per_part, rest = divmod(int(root.get("nchunksperloop")), chunks)
    assert rest == 0
    assert per_part.bit_count() == 1


@pytest.mark.parametrize("size", ["100MB", "1GB", 4096, 8 * 4 * 12345])
def test_the_runtime_takes_the_size_that_was_asked_for(size, tmp_path):
    saved = synth.solve("dgx-1", "reducescatter", size=size).save(tmp_path)
    for in_place, path in zip((True, False), saved.exports, strict=True):
        assert synth.verify(path, size=size, ranks=8, in_place=in_place).chosen


@pytest.mark.parametrize("collective", ROOTED)
def test_a_rooted_collective_is_never_exported(collective):
    solution = synth.solve("ring:4", collective, root=2, size="1MiB")
    assert solution.exports == ()
    assert solution.plan.demand.root == 2
    assert "every root" in solution.notes[0]


def test_a_time_limit_still_gives_a_verified_schedule(tmp_path):
    graph = random_graph(3, gpus=12, extra=40)
    for collective in MAIN:
        solution = synth.solve(graph, collective, time_limit=1e-6)
        assert solution.time_limit_reached
        assert (
            solution.algbw_GBps
            < synth.bound(graph, collective).algbw_GBps
            <= solution.bound.algbw_GBps * (1 + 1e-9)
        )
        assert synth.verify(solution.save(tmp_path).plan).ok


def test_tighter_limits_are_kept_and_priced():
    solution = synth.solve("dgx-a100", "allreduce", max_channels=1, max_blocks=16, nominal=True)
    root = ElementTree.fromstring(solution.exports[0].text)
    assert (root.get("nchannels"), max(map(len, root)) <= 16) == ("1", True)
    free_us = synth.solve("dgx-a100", "allreduce", nominal=True).time_us
    assert solution.time_us > 1.5 * free_us
    assert f"{free_us:,.1f} us without them" in solution.notes[-1]
