"""The bound from cuts, against the linear program's."""

from dataclasses import replace

import pytest
from machines import MAIN, ROOTED, random_graph, random_switched
from test_staged import faulty_cluster

import synth
from synth.check.verification import check_content
from synth.model.collective import Demand
from synth.model.plan_document import certificate_to_json
from synth.model.router import Router
from synth.model.targets import PLAN
from synth.solvers.bounds.level_cuts import level_bound
from synth.solvers.levels import Levels


def by_cuts(topology, collective):
    usable, demand = Router(topology, PLAN.route_policy).usable_links, Demand.named(collective, topology.gpus)
    return level_bound(topology, demand, PLAN.route_policy, Levels.of(topology), usable)


def faults(certificate):
    return check_content(certificate_to_json(certificate).encode(), None).diagnostics.messages()


@pytest.mark.parametrize("seed", range(48))
def test_the_cuts_never_claim_more_than_the_optimum_and_the_checker_agrees(seed):
    topology = (faulty_cluster, random_graph, random_switched)[seed % 3](seed)
    collective = (*MAIN, *ROOTED)[seed // 3 % 8]
    proof, exact = by_cuts(topology, collective), synth.bound(topology, collective, target="plan")
    assert proof.bytes_per_s >= exact.certificate.bytes_per_s * (1 - 1e-7)
    assert faults(proof) == []
    assert "bad certificate" in faults(replace(proof, bytes_per_s=0.99 * proof.bytes_per_s))[0]


@pytest.mark.parametrize("collective", MAIN)
@pytest.mark.parametrize("fault", [{}, {"fail": "n1.nic3"}, {"slow": "n1.gpu2:n1.nvswitch=0.2"}])
def test_on_a_cluster_the_cuts_are_close_to_the_optimum(collective, fault):
    topology = synth.load_topology("dgx-h100", nodes=5, **fault)
    exact = synth.bound(topology, collective, target="plan")
    assert by_cuts(topology, collective).bytes_per_s == pytest.approx(exact.certificate.bytes_per_s, rel=0.01)


def test_a_bound_needs_neither_symmetry_nor_hosts():
    """The GPU that lost a link takes in all other shards through the five that are left."""
    whole = synth.load_topology("torus:8x12x11")
    a, b = (whole.vertices[end].name for end in (whole.links[0].src, whole.links[0].dst))
    found = synth.bound("torus:8x12x11", "allgather", fail=f"{a}:{b}")
    assert found.certificate.bytes_per_s == pytest.approx(5 * whole.links[0].bytes_per_s * 1056 / 1055)
    with pytest.raises(synth.InputError, match="only the method staged serves"):
        synth.solve("torus:8x12x11", "allgather", fail=f"{a}:{b}")


def test_a_host_that_is_cut_off_is_named():
    with pytest.raises(synth.NoScheduleError, match=r"cannot reach n7\.gpu0"):
        synth.bound("dgx-h100", "allreduce", nodes=130, fail="n7.nic*")
