"""A real Slurm, on two hosts of a testbed. `make test-slurm` installs it and runs this."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from cluster.testbed import Testbed, why_unavailable
from harness import HOROVODRUN, LAUNCHERS, ROOT, eventually, succeed
from starting.ranks import REPORTER, report_of, reports_in

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}
TmpFS=/run
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
NodeName=node[0-1] CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""
MPICH = {"HOROVOD_MPI_LIBRARY": "libmpich.so.12"}
NO_HOME = {"HOME": "/proc/no-home"}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Gives a function that runs a command on the first node."""
    if reason := why_unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    with Testbed(2) as hosts:
        base = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "HOME": str(hosts.home)}
        for index, daemon in ((0, "slurmctld"), (0, "slurmd"), (1, "slurmd")):
            succeed(*hosts.command(index, [f"/usr/sbin/{daemon}"]), env=base)
        idle = hosts.command(0, ["sinfo", "--noheader", "--states=idle", "--responding", "-o%D"])
        eventually(lambda: succeed(*idle, env=base) == "2\n", 120)

        def run(*words, typed="", **environment):
            return subprocess.run(
                hosts.command(0, words), env=base | environment, cwd=folder, input=typed,
                capture_output=True, text=True, timeout=120, check=False,
            )  # fmt: skip

        yield run


def summary(report):
    pairs = zip(report["hosts"], report["places"], strict=True)
    seats = [f"{host}/{local_rank}" for host, (local_rank, *_) in pairs]
    return " ".join([*seats, "mpi" if report["mpi_threads"] else "gloo"])


def printed(done):
    return summary(report_of(done))


def on_terminal(*words):
    """srun disregards --pty unless it has a terminal itself."""
    return ["script", "--quiet", "--return", "--command", shlex.join(words), "/dev/null"]


@pytest.mark.parametrize("home", [{}, NO_HOME])
def test_srun_on_one_node(slurm, home):
    done = slurm("srun", "-N1", "-n3", *REPORTER, **home)
    assert printed(done) == "node0/0 node0/1 node0/2 gloo"


@pytest.mark.parametrize("means", [{}, NO_HOME | {"MASTER_ADDR": "node0"}])
def test_srun_on_two_nodes(slurm, means):
    done = slurm("srun", "-N2", "-n3", "--distribution=cyclic", *REPORTER, **means)
    assert printed(done) == "node0/0 node1/0 node0/1 gloo"
    assert report_of(done)["places"] == [[0, 2, 0, 2], [0, 1, 1, 2], [1, 2, 0, 1]]


@pytest.mark.parametrize(
    ("pmi", "more"),
    [
        ("pmix", {}),
        ("pmi2", MPICH),
        ("pmix", {"HOROVOD_MPI_LIBRARY": "libmpi.so.40", "HOROVOD_CONTROLLER": "mpi"}),
    ],
)
def test_pmi_introduces_ranks_that_have_no_home(slurm, pmi, more):
    done = slurm("srun", "-N2", "-n3", f"--mpi={pmi}", *REPORTER, **NO_HOME, **more)
    assert printed(done) == "node0/0 node0/1 node1/0 mpi"


def test_pmi_needs_no_mpi_and_the_systems_does_not_displace_the_environments(slurm):
    again = "from horovod.common import basics; basics.init(); basics.shutdown(); import runpy"
    script = f"{again}; runpy.run_path({REPORTER[1]!r}, {{}}, '__main__')"
    done = slurm("srun", "-N2", "-n3", "--mpi=pmi2", sys.executable, "-c", script, **NO_HOME)
    assert printed(done) == "node0/0 node0/1 node1/0 gloo"
    assert report_of(done)["libraries"] == []


def test_srun_inside_horovodrun(slurm):
    done = slurm(HOROVODRUN, "-np", 1, "srun", "-N2", "-n2", *REPORTER)
    assert printed(done) == "node0/0 node1/0 gloo"


def test_an_mpi_that_does_not_speak_sruns_pmi_is_done_without(slurm):
    job = ["srun", "-N2", "-n2", "--mpi=pmix", *REPORTER]
    done = slurm(*job, HOROVOD_MPI_LIBRARY="libmpich.so.12")
    assert printed(done) == "node0/0 node1/0 gloo"
    assert done.stderr.count("going on without MPI") == 1


def test_two_programs_in_a_task_whose_pmi_serves_one(slurm):
    done = slurm(
        "srun", "-N2", "-n2", "--mpi=pmi2", "sh", "-c", '"$@" && "$@"', "sh", *REPORTER, **MPICH
    )
    summaries = list(map(summary, reports_in(done.stdout)))
    assert summaries == ["node0/0 node1/0 mpi", "node0/0 node1/0 gloo"], done.stderr


def test_srun_that_cannot_start_mpi_makes_no_worlds_of_one(slurm):
    mpi = {"HOROVOD_CONTROLLER": "mpi", "HOROVOD_MPI_LIBRARY": "libmpich.so.12"}
    done = slurm("srun", "-n2", *REPORTER, **mpi)
    assert (done.returncode, done.stdout) == (1, "")
    assert "finds only 1 rank; give srun the --mpi option" in done.stderr


def test_in_the_shell_of_srun_pty_a_script_is_alone_and_other_launchers_work(slurm):
    script = shlex.join(REPORTER)
    lines = [
        script,
        f"srun --overlap -n2 sh -c 'timeout 100 {script}; true' </dev/null",
        f"{shlex.join(LAUNCHERS['mpich'])} -launcher fork -np 3 {script} </dev/null",
        "exit",
    ]
    shell = on_terminal("srun", "-N1", "-n4", "--mpi=pmi2", "--pty", "bash", "--norc")
    done = slurm(*shell, typed="; ".join(lines) + "\n", SLURM_MPI_TYPE="none")
    assert [len(one["places"]) for one in reports_in(done.stdout)] == [1, 2, 3], done.stdout


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; true', "sh"]])
def test_a_script_that_srun_pty_starts_itself_has_all_its_ranks(slurm, wrapper):
    done = slurm(*on_terminal("srun", "-N1", "-n2", "--pty", *wrapper, *REPORTER))
    assert printed(done) == "node0/0 node0/1 gloo"


def test_a_script_outside_a_step_is_a_world_of_one(slurm):
    batch = 'sbatch --quiet --wait -N2 -n4 --output=batch.out --wrap "$*" && cat batch.out'
    assert printed(slurm("sh", "-c", batch, "sh", *REPORTER)) == "node0/0 gloo"


def test_the_example_job_script_trains_with_no_home(slurm):
    batch = (
        'sbatch --quiet --wait --output=example.out "$@"; status=$?; cat example.out; exit $status'
    )
    job = [ROOT / "examples/slurm/train.sbatch", sys.executable, ROOT / "examples/digits.py"]
    done = slurm("sh", "-c", batch, "sh", *job, **NO_HOME)
    assert done.returncode == 0, done.stdout + done.stderr
    accuracies = re.findall(r"epoch +(\d+): test accuracy ([\d.]+)%", done.stdout)
    assert len(accuracies) == len(dict(accuracies))  # Only one process is rank 0.
    assert float(accuracies[-1][1]) > 90


def test_horovodrun_takes_the_hosts_of_its_allocation(slurm):
    allocation = ["salloc", "--quiet", "-N2", "-n4", "--ntasks-per-node=2"]
    done = slurm(*allocation, HOROVODRUN, "-np", 4, *REPORTER)
    assert printed(done) == "node0/0 node0/1 node1/0 node1/1 gloo"
