"""The test of stages is exact: whatever it passes, a replay of every transfer passes too."""

import json
import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import synth
from synth.check.plans.schedule import check_schedule
from synth.check.verification import check_content
from synth.model.diagnostics import Diagnostics
from synth.model.intervals import Intervals
from synth.model.plan_document import digest
from synth.model.router import Router
from synth.model.schedule import form_fault


@cache
def solved(collective):
    machine = {"nodes": 3, "node_gpus": "0-2", "fail": "n1.nic0", "fabric": "switch"}
    return synth.solve("dgx-h100", collective, target="plan", method="staged", max_chunks=16, **machine)


def mutated(staged, ranks, draw):
    stages = list(staged.stages)
    number = draw.randrange(len(stages))
    stage, kind = stages[number], draw.randrange(7)

    def changed(column, value):
        column, at = column.copy(), draw.randrange(len(column))
        column[at] = value(column[at])
        return column

    blocks, members = stage.blocks, stage.members
    stages[number : number + 1] = [
        [],
        [stage, stage],
        [replace(stage, reduces=not stage.reduces)],
        [
            replace(
                stage, members=members._replace(rank=changed(members.rank, lambda _: draw.randrange(ranks)))
            )
        ],
        [replace(stage, blocks=blocks._replace(root=changed(blocks.root, lambda _: draw.randrange(ranks))))],
        [replace(stage, blocks=blocks._replace(start=changed(blocks.start, lambda old: abs(old - 1))))],
        [replace(stage, blocks=blocks._replace(chunks=changed(blocks.chunks, lambda old: old + 1)))],
    ][kind]
    return replace(staged, stages=tuple(stages))


@pytest.mark.parametrize("collective", ["allgather", "reducescatter", "allreduce", "broadcast", "reduce"])
def test_a_changed_stage_is_refused_unless_it_is_still_right(collective):
    plan, draw, refused = solved(collective).plan, random.Random(0), 0
    schedule = plan.schedules[0].schedule
    routes = Router(plan.topology, plan.certificate.route_policy)
    for _ in range(150):
        changed = replace(schedule, transfers=mutated(schedule.staged, plan.topology.gpus, draw))
        if form_fault(changed):
            refused += 1
        else:
            check_schedule(
                replace(changed, transfers=changed.table), plan.topology, routes, faults := Diagnostics()
            )
            assert faults.messages() == []
    assert refused > 90


@pytest.mark.parametrize("collective", ["allreduce", "alltoall"])
def test_a_damaged_file_gets_a_message(collective):
    draw = random.Random(1)
    for _ in range(150):
        document = json.loads(solved(collective).plan_json)
        holder, key = (
            document["schedules"][0],
            "relays" if collective == "alltoall" else draw.choice(["layout", *["stages"] * 5]),
        )
        while isinstance(holder[key], dict | list) and draw.random() < 0.9:
            holder = holder[key]
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = draw.choice([-1, 0, 1, 2, 8, 10**9, None, [], {}, "a", [0], 0.5])
        document["sha256"] = digest(document)
        try:
            checked = check_content(json.dumps(document).encode(), None)
        except synth.InputError:
            continue
        if not checked.diagnostics:
            schedule = checked.content.schedules[0].schedule
            routes = Router(checked.content.topology, checked.content.certificate.route_policy)
            check_schedule(
                replace(schedule, transfers=schedule.table),
                checked.content.topology,
                routes,
                faults := Diagnostics(),
            )
            assert faults.messages() == []


@pytest.mark.parametrize("seed", range(20))
def test_intervals_are_sets(seed):
    draw = np.random.default_rng(seed)
    low, high = draw.integers(0, 40, (2, draw.integers(0, 8)))
    numbers, found = (
        {k for ends in zip(low, high, strict=True) for k in range(*ends)},
        Intervals.of(low, high),
    )
    assert found.size == len(numbers) == 40 - found.complement(40).size
    start = np.arange(35)
    assert found.common(start, start + 5).tolist() == [len(numbers & set(range(k, k + 5))) for k in start]


def test_groups_that_copy_are_no_alltoall():
    schedule = solved("allgather").plan.schedules[0].schedule
    assert "do not carry out" in form_fault(replace(schedule, demand=solved("alltoall").plan.demand))
