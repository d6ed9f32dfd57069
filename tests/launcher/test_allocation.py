"""Where ranks go in a Slurm or LSF allocation. No name in here is ever looked up."""

import os
from unittest import mock

import pytest

from harness import horovodrun
from horovod.runner.placement.allocation import allocated_size
from horovod.runner.placement.hosts import choose_hosts


def placed(size, hosts=None, **variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        size = size or allocated_size()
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
        # GPUs that are not spread evenly, and tasks that are not where the GPUs are.
        (6, slurm("a,b", "1(x2)", "32(x2)", GPUS_ON_NODE="4", GPUS="6"), "a:4 b:2"),
        (6, slurm("a,b", "3(x2)", "3(x2)", GPUS_ON_NODE="2", GPUS="a100:6"), "a:2 b:4"),
        (8, {"LSB_MCPU_HOSTS": "a 1 b 1", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, "a:4 b:4"),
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


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LSB_MCPU_HOSTS": "a 40 b 40", "CUDA_VISIBLE_DEVICES": "2,3"}, "a:2 b:2"),
        ({"LSB_MCPU_HOSTS": "a 8", "CUDA_VISIBLE_DEVICES": "GPU-8932f937"}, "localhost:1"),
        ({"LSB_MCPU_HOSTS": "a 3 b 1", "CUDA_VISIBLE_DEVICES": ""}, "a:3 b:1"),
        (slurm("a,b", "1(x2)", "32(x2)", GPUS_ON_NODE="4"), "a:4 b:4"),
        (slurm("a,b", "1(x2)", "32(x2)", GPUS_PER_NODE="v100:2"), "a:2 b:2"),
        (slurm("a,b", "2,1", "32(x2)"), "a:2 b:1"),
        (slurm("a,b", "1", STEP_ID="3", STEP_NUM_TASKS="1", GPUS_ON_NODE="2"), "localhost:2"),
    ],
)
def test_with_no_np_each_gpu_or_else_each_task_gets_a_rank(variables, expected):
    assert placed(None, **variables) == expected


def test_horovodrun_needs_no_np_in_an_allocation():
    lsf = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "a 16", "CUDA_VISIBLE_DEVICES": "0,1,2"}
    assert horovodrun("echo $HOROVOD_SIZE", env=lsf).stdout.count(":3\n") == 3
    done = horovodrun("true", env={"LSB_MCPU_HOSTS": "a"})
    assert (done.returncode, done.stderr[:33]) == (2, "horovodrun: LSB_MCPU_HOSTS is 'a'")


def stand_in(folder, name, arguments, *lines):
    """A scheduler's command, which answers only to `arguments`. Returns the PATH that has it."""
    script = f'#!/bin/sh\n[ "$*" = "{arguments}" ] || {{ echo unknown >&2; exit 1; }}\n'
    (folder / name).write_text(script + "".join(f"echo '{line}'\n" for line in lines))
    (folder / name).chmod(0o755)
    return {"PATH": str(folder)}


def test_ibms_cluster_system_management_counts_the_gpus(tmp_path):
    answer = ["---", "Record_1:", "  discovered_cores: 44", "  discovered_gpus:  6", "..."]
    path = stand_in(tmp_path, "csm_node_attributes_query", "-n a", *answer)
    variables = {"LSB_MCPU_HOSTS": "batch1 1 a 42 b 42", "CSM_ALLOCATION_ID": "7"}
    assert placed(None, **variables, **path) == "a:6 b:6"


def test_scontrol_says_which_node_has_how_many_gpus(tmp_path, capsys):
    path = stand_in(
        tmp_path, "scontrol", "--details show job 7",
        "   NumNodes=4 NumCPUs=128 NumTasks=4",
        "   JOB_GRES=gpu:9",
        "     Nodes=n[1,3] CPU_IDs=0-31 Mem=0 GRES=gpu:a100:1(IDX:5)",
        "     Nodes=n2 CPU_IDs=0-31 Mem=0 GRES=gpu:a100:3(IDX:0,2-3),gpu:t4:1(IDX:4),nic:1(IDX:0)",
        "     Nodes=n4 CPU_IDs=0-31 Mem=0 GRES=gpu(CNT:3)",
    )  # fmt: skip
    job = slurm("n[1-4]", "1(x4)", "32(x4)", GPUS_ON_NODE="1", GPUS="9") | path
    assert placed(None, **job, SLURM_JOB_ID="7") == "n1:1 n2:4 n3:1 n4:3"
    assert capsys.readouterr().err == ""
    assert placed(9, **job, SLURM_JOB_ID="8") == "n1:1 n2:3 n3:3 n4:2"
    assert "did not say how many GPUs each host has" in capsys.readouterr().err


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
