"""Detection, with scripts for the vendors' tools and Slurm, and a folder for sysfs."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from synth.cli import cli
from synth.model.errors import InputError
from synth.model.topology import LinkKind, VertexKind
from synth.topologies import detect

FIXTURES = Path(__file__).parents[1] / "fixtures" / "topologies"
NVIDIA = {
    "nvidia-smi topo -m": (FIXTURES / "matrix.txt").read_text(),
    "nvidia-smi -L": "".join(f"GPU {k}: NVIDIA A100-SXM4-80GB (UUID: GPU-{k})\n" for k in range(4)),
}
_MODEL, _, _TABLES = (FIXTURES / "showtopo.txt").read_text().partition("\n")
AMD = {"rocm-smi --showtopo": _TABLES, "rocm-smi --showproductname": _MODEL}
SLURM = {
    "scontrol show topology": "SwitchName=left Level=0 LinkSpeed=1 Nodes=gpu[1-2]\n"
    "SwitchName=right Level=0 LinkSpeed=1 Nodes=gpu[3-4]\n"
    "SwitchName=top Level=1 LinkSpeed=1 Nodes=gpu[1-4] Switches=left,right\n"
}
CAT = shutil.which("cat")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Sets the commands that work, and the RDMA ports' rates and states."""

    def set_up(outputs, **ports):
        for command, text in outputs.items():
            (tmp_path / command).write_text(text)
            (tool := tmp_path / command.split()[0]).write_text(f'#!/bin/sh\nexec {CAT} "$0 $*"\n')
            tool.chmod(0o755)
        for name, (rate, state) in ports.items():
            (port := tmp_path / "class" / "infiniband" / name / "ports" / "1").mkdir(parents=True)
            (port / "rate").write_text(f"{rate} Gb/sec (4X HDR)\n")
            (port / "state").write_text(f"4: {state}\n")

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(detect, "SYSFS", tmp_path)
    for name in ("SLURM_JOB_ID", "SLURM_JOB_NODELIST"):
        monkeypatch.delenv(name, raising=False)
    return set_up


def cabled(topology):
    """The rate of each NIC's cable in GB/s, with its far end."""
    names, nic = [each.name for each in topology.vertices], VertexKind.NIC
    cables = (
        k for k in topology.links if k.kind is LinkKind.NETWORK and topology.vertices[k.src].kind is nic
    )
    return {names[link.src]: (names[link.dst], link.bytes_per_s / 1e9) for link in cables}


def test_the_command_reads_this_host_and_saves_it(host, tmp_path):
    host(NVIDIA)
    done = CliRunner().invoke(
        cli, ["topo", "--detect", "--nominal", "--json", "-o", str(tmp_path / "host.yaml")]
    )
    seen = json.loads(done.stdout)
    assert seen["gpu_fabric_GBps"] == [300] * 4 and "detected with nvidia-smi" in " ".join(
        seen["assumptions"]
    )
    assert (tmp_path / "host.yaml").exists()


def test_without_a_tool_it_says_so(host):
    with pytest.raises(InputError, match="no GPU was found"):
        detect.detect_topology()


def test_a_slurm_job_gets_its_hosts_switches_and_working_nics(host, monkeypatch):
    host(NVIDIA | SLURM, mlx5_0=(200, "ACTIVE"), mlx5_1=(200, "DOWN"), mlx5_bond_0=(25, "ACTIVE"))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "gpu[2-3]")
    machine = detect.detect_topology()
    rate = pytest.approx(24, abs=1)
    assert machine.gpus == 8 and cabled(machine) == {
        "gpu2.nic0": ("left", rate),
        "gpu3.nic0": ("right", rate),
    }


def test_ranks_are_placed_by_host_and_gpu(host):
    host(NVIDIA, mlx5_0=(400, "ACTIVE"), mlx5_1=(400, "ACTIVE"))
    machine = detect.detect_job([("b", 3), ("a", 0), ("b", 1)])
    assert [each.name for each in machine.vertices[:3]] == ["n0.gpu3", "n1.gpu0", "n0.gpu1"]
    assert machine.hosts == [[0, 2], [1]] and len(cabled(machine)) == 4
    for places, why in [([("a", 0), ("a", 0)], "same GPU"), ([("a", 0), ("b", 7)], "numbers of GPUs")]:
        with pytest.raises(InputError, match=why):
            detect.detect_job(places)


def test_amds_tool_lists_no_nics_so_sysfs_does(host):
    host(AMD, bnxt_re0=(400, "ACTIVE"), bnxt_re1=(400, "ACTIVE"))
    machine = detect.detect_topology(nodes=2)
    assert "MI250" in str(machine.gpu_types[0]).upper() and len(cabled(machine)) == 4


def test_ranks_on_cpus_share_their_hosts_nic(host, tmp_path):
    for name, speed in (("eth0", "25000"), ("eth1", "-1")):
        (tmp_path / "class" / "net" / name / "device").mkdir(parents=True)
        (tmp_path / "class" / "net" / name / "speed").write_text(f"{speed}\n")
    machine = detect.detect_job([("a", None), ("b", None), ("a", None)])
    assert machine.hosts == [[0, 2], [1]]
    assert {link.bytes_per_s for link in machine.links if link.kind is LinkKind.NETWORK} == {25e9 / 8}
