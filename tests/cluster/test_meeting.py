"""How ranks on several hosts meet with no horovodrun, and what NCCL is then told."""

import sys
from pathlib import Path

import pytest
from test_across_hosts import ip

from starting.ranks import REPORTER, by_hand, no_launcher, report_of, srun

CLONE = Path(__file__).parent / "programs/clone.sh"


def on_hosts(testbed, hosts, environments, before=()):
    return by_hand(environments, lambda rank: testbed.command(hosts[rank], [*before, *REPORTER]))


def interfaces(done):
    return report_of(done)["variables"]["NCCL_SOCKET_IFNAME"]


@pytest.mark.parametrize("names", [{}, {"HOROVOD_HOSTNAME": "localhost.localdomain"}])
def test_hosts_cloned_from_one_image_form_a_job(testbed, names):
    ranks = no_launcher(3, testbed.addresses[0], **names)
    done = on_hosts(testbed, [0, 1, 1], ranks, ["unshare", "--mount", "sh", CLONE])
    assert report_of(done)["places"] == [[0, 1, 0, 2], [0, 2, 1, 2], [1, 2, 0, 1]]


def test_master_addr_serves_srun_with_no_home_and_nccl_gets_the_path_that_was_found(testbed):
    ranks = srun(1, 2, HOME="/proc/no-home", MASTER_ADDR="node1")
    done = on_hosts(testbed, [1, 2, 2], ranks)
    assert report_of(done)["hosts"] == ["node1", "node2", "node2"]
    assert interfaces(done) == [testbed.interfaces[host] for host in (1, 2, 2)]


def test_nccl_gets_the_named_interfaces_that_a_host_has_and_no_other_that_begins_alike(testbed):
    alike = f"{testbed.interfaces[0]}1"
    ip(testbed, 0, f"link add {alike} type bridge", f"address add 10.78.0.1/24 dev {alike}")
    try:
        ip(testbed, 0, f"link set {alike} up")
        ranks = no_launcher(2, "node0", HOROVOD_GLOO_IFACE=",".join(testbed.interfaces))
        done = on_hosts(testbed, [0, 1], ranks)
    finally:
        ip(testbed, 0, f"link delete {alike}")
    assert interfaces(done) == [f"={testbed.interfaces[0]}", testbed.interfaces[1]]


def test_the_users_own_choice_for_nccl_stands(testbed, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib\n")
    first, second = no_launcher(2, "node0")
    ranks = [first | {"NCCL_SOCKET_IFNAME": "^docker"}, second | {"HOME": str(tmp_path)}]
    assert interfaces(on_hosts(testbed, [0, 1], ranks)) == ["^docker", None]
    assert interfaces(on_hosts(testbed, [0, 0], no_launcher(2, "node0"))) == [None, None]


def test_jobs_on_two_hosts_with_one_home_and_a_loopback_master_stay_apart(testbed, tmp_path):
    """With no PyTorch, torchrun's variables lead to a file."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    job |= {"HOME": str(tmp_path), "HOROVOD_START_TIMEOUT": "2"}
    script = "from horovod.common import _core; _core.init([], [], None, None); print('met')"
    ranks = [job | {"RANK": str(rank)} for rank in range(2)]
    done = by_hand(ranks, lambda rank: testbed.command(rank, [sys.executable, "-c", script]))
    assert done.stdout == ""
    assert "rank 1 did not come" in done.stderr
    job["HOROVOD_START_TIMEOUT"] = "100"
    ranks = [job | {"RANK": str(rank)} for rank in range(2)]
    done = by_hand(ranks, lambda rank: testbed.command(0, [sys.executable, "-c", script]))
    assert done.stdout.count("met") == 2, done.stderr
