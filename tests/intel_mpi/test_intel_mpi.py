"""PyPI's Intel MPI, in the environment that `make test-intel-mpi` gives it beside our wheel."""

import os

import pytest

from cluster.jobs import finish
from cluster.testbed import Testbed
from harness import ROOT
from starting.ranks import REPORTER, report_of, run

PREFIX = ROOT / "build" / "intel-mpi"
BIN = PREFIX / "bin"
RANK = [BIN / "python", REPORTER[1]]
ACTIVE = {"PATH": f"{BIN}:{os.environ['PATH']}"}
LAUNCHERS = {"mpirun": [BIN / "mpirun"], "horovodrun": [BIN / "horovodrun", "--mpi"]}


def check(report, places):
    assert (report["places"], report["mpi_threads"]) == (places, True)
    assert report["libraries"]
    assert all(path.startswith(str(PREFIX)) for path in report["libraries"])


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("backend", ["auto", "mpi"])
def test_one_host(launcher, backend):
    done = run(*LAUNCHERS[launcher], "-np", 2, *RANK, **ACTIVE, HOROVOD_CPU_OPERATIONS=backend)
    check(report_of(done), [[0, 2, 0, 1], [1, 2, 0, 1]])
    assert done.stderr == ""


@pytest.mark.parametrize("order", ["horovod", "mpi4py"])
def test_beside_mpi4py(order):
    script = ROOT / "tests" / "intel_mpi" / "beside_mpi4py.py"
    library = {"MPI4PY_LIBMPI": str(PREFIX / "lib" / "libmpi.so.12")}
    done = run(BIN / "mpirun", "-np", 2, BIN / "python", script, order, **ACTIVE, **library)
    assert (done.returncode, done.stdout) == (0, "[0, 1] [0, 1]\n" * 2), done.stderr


def test_two_hosts():
    with Testbed(2) as hosts:
        job = [*LAUNCHERS["horovodrun"], "-np", 3, "-H", "node0:1,node1:2", *RANK]
        done = finish(hosts, hosts.command(0, job), env=ACTIVE)
    check(report_of(done), [[0, 1, 0, 2], [0, 2, 1, 2], [1, 2, 0, 1]])
