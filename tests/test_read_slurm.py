import re

import pytest
from fixtures.topologies import FOLDER, linked_to, sample

from synth.model.errors import InputError
from synth.topologies import load_topology
from synth.topologies.read_slurm import expand_hosts, read_slurm

CONF = FOLDER / "slurm.conf"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n[1-3,7],login", "n1 n2 n3 n7 login"),
        ("n[08-10]", "n08 n09 n10"),
        ("n[9-10]", "n9 n10"),
        ("r[1-2]n[0-1]-ib", "r1n0-ib r1n1-ib r2n0-ib r2n1-ib"),
    ],
)
def test_host_lists(text, names):
    assert expand_hosts(text) == names.split()


def test_spacing_case_and_continued_lines_do_not_matter():
    text = sample("slurm.conf")
    typed = (
        text.replace("Nodes=", "\\\r\n  NODES = ").replace(",", ", ").replace("SwitchName", "\tswitchname")
    )
    assert read_slurm(typed) == read_slurm(text)


def test_a_leaf_divides_its_uplinks_among_its_spines():
    cluster = load_topology("perlmutter", fabric=CONF, oversubscription=2)
    assert [v.name for v in cluster.vertices[:20:4]] == [
        f"{h}.gpu0" for h in ("n08", "n09", "extra", "n10", "n11")
    ]
    assert linked_to(cluster, "spine1") == linked_to(cluster, "spine2") == {"left": 75, "right": 50}


def test_a_job_on_some_hosts_keeps_the_whole_uplinks():
    cluster = load_topology("perlmutter", fabric=CONF, hosts="n[11,09]")
    assert (cluster.gpus, cluster.vertices[0].name) == (8, "n11.gpu0")
    assert linked_to(cluster, "spine1") == {"left": 150, "right": 100}
    assert load_topology("perlmutter", fabric=CONF, nodes=2).gpus == 8


def test_blocks_are_nvlink_racks_only_for_hosts_that_have_them(tmp_path):
    path = tmp_path / "blocks"
    path.write_text("BlockName=a Nodes=t[1-2]\nBlockName=b Nodes=t3\nBlockSizes=1,2\n")
    trays = load_topology("gb200-tray", fabric=path)
    assert (len(linked_to(trays, "a.nvswitch")), len(linked_to(trays, "b.nvswitch"))) == (8, 4)
    assert len(linked_to(load_topology("dgx-h100", fabric=path), "t1.nvswitch")) == 8


def test_a_ring_is_cabled_in_its_own_order(tmp_path):
    path = tmp_path / "ring"
    path.write_text("RingName=r Nodes=a,c,b,d\n")
    cluster = load_topology("perlmutter", fabric=path, hosts="a,b,c,d")
    assert "c.nic2" in linked_to(cluster, "a.nic0")
    assert "d.nic0" in linked_to(cluster, "a.nic2")


def test_the_file_is_a_fabric_and_not_a_machine():
    with pytest.raises(InputError, match=r"5 hosts .* --fabric"):
        load_topology(CONF)
    with pytest.raises(InputError, match="only 5 hosts"):
        load_topology("dgx-1", fabric=CONF, nodes=6)
    with pytest.raises(InputError, match="unknown host 'n12'"):
        load_topology("dgx-1", fabric=CONF, hosts="n12")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SwitchName=s Nodes=n[1-999999999999]", "200,000 names"),
        ("SwitchName=s Nodes=" + "[0-9]" * 30, "200,000 names"),
        ("".join(f"SwitchName=s{k} Nodes=n[1-90000]\n" for k in range(99)), "line 3"),
        ("SwitchName=s Nodes=n[3-1]", "rising range"),
        ("SwitchName=s Nodes=n[1-3", "brackets"),
        ("SwitchName=s Node=n1", "did you mean nodes"),
        ("SwitchName=s Nodes=a Nodes=b", "each key once"),
        ("SwitchName=s Nodes=a\nSwitchName=s Nodes=b", "used twice"),
        ("SwitchName=s Nodes=a\nSwitchName=t Switches=u", "unknown switch 'u'"),
        ("SwitchName=s Nodes=a Switches=t\nSwitchName=t Switches=s", "under itself"),
        ("SwitchName=s Nodes=a\nBlockName=b Nodes=a", "one kind"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files_name_the_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_slurm(text)
