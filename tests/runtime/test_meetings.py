"""Acting at one call without talking between calls, and deciding when to survey. Neither needs a network."""

import random
import threading
import time

import pytest

from synth.runtime.backend.pace import ALARM_SHARE, ROUTINE_SHARE, Pace

dist = pytest.importorskip("torch.distributed")

from synth.runtime.adaptive.meetings import Meetings  # noqa: E402
from synth.runtime.adaptive.store import JobStore  # noqa: E402


@pytest.mark.parametrize("seed", range(4))
def test_all_ranks_act_at_one_call_however_late_they_hear_of_it(seed):
    """As on GPUs, a rank may be several calls ahead of another."""
    shared, ranks, commands, ended = dist.HashStore(), 3, 5, threading.Event()
    members = [Meetings(JobStore(shared, rank, ranks)) for rank in range(ranks)]
    acted = [[] for _ in members]

    def call(rank):
        own, draw = members[rank], random.Random(f"{seed} {rank}")
        while not ended.is_set() and len(acted[rank]) < commands:
            time.sleep(draw.expovariate(2000))
            if own.calls - min(each.calls for each in members) < 6:
                if own.calls == own.due and (command := own.attend()):
                    acted[rank].append((own.calls, command["number"]))
                own.calls += 1

    def poll(rank):
        draw = random.Random(f"{seed} {rank} polls")
        while not ended.wait(draw.expovariate(100)):
            members[rank].poll()

    def lead():
        for number in range(commands):
            members[0].convene({"number": number}, 30)

    callers = [threading.Thread(target=call, args=(k,), daemon=True) for k in range(ranks)]
    others = [threading.Thread(target=poll, args=(k,), daemon=True) for k in range(ranks)]
    for thread in [*callers, *others, threading.Thread(target=lead, daemon=True)]:
        thread.start()
    for thread in callers:
        thread.join(60)
    ended.set()
    assert acted == [acted[0]] * ranks and [number for _, number in acted[0]] == list(range(commands))


def test_ranks_that_never_meet_are_soon_left_alone():
    """The other rank waits for a message that rank 0 sends only after its asynchronous call."""
    own, errors = Meetings(JobStore(dist.HashStore(), 0, 2)), []

    def lead():
        with pytest.raises(TimeoutError) as raised:
            own.convene({"number": 0}, 0.01)
        errors.append(raised.value)

    (thread := threading.Thread(target=lead, daemon=True)).start()
    while thread.is_alive():
        time.sleep(0.002)
        own.poll()
        assert own.calls != own.due or own.attend() is None
        own.calls += 1
    assert errors


def surveys(call_s, seconds, cost_s=1.0):
    """The times of the surveys of a job whose call at time t takes `call_s(t)`. None finds anything."""
    pace, now_s, calls, next_call_s, times = Pace(0.0), 0.0, 0, 0.0, []
    while (now_s := now_s + 0.1) < seconds:
        while next_call_s < now_s:
            calls, next_call_s = calls + 1, next_call_s + call_s(next_call_s)
        if pace.is_due(calls, now_s):
            times.append(now_s)
            pace.surveyed(now_s, cost_s, False)
    return times


@pytest.mark.parametrize("call_s", [0.001, 0.3])
def test_a_job_that_slows_down_is_surveyed_within_a_few_calls(call_s):
    first, second, *_ = surveys(lambda t: call_s * (1 if t < 30 else 10), 60)
    assert first < 1 and 30 < second < 32.5 + 20 * call_s


def test_a_steady_job_is_surveyed_rarely_and_an_erratic_one_within_its_share():
    assert len(surveys(lambda t: 0.05, 3000)) <= 1 + 3000 * ROUTINE_SHARE
    draw = random.Random(0)
    erratic = surveys(lambda t: 0.05 if draw.random() > 0.002 else draw.uniform(1, 5), 3000)
    assert 10 < len(erratic) <= 3 + 3000 * (ALARM_SHARE + ROUTINE_SHARE)
