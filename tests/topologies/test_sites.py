"""`--sites` and `--sharp`, against links and bounds that are worked out by hand."""

from pathlib import Path

import pytest
from machines import GB, star
from pytest import approx

import synth
from synth.model.errors import InputError
from synth.model.topology_document import topology_to_document

FAR = {"site_rate": "400Gb/s", "site_latency": "10ms"}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def load(**options):
    return synth.load_topology("dgx-h100", **FAR | options)


def named_links(topology):
    names = [vertex.name for vertex in topology.vertices]
    return {(names[link.src], names[link.dst]): link for link in topology.links}


def between_sites(topology):
    """GB/s and milliseconds of the links that lead to a later site."""
    return {
        (a, b): (round(link.bytes_per_s / GB, 6), round(link.latency_s * 1e3, 6))
        for (a, b), link in named_links(topology).items()
        if a.startswith("site") and b.startswith("site") and a[:5] < b[:5]
    }


def site_of_each_host(topology):
    return [int(b[4]) for a, b in named_links(topology) if a.endswith(".nic0") and b.startswith("site")]


def aggregating(topology):
    return {v.name for v in topology.vertices if v.multicast and v.reduce and "nvswitch" not in v.name}


@pytest.mark.parametrize(
    ("fabric", "tops"),
    [
        ("rails", [f"rail{k}" for k in range(8)]),
        ("rails-spine", ["spine"]),
        ("leaf-spine", ["spine"]),
        ("switch", ["network"]),
        ("clos", ["core"]),
    ],
)
def test_every_two_sites_are_joined_at_the_top_with_the_stated_rate(fabric, tops):
    pairs = [(0, 1), (0, 2), (1, 2)]
    expected = {(f"site{a}.{t}", f"site{b}.{t}"): (50 / len(tops), 10) for a, b in pairs for t in tops}
    assert between_sites(load(nodes=6, sites=3, fabric=fabric)) == expected


def test_a_site_is_cabled_as_a_cluster_of_its_own():
    layout = {"fabric": "clos", "nodes_per_leaf": 2, "leaves_per_pod": 2, "oversubscription": "3:1,2:1"}
    first = {
        tuple(end.removeprefix("site0.") for end in ends): link.bytes_per_s
        for ends, link in named_links(load(sites=[5, 2], **layout)).items()
        if not any(end.startswith(("site1", "n5", "n6")) for end in ends)
    }
    alone = named_links(synth.load_topology("dgx-h100", nodes=5, **layout))
    assert first == {ends: link.bytes_per_s for ends, link in alone.items()}


@pytest.mark.parametrize(
    ("options", "sites"),
    [
        ({"nodes": 5, "sites": 3}, [0, 0, 1, 1, 2]),
        ({"sites": "1, 3"}, [0, 1, 1, 1]),
        ({"nodes": 3, "sites": [2, 1]}, [0, 0, 1]),
    ],
)
def test_hosts_are_divided_in_rank_order(options, sites):
    assert site_of_each_host(load(**options)) == sites


def test_one_site_is_the_plain_cluster():
    assert load(nodes=2, sites=1) == synth.load_topology("dgx-h100", nodes=2)


def test_no_nvlink_domain_spans_two_sites():
    assert [len(ranks) for ranks in load(sites=[3, 3], nvlink_domain=2).hosts] == [16, 8, 16, 8]


def test_rails_that_only_one_site_has_take_no_part_of_the_link(tmp_path):
    path = tmp_path / "mixed.yaml"
    path.write_text("groups: [{node: dgx-h100}, {node: dgx-h100, nics: 2}]\nsites: 2")
    expected = {(f"site0.rail{k}", f"site1.rail{k}"): (25, 10) for k in range(2)}
    assert between_sites(synth.load_topology(path, **FAR)) == expected


@pytest.mark.parametrize("fabric", ["rails", "leaf-spine"])
def test_the_link_between_sites_sets_the_bound(fabric):
    # Half of an allgather's buffer crosses in each direction, at 50 GB/s.
    bound = synth.bound(load(nodes=4, sites=2, fabric=fabric), "allgather")
    assert bound.to_json()["bound_algbw_GBps"] == approx(100)


def test_one_pattern_changes_the_whole_link_of_two_sites():
    changes = {"fail": "site0.*:site1.*", "slow": "site0.*:site2.*=0.5", "delay": "site1.*:site2.*=5ms"}
    expected = {(f"site0.rail{k}", f"site2.rail{k}"): (3.125, 10) for k in range(8)}
    expected |= {(f"site1.rail{k}", f"site2.rail{k}"): (6.25, 15) for k in range(8)}
    assert between_sites(load(nodes=3, sites=3, **changes)) == expected


def test_figures_that_are_not_given_are_assumed_aloud(caplog):
    topology = synth.load_topology("dgx-h100", nodes=2, sites=2, fabric="switch")
    assert list(between_sites(topology).values()) == [(48, 0.5)]
    assert "(--site-rate)" in caplog.text
    assert "(--site-latency)" in caplog.text


def test_a_stated_rate_is_lowered_only_on_request():
    assert list(between_sites(load(sites=[1, 1], fabric="switch", effective=True)).values()) == [(48, 10)]


def test_the_short_form_opens_and_is_saved_for_earlier_releases():
    topology = synth.load_topology(FIXTURES / "plans" / "v4-topology.yaml")
    assert site_of_each_host(topology) == [0, 0, 0, 1, 1]
    assert between_sites(topology) == {("site0.spine", "site1.spine"): (50, 10)}
    assert aggregating(topology) == {f"site{k}.{name}" for k in range(2) for name in ("leaf0", "spine")}
    assert topology_to_document(topology)["version"] == 3


def test_sharp_marks_the_network_s_switches_and_nothing_else():
    plain = synth.load_topology("dgx-a100", nodes=2)
    marked = synth.load_topology(plain, sharp=True)
    changed = {new.name for old, new in zip(plain.vertices, marked.vertices, strict=True) if old != new}
    assert changed == aggregating(marked) == {f"rail{k}" for k in range(8)}
    assert marked.links == plain.links
    assert synth.load_topology("dgx-a100", sharp=True) == synth.load_topology("dgx-a100")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": 2}, "raise --nodes"),
        ({"nodes": 4, "sites": "3,2"}, "lists 5 hosts, and there are 4"),
        ({"nodes": 4, "sites": "4,0"}, "--sites: .* from 1"),
        ({"nodes": 4, "sites": "two"}, "--sites: .* whole number"),
        ({"nodes": 70, "sites": 65}, "at most 64 sites"),
        ({"nodes": 4, "site_latency": "1ms"}, "add --sites"),
        ({"nodes": 4, "sites": 2, "site_rate": "unlimited"}, "finite"),
        ({"nodes": 4, "sites": 2, "fabric": "ring"}, "this fabric has none"),
        ({"nodes": 2, "sites": 2, "fabric": "direct"}, "this fabric has none"),
        ({"sites": 2, "fabric": FIXTURES / "topologies" / "slurm.conf"}, "lists its own switches"),
        ({"nodes": 2, "fabric": "direct", "sharp": True}, "--sharp does not apply"),
    ],
)
def test_what_cannot_apply_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        synth.load_topology("dgx-h100", **options)


def test_sharp_needs_a_network():
    with pytest.raises(InputError, match="--sharp does not apply"):
        synth.load_topology(star(10, 10), sharp=True)
