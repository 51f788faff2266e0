"""Transports: their files, collisions against real hashing, the limit on a flow, and the limit on senders."""

import hashlib
import itertools
import json
from collections import Counter, defaultdict
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from pytest import approx

import synth
from synth.cli import cli
from synth.model.plan_document import plan_to_json
from synth.simulate.transport import fullest_path
from synth.topologies.transports import builtin_transports, load_transport

# Hosts of two GPUs, each with a 25 GB/s NIC.
HOST = """
gpus: [a, b]
switches: [{name: p, kind: nic, port: 25GB/s}, {name: q, kind: nic, port: 25GB/s}]
links:
  - {from: a, to: b, bandwidth: 300GB/s, kind: fabric}
  - {from: a, to: p, bandwidth: 100GB/s, kind: host}
  - {from: b, to: q, bandwidth: 100GB/s, kind: host}
"""
LEAF_SPINE = {"nodes": 16, "fabric": "leaf-spine", "nodes_per_leaf": 4}  # 8 GPUs under each leaf


@pytest.fixture
def host(tmp_path):
    (tmp_path / "host.yaml").write_text(HOST)
    return tmp_path / "host.yaml"


@pytest.fixture
def transport(tmp_path):
    def written(**keys):
        (tmp_path / "mine.yaml").write_text(json.dumps(keys))
        return str(tmp_path / "mine.yaml")

    return written


@pytest.mark.parametrize("name", builtin_transports())
def test_a_transport_changes_only_the_network_and_is_saved(name, tmp_path):
    plain, figures = synth.load_topology("dgx-a100", nodes=2), load_transport(name)
    machine = synth.load_topology("dgx-a100", nodes=2, transport=name)
    for old, new in zip(plain.links, machine.links, strict=True):
        if old.kind == "network":
            assert new.bytes_per_s == approx(25e9 * figures.efficiency)
            assert new.latency_s == approx(1.3e-6 + figures.latency_s / 2)
        else:
            assert new == old
    synth.save_topology(machine, tmp_path / "m.yaml")
    assert (
        synth.load_topology(tmp_path / "m.yaml") == machine == synth.from_networkx(synth.to_networkx(machine))
    )


def test_efficiency_is_taken_off_once():
    direct = synth.load_topology("dgx-a100", nodes=2, transport="roce")
    before = synth.load_topology("dgx-a100", nodes=2, transport="tcp")
    assert synth.load_topology(before, transport="roce") == direct
    for machine in (
        synth.load_topology("dgx-a100", nodes=2, transport="roce", effective=True),
        synth.load_topology(direct, effective=True),
    ):
        assert machine.capacity[: len(machine.links)][machine.network_links] == approx(24.25e9)


def test_a_file_overrides_a_builtin_and_is_found_beside_the_machine(tmp_path):
    (tmp_path / "ours.yaml").write_text("base: RoCE\nflows_per_lane: 4\nincast: unlimited\n")
    (tmp_path / "m.yaml").write_text("node: dgx-a100\nnodes: 2\ntransport: ours.yaml\n")
    found = synth.load_topology(tmp_path / "m.yaml").transport
    assert found == replace(load_transport("roce"), name="ours", flows_per_lane=4, incast=None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("[1]", "expected a mapping"),
        ("base: rocky", "did you mean roce"),
        ("efficiency: 97", "from 0.01 to 1"),
        ("incast: 0", "'incast' must be"),
        ("flow_rate: 50", "with a unit"),
        ("latency: 5s", "at most 1s"),
        ("balancng: hash", "did you mean balancing"),
        ("version: 2", "upgrade synth"),
    ],
)
def test_a_bad_file_gets_a_message(text, message, tmp_path):
    (tmp_path / "t.yaml").write_text(text)
    outcome = CliRunner().invoke(
        cli, ["topo", "dgx-a100", "--nodes", "2", "--transport", str(tmp_path / "t.yaml")]
    )
    assert (outcome.exit_code, message in outcome.stderr) == (2, True)


def test_a_machine_with_no_network_takes_no_transport():
    with pytest.raises(synth.InputError, match="does not apply"):
        synth.load_topology("torus:3x3", transport="roce")


@pytest.mark.parametrize(("flows", "paths"), [(1, 4), (2, 2), (5, 3), (6, 4), (3, 16)])
def test_the_fullest_path_is_that_of_every_possible_hash(flows, paths):
    loads = [max(Counter(hashes).values()) for hashes in itertools.product(range(paths), repeat=flows)]
    ratio, chance = fullest_path(flows, paths)
    assert ratio @ np.diff(chance, prepend=0) == approx(np.mean(loads) * paths / flows)


