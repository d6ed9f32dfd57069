"""Where ranks go in a Slurm or LSF allocation. No name in here is ever looked up."""

import os
from unittest import mock

import pytest

from horovod.runner.hosts import choose_hosts


def placed(size, hosts=None, **variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        return " ".join(f"{host.name}:{host.slots}" for host in choose_hosts(hosts, None, size))


def slurm(nodes, tasks="", cpus="", suffix="", **others):
    values = {"JOB_NODELIST": nodes, "TASKS_PER_NODE": tasks, "JOB_CPUS_PER_NODE": cpus} | others
    return {f"SLURM_{name}{suffix}": value for name, value in values.items() if value}


def test_outside_an_allocation_all_ranks_run_here():
    assert placed(3) == placed(3, SLURM_CONF="slurm.conf", LSB_HOSTS="") == "localhost:3"


def test_given_hosts_win_over_an_allocation():
    assert placed(2, "c:2", **slurm("a,b", STEP_ID="0", STEP_NUM_TASKS="2")) == "c:2"


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("n[01-03,7],gpu[1-2]-ib", "n01 n02 n03 n7 gpu1-ib gpu2-ib"),
        ("n[9-10],m[099-100]", "n9 n10 m099 m100"),
        ("r[1-2]n[0,5]", "r1n0 r1n5 r2n0 r2n5"),
        ("b,a.example", "b a.example"),
    ],
)
def test_compressed_node_lists(nodes, names):
    expected = [f"{name}:1" for name in names.split()]
    assert placed(len(expected), **slurm(nodes)).split() == expected
    assert placed(len(expected), SLURM_NODELIST=nodes).split() == expected


@pytest.mark.parametrize(
    ("size", "variables", "expected"),
    [
        (7, slurm("n[1-4]", "2(x3),1", "8(x4)"), "n1:2 n2:2 n3:2 n4:1"),
        (8, slurm("a,b", "7,1", "8(x2)"), "a:7 b:1"),
        (4, slurm("a,b", "7,1", "8(x2)"), "a:3 b:1"),
        (1, slurm("a,b", "2(x2)"), "a:1"),
        # Whole nodes: Slurm counts a task for each core.
        (8, slurm("a,b", "64(x2)", "64(x2)"), "a:4 b:4"),
        # One task for each node, with many CPUs or GPUs.
        (9, slurm("a,b", "1(x2)", "32(x2)"), "a:5 b:4"),
        (8, slurm("a,b", "1(x2)", "2,32"), "a:2 b:6"),
        (8, slurm("a,b", "1(x2)", "1(x2)", GPUS_ON_NODE="4"), "a:4 b:4"),
        # One node, from a batch script on it, and from salloc on a login node.
        (4, slurm("a", "1", "1") | {"SLURMD_NODENAME": "a"}, "localhost:4"),
        (4, slurm("a", "1", "1"), "a:4"),
        # A step of one task has one node, but a shell has the allocation.
        (4, slurm("a,b", "1", "8(x2)", STEP_ID="3", STEP_NUM_TASKS="1"), "localhost:4"),
        (4, slurm("a,b", "1", "8(x2)", STEP_ID="0", PTY_PORT="4000"), "a:2 b:2"),
        (4, slurm("a,b", "2(x2)", STEP_ID="0", STEP_NUM_TASKS="4", PTY_PORT="4000"), "a:2 b:2"),
        (4, slurm("a,b", "3,1", STEP_ID="4294967290", STEP_NUM_TASKS="1"), "a:3 b:1"),
        (
            7,
            slurm("a", "1", HET_SIZE="2")
            | slurm("a", "1", suffix="_HET_GROUP_0")
            | slurm("a,g[1-2]", "2(x3)", suffix="_HET_GROUP_1"),
            "a:3 g1:2 g2:2",
        ),
        (5, {"LSB_MCPU_HOSTS": "a 2 b 2 a 1 ", "LSB_HOSTS": "a"}, "a:3 b:2"),
        (8, {"LSB_MCPU_HOSTS": "a 40 b 40"}, "a:4 b:4"),
        (4, {"LSB_MCPU_HOSTS": "a 1"}, "localhost:4"),
        (3, {"LSB_HOSTS": "a a b"}, "a:2 b:1"),
        (12, {"LSB_MCPU_HOSTS": "batch1 1 a 42 b 42", "CSM_ALLOCATION_ID": "7"}, "a:6 b:6"),
        (6, {"LSB_MCPU_HOSTS": "batch1 1 a 42", "CSM_ALLOCATION_ID": "7"}, "a:6"),
    ],
)
def test_placement(size, variables, expected):
    assert placed(size, **variables) == expected


def test_lsfs_hostfile(tmp_path):
    (tmp_path / "hosts").write_text("a\nb\nb\n")
    assert placed(3, LSB_DJOB_HOSTFILE=str(tmp_path / "hosts")) == "a:1 b:2"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (slurm("a,b", "1(x2)", "2,1"), "4 processes .* Slurm allocation has room for 3 on its 2"),
        (slurm("a,b", STEP_ID="0", STEP_NUM_TASKS="2"), "srun started this launcher 2 times"),
        (slurm("n[1-2"), "SLURM_JOB_NODELIST is .* brackets do not match"),
        (slurm("n[2-1]"), "'2-1' is not a number or a rising range"),
        (slurm("n[1-999999999]"), "more than 262144 nodes"),
        (slurm("n[1-999]m[1-999]"), "more than 262144 nodes"),
        (slurm("a,-v", "2(x2)"), "the allocation's list of hosts: '-v'"),
        (slurm("a,b", "2x2"), "SLURM_TASKS_PER_NODE is '2x2'"),
        (slurm("a,b", "2(x999999999)"), "SLURM_TASKS_PER_NODE is"),
        (slurm("a,b", "2(x3)"), "counts for 3 nodes, and the allocation has 2"),
        (slurm("a", suffix="_HET_GROUP_0") | {"SLURM_HET_SIZE": "2"}, "_HET_GROUP_1 is unset"),
        ({"LSB_MCPU_HOSTS": "a 2 b"}, "LSB_MCPU_HOSTS is 'a 2 b'"),
        ({"LSB_MCPU_HOSTS": "a 2 b 1"}, "LSF allocation has room for 3"),
        ({"LSB_DJOB_HOSTFILE": "absent"}, "LSB_DJOB_HOSTFILE 'absent': No such file"),
    ],
)
def test_an_allocation_that_will_not_do(variables, message):
    with pytest.raises(ValueError, match=message):
        placed(4, **variables)
