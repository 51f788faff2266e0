"""The testbed, run in a user namespace so that it needs no root. Byte counters stand in for timings."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
AS_ROOT = ["unshare", "--map-root-user", "--net"]
PROBE = "ip link add name p type veth && ip link add name q type ifb"
PROBE += " && tc qdisc add dev p root tbf rate 1mbit burst 9k limit 9k"

if (
    not shutil.which("unshare")
    or subprocess.run([*AS_ROOT, "sh", "-c", PROBE], capture_output=True).returncode
):
    pytest.skip("needs iproute2 and unprivileged network namespaces", allow_module_level=True)

COUNT_BYTES = """
import json, socket, subprocess, sys, threading
from emulator.namespaces import enter
from emulator.network import emulate
from synth.model.routes import RoutePolicy
from synth.model.topology_document import topology_from_document

topology = topology_from_document(json.loads(sys.argv[1]))
with emulate(topology, RoutePolicy.ONE_NIC) as network:
    network.enter_rank(1)
    server = socket.create_server(("198.18.0.2", 0))
    network.enter_rank(0)
    client = socket.create_connection(server.getsockname(), timeout=30)
    threading.Thread(target=client.sendall, args=(bytes(10**6),)).start()
    assert len(server.accept()[0].makefile("rb").read(10**6)) == 10**6
    carried = {}
    for namespace in network.namespaces:
        enter(namespace.path)
        for shaper in json.loads(subprocess.check_output(["tc", "-s", "-j", "qdisc"])):
            if shaper["kind"] == "tbf":
                carried[shaper["dev"]] = shaper["bytes"]
devices = [f"out{k}" for k in range(len(topology.links))]
devices += [f"shared{k}" for k in range(len(topology.shared))]
print(json.dumps({topology.resource_name(k): carried[name] / 1e6 for k, name in enumerate(devices)}))
"""


SLOW_NIC = """
import json, synth
from emulator.loop import Phase, run_loop

if __name__ == "__main__":
    machine = synth.load_topology("testbed_topologies/two-nodes.yaml", gpus=[0, 1, 4, 5])
    plan = synth.solve(machine, "allgather", size=2**17, target="plan").plan
    run = run_loop(machine, plan, 2**17, [Phase({("b1", "network"): 0.1}, 2, awaits_swap=True)], True)
    print(json.dumps([run.swaps[0][1], run.wrong, run.errors]))
"""

UNDER_THE_BACKEND = """
import json
from sections.backend import slow_nic

if __name__ == "__main__":
    print(json.dumps(slow_nic([0, 1, 4, 5], 40, 2**17)))
"""


def python(*arguments):
    done = subprocess.run(
        [*AS_ROOT, sys.executable, *map(str, arguments)],
        cwd=BENCHMARKS,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def link(src, dst, megabytes=10, **more):
    return {"from": src, "to": dst, "bandwidth": f"{megabytes}MB/s", **more}


def test_traffic_is_striped_over_planes_and_counts_against_shared_capacities():
    topology = {
        "gpus": ["a", "b"],
        "switches": ["p", "q"],
        "links": [link("a", "p", 6), link("a", "q", 4), link("p", "b"), link("q", "b")],
        "shared": [{"name": "bus", "bandwidth": "20MB/s", "links": [["p", "b"], ["q", "b"]]}],
    }
    carried = python("-c", COUNT_BYTES, json.dumps(topology))
    wanted = {"a -> p": 0.6, "p -> b": 0.6, "a -> q": 0.4, "q -> b": 0.4, "bus": 1.0}
    assert carried == pytest.approx(dict.fromkeys(carried, 0.0) | wanted, abs=0.15)


def test_a_one_way_ring_sends_data_the_long_way_round():
    links = [link(*pair, duplex=False) for pair in ("ac", "cb", "ba")]
    carried = python("-c", COUNT_BYTES, json.dumps({"gpus": ["a", "b", "c"], "links": links}))
    assert carried == pytest.approx({"a -> c": 1, "c -> b": 1, "b -> a": 0}, abs=0.15)


def test_an_adaptive_job_finds_its_slow_nic_and_swaps():
    why, wrong, errors = python("-c", SLOW_NIC)
    assert "b1:network at" in why and not wrong and not any(errors)


def test_the_backend_finds_a_nic_that_turns_slow_and_plans_around_it():
    seen = python("-c", UNDER_THE_BACKEND)
    assert any(link.startswith("a0:network=") for link in seen["slow_links"])
    assert seen["swapped"] and seen["plans"][-1]["calls"] >= 40 and not seen["wrong"]


def test_it_solves_runs_and_checks_a_machine(tmp_path):
    path = tmp_path / "line.json"
    path.write_text(json.dumps({"gpus": ["a", "b", "c"], "links": [link("a", "b", 5), link("b", "c", 5)]}))
    options = ["--collective", "allgather", "--size", "300kB", "--iters", 1, "--json"]
    (result,) = python("testbed.py", "--topo", path, *options)["results"]
    # An end of the line takes in two shards of 100 kB at 5 MB/s.
    assert result["ok"] and result["bound_time_us"] == pytest.approx(40_000, rel=1e-3)
