"""The fixed-step simulator against times worked out by hand. Links carry a byte in a nanosecond."""

import math

import numpy as np
import pytest
from machines import machine, star
from pytest import approx

from synth.model.collective import NONE, Demand
from synth.model.router import runtime_routes
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.targets import PLAN
from synth.model.transfers import Transfer
from synth.simulate.connections import RoutedTopology
from synth.simulate.fixed_step import FixedStepSimulator, Stream
from synth.simulate.traffic import Traffic

SIMPLE = PLAN.protocols[0]
pytestmark = pytest.mark.usefixtures("round_costs")
LAUNCH_US, SEND_US, DEPENDENCY_US = 10, 6, 2
MB = 10**6


def hop_us(message_bytes):
    """The sender's two slices of 3 us, and the receiver's last, which it copies at 20 GB/s."""
    return SEND_US + 3 + message_bytes / 2 / 20e3


def routed(topology):
    return RoutedTopology(topology, runtime_routes(topology, PLAN.route_policy), Symmetry(topology.gpus))


def traffic(on, hops):
    """Each hop is a sender, a receiver and the owner of the one chunk that it moves."""
    ranks = on.topology.gpus
    transfers = [Transfer(k, *hop, NONE, 0, 1, False) for k, hop in enumerate(hops)]
    schedule = Schedule(Demand.named("allgather", ranks, None), (1,) * ranks, on.symmetry, transfers)
    return Traffic.of(schedule, np.zeros(len(hops), dtype=np.int64), on)


def plan(topology, hops, slices=1):
    """The size that it is asked for is that of one chunk."""
    on = routed(topology)
    return FixedStepSimulator([Stream.of_plan(traffic(on, hops), 1, lambda _: slices)], on)


def workload(serial):
    """Entry a sends 1 MB and entry b 2 MB, both into GPU 0."""
    on = routed(star(1, 1, 1))
    streams = [
        Stream.of_entry(name, traffic(on, [(src, 0, src)]), np.array([src * 1.0 * MB]), 1)
        for src, name in ((1, "a"), (2, "b"))
    ]
    return FixedStepSimulator(streams, on, serial)


def line(gpus, latency_s=0):
    return machine(gpus, [(k, k + 1, 1) for k in range(gpus - 1)], latency_s=latency_s)


def test_one_message_takes_latency_plus_bytes_over_rate():
    found = plan(line(2, 50e-6), [(0, 1, 0)]).predict(MB, SIMPLE)
    assert found.time_us == approx(LAUNCH_US + 1000 + hop_us(MB) + 50, rel=1e-3)
    assert found.link_time_s == approx(1e-3)
    assert not found.entries


def test_messages_share_a_port():
    found = plan(star(1, 1, 1, 1), [(k, 0, k) for k in (1, 2, 3)]).predict(MB, SIMPLE)
    assert found.time_us == approx(LAUNCH_US + 3000 + hop_us(MB) + 2, rel=5e-3)


def test_one_block_cannot_fill_a_fast_link():
    found = plan(machine(2, [(0, 1, 300)], latency_s=0), [(0, 1, 0)]).predict(2 * MB, SIMPLE)
    assert found.time_us == approx(LAUNCH_US + MB / 25e3 + 3 + 6 + 2 * MB / 20e3, rel=1e-3)


@pytest.mark.parametrize("slices", [1, 4, 20])
def test_slices_pipeline_along_a_line(slices):
    """The first slice crosses three links, and each further one adds its time on the last."""
    found = plan(line(4), [(k, k + 1, 0) for k in range(3)], slices).predict(2 * MB, SIMPLE)
    slice_us = 2000 / slices
    first_us = LAUNCH_US + 3 * (slice_us + hop_us(2 * MB / slices)) + 2 * DEPENDENCY_US
    expected_us = first_us + (slices - 1) * (slice_us + SEND_US + DEPENDENCY_US)
    assert found.time_us == approx(expected_us, rel=0.01)


def test_two_messages_in_flight_cannot_fill_a_long_link():
    found = plan(line(2, 0.1), [(0, 1, 0)]).predict(8 * 2**21, SIMPLE)
    assert found.time_us == approx(4 * 100_000 + 5 * 2**21 / 1e3 + 4 * hop_us(2**21), rel=1e-3)


def test_a_gpus_fences_take_turns(round_costs):
    """Two GPUs send seven and five small messages at once, with two fences each."""
    round_costs["fence_us"] = 1
    hops = [(0, k, 0) for k in range(1, 8)] + [(1, k, 1) for k in range(2, 7)]
    assert plan(star(*[100] * 8), hops).predict(1, SIMPLE).time_us == approx(LAUNCH_US + 14 + 2 + 3, rel=1e-3)


def test_entries_share_a_link_until_the_shorter_ends():
    sent = []
    found = workload(serial=False).predict(0, SIMPLE, sent)
    assert found.entries == approx({"a": 2.046e-3, "b": 3.071e-3}, rel=0.02)
    assert found.link_time_s == approx(3e-3)
    assert [(connection, size) for connection, _, _, size in sent] == [(0, MB), (1, 2 * MB)]


def test_entries_that_take_turns_each_pay_for_a_launch():
    a_s, b_s = ((LAUNCH_US + size / 1e3 + hop_us(size) + 2) * 1e-6 for size in (MB, 2 * MB))
    found = workload(serial=True).predict(0, SIMPLE)
    assert found.entries == approx({"a": a_s, "b": a_s + b_s}, rel=1e-3)


def test_nothing_is_run_if_the_busiest_link_is_too_slow():
    simulator = workload(serial=False)
    assert simulator.predict(0, SIMPLE, beat_s=2.9e-3).time_s == math.inf
    assert simulator.work == 0
    time_s = simulator.predict(0, SIMPLE).time_s
    assert simulator.predict(0, SIMPLE, beat_s=time_s).time_s == time_s
