"""The backend on gloo. One job of four ranks runs most cases, and the tests look at what it saw."""

import dataclasses
import functools
import json
import multiprocessing
import os
import random
from datetime import timedelta

import pytest
from runtime_plans import plan_of, saved, solved, tangled_plan, two_nodes

from synth.model.collective import COLLECTIVES
from synth.model.plan_document import plan_to_json

torch = pytest.importorskip("torch")

import backend_jobs as jobs  # noqa: E402

from synth.runtime.bench.processes import loopback_environment, run_ranks  # noqa: E402

PLAN = tangled_plan("allreduce", 4, 0)


def _without_a_transfer(draw):
    schedule = PLAN.schedules[0].schedule
    transfers = list(schedule.transfers)
    transfers.pop(draw.randrange(len(transfers)))
    return plan_to_json(plan_of(dataclasses.replace(schedule, transfers=tuple(transfers))))


def _with_a_digit_changed(draw):
    text = plan_to_json(PLAN)
    at = draw.choice([k for k, letter in enumerate(text) if letter == "1"])
    return f"{text[:at]}2{text[at + 1 :]}"


BAD_FILES = {
    "cut short": lambda draw: plan_to_json(PLAN)[: draw.randrange(2000)],
    "a digit changed": _with_a_digit_changed,
    "a transfer short": _without_a_transfer,
    "another kind of JSON": lambda draw: json.dumps([draw.random()]),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in ("all", "faster", "slower", "wrong", "empty")}
    for collective in COLLECTIVES:
        saved(solved(two_nodes(2), collective), made["all"], f"{collective}4")
    saved(tangled_plan("allreduce", 2, 0), made["all"])
    for name in ("faster", "slower", "wrong"):
        saved(PLAN, made[name])
    bad = {name: tmp_path_factory.mktemp("bad") for name in BAD_FILES}
    for name, folder in bad.items():
        (folder / "allreduce.plan.json").write_text(BAD_FILES[name](random.Random(name)))
    return made | {"bad": bad}


@pytest.fixture(scope="module")
def ranks(folders):
    return run_ranks(functools.partial(jobs.everything, folders), 4)


def test_the_backend(ranks, folders, subtests):
    """One test, so that the job runs once however the tests are spread over processes."""
    for check in CHECKS:
        with subtests.test(check.__name__):
            check(ranks, folders)


def planned(ranks, case):
    """For each call, whether it ran on a plan. No two ranks may differ."""
    first, *others = (rank[case]["planned"] for rank in ranks)
    assert others == [first] * 3
    return first


def lines(ranks, case):
    return [line for rank in ranks for line in rank[case]["lines"]]


def every_collective_gives_stocks_result_on_a_plan(ranks, folders):
    for seen in (rank["group"] for rank in ranks):
        assert seen["plannable"] == [True] * 42 and seen["counts"] == [42, 0]
        assert seen["premultiplied"] == [[5.0], [1.0], [1.0]] and seen["version"] == 0
        assert seen["after a barrier"] == [[4], [4]] and seen["subclasses"] == [[4], 1]
        assert seen["callback"] == 16 and seen["objects"] == ["", "x", "xx", "xxx"]
        assert seen["profiled"] == ["synth:allreduce"] and seen["scratch"] > 0 and not seen["lines"]


def other_calls_go_to_stock(ranks, folders):
    for seen in (rank["group"] for rank in ranks):
        assert seen["others"] == [True] * 13 and seen["others planned"] == 0 and "wrong sizes" not in seen


def groups_split_serve_a_communicator_and_leave_nothing_behind(ranks, folders):
    assert [rank["group"]["split"] for rank in ranks] == [[11, 1]] * 2 + [[1100, 1]] * 2
    for seen in (rank["group"] for rank in ranks):
        assert seen["communicator"] == 4 and not seen["threads"]


