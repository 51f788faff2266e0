import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import synth
from synth.cli import cli
from synth.model.collective import ALLTOALLV, COLLECTIVES, Demand
from synth.model.topology_document import topology_from_document
from synth.model.workload import Call
from synth.stock import StockModel
from synth.stock.rings import pack_rings

GIB = 2**30
MEASURED = Path("/work/shared/data/measured")


def stock(topo, collective, size=GIB, **machine):
    topology = synth.load_topology(topo, **machine)
    return StockModel(topology).call(Demand.named(collective, topology.gpus), size)


def flat(gpus, links, switches=()):
    links = [{"from": a, "to": b, "bandwidth": f"{rate}GB/s"} for a, b, rate in links]
    return topology_from_document({"gpus": list(gpus), "switches": list(switches), "links": links})


def link_GBps(found, sent_bytes):
    return sent_bytes / found.link_time_us / 1e3


def test_rings_use_both_directions_of_a_cycle():
    square = flat("abcd", [("a", "b", 10), ("b", "c", 10), ("c", "d", 10), ("d", "a", 10)])
    assert link_GBps(stock(square, "allgather"), 0.75 * GIB) == pytest.approx(20)


@pytest.mark.parametrize("topo", ["dgx-1", "mi300x", "torus:4x4"])
def test_rings_fill_a_gpus_direct_links(topo):
    topology = synth.load_topology(topo)
    total = sum(link.bytes_per_s for link in topology.links if link.src == 0 and link.dst < topology.gpus)
    assert link_GBps(stock(topology, "broadcast"), GIB) == pytest.approx(total / 1e9)


def test_packed_rings_enter_and_leave_every_gpu_once():
    rng = random.Random(1)
    for count in range(3, 12):
        pairs = [(k, (k + 1) % count) for k in range(count)] + [
            rng.sample(range(count), 2) for _ in range(count)
        ]
        rates = {(a, b): 1.0 + (a + b) % 2 for pair in pairs for a, b in (pair, pair[::-1])}
        shares = pack_rings(list(range(count)), rates, closed=True)
        for end in (0, 1):
            assert np.bincount([pair[end] for pair in shares], list(shares.values())) == pytest.approx(
                [1] * count
            )


def test_a_flat_file_of_two_hosts_uses_every_nic():
    links = [(gpu, "left" if gpu < "e" else "right", 300) for gpu in "abcdefgh"]
    topology = flat("abcdefgh", links + [(gpu, "net", 10) for gpu in "abcdefgh"], ["left", "right", "net"])
    assert link_GBps(stock(topology, "allgather"), 7 / 8 * GIB) == pytest.approx(40)


def test_without_a_ring_or_a_path_there_is_a_reason():
    star = flat("abcdefg", [(*pair, 10) for pair in ["ab", "ac", "ad", "be", "cf", "dg"]])
    found = stock(star, "allgather")
    assert (found.time_us, found.how) == (None, "no ring through the GPUs was found")
    assert stock(flat("abcde", [(*pair, 10) for pair in ["ab", "bc", "cd", "de"]]), "allgather").time_us
    assert "no path" in stock(star, "alltoall").how


@pytest.mark.parametrize(
    ("topo", "collective", "size", "machine", "expected"),
    [
        ("dgx-a100", "allreduce", 2**10, {}, "Ring LL"),
        ("dgx-a100", "allreduce", GIB, {}, "Ring Simple"),
        ("dgx-a100", "allreduce", 2**20, {"nodes": 4}, "Tree LL128"),
        ("dgx-h100", "allreduce", GIB, {}, "NVLS Simple"),
        ("dgx-h100", "allreduce", GIB, {"gpus": "0-3"}, "Ring Simple"),
        ("dgx-h100", "allreduce", GIB, {"nodes": 2}, "NVLSTree Simple"),
        ("dgx-h100", "allgather", 2**16, {"nodes": 16, "node_gpus": "0"}, "PAT Simple"),
    ],
)
def test_it_chooses_as_nccl_does(topo, collective, size, machine, expected):
    assert stock(topo, collective, size, **machine).how == expected


