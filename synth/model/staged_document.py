"""A staged schedule as it stands in a plan's JSON."""

from typing import Any

import numpy as np

from synth.model import fields
from synth.model.arrays import Ints
from synth.model.collective import NONE
from synth.model.errors import InputError
from synth.model.group_stages import Blocks, GroupStages, Layout, Members, Stage
from synth.model.relay_stages import RelayStages
from synth.model.routes import MAX_ROUTES
from synth.model.staged import Staged

MAX_STAGES, MAX_SENDS = 256, 2**23
MAX_RELAY_SHARES = 2**17


def staged_document(staged: Staged) -> dict[str, Any]:
    if isinstance(staged, RelayStages):
        return {
            "relays": {
                key: getattr(staged, key).tolist() for key in ("host", "rank_class", "gateway", "chunks")
            }
        }
    assert isinstance(staged, GroupStages)
    stages = [
        {
            "collective": stage.collective,
            "reduces": stage.reduces,
            "in_switch": stage.in_switch,
            "blocks": _lists(stage.blocks),
            "members": _lists(stage.members),
        }
        for stage in staged.stages
    ]
    return {"layout": _lists(staged.layout), "stages": stages}


def _lists(table: Layout | Blocks | Members) -> dict[str, list[int]]:
    return {name: column.tolist() for name, column in table._asdict().items()}


def read_staged(part: dict[str, Any], shares: tuple[int, ...]) -> Staged:
    """`part` has the keys that `staged_document` gives."""
    ranks, length = len(shares), sum(shares)
    if "relays" in part:
        return _relays(part["relays"], ranks, max(shares))
    rank, group, sends = (0, ranks - 1), (0, MAX_SENDS), 0
    layout = Layout(*_table(part["layout"], "layout", owner=rank, first=(0, length), chunks=(1, length)))
    entries, stages = fields.sequence(part["stages"], "stages"), []
    fields.integer(len(entries), "the number of stages", 1, MAX_STAGES)
    for number, entry in enumerate(entries, start=1):
        with fields.inside(f"stage {number}"):
            own = fields.mapping(entry, ("reduces", "blocks", "members"), ("collective", "in_switch"))
            blocks = Blocks(
                *_table(
                    own["blocks"], "blocks", group=group, root=rank, start=(0, length), chunks=(1, length)
                )
            )
            members = Members(*_table(own["members"], "members", group=group, rank=rank))
            steps = (np.diff(each, prepend=0) for each in (blocks.group, members.group))
            if (
                blocks.group[0]
                or members.group[0]
                or blocks.group[-1] != members.group[-1]
                or not all(np.isin(each, (0, 1)).all() for each in steps)
            ):
                raise InputError("the groups must be numbered on from 0, each with blocks and members")
            sends += int(np.bincount(blocks.group) @ np.bincount(members.group))
            fields.integer(sends, "the number of blocks times members", 1, MAX_SENDS)
            reduces, in_switch = (fields.flag(own.get(key, False), key) for key in ("reduces", "in_switch"))
            stages.append(
                stage := Stage(reduces=reduces, blocks=blocks, members=members, in_switch=in_switch)
            )
            if len(np.unique(stage.sends.group)) < stage.groups:
                raise InputError("a group sends nothing")
    return GroupStages(layout=layout, stages=tuple(stages))


def _table(value: object, what: str, **limits: tuple[int, int]) -> list[Ints]:
    columns = fields.mapping(value, tuple(limits))
    length = fields.integer(
        len(fields.sequence(columns[next(iter(limits))], what)), f"the length of '{what}'", 1, MAX_SENDS
    )
    return [np.array(fields.integers(columns[name], name, length, *ends)) for name, ends in limits.items()]


def _relays(value: object, ranks: int, shard_chunks: int) -> RelayStages:
    part = fields.mapping(value, ("host", "rank_class", "gateway", "chunks"))
    fields.integer(ranks**2, "the number of pairs of ranks", 1, MAX_ROUTES)
    rails, classes = (fields.sequence(part[key], key) for key in ("gateway", "chunks"))
    fields.integer(len(classes) ** 2 * len(rails), "the number of the rails' shares", 1, MAX_RELAY_SHARES)
    host = np.array(fields.integers(part["host"], "host", ranks, 0, ranks - 1))
    fields.integer(len(rails), "the number of rails", 1, int(np.bincount(host).max()))
    chunks = [
        [
            fields.integers(each, "chunks", len(rails), 0, shard_chunks)
            for each in fields.row(own, "chunks", len(classes))
        ]
        for own in classes
    ]
    return RelayStages(
        host=host,
        rank_class=np.array(fields.integers(part["rank_class"], "rank_class", ranks, 0, len(classes) - 1)),
        gateway=np.array(
            [fields.integers(each, "gateway", host.max() + 1, NONE, ranks - 1) for each in rails]
        ),
        chunks=np.array(chunks),
    )
