"""The time of a call, from what it does and the fitted constants of constants.json."""

import json
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from synth.model.gpu import GpuType
from synth.stock.tuning import NVLS, NVLS_TREE, PAT, RING, SENDS

_FAMILIES = {60: "volta", 70: "volta", 80: "ampere", 90: "hopper", 100: "blackwell", 103: "blackwell"}
_AMD_FAMILIES = {"gfx90a": "cdna2", "gfx908": "cdna2", "gfx942": "cdna3", "gfx950": "cdna4"}


class Terms(NamedTuple):
    """What a call does, apart from any constant. Each field is a number, or an array over many calls."""

    gpu_links_us: Any  # this and the next two: how long the busiest of these links takes
    pcie_us: Any
    network_us: Any
    host_latency_us: Any  # of the links that the longest chain of steps crosses within hosts
    network_latency_us: Any
    host_steps: Any
    network_steps: Any
    sent_bytes: Any  # by the busiest GPU
    copied_bytes: Any  # within it


def capability(gpu_types: tuple[GpuType, ...]) -> int:
    """The lowest compute capability. Other GPUs are tuned as NCCL tunes a Hopper."""
    found = (re.fullmatch(r"sm_([0-9]{2,3})[a-z]?", each.architecture or "") for each in gpu_types)
    return min(int(match[1]) if match else 90 for match in found)


def is_rccl(gpu_types: tuple[GpuType, ...]) -> bool:
    return all((each.architecture or "").startswith("gfx") for each in gpu_types)


def family(gpu_types: tuple[GpuType, ...]) -> str:
    """Whose constants apply. With `other`, only the links limit the rate."""
    names = sorted(each.architecture or "" for each in gpu_types)
    if all(name.startswith("sm_") for name in names):
        return _FAMILIES.get(capability(gpu_types), "other")
    return _AMD_FAMILIES.get(names[0], "other")


@cache
def constants() -> dict[str, float]:
    return json.loads((files("synth.stock") / "constants.json").read_text(encoding="utf-8"))["constants"]


def constant_names(gpu_family: str, algorithm: str, protocol: str, networked: bool) -> dict[str, str]:
    """Which constant plays each part in `time_us`. NVLS and sends have kernels of their own."""
    pattern = {RING: "ring", PAT: "ring", SENDS: "sends"}.get(algorithm, "tree")
    kernel = {NVLS: "NVLS", NVLS_TREE: "NVLS", SENDS: "sends"}.get(algorithm, protocol)
    own = ("launch_us", "step_us", "link_efficiency", "pcie_efficiency")
    return {name: f"{kernel}.{name}" for name in own} | {
        "rate_GBps": f"{gpu_family}.{kernel}_GBps",
        "launch_factor": f"{gpu_family}.launch_factor",
        "step_factor": f"{gpu_family}.step_factor",
        "network_step_us": f"{pattern}.{kernel}.network_step_us",
        "network_efficiency": f"{pattern}.{kernel}.network_efficiency",
        "proxy_factor": f"{gpu_family}.proxy_factor",
        "proxy_us": f"{kernel}.proxy_us" if networked and algorithm == RING else "",
        "copy_cost": f"{pattern}.copy_cost",
        "overlap": f"{pattern}.{'network' if networked else 'host'}_overlap",
    }


def unfitted(part: str) -> float:
    """Without a constant, a rate is unlimited and a cost is nothing."""
    return np.inf if part == "rate_GBps" else 0.0


def costs_of(names: Mapping[str, str]) -> dict[str, float]:
    return {part: constants().get(name, unfitted(part)) for part, name in names.items()}


def links_us(terms: Terms, costs: Mapping[str, Any]) -> Any:
    """Of the busiest link, with what the protocol adds to the data."""
    inside_us = np.maximum(
        terms.gpu_links_us / costs["link_efficiency"], terms.pcie_us / costs["pcie_efficiency"]
    )
    return np.maximum(inside_us, terms.network_us / costs["network_efficiency"])


def time_us(terms: Terms, costs: Mapping[str, Any]) -> Any:
    """The launch, then the steps' latency and the transfer, which partly overlap."""
    kernel_us = (terms.sent_bytes + costs["copy_cost"] * terms.copied_bytes) / (1e3 * costs["rate_GBps"])
    step_us = costs["step_us"] * costs["step_factor"] + costs["proxy_us"] * costs["proxy_factor"]
    steps_us = terms.host_steps * step_us + terms.host_latency_us
    steps_us = steps_us + terms.network_steps * costs["network_step_us"] + terms.network_latency_us
    power = costs["overlap"]
    return costs["launch_us"] * costs["launch_factor"] + (
        steps_us**power + np.maximum(links_us(terms, costs), kernel_us) ** power
    ) ** (1 / power)
