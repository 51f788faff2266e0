"""What is known of GPU models, PCIe generations and CPUs. Rates are bytes per second in one direction."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

from synth.model.errors import unknown
from synth.model.gpu import GpuType
from synth.topologies.yaml_text import parse_yaml

DATA = files("synth.topologies") / "data"

GPU_LINK_LATENCY_S = 0.7e-6  # from GPU to GPU, so half of it on each side of a switch
HOST_HOP_LATENCY_S = 0.25e-6
NETWORK_HOP_LATENCY_S = 1.3e-6
SITE_LATENCY_S = 0.5e-3  # light takes 5 us for a kilometre of fibre
MEMORY_BYTES_PER_S = {3: 128e9, 4: 200e9, 5: 400e9}  # of a socket, by the PCIe generation of its time
NIC_EFFICIENCY = 0.96  # 48 GB/s on 400 Gb/s: NVIDIA/nccl-tests issue 267


class Rate(NamedTuple):
    nominal: float
    achieved: float

    def pick(self, nominal: bool | None) -> float:
        return self.nominal if nominal else self.achieved


# Sixteen lanes, by generation. The achieved figures here and for sockets are NCCL's unless noted.
PCIE = {
    1: Rate(4e9, 3e9),
    2: Rate(8e9, 6e9),
    3: Rate(15.75e9, 12e9),
    4: Rate(31.5e9, 24e9),
    5: Rate(63e9, 48e9),
    6: Rate(121e9, 96e9),
}
SOCKETS = {
    "broadwell": Rate(38.4e9, 6e9),
    "skylake": Rate(41.6e9, 10e9),
    "sapphire-rapids": Rate(96e9, 22e9),
    # NCCL plans with 40. An alltoall of 8 RTX PRO 6000 in ai-dynamo/aiconfigurator moves 42 between halves.
    "emerald-rapids": Rate(120e9, 42e9),
    "amd": Rate(96e9, 16e9),
    "power": Rate(64e9, 32e9),
    "arm": Rate(41.6e9, 6e9),
}
UNKNOWN_CPU = "unknown"
CPU_FAMILIES = (*SOCKETS, UNKNOWN_CPU)
# By PCIe generation. An unknown CPU is taken for this one, so that no host of its time beats its bound.
FASTEST_CPUS = {3: "skylake", 4: "amd", 5: "emerald-rapids"}

_SMALLER = {"laptop", "mobile", "embedded", "mig"}  # chips, or parts of one, under the same numbers


@dataclass(frozen=True, kw_only=True)
class GpuModel:
    """A model in data/gpus.yaml, which explains the fields."""

    name: str
    link: Rate
    links: int
    pcie_generation: int
    nic_bytes_per_s: float
    boards: dict[int, str] | None
    switch_efficiency: float  # of multicast and reduction in its NVSwitch, or 0 if it has none
    c2c_bytes_per_s: float
    peer_to_peer: bool
    devices: tuple[str, ...]
    gpu_type: GpuType


@cache
def read_data(name: str) -> dict[str, Any]:
    return parse_yaml((DATA / name).read_text(encoding="utf-8"))


@cache
def gpu_models() -> dict[str, GpuModel]:
    """Every known model, by name."""
    return {
        name: GpuModel(
            name=name,
            link=Rate(round(family.get("link", 0) * 1e9), round(family.get("achieved", 0) * 1e9)),
            links=family.get("links", 0),
            pcie_generation=family["pcie"],
            nic_bytes_per_s=family["nic"] * 1e9 / 8,
            boards=family.get("boards"),
            switch_efficiency=family.get("nvls", 0.0),
            c2c_bytes_per_s=family.get("c2c", 0) * 1e9,
            peer_to_peer=family.get("p2p", True),
            devices=tuple(devices),
            gpu_type=GpuType(model=name, architecture=architecture, multiprocessors=multiprocessors),
        )
        for family in read_data("gpus.yaml").values()
        for name, (architecture, multiprocessors, *devices) in family["models"].items()
    }


@lru_cache(maxsize=1024)
def _words(name: str) -> frozenset[str]:
    """`RTX4090D` and `GeForce RTX 4090 D` both have the words 4090 and d."""
    gaps = (
        r"rtx|gtx|rx(?=[0-9])|(?<=0)(?=pcie|sxm|nvl|ti|super|ada|xt|d\b)|(?<=pro)(?=[0-9])|(?<=ti)(?=super)"
    )
    words = frozenset(re.findall(r"[^\W_]+", re.sub(gaps, " ", name.lower())))
    return words | {"rtx"} if "titan" in words and "rtx" in name.lower() else words


def find_model(text: str) -> GpuModel | None:
    """The model in a name as people or drivers write it, such as `NVIDIA A100-SXM4-80GB`.

    The model that shares the most words wins, and then the one with the fewest multiprocessors.
    """
    words, models = _words(text), gpu_models()
    if words & _SMALLER:
        return None
    fitting = [model for name, model in models.items() if _words(name) <= words]
    if fitting:
        most = max(len(_words(model.name)) for model in fitting)
        return _smallest(model for model in fitting if len(_words(model.name)) == most)
    for name, family in read_data("gpus.yaml").items():
        if _words(name) == words - {"nvidia", "amd", "instinct", "huawei", "ascend"}:
            model = _smallest(models[member] for member in family["models"])
            return replace(model, name=name, gpu_type=replace(model.gpu_type, model=name))
    return None


def _smallest(models: Iterable[GpuModel]) -> GpuModel:
    return min(models, key=lambda model: model.gpu_type.multiprocessors or 0)


def gpu_model(text: str) -> GpuModel:
    model = find_model(text)
    if model is None:
        raise unknown("GPU model", text, gpu_models())
    return model


def model_of_device(pci_device: str) -> GpuModel | None:
    device = pci_device.lower().removeprefix("0x")
    return next((model for model in gpu_models().values() if device in model.devices), None)


def type_of_architecture(architecture: str, links: int) -> GpuType:
    """A GPU of unknown model has the fewest multiprocessors of the models that fit.

    `architecture` is as compilers name it, and `links` is how many NVLinks or xGMI links it is seen to have.
    """
    alike = [model for model in gpu_models().values() if model.gpu_type.architecture == architecture]
    fitting = [model for model in alike if model.links >= links] or alike
    return replace(_smallest(fitting).gpu_type, model=None) if fitting else GpuType(architecture=architecture)


def without_peer_to_peer(models: Iterable[GpuModel | None]) -> set[int]:
    """The positions of the `models` to which stock drivers give no peer-to-peer over PCIe."""
    return {rank for rank, model in enumerate(models) if model and not model.peer_to_peer}
