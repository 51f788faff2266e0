"""Slurm's topology.conf, which groups hosts under switches, in blocks or in rings."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import product

from synth.model import fields
from synth.model.errors import InputError, quote, unknown

MAX_NAMES = 200_000  # in all the host lists of a file, once expanded
MAX_NAME_LENGTH = 100

_KEYS = {
    "switchname": ("nodes", "switches", "linkspeed"),
    "blockname": ("nodes",),
    "ringname": ("nodes",),
    "blocksizes": (),
}


@dataclass
class SlurmLayout:
    plugin: str = ""  # switch, block or ring
    members: dict[str, list[str]] = field(default_factory=dict)  # the hosts of each leaf, block or ring
    children: dict[str, list[str]] = field(default_factory=dict)  # the switches under each switch

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(host for hosts in self.members.values() for host in hosts))


def is_slurm(text: str) -> bool:
    return bool(re.search(r"^[ \t]*(switch|block|ring)name[ \t]*=", text, re.IGNORECASE | re.MULTILINE))


def read_slurm(text: str) -> SlurmLayout:
    layout, room = SlurmLayout(), MAX_NAMES
    for number, line in _lines(text):
        with fields.inside(f"line {number}"):
            room -= _read_line(layout, _pairs(line), room)
    if not layout.hosts:
        raise InputError("the Slurm topology lists no hosts")
    for child in (child for children in layout.children.values() for child in children):
        if child not in layout.members:
            raise unknown("switch", child, layout.members)
    try:
        TopologicalSorter(layout.children).prepare()
    except CycleError as error:
        raise InputError(f"the switch {quote(error.args[1][0])} lies under itself") from None
    return layout


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines without comments, with those that end in a backslash joined to the next."""
    pending: list[str] = []
    for number, raw in enumerate([*text.splitlines(), ""], start=1):
        line = raw.partition("#")[0].strip()
        pending.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := "".join(pending):
                yield number, joined
            pending = []


def _pairs(line: str) -> dict[str, str]:
    words = re.sub(r" ?([=,]) ?", r"\1", " ".join(line.split())).split()
    pairs = {key.lower(): value.strip('"') for key, _, value in (word.partition("=") for word in words)}
    if len(pairs) < len(words) or not all(pairs.values()):
        raise InputError(f"expected Key=value pairs, each key once, not {quote(line)}")
    return pairs


def _read_line(layout: SlurmLayout, pairs: dict[str, str], room: int) -> int:
    """Add the line to the layout, and return how many names it held."""
    first = next(iter(pairs))
    if first not in _KEYS:
        raise unknown("key", first, _KEYS)
    fields.mapping(pairs, (first,), _KEYS[first])
    if first == "blocksizes":
        if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9}){0,31}", pairs[first]):
            raise InputError(f"BlockSizes must be numbers with commas between, not {quote(pairs[first])}")
        return 0
    name, plugin = pairs[first], first.removesuffix("name")
    if layout.plugin not in ("", plugin):
        raise InputError(f"a {plugin} cannot follow a {layout.plugin}: a file describes one kind")
    if name in layout.members:
        raise InputError(f"the name {quote(name)} is used twice")
    layout.plugin = plugin
    hosts = layout.members[name] = expand_hosts(pairs.get("nodes", ""), room - 1)
    switches = layout.children[name] = expand_hosts(pairs.get("switches", ""), room - 1 - len(hosts))
    return 1 + len(hosts) + len(switches)


def expand_hosts(text: str, room: int = MAX_NAMES) -> list[str]:
    """The names in a list such as `n[1-3,7],login`, each once. They are counted before they are made."""
    if not re.fullmatch(r"(?:[^\[\]]++|\[[^\[\]]++\])*+", text):
        raise InputError(f"the brackets in the host list {quote(text)} do not match")
    names: list[str] = []
    for item in re.finditer(r"(?:[^\[\],\s]++|\[[^\]]++\])++", text):
        pieces = re.split(r"[\[\]]", item[0])
        spans = [_spans(piece) for piece in pieces[1::2]]
        widths = [max(width + len(str(span[-1])[width:]) for span, width in group) for group in spans]
        if sum(map(len, pieces[::2])) + sum(widths) > MAX_NAME_LENGTH:
            raise InputError(f"a name in {quote(item[0])} is longer than {MAX_NAME_LENGTH} characters")
        if len(names) + math.prod(sum(len(span) for span, _ in group) for group in spans) > room:
            raise InputError(f"with {quote(item[0])} the host lists pass the limit of {MAX_NAMES:,} names")
        choices = [[f"{n:0{width}}" for span, width in group for n in span] for group in spans]
        for numbers in product(*choices):
            names.append("".join(a + b for a, b in zip(pieces[::2], [*numbers, ""], strict=True)))
    if room < 0:
        raise InputError(f"the file passes the limit of {MAX_NAMES:,} names")
    return list(dict.fromkeys(names))


def _spans(group: str) -> list[tuple[range, int]]:
    """Each range inside one pair of brackets, with the width that its lower end is padded to."""
    spans = []
    for part in group.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"{quote(part)} in a host list must be a number or a rising range such as 01-08")
        spans.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return spans
