"""The machine options. One table serves the command line, the Python keywords and the short file form."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from synth.model import fields
from synth.model.errors import InputError, quote, unknown
from synth.model.topology import MAX_GPUS
from synth.model.units import parse_latency, parse_rate

MAX_SITES = 64


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")


def whole(value: object, what: str, low: int, high: int) -> int:
    """A whole number, also when written as text or as 4.0."""
    digits = re.fullmatch(
        r"\s*([0-9]{1,18})(\.0*)?\s*", str(value) if isinstance(value, str | numbers.Real) else ""
    )
    return fields.integer(int(digits[1]) if digits else value, what, low, high)


def positive(value: object, what: str) -> float:
    """A finite number above zero, or one written as text."""
    try:
        number = float(value) if isinstance(value, str | int | float) and value is not True else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not 0 < number < math.inf:
        raise InputError(f"{what} must be a number above zero, not {quote(value)}")
    return number


def finite_rate(value: object) -> float:
    rate = parse_rate(value)
    if math.isinf(rate):
        raise InputError("the rate must be finite")
    return rate


def _count(value: object) -> int:
    return whole(value, "count", 1, MAX_GPUS)


def _generation(value: object) -> int:
    return whole(value, "generation", 1, 6)


def _text(value: object) -> str:
    plain = isinstance(value, os.PathLike | numbers.Real) and not isinstance(value, bool)
    return fields.text(str(value) if plain else value, "value")


def _switch(value: object) -> bool:
    return fields.flag(value, "value")


def _entries(value: object) -> tuple[str, ...]:
    return tuple(map(_text, fields.as_list(value)))


def _items(value: object) -> tuple[str, ...]:
    """A list, or text with commas between the items."""
    items = tuple(item.strip() for entry in _entries(value) for item in entry.split(",") if item.strip())
    if not items:
        raise InputError("the list is empty")
    return items


def _ratios(value: object) -> tuple[float, ...]:
    ratios = []
    for item in _items(value):
        down, _, up = item.partition(":")
        ratios.append(positive(down, "a ratio") / positive(up or 1, "a ratio"))
        if not 1 <= ratios[-1] <= 1000:
            raise InputError(
                f"the ratio {quote(item)} must be from 1:1 to 1000:1, with the hosts' side first"
            )
    return tuple(ratios)


def _sites(value: object) -> tuple[int, ...]:
    """The number of sites alone, or the hosts of each."""
    counts = tuple(map(_count, _items(value)))
    if (counts[0] if len(counts) == 1 else len(counts)) > MAX_SITES:
        raise InputError(f"there may be at most {MAX_SITES} sites")
    return counts


def _option(parse: Callable[[object], object], metavar: str, help_text: str) -> Any:
    return dataclasses.field(default=None, metadata={"parse": parse, "metavar": metavar, "help": help_text})


@dataclass(frozen=True)
class Options:
    """None means that the option was not given. Rates are bytes per second, and latencies seconds."""

    nodes: int | None = _option(_count, "N", "Copies of the host. [default: 1]")
    fabric: str | None = _option(
        _text,
        "NAME|FILE",
        "The network between hosts: rails, rails-spine, switch, leaf-spine, clos, direct, ring, "
        "or a file: Slurm's topology, or the output of ibnetdiscover. [default: rails]",
    )
    oversubscription: tuple[float, ...] | None = _option(
        _ratios, "RATIO[,RATIO]", "Of each tier of switches from the leaves up, such as 3:1. [default: 1:1]"
    )
    nodes_per_leaf: int | None = _option(_count, "N", "Hosts under one leaf switch.")
    leaves_per_pod: int | None = _option(_count, "N", "Leaf switches in one pod of a clos fabric.")
    hosts: tuple[str, ...] | None = _option(
        _entries, "LIST", "The hosts of a fabric file to use: 'gpu[01-04]'."
    )
    nvlink_domain: int | None = _option(_count, "N", "Hosts that share their NVLink switches.")
    nics: tuple[str, ...] | None = _option(_items, "N|NAMES", "The NICs that join each host to the fabric.")
    nic_rate: float | None = _option(finite_rate, "RATE", "Of each NIC port, such as 200Gb/s.")
    network_latency: float | None = _option(parse_latency, "TIME", "Of each hop between hosts.")
    transport: str | None = _option(
        _text, "NAME|FILE", "How data crosses the network: infiniband, roce, spray, tcp, or a file."
    )
    sharp: bool | None = _option(_switch, "", "The network's switches multicast and reduce.")
    sites: tuple[int, ...] | None = _option(
        _sites, "N|COUNTS", "Divide the hosts among N sites, or as listed: 6,2. Each site gets the fabric."
    )
    site_rate: float | None = _option(finite_rate, "RATE", "Between each two sites. [default: one NIC's]")
    site_latency: float | None = _option(parse_latency, "TIME", "Between sites, one way. [default: 0.5ms]")
    gpu_model: str | None = _option(_text, "MODEL", "Such as a100 or h100, where the file does not say.")
    wiring: str | None = _option(
        _text, "NAME", "How a host's GPUs are linked: switch, mesh, pairs, none, dgx-1, ndv2 or mi250."
    )
    link_rate: float | None = _option(finite_rate, "RATE", "Of one GPU link: NVLink, xGMI, or a shape's.")
    link_latency: float | None = _option(parse_latency, "TIME", "From GPU to GPU over such links.")
    pcie_gen: int | None = _option(_generation, "N", "The generation of every PCIe link.")
    socket_rate: float | None = _option(finite_rate, "RATE", "Between two CPUs of a host.")
    memory_rate: float | None = _option(finite_rate, "RATE", "Of each CPU's memory.")
    nominal: bool | None = _option(_switch, "", "Assume the data sheets' rates, not the achieved ones.")
    effective: bool | None = _option(_switch, "", "Also lower stated rates to what the hardware achieves.")
    node_gpus: tuple[str, ...] | None = _option(_items, "LIST", "Keep only these GPUs of every host.")
    gpus: tuple[str, ...] | None = _option(_items, "LIST", "Keep only these ranks, in this order: 0,1,4-7.")
    fail: tuple[str, ...] | None = _option(_entries, "A:B", "Remove a link, or with A alone a device.")
    slow: tuple[str, ...] | None = _option(_entries, "A:B=0.1", "Scale a link's rate, or set it: A:B=10GB/s.")
    delay: tuple[str, ...] | None = _option(_entries, "A:B=10ms", "Add to a link's latency, each way.")

    @staticmethod
    def of(values: Mapping[str, object]) -> "Options":
        """Check and convert options as they were typed."""
        parsed: dict[str, Any] = {}
        for name, value in values.items():
            if name not in TABLE:
                raise unknown("machine option", name, TABLE)
            if value is not None and not (name in REPEATED and value in ((), [])):
                with fields.inside(flag_name(name)):
                    parsed[name] = TABLE[name]["parse"](value)
        if all(map(parsed.get, RATE_FLAGS)):
            raise InputError("give either --nominal or --effective")
        if len(parsed.get("sites", ())) > 1:
            parsed.setdefault("nodes", sum(parsed["sites"]))
        return Options(**parsed)

    def given(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    def over(self, defaults: "Options") -> "Options":
        """These options, with the gaps filled from `defaults`. Failures, slow links and delays add up."""
        values = {name: getattr(self, name) for name in self.given(TABLE)}
        values |= {
            name: getattr(defaults, name) + values[name]
            for name in defaults.given(REPEATED)
            if name in values
        }
        return Options(**overlaid(vars(defaults), values))

    def refuse(self, names: Iterable[str], subject: str) -> None:
        """An option that would have no effect is an error, since the user expects one."""
        if given := self.given(names):
            raise InputError(f"{flag_name(given[0])} does not apply to {subject}")


TABLE = {field.name: field.metadata for field in dataclasses.fields(Options)}
REPEATED = ("fail", "slow", "delay")
HOST_OPTIONS = ("gpu_model", "wiring", "pcie_gen", "socket_rate", "memory_rate")
LINK_OPTIONS = ("link_rate", "link_latency")
SITE_OPTIONS = ("sites", "site_rate", "site_latency")
RATE_FLAGS = ("nominal", "effective")


def overlaid(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Machine options, of which later layers win. Each of `nominal` and `effective` overrides the other."""
    options: dict[str, Any] = {}
    for layer in layers:
        if any(map(layer.get, RATE_FLAGS)):
            options |= dict.fromkeys(RATE_FLAGS)
        options |= layer
    return options
