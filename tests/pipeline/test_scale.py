"""Large machines, with and without symmetry, against bounds that are known from their cuts."""

import random
import signal
import subprocess
import sys
from collections import defaultdict

import pytest
from machines import a100_links, random_graph, shuffled, torus_links

import synth


def tightest_host_GBps(nodes, nic_GBps):
    """Allgather: a host takes in every other host's shards through its NICs."""
    return (
        min(sum(map(nic_GBps, range(8 * host, 8 * host + 8))) for host in range(nodes)) * nodes / (nodes - 1)
    )


@pytest.mark.parametrize("method", ["column-generation", "staged"])
@pytest.mark.parametrize(("collective", "phases"), [("allgather", 1), ("reducescatter", 1), ("allreduce", 2)])
def test_a_large_shuffled_cluster(collective, phases, method, tmp_path):
    topology = shuffled(a100_links(48))
    solution = synth.solve(topology, collective, size="6GiB", target="plan", method=method)
    assert solution.bound.algbw_GBps == pytest.approx(200 * 48 / 47 / phases)
    assert solution.link_algbw_GBps >= 0.99 * solution.bound.algbw_GBps
    assert solution.algbw_GBps >= 0.85 * solution.bound.algbw_GBps
    schedule, path = solution.plan.schedules[0].schedule, solution.save(tmp_path).plan
    assert len(schedule.symmetry) == (1 if method == "staged" else 384)
    assert synth.verify(path).ok
    assert synth.evaluate(path, topology).time_us == pytest.approx(solution.time_us)


def test_beyond_the_pairs_that_can_be_listed():
    solution = synth.solve(
        "dgx-h100", "allgather", nodes=160, fabric="clos", leaves_per_pod=8, target="plan", nominal=True
    )
    assert solution.bound.algbw_GBps == pytest.approx(400 * 160 / 159)
    assert solution.link_algbw_GBps >= 0.99 * solution.bound.algbw_GBps


def test_the_sample_of_routes_grows_to_what_thin_uplinks_need():
    """A leaf of 4 hosts has 100 GB/s to the spine, and must take in the shards of the other 5 leaves."""
    options = {"nodes": 24, "fabric": "leaf-spine", "nodes_per_leaf": 4, "oversubscription": 8}
    solution = synth.solve("dgx-a100", "allgather", target="plan", nominal=True, **options)
    assert solution.bound.algbw_GBps == pytest.approx(100 * 6 / 5)
    assert solution.link_algbw_GBps >= 0.99 * solution.bound.algbw_GBps


def test_a_torus_of_256_takes_64_steps():
    """255 chunks come in over four links. Every rank's sends are replayed, one chunk to a link and step."""
    solution = synth.solve(
        shuffled(torus_links(16, 16)), "allgather", size="256MiB", target="plan", max_chunks=1
    )
    done = defaultdict(int)
    for t in solution.plan.schedules[0].schedule.expanded().transfers:
        done[t.src, t.dst] = done[t.dst, t.owner, "held"] = (
            max(done[t.src, t.dst], done[t.src, t.owner, "held"]) + 1
        )
    assert max(done.values()) == 64


UNEVEN = {
    "one slow": lambda gpu: 25 if gpu else 2.5,
    "one dead": lambda gpu: 25 if gpu else 0,
    "all random": lambda gpu: random.Random(gpu).uniform(10, 25),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_nics(name):
    solution = synth.solve(shuffled(a100_links(16, UNEVEN[name])), "allgather", size="2GiB", target="plan")
    assert solution.bound.algbw_GBps == pytest.approx(tightest_host_GBps(16, UNEVEN[name]))
    assert solution.link_algbw_GBps >= 0.97 * solution.bound.algbw_GBps
    assert solution.algbw_GBps >= 0.85 * solution.bound.algbw_GBps


@pytest.mark.parametrize("collective", ["reducescatter", "allreduce", "broadcast", "reduce"])
def test_other_trees_without_symmetry(collective):
    topology = shuffled(a100_links(10, UNEVEN["all random"]))
    method = "column-generation" if collective in ("broadcast", "reduce") else "tree-packing"
    solution = synth.solve(topology, collective, target="plan", method=method)
    assert solution.link_algbw_GBps >= 0.95 * solution.bound.algbw_GBps


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_of_80(seed):
    solution = synth.solve(random_graph(seed, 80, extra=200), "allgather", target="plan")
    assert solution.link_algbw_GBps >= 0.95 * solution.bound.algbw_GBps


def test_alltoall_without_symmetry():
    """A host sends 8 x 40 shards, each 1/48 of a buffer."""
    rate = UNEVEN["all random"]
    solution = synth.solve(shuffled(a100_links(6, rate)), "alltoall", target="plan")
    assert solution.bound.algbw_GBps == pytest.approx(tightest_host_GBps(6, rate) / 8, rel=0.005)
    assert solution.link_algbw_GBps >= 0.98 * solution.bound.algbw_GBps


def test_measured_rates_are_grouped_and_scored_as_they_are():
    def rate(gpu):
        return 25 * random.Random(gpu).uniform(0.97, 1)

    solution = synth.solve(
        shuffled(a100_links(12, rate)), "allgather", target="plan", method="column-generation"
    )
    assert len(solution.plan.schedules[0].schedule.symmetry) == 96
    assert solution.bound.algbw_GBps == pytest.approx(tightest_host_GBps(12, rate))
    assert solution.link_algbw_GBps == pytest.approx(8 * min(map(rate, range(96))) * 12 / 11)


@pytest.mark.parametrize(
    ("collective", "options", "message"),
    [
        ("allgather", {"target": "msccl"}, "use --target plan"),
        ("alltoall", {"target": "plan"}, "alltoall on up to 1,024 GPUs"),
        ("gather", {}, "neither gather nor scatter"),
        ("allgather", {"slow": ["n0.nic0=0.5"], "method": "tree-packing"}, "1,048,576 pairs"),
    ],
)
def test_past_the_limits(collective, options, message):
    with pytest.raises(synth.InputError, match=message):
        synth.solve("dgx-a100", collective, nodes=129, **options)


def test_ctrl_c_ends_a_long_solve_and_leaves_nothing(tmp_path):
    line = "-m synth --topo dgx-a100 --nodes 128 --slow n0.nic0=0.1 --collective allgather --target plan"
    line += " --method tree-packing"
    with subprocess.Popen([sys.executable, *line.split()], cwd=tmp_path, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline().startswith(b"[")
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith(b"Error: interrupted\n")
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())