def test_a_slow_nic_holds_up_every_ring_but_a_failed_one_is_left_out():
    healthy = stock("dgx-a100", "allgather", nodes=2).link_time_us
    assert stock("dgx-a100", "allgather", nodes=2, slow="n0.nic0:rail0=0.1").link_time_us == pytest.approx(
        10 * healthy, rel=0.05
    )
    assert healthy < stock("dgx-a100", "allgather", nodes=2, fail="n0.nic0").link_time_us < 1.5 * healthy


@pytest.mark.parametrize("topo", ["dgx-a100", "mi355x"])
def test_the_choice_does_not_follow_a_slow_link(topo):
    slowed = stock(topo, "allreduce", nodes=2, slow="n1.nic3=0.1")
    assert slowed.how == stock(topo, "allreduce", nodes=2).how


def test_oversubscription_slows_alltoall_and_not_rings():
    def times(collective):
        machine = {"nodes": 8, "fabric": "leaf-spine", "nodes_per_leaf": 4}
        return [stock("dgx-a100", collective, oversubscription=k, **machine).link_time_us for k in (1, 4)]

    full, quarter = times(
        "alltoall"
    )  # half of 32 buffers cross 8 NICs' worth, against 7/8 of one on each NIC
    assert quarter / full == pytest.approx(2 / (7 / 8), rel=0.05)
    assert times("allgather")[1] == pytest.approx(times("allgather")[0])


def test_an_even_alltoallv_is_an_alltoall():
    model = StockModel(synth.load_topology("dgx-h100", nodes=3))
    call = Call("", Demand(ALLTOALLV, 24), tuple(range(24)), 24 * 2**20, np.full((24, 24), 2**20))
    assert model.together([call]).time_us == pytest.approx(
        model.call(Demand.named("alltoall", 24), 24 * 2**20).time_us, rel=0.02
    )


def test_calls_share_only_the_links_that_they_have_in_common():
    model = StockModel(synth.load_topology("dgx-a100"))
    low, high = (Call("", Demand.named("allgather", 4), group, GIB) for group in [(0, 1, 2, 3), (4, 5, 6, 7)])
    alone = model.together([low])
    assert model.together([low, high]).time_us == pytest.approx(alone.time_us)
    assert model.together([low, low]).time_us == pytest.approx(alone.time_us + alone.link_time_us)


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize(("topo", "machine"), [("dgx-1", {"fail": "gpu0:gpu3"}), ("dgx-a100", {"nodes": 2})])
def test_stock_is_never_faster_than_the_bound(topo, machine, collective):
    bound = synth.bound(topo, collective, all_routes=True, **machine)
    assert bound.stock_time_us > bound.time_us


@pytest.mark.parametrize("collective", ["allgather", "alltoall"])
@pytest.mark.parametrize(("topo", "machine"), [("l40s", {}), ("dgx-h100", {"gpus": "0-3,12-15"})])
def test_data_changes_rail_only_inside_a_host(topo, machine, collective):
    bound = synth.bound(topo, collective, nodes=2, all_routes=True, **machine)
    assert bound.time_us < bound.stock_time_us < 2 * bound.time_us


def test_rings_keep_to_the_rails_that_all_hosts_have():
    def time_us(**machine):
        return stock("dgx-h100", "allgather", nodes=2, gpus="0-3,10-13", **machine).link_time_us

    assert time_us() == pytest.approx(2 * time_us(fabric="switch"))


def test_without_pxn_every_gpu_sends_over_its_own_link():
    topology = synth.load_topology("rtx4090", nodes=2, slow="n0.gpu7=0.01")
    bound = synth.bound(topology, "alltoall", all_routes=True)
    assert bound.stock.link_time_us == pytest.approx(bound.time_us)


