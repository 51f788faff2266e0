"""The search for races, held against the transitive closure of the order."""

import random

import pytest

from synth.check import races


@pytest.mark.parametrize("bits", [1, 200, 10**9])
@pytest.mark.parametrize("seed", range(5))
def test_two_writes_race_exactly_when_no_chain_of_causes_joins_them(seed, bits, monkeypatch):
    monkeypatch.setattr(races, "_SWEEP_BITS", bits)
    draw, history = random.Random(seed), races.History(6)
    past, latest, writer, expected = [], {}, {}, set()
    for event in range(150):
        thread, place = draw.randrange(6), draw.randrange(12)
        causes = draw.choices(range(max(0, event - 9), event), k=draw.randrange(3)) if event else []
        before = [*causes, *latest.get(thread, ())]
        past.append(set(before).union(*(past[each] for each in before)))
        history.write(history.event(thread, causes), place)
        if place in writer and writer[place] not in past[event]:
            expected.add((writer[place], event, place))
        latest[thread], writer[place] = [event], event
    assert expected and set(history.races()) == expected
