"""Small sizes, and ranges of sizes."""

from collections import Counter
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from machines import MAIN, machine
from pytest import approx
from xml_files import algo, block, ring, step

import synth
from synth.emit.lowering.channels import ChannelPolicy, assign_channels
from synth.emit.lowering.steps import lower
from synth.model.collective import Demand
from synth.model.routes import RoutePolicy
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.targets import TARGETS
from synth.model.transfers import Transfer
from synth.solvers.bounds.dual_bound import forwarding_bound
from synth.solvers.deadline import Deadline
from synth.solvers.quotient import Quotient
from synth.solvers.routing.time_indexed import fewest_rounds
from synth.tuning.params import LEAST_GAIN


@pytest.mark.parametrize(
    ("collective", "chunks", "steps", "rounds"),
    [("allgather", 1, 2, 2), ("allgather", 2, 2, 3), ("allgather", 6, 3, 7), ("alltoall", 3, 2, 8)],
)
def test_sccls_points_on_dgx1(collective, chunks, steps, rounds):
    proof = forwarding_bound(
        synth.load_topology("dgx-1", nominal=True),
        Demand.named(collective, 8),
        RoutePolicy.ONE_NIC,
        Deadline(),
    )
    quotient = Quotient(
        proof.active, proof.certificate.demand, proof.symmetries.semiregular_subgroup(False).generators()
    )
    wanted = Counter(dict.fromkeys(range(len(quotient.commodities)), chunks))
    found = fewest_rounds(quotient, 0, wanted, steps, 0.3, Deadline())
    assert found.rounds == rounds
    assert max(max(quotient.levels(column)) for column in found.counts) == steps


@pytest.mark.parametrize(("collective", "best"), [("allgather", 1200 / 7), ("alltoall", 75)])
def test_a_plan_needs_no_power_of_two(collective, best):
    assert synth.solve("dgx-1", collective, target="plan", nominal=True).link_algbw_GBps == approx(best)


def test_a_small_size_takes_the_short_way():
    """The fast way round is three hops and the slow link is one."""
    square = machine(4, [(0, 1, 100), (1, 2, 100), (2, 3, 100), (3, 0, 1)], latency_s=50e-6)
    small, large = (synth.solve(square, "allgather", size=size) for size in ("1KiB", "1GiB"))
    assert 100 < small.time_us < 115
    assert small.ranges[0].protocol == "LL"
    assert large.link_algbw_GBps > 0.99 * large.bound.algbw_GBps


def test_ll128_is_kept_to_links_that_are_safe_for_it():
    sizes = ("4MiB", "8MiB", "16MiB")
    plain = machine(8, [(gpu, "hub", 300) for gpu in range(8)], ["hub"])
    assert "LL128" not in {
        synth.solve(plain, "allreduce", size=s, effective=True).ranges[0].protocol for s in sizes
    }
    assert "LL128" in {
        synth.solve("dgx-a100", "allreduce", size=s, effective=True).ranges[0].protocol for s in sizes
    }


def test_neighbouring_shards_that_leave_together_are_one_message():
    """Rank 0 scatters through rank 1."""
    direct = [Transfer(0, 0, 1, 0, peer, 0, 1, False) for peer in (2, 3)]
    relayed = [Transfer(1, 1, peer, 0, peer, 0, 1, False) for peer in (2, 3)]
    schedule = Schedule(Demand.named("scatter", 4), (1, 0, 0, 0), Symmetry(4), (*direct, *relayed))
    channels = assign_channels(schedule, TARGETS["msccl"], ChannelPolicy(float("inf"), merge=True))
    gpus = lower(schedule, channels, TARGETS["msccl"], True, range(2))
    assert [each[:3] + each[5:6] for each in gpus[0].blocks[0].steps] == [("s", "i", 2, 2)]
    assert [b.steps[0][:3] + b.steps[0][5:6] for b in gpus[1].blocks] == [
        ("r", "s", 0, 2),
        ("s", "s", 0, 1),
        ("s", "s", 1, 1),
    ]