@pytest.mark.parametrize(("flows", "paths"), [(512, 32), (20_000, 8), (10_000, 2_000)])
def test_the_fullest_of_many_flows_is_that_of_random_draws(flows, paths):
    drawn = np.random.default_rng(0).multinomial(flows, [1 / paths] * paths, 1000).max(axis=1)
    ratio, chance = fullest_path(flows, paths)
    assert ratio @ np.diff(chance, prepend=0) - 1 == approx(drawn.mean() * paths / flows - 1, rel=0.06)


def flows_of(xml):
    """Chunks by sender, receiver and channel, read from the file that the runtime would load."""
    flows = Counter()
    for gpu in ElementTree.fromstring(xml).iter("gpu"):
        for block in gpu.iter("tb"):
            flow = int(gpu.get("id")), int(block.get("send")), int(block.get("chan"))
            flows[flow] += sum(int(step.get("cnt")) for step in block if step.get("type").endswith("s"))
    return +flows


def hashed_chunks(flows, spines, seeds=150):
    """The mean load of the fullest cable, when each flow between leaves hashes to a spine."""

    def fullest(seed):
        cables = Counter()
        for (src, dst, channel), chunks in flows.items():
            spine = hashlib.blake2s(repr((seed, src, dst, channel)).encode()).digest()[0] % spines
            used = [("out", src), ("in", dst)] * (src // 2 != dst // 2)
            used += [("up", src // 8, spine), ("down", dst // 8, spine)] * (src // 8 != dst // 8)
            cables.update(dict.fromkeys(used, chunks))
        return max(cables.values())

    return np.mean([fullest(seed) for seed in range(seeds)])


@pytest.mark.parametrize(
    ("collective", "spines", "channels"), [("alltoall", 4, 1), ("alltoall", 8, 1), ("allgather", 2, 4)]
)
def test_the_predicted_loss_agrees_with_hashing(collective, spines, channels, host, transport, tmp_path):
    machine = LEAF_SPINE | {"oversubscription": 8 // spines}
    solution = synth.solve(host, collective, layout="out-of-place", max_channels=channels, **machine)
    (file,) = solution.save(tmp_path / "out").exports
    predicted_us = synth.evaluate(file, host, transport=transport(balancing="hash"), **machine).time_us
    hashed_us = hashed_chunks(flows_of(file.read_text()), spines) * 2**30 / solution.ranges[0].chunks / 25e3
    hashed_us += solution.time_us - solution.prediction.link_time_s * 1e6  # the pipeline fills as before
    losses = [time_us / solution.time_us for time_us in (predicted_us, hashed_us)]
    print(f"{collective}, {spines} spines: predicted {losses[0]:.3f}, hashing {losses[1]:.3f}")
    assert min(losses) > 1.05
    assert predicted_us == approx(hashed_us, rel=0.05)


@pytest.mark.parametrize("spines", [["spine"], ["s0", "s1"]])
def test_two_flows_on_two_paths_collide_half_the_time(spines, transport, tmp_path):
    """Merged spines or not, and in a workload's simulator."""
    cables = [(gpu, leaf, 10) for gpu, leaf in zip("abcd", "LLRR", strict=True)]
    cables += [(leaf, spine, 20 / len(spines)) for leaf in "LR" for spine in spines]
    links = [{"from": a, "to": b, "bandwidth": f"{rate}MB/s", "kind": "network"} for a, b, rate in cables]
    (tmp_path / "m.json").write_text(
        json.dumps({"gpus": [*"abcd"], "switches": [*"LR", *spines], "links": links})
    )
    sends = {"collectives": [{"collective": "send", "size": "16kB", "pairs": [[0, 2], [1, 3]]}]}
    even, hashed = (
        synth.solve_workload(tmp_path / "m.json", sends, transport=transport(balancing=each)).time_us
        for each in ("even", "hash")
    )
    assert hashed / even == approx(1.5, rel=0.02)


@pytest.mark.parametrize("target", ["msccl", "plan"])
def test_the_schedule_for_ecmp_beats_that_for_spraying_under_ecmp(target, tmp_path):
    machine, times = {"nodes": 4, "fabric": "leaf-spine", "nodes_per_leaf": 2}, {}
    # Stages cross the spine once under either transport.
    chosen = {
        "target": target,
        "layout": "in-place",
        "method": "column-generation" if target == "plan" else None,
    }
    for name in ("roce", "spray"):
        solution = synth.solve("dgx-a100", "allgather", transport=name, nominal=True, **chosen, **machine)
        saved = solution.save(tmp_path / name)
        scored = synth.evaluate(
            (*saved.exports, saved.plan)[0], "dgx-a100", transport="roce", nominal=True, **machine
        )
        times[name] = scored.time_us
        assert solution.bound.time_us <= solution.time_us <= scored.time_us * 1.01
    print(target, times)
    assert times["roce"] < 0.9 * times["spray"]


def test_a_flow_keeps_to_its_rate_and_a_pair_gets_more_of_them(host, transport, tmp_path):
    """Two GPUs exchange half of the buffer. One flow carries 2 GB/s, and their NICs 25."""
    machine = synth.load_topology(host, nodes=2, node_gpus="0", transport=transport(flow_rate="2GB/s"))
    assert synth.solve(machine, "allgather", max_channels=1).algbw_GBps == approx(4, rel=0.01)
    assert synth.solve(machine, "allgather").algbw_GBps == approx(50, rel=0.05)
    send = {"collectives": [{"collective": "send", "size": "1GiB", "pairs": [[0, 1]]}]}
    slow = synth.load_topology(machine, transport=transport(flow_rate="0.1GB/s"))
    assert synth.solve_workload(slow, send).time_us >= 2**30 / (32 * 0.1e3)  # a pair has 32 connections


def most_senders(schedules, per_host):
    senders = defaultdict(set)
    for schedule in schedules:
        for transfer in schedule.expanded().transfers:
            if transfer.src // per_host != transfer.dst // per_host:
                senders[transfer.dst].add(transfer.src)
    return max(map(len, senders.values()))


@pytest.mark.parametrize("size", ["64KiB", "256MiB"])
@pytest.mark.parametrize(
    "collective",
    ["allgather", "reducescatter", "allreduce", "alltoall", "broadcast", "reduce", "gather", "scatter"],
)
def test_no_collective_passes_the_incast_limit(collective, size, host, transport):
    machine = {"nodes": 3, "fabric": "switch"}
    solution = synth.solve(
        host, collective, size=size, target="plan", transport=transport(incast=1), **machine
    )
    assert most_senders([entry.schedule for entry in solution.plan.schedules], 2) == 1
    assert solution.bound.algbw_GBps == approx(
        synth.bound(host, collective, target="plan", **machine).algbw_GBps
    )


def test_relays_inside_hosts_make_an_incast_limit_free(transport):
    """Each of 32 GPUs takes 24 shards through its NIC, from 3 senders in place of 24."""
    solution = synth.solve(
        "dgx-a100", "alltoall", nodes=4, fabric="switch", transport=transport(incast=3), nominal=True
    )
    assert most_senders([solution.plan.schedules[0].schedule], 8) == 3
    assert solution.link_algbw_GBps == approx(25 * 32 / 24, rel=0.02)


def test_a_workload_keeps_to_the_incast_limit_as_a_whole(host, transport):
    entries = [
        {"collective": "alltoall", "size": "64MiB"},
        {"collective": "allreduce", "size": "64MiB", "groups": [[0, 2, 4, 6, 8, 10], [1, 3, 5, 7, 9, 11]]},
    ]
    options = {"nodes": 6, "fabric": "switch", "transport": transport(incast=2)}
    solution = synth.solve_workload(host, {"collectives": entries}, **options)
    assert most_senders([entry.schedule for entry in solution.plan.schedules], 2) == 2
    assert solution.bound.time_us <= solution.time_us


def test_a_repair_keeps_to_the_incast_limit(host, transport):
    old = synth.solve(
        host, "alltoall", nodes=4, fabric="switch", target="plan", transport=transport(incast=2)
    )
    new = synth.repair(old.plan, slow=["n0.p:network=0.1"])
    assert most_senders([new.plan.schedules[0].schedule], 2) <= 2


def test_the_verifier_counts_senders(host, transport, tmp_path):
    """Under a limit that never binds, a small alltoall has 6 senders for each GPU."""
    options = {"nodes": 4, "fabric": "switch", "transport": transport(incast=6)}
    plan = synth.solve(host, "alltoall", size="8KiB", target="plan", **options).plan
    assert most_senders([plan.schedules[0].schedule], 2) == 6
    tight = replace(plan.topology, transport=replace(plan.topology.transport, incast=5))
    (tmp_path / "p.json").write_text(
        plan_to_json(replace(plan, certificate=replace(plan.certificate, topology=tight)))
    )
    assert synth.verify(tmp_path / "p.json").errors == (
        "incast: 6 GPUs send to rank 0 over the network, and mine allows 5",
    )


def test_a_baseline_past_the_incast_limit_is_still_scored():
    options = {"nodes": 5, "fabric": "switch", "transport": "tcp", "baselines": "direct", "size": "64MiB"}
    rows = synth.compare("dgx-a100", "alltoall", target="plan", **options).rows()
    assert [(row["name"], row["status"]) for row in rows] == [
        (name, "ok") for name in ("synth", "direct", "stock")
    ]
