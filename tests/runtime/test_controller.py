"""The controller's decisions, on a made-up job whose links and clock the test sets."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime_plans import solved, two_nodes

import synth
from synth.model.files import parse_json
from synth.model.pair_loads import PairLoads, connections
from synth.model.plan_document import from_document, plan_to_json
from synth.repairs.controller import Controller
from synth.repairs.damping import FaultTable
from synth.repairs.diagnosis import Diagnosis
from synth.repairs.job import Observation
from synth.repairs.library import Library
from synth.repairs.monitor import Monitor
from synth.repairs.planner import group_topology
from synth.runtime.adaptive.localisation import LinkMap
from synth.runtime.adaptive.telemetry import Connection

SIZE_BYTES = 2**32
NIC = ("b1", "net")


class MadeUpJob:
    """`factors` holds the truth about cables. A look takes a second."""

    def __init__(self, plan, library=None):
        self.plans, self.texts, self.library, self.running = [plan], [plan_to_json(plan)], library, plan
        self.link_map = LinkMap(plan.topology, plan.certificate.route_policy)
        self.factors, self.host_bytes_per_s, self.delay_s = {}, np.inf, lambda: 0.0
        self.now_s, self.probing_s, self.probes, self.events = 0.0, 0.0, 0, []
        self.controller = Controller(self, lambda: self.now_s)

    def run(self, seconds):
        end_s = self.now_s + seconds
        while self.now_s < end_s:
            self.controller.step()
        return self.events

    def _time_s(self, pair, load):
        link_map = self.link_map
        rates = (
            link_map.nominal * np.array([self.factors.get(n, 1.0) for n in link_map.names])[link_map.cable_of]
        )
        links = link_map.routes.links.take(np.array([link_map.routes.between[pair]])).column
        return (
            (load[links] / np.minimum(rates[links], self.host_bytes_per_s)).max()
            if rates[links].all()
            else np.inf
        )

    def _load(self, sizes):
        routes = self.link_map.routes
        return routes.links.column_sums(sizes[routes.src, routes.dst])

    def _rate(self, pair):
        sizes = np.zeros((self.running.demand.ranks,) * 2)
        sizes[pair] = 1
        return 1 / self._time_s(pair, self._load(sizes))

    def watch(self, after_s):
        self.now_s += 1
        src, dst, part = PairLoads.of(self.running.schedules[0].schedule)
        sizes = np.zeros((self.running.demand.ranks,) * 2)
        sizes[src, dst] = part * SIZE_BYTES
        load = self._load(sizes)
        times = {
            pair: self._time_s(pair, load) + self.delay_s()
            for pair in map(tuple, np.argwhere(sizes).tolist())
        }
        seen = [Connection(*pair, sizes[pair], 1, time_s, time_s) for pair, time_s in times.items()]
        return Observation(seen, [pair for pair, time_s in times.items() if time_s == np.inf])

    def reach(self, pairs):
        return [self._rate(pair) > 0 for pair in pairs]

    def probe(self, pairs, rounds=()):
        self.probes, self.probing_s = self.probes + 1, 0.1 * len(pairs)
        return list(map(self._rate, pairs))

    def propose(self, texts, why):
        self.running = from_document(parse_json(texts[0]))
        self.events.append(why)
        return True

    def resume(self):
        self.events.append("resume")

    def abandon(self, why):
        self.events.append(why)


@pytest.fixture
def job():
    return MadeUpJob(solved(two_nodes(3), "allgather", "1GiB"))


def test_it_swaps_for_a_slow_link_follows_its_rate_and_returns(job):
    assert job.run(20) == [] and job.probes == 0
    job.factors[NIC] = 0.5
    assert job.run(1) == ["b1:net at 50%"]
    job.factors[NIC] = 0.05
    assert job.run(30)[1:] == ["b1:net at 5%"]
    job.factors.clear()
    assert job.run(30)[2:] == ["every link healthy"]
    assert plan_to_json(job.running) == job.texts[0]


def test_a_dead_link_is_avoided_until_it_is_back(job):
    job.factors[NIC] = 0.0
    assert job.run(20) == ["b1:net dead"]
    assert not any({a, b} & {"b1"} and a[0] != b[0] for a, b in connections(job.running))
    job.factors.clear()
    assert job.run(10)[1:] == ["every link healthy"]


def test_a_library_spares_the_solve(tmp_path, monkeypatch):
    plan = solved(two_nodes(3), "allgather", "1GiB")
    with ThreadPoolExecutor(1) as pool:
        Library.build(plan, [0.1], tmp_path, pool, None)
    monkeypatch.delattr("synth.repairs.replanning.repaired")
    job = MadeUpJob(plan, str(tmp_path))
    job.factors[NIC] = 0.11
    assert job.run(1) == ["b1:net at 11%"]
    assert job.running.topology.links == synth.load_topology(plan.topology, slow="b1:net=0.1").links


def test_a_flapping_link_soon_causes_no_more_swaps(job):
    for _ in range(20):
        job.factors[NIC] = 0.1
        job.run(10)
        job.factors.clear()
        job.run(10)
    assert 3 <= len(job.events) <= 9  # and not 40
    assert job.run(600)[-1] == "every link healthy"


def test_a_slow_link_that_the_plan_can_bear_causes_no_swap(job):
    job.factors["b1", "b"] = 0.4
    assert job.run(20) == []


@pytest.mark.parametrize("host_bytes_per_s", [np.inf, 1e9])
def test_a_busy_host_causes_no_swap_and_few_probes_but_hides_no_fault(job, host_bytes_per_s):
    rng = np.random.default_rng(0)
    job.host_bytes_per_s, job.delay_s = host_bytes_per_s, lambda: rng.exponential(0.02)
    assert job.run(200) == [] and 0 < job.probes < 10
    job.factors[NIC] = 0.002
    assert job.run(3) == ["b1:net at 0.2%"]


@pytest.mark.parametrize("factor", [0.1, 0.0])
@pytest.mark.parametrize("nic", ["n0.nic2", "n1.nic2"])
def test_controls_tell_the_two_ends_of_a_rail_apart(nic, factor):
    job = MadeUpJob(solved(synth.load_topology("dgx-a100", nodes=3, nominal=True), "broadcast", "1GiB"))
    cable = next(k for k, ends in enumerate(job.link_map.names) if nic in ends and "rail" in "".join(ends))
    job.factors[job.link_map.names[cable]] = factor
    diagnosis = Diagnosis(job, job.link_map)
    (finding,) = [diagnosis.localise_slow((2, 10), ())] if factor else diagnosis.localise_dead([(2, 10)], ())
    assert finding.factors == pytest.approx({cable: factor})


@pytest.mark.parametrize("nics", [[], ["n2.nic5"], ["n0.nic0", "n3.nic7"]])
def test_a_survey_finds_slow_nics_in_a_few_rounds(nics):
    job = MadeUpJob(solved(synth.load_topology("dgx-a100", nodes=4, nominal=True), "broadcast", "1GiB"))
    names = job.link_map.names
    cables = [k for k, ends in enumerate(names) if set(nics) & set(ends) and "rail" in "".join(ends)]
    job.factors = {names[cable]: 0.1 for cable in cables}
    monitor = Monitor(job, job.link_map, FaultTable(), lambda: 0.0)
    monitor.survey()
    assert monitor.faults.factors == pytest.approx(dict.fromkeys(cables, 0.1))
    monitor.survey()  # which knows the faults, and looks no closer
    assert job.probes == 2 + len(nics) and max(monitor.diagnosis._cover.values()) < 6


def test_a_group_gets_its_own_part_of_as_many_hosts_as_the_job_needs():
    rail = group_topology("dgx-h100", [3, 11, 19], [])
    assert [each.name for each in rail.vertices[: rail.gpus]] == ["n0.gpu3", "n1.gpu3", "n2.gpu3"]
    with pytest.raises(synth.InputError, match="has 3 GPUs"):
        group_topology("ring:3", [0, 3], [])