@pytest.mark.parametrize(
    ("target", "collective"), [("msccl", "allreduce"), ("msccl", "alltoall"), ("rccl", "reducescatter")]
)
def test_windows_cover_a_range_without_holes(tmp_path, target, collective):
    solution = synth.solve("dgx-a100", collective, sizes="1000..3GB", target=target)
    found = solution.to_json(solution.save(tmp_path))
    ranges = found["ranges"]
    assert (ranges[0]["min_bytes"], ranges[-1]["max_bytes"]) == (1000, 3 * 10**9)
    assert all(low["max_bytes"] + 1 == high["min_bytes"] for low, high in pairwise(ranges))
    assert len(ranges) > 1
    assert len(found["exports"]) <= TARGETS[target].max_files
    for size in (2**power for power in range(10, 32, 3)):
        for in_place in {False, collective != "alltoall"}:
            call = {"target": target, "size": size, "ranks": 8, "in_place": in_place}
            assert sum(synth.verify(path, **call).chosen for path in found["exports"]) == 1
    for each in ranges:
        header = ElementTree.parse(each["exports"][0]).getroot().attrib
        assert (int(header["minBytes"]), int(header["maxBytes"]) - (target == "msccl")) == (
            each["min_bytes"],
            each["max_bytes"],
        )
    assert synth.load_plan(found["plan"]).for_size(2**40).max_bytes == 3 * 10**9


@pytest.mark.parametrize("collective", MAIN)
def test_a_range_smaller_than_one_element_per_rank(collective):
    assert len(synth.solve("ring:3", collective, sizes=(1, 2)).ranges) == 1


def exchanges(partners, protocol, channels):
    """An in-place allgather. `partners` lists (peer, first shard sent, first received, shards, waits)."""
    gpus = []
    for rank in range(8):
        gpus.append([])
        for channel in range(channels):
            base = len(gpus[-1])
            for k, (peer, sent, received, shards, waits) in enumerate(partners(rank)):
                before = [(base + 2 * earlier + 1, 2**earlier - 1) for earlier in range(k)] if waits else []
                sends = [step("nop", wait=wait) for wait in before[:-1]]
                for n in range(shards):
                    wait = before[-1] if before and not n else (-1, -1)
                    sends.append(step("s", f"o{(sent + n) * channels + channel}", wait=wait))
                takes = [
                    step("r", dst=f"o{(received + n) * channels + channel}", signals=1) for n in range(shards)
                ]
                gpus[-1] += [block(sends, send=peer, chan=channel), block(takes, recv=peer, chan=channel)]
    return algo(gpus, "allgather", 8 * channels, inplace=1, proto=protocol, nchannels=channels)


def all_pairs(rank):
    return [(peer, rank, peer, 1, False) for peer in range(8) if peer != rank]


def doubling(rank):
    return [(rank ^ bit, rank & -bit, (rank ^ bit) & -bit, bit, True) for bit in (1, 2, 4)]


@pytest.mark.parametrize("size", ["1KiB", "64KiB", "1MiB", "16MiB"])
def test_no_slower_than_the_classic_algorithms(tmp_path, size):
    ours, path = (
        synth.solve("dgx-a100", "allgather", size=size, nominal=True).time_us,
        tmp_path / "classic.xml",
    )
    for protocol in ("LL", "LL128", "Simple"):
        classics = [exchanges(partners, protocol, n) for partners in (all_pairs, doubling) for n in (1, 4)]
        for text in [*classics, ring(list(range(8)), "allgather", 16, proto=protocol)]:
            path.write_text(text)
            theirs = synth.evaluate(path, "dgx-a100", size=size, nominal=True)
            assert theirs.errors == ()
            assert ours <= theirs.time_us * (1 + LEAST_GAIN)


def test_a_small_size_crosses_a_shared_nic_only_once():
    """The fewest hops would send each shard through a host's one NIC several times."""
    options = {"nodes": 4, "size": "32KiB", "layout": "in-place", "nominal": True}
    solution = synth.solve("ndv2", "allgather", **options)
    assert solution.link_algbw_GBps == approx(12.5 * 32 / 24)
    deep_trees = synth.solve("ndv2", "allgather", method="column-generation", **options)
    assert solution.time_us < 0.85 * deep_trees.time_us
