"""The machine that this process runs on, from the vendor's tool, sysfs and Slurm.

Only this host is looked at. The others are taken to be like it.
"""

import os
import re
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from synth.model.errors import InputError
from synth.model.topology import Topology
from synth.model.topology_document import topology_from_document
from synth.topologies.edits import noting
from synth.topologies.hosts.nics import ports
from synth.topologies.load import load_topology
from synth.topologies.network.read_slurm import expand_hosts, is_slurm

SYSFS = Path("/sys")
TOOL_TIMEOUT_S = 60  # nvidia-smi is slow on a host whose driver is not kept loaded
MEMORY_RATE, NETWORK_BITS_PER_S = "10GB/s", 10e9  # assumed for ranks on CPUs
# For each vendor's tool, the command that shows the links, and those that add to it.
_TOOLS = (
    ("nvidia-smi topo -m", "nvidia-smi -L", "nvidia-smi topo -p2p r"),
    ("amd-smi topology", "amd-smi static --asic"),
    ("rocm-smi --showtopo", "rocm-smi --showproductname"),
)

Place = tuple[str, int | None]  # a rank's host and the number of its GPU there, if it has one


def detect_topology(**options: Any) -> Topology:
    """All GPUs of this host, or of the hosts of this Slurm job. The `options` win over what is found."""
    hosts = expand_hosts(os.environ.get("SLURM_JOB_NODELIST", "").strip() or socket.gethostname())
    return _detect(hosts, {name: value for name, value in options.items() if value not in (None, ())})


def detect_job(places: Sequence[Place]) -> Topology:
    """The part of the machine on which ranks have these `places`, in their order."""
    hosts = list(dict.fromkeys(host for host, _ in places))
    if any(gpu is None for _, gpu in places):
        return _of_processes([host for host, _ in places])
    if len(set(places)) < len(places):
        raise InputError("two ranks seem to have the same GPU: describe the machine with SYNTH_TOPO")
    machine = _detect(hosts, {})
    per_host = machine.gpus // len(hosts)
    if max(gpu or 0 for _, gpu in places) >= per_host:
        raise InputError("the hosts have different numbers of GPUs: describe the machine with SYNTH_TOPO")
    position = {host: k for k, host in enumerate(hosts)}
    return load_topology(machine, gpus=[position[host] * per_host + (gpu or 0) for host, gpu in places])


def _output(command: str) -> str:
    """Nothing, if the tool is missing or fails."""
    try:
        done = subprocess.run(
            command.split(), stdin=subprocess.DEVNULL, capture_output=True, timeout=TOOL_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.decode(errors="replace")


def _host_report() -> tuple[str, str]:
    """What the first tool that works says, and its name."""
    for main, *more in _TOOLS:
        if links := _output(main).strip():
            parts = [(command, _output(command)) for command in more] + [(main, links)]
            return "\n".join(f"$ {command}\n{text}\n" for command, text in parts if text), main.split()[0]
    raise InputError("no GPU was found by nvidia-smi, amd-smi or rocm-smi: name the machine or its file")


def _detect(hosts: list[str], given: dict[str, Any]) -> Topology:
    (report, tool), found = _host_report(), dict[str, Any]()
    notes = [f"The host was detected with {tool}."]
    with TemporaryDirectory(prefix="synth-detect-") as folder:
        (path := Path(folder, "detected.txt")).write_text(report, encoding="utf-8")
        try:
            if given.get("nodes", len(hosts)) != 1:
                notes.append("All hosts are taken to be like this one.")
                found = _nic_options(path, given, notes) | {"nodes": len(hosts)}
                if not given.keys() & {"fabric", "nodes"} and (fabric := _slurm_fabric(hosts, Path(folder))):
                    found |= fabric
                    notes.append("The switches are those of `scontrol show topology` (--fabric).")
            return noting(load_topology(path, **(found | given)), *notes)
        except InputError as error:
            raise InputError(str(error).replace(str(path), f"the output of {tool}")) from None


def _nic_options(report: Path, given: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """The tools give no NIC's speed, and AMD's list no NICs."""
    rates = _rdma_rates() or _ethernet_rates()
    if not rates:
        return {}
    fastest = max(rates.values())
    usable = sorted(name for name, rate in rates.items() if rate == fastest)
    notes.append(f"The NICs are those that sysfs shows up at {fastest / 1e9:g} Gb/s (--nics, --nic-rate).")
    own = {name: given[name] for name in ("gpu_model", "wiring") if name in given}
    host = load_topology(report, **own)
    labels = {name: label.lower() for label, name in re.findall(r"(NIC[0-9]+): (\S+)", _read(report))}
    names = {labels.get(name, name) for name in usable}
    near = [name for k in ports(host) if (name := host.vertices[k].name) in names]
    listed = [vertex.name for vertex in host.vertices if vertex.name in names]
    return {"nics": near or listed or len(usable), "nic_rate": f"{fastest / 1e9:g}Gb/s", "effective": True}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # a link that is down has no speed
        return ""


def _rdma_rates() -> dict[str, float]:
    """Bits per second of each InfiniBand or RoCE device that has an active port."""
    rates = {}
    for port in sorted(SYSFS.glob("class/infiniband/*/ports/*")):
        rate = re.match(r"([0-9]{1,5}(?:\.[0-9])?) Gb/sec", _read(port / "rate"))
        if rate and float(rate[1]) and "ACTIVE" in _read(port / "state"):
            rates[port.parents[1].name] = float(rate[1]) * 1e9
    return rates


def _ethernet_rates() -> dict[str, float]:
    speeds = {
        path.parent.name: _read(path.with_name("speed")).strip() for path in SYSFS.glob("class/net/*/device")
    }
    return {name: int(text) * 1e6 for name, text in speeds.items() if re.fullmatch(r"[1-9][0-9]{0,7}", text)}


def _slurm_fabric(hosts: list[str], folder: Path) -> dict[str, Any]:
    """Slurm may know hosts by other names than their own, or have no topology."""
    if "SLURM_JOB_ID" not in os.environ or not is_slurm(text := _output("scontrol show topology")):
        return {}
    known = {host for listed in re.findall(r"\bNodes=(\S+)", text) for host in expand_hosts(listed)}
    names = [host if host in known else host.partition(".")[0] for host in hosts]
    if not known.issuperset(names):
        return {}
    (path := folder / "topology.conf").write_text(text, encoding="utf-8")
    return {"fabric": str(path), "hosts": ",".join(names)}


def _of_processes(hosts: list[str]) -> Topology:
    """Ranks on CPUs talk through their host's memory, and share its one NIC."""
    numbers = {host: k for k, host in enumerate(dict.fromkeys(hosts))}
    gpus, switches = [f"rank{k}" for k in range(len(hosts))], [f"host{k}" for k in numbers.values()]
    links = [
        {"from": gpu, "to": switches[numbers[host]], "bandwidth": MEMORY_RATE, "kind": "host"}
        for gpu, host in zip(gpus, hosts, strict=True)
    ]
    if len(switches) > 1:
        rate = f"{max(_ethernet_rates().values(), default=NETWORK_BITS_PER_S) / 1e9:g}Gb/s"
        links += [{"from": host, "to": "network", "bandwidth": rate, "kind": "network"} for host in switches]
        switches.append("network")
    return topology_from_document({"gpus": gpus, "switches": switches, "links": links}, "detected")