def a_faster_plan_takes_over_and_is_remembered(ranks, folders):
    for case, trials in (("faster", 1), ("faster again", 0), ("solved", 1)):
        calls, seen = planned(ranks, case), ranks[1][case]["stats"]
        assert calls == sorted(calls) and not any(calls[:7]) and calls[-1] and not lines(ranks, case)
        assert seen["trials"] == trials and seen["saved_s"] > 0.1 * sum(calls)


def a_slower_plan_is_dropped_and_not_tried_again(ranks, folders):
    for case, trials in (("slower", 1), ("slower again", 0)):
        assert not any(planned(ranks, case)) and not lines(ranks, case)
        assert ranks[0][case]["stats"]["trials"] == trials


def a_solved_plan_serves_a_host_without_the_solver(ranks, folders):
    assert len(list(folders["empty"].glob("allreduce-4x2048-*.plan.json"))) == 1
    assert all(planned(ranks, "solved before"))


def any_failure_leaves_the_job_on_stock_with_one_line(ranks, folders):
    for case, phrase in {
        "wrong": "differs from stock's",
        "wrong and forced": "differs from stock's",
        "unconnected": "making a communicator",
        "scratch": "over SYNTH_SCRATCH",
        "no solver": "the solver is not installed",
        "small machine": "has 3 GPUs",
        "sometimes": "SYNTH_MODE",
        "cut short": "not valid JSON",
        "a digit changed": "passed over",
        "a transfer short": "is not used",
        "another kind of JSON": "passed over",
    }.items():
        (line,) = lines(ranks, case)
        assert phrase in line and "\n" not in line and not any(planned(ranks, case))
    assert not any(planned(ranks, "off")) and not lines(ranks, "off")


def deterministic_algorithms_leave_nothing_to_timing(ranks, folders):
    assert all(
        rank["deterministic"] == [False, True] and not any(rank["deterministic later"]) for rank in ranks
    )
    assert all(planned(ranks, "deterministic and forced"))


def ranks_that_stall_still_change_at_one_call(ranks, folders):
    first, *others = (rank["stalls"] for rank in ranks)
    assert others == [first] * 3 and any(calls[-1] for calls in first)


CHECKS = [
    every_collective_gives_stocks_result_on_a_plan,
    other_calls_go_to_stock,
    groups_split_serve_a_communicator_and_leave_nothing_behind,
    a_faster_plan_takes_over_and_is_remembered,
    a_slower_plan_is_dropped_and_not_tried_again,
    a_solved_plan_serves_a_host_without_the_solver,
    any_failure_leaves_the_job_on_stock_with_one_line,
    deterministic_algorithms_leave_nothing_to_timing,
    ranks_that_stall_still_change_at_one_call,
]


def _rank(rank, folder, fault):
    os.environ.update(loopback_environment())
    store = torch.distributed.FileStore(str(folder / "store"), 3)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=3, timeout=timedelta(seconds=100)
    )
    (folder / f"rank{rank}").write_text(json.dumps(jobs.lose_a_rank(folder, *fault)))
    os._exit(0)


@pytest.mark.parametrize("where", ["preparing", "meeting", "trial", "planned call"])
@pytest.mark.parametrize("how", ["killed", "stopped"])
def test_the_others_fail_when_a_rank_is(how, where, tmp_path):
    """Each checks every result up to its error. The group's timeout is 4 s."""
    victim, context = random.Random(how + where).randrange(3), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["synth.runtime.bench.measure", "synth.runtime.bench.processes"])
    saved(tangled_plan("allreduce", 3, 0), tmp_path)
    processes = [context.Process(target=_rank, args=(k, tmp_path, (victim, where, how))) for k in range(3)]
    try:
        for process in processes:
            process.start()
        for rank in set(range(3)) - {victim}:
            processes[rank].join(90)
            assert 0 < json.loads((tmp_path / f"rank{rank}").read_text()) < 30
    finally:
        for process in processes:
            process.kill()
            process.join()
