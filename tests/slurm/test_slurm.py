"""A real Slurm, on two hosts of a testbed. `make test-slurm` installs it and runs this."""

import os
import subprocess
import sys

import pytest

from cluster.testbed import Testbed, why_unavailable
from harness import HOROVODRUN, eventually, succeed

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
JOB = """
import os
from horovod.common.basics import *
from horovod.common.collectives import allgather_object
init()
hosts = allgather_object((os.uname().nodename, local_rank()))
if rank() == 0:
    print(*(f"{host}/{local}" for host, local in hosts), "mpi" if mpi_enabled() else "gloo")
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Gives a function that runs a command of Slurm's, which ends with the job's own."""
    if reason := why_unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "job.py").write_text(JOB)
    with Testbed(2) as hosts:
        base = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "HOME": str(hosts.home)}
        for index, daemon in ((0, "slurmctld"), (0, "slurmd"), (1, "slurmd")):
            succeed(*hosts.command(index, [f"/usr/sbin/{daemon}"]), env=base)
        idle = hosts.command(0, ["sinfo", "--noheader", "--states=idle", "--responding", "-o%D"])
        eventually(lambda: succeed(*idle, env=base) == "2\n", 120)

        def run(*words, **environment):
            return subprocess.run(
                hosts.command(0, [*words, sys.executable, folder / "job.py"]),
                env=base | environment, cwd=folder, stdin=subprocess.DEVNULL,
                capture_output=True, text=True, timeout=120, check=False,
            )  # fmt: skip

        yield run


def printed(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.removeprefix("[0]<stdout>:").strip()


def test_srun_on_one_node(slurm):
    assert printed(slurm("srun", "-N1", "-n3")) == "node0/0 node0/1 node0/2 gloo"


def test_srun_on_two_nodes(slurm):
    done = slurm("srun", "-N2", "-n3", "--distribution=cyclic")
    assert printed(done) == "node0/0 node1/0 node0/1 gloo"


def test_srun_with_mpi(slurm):
    job = ["srun", "-N2", "-n2"]
    mpi = {
        "HOROVOD_CONTROLLER": "mpi",
        "HOROVOD_MPI_LIBRARY": "libmpi.so.40",
        "OMPI_MCA_btl_tcp_if_include": "10.77.0.0/24",
    }
    assert printed(slurm(*job, "--mpi=pmix", **mpi)) == "node0/0 node1/0 mpi"


def test_srun_that_cannot_start_mpi_makes_no_worlds_of_one(slurm):
    done = slurm("srun", "-n2", HOROVOD_CONTROLLER="mpi", HOROVOD_MPI_LIBRARY="libmpich.so.12")
    assert (done.returncode, done.stdout) == (1, "")
    assert "finds only 1 rank; give srun the --mpi option" in done.stderr


def test_a_script_outside_a_step_is_a_world_of_one(slurm):
    batch = 'sbatch --quiet --wait -N2 -n4 --output=batch.out --wrap "$*" && cat batch.out'
    assert printed(slurm("sh", "-c", batch, "sh")) == "node0/0 gloo"


def test_horovodrun_takes_the_hosts_of_its_allocation(slurm):
    done = slurm("salloc", "--quiet", "-N2", "-n4", "--ntasks-per-node=2", HOROVODRUN, "-np", 4)
    assert printed(done) == "node0/0 node0/1 node1/0 node1/1 gloo"