def test_solve_repair_and_compare_give_the_same_stock():
    solution = synth.solve("mi300x", "allgather", target="plan", gpus="0-3")
    assert (
        solution.stock_time_us == synth.bound("mi300x", "allgather", target="rccl", gpus="0-3").stock_time_us
    )
    assert solution.speedup == solution.stock_time_us / solution.time_us
    repair = synth.repair(solution.plan, slow="gpu0:gpu1=0.1")
    assert repair.bound.stock.link_time_us == pytest.approx(10 * solution.bound.stock.link_time_us)
    rows = synth.compare("mi300x", "allgather", gpus="0-3", baselines="none").rows()
    assert (rows[1]["name"], rows[1]["time_us"]) == ("stock", pytest.approx(solution.stock_time_us))


def test_the_command_leads_with_stock(tmp_path):
    arguments = ["--topo", "ring:4", "--collective", "allgather", "--out", str(tmp_path)]
    lines = CliRunner().invoke(cli, arguments).stdout.splitlines()
    assert [line.split()[0] for line in lines[1:6]] == ["stock", "ours", "bound", "at", "speed-up"]
    found = json.loads(CliRunner().invoke(cli, [*arguments, "--sizes", "1MiB..4MiB", "--json"]).stdout)
    assert all(
        each["speedup"] == each["stock_time_us"] / each["time_us"] for each in (found, *found["ranges"])
    )


@pytest.mark.parametrize(("target", "beaten"), [("msccl", True), ("mscclpp-nvls", False)])
def test_a_bound_that_stock_beats_says_why(target, beaten):
    arguments = ["bound", "--topo", "dgx-h100", "--collective", "allreduce", "--target", target]
    assert ("stock beats it" in CliRunner().invoke(cli, arguments).stdout) == beaten


@pytest.mark.skipif(not MEASURED.is_dir(), reason="needs NCCL's own choices")
def test_it_agrees_with_nccls_tuner_on_most_calls():
    models, agreed = {}, []
    for row in csv.DictReader((MEASURED / "nccl-model.csv").read_text().splitlines()):
        name, nodes, each = key = row["machine"], int(row["nodes"]), int(row["gpus_per_node"])
        if key not in models:
            models[key] = StockModel(synth.load_topology(name, nodes=nodes, node_gpus=f"0-{each - 1}"))
        found = models[key].call(Demand.named(row["collective"], nodes * each), int(row["bytes"]))
        agreed.append(found.how == f"{row['algorithm']} {row['protocol']}")
    assert np.mean(agreed) > 0.9


@pytest.mark.parametrize("fabric", ["rails", "leaf-spine"])
@pytest.mark.parametrize("sites", [2, 3])
def test_traffic_between_two_sites_takes_their_link_once(fabric, sites):
    machine = {"nodes": 6, "sites": sites, "fabric": fabric, "site_rate": "10GB/s", "site_latency": "1ms"}
    assert link_GBps(stock("dgx-h100", "allgather", **machine), GIB * 47 / 48) == pytest.approx(10)
    pairs = (48 // sites) ** 2
    assert link_GBps(stock("dgx-h100", "alltoall", **machine), pairs * GIB / 48) == pytest.approx(10)


def test_sites_whose_link_failed_talk_through_a_third():
    machine = {"sites": [1, 1, 1], "site_rate": "10GB/s", "site_latency": "1ms", "fail": "site0.*:site1.*"}
    assert link_GBps(stock("dgx-h100", "alltoall", **machine), 8 * 16 * GIB / 24) == pytest.approx(10)


def test_a_tree_over_two_sites_takes_a_round_trip():
    found = stock("dgx-h100", "allreduce", 1024, nodes=64, sites=2, site_rate="400Gb/s", site_latency="10ms")
    assert found.how.startswith("Tree")
    assert 20_000 < found.time_us < 25_000


def test_alltoall_on_a_ring_of_hosts_names_a_pair_without_a_cable():
    found = stock("dgx-h100", "alltoall", nodes=40, fabric="ring")
    assert (found.time_us, found.how) == (None, "no cable joins the hosts of n0.gpu0 and n2.gpu0")
