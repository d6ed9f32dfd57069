"""How the ranks of a scheduler meet, and the places that launchers give them."""

import os
import socket
import sys

import pytest

from harness import LAUNCHERS, eventually
from starting.ranks import REPORTER, by_hand, flux, no_launcher, report_of, reports_in, run, srun

NO_HOME = "/proc/no-home"


def apart(environments, tmp_path):
    """Each rank has a home that no other sees."""
    return [one | {"HOME": str(tmp_path / str(rank))} for rank, one in enumerate(environments)]


def in_containers(environments):
    """Each rank's has a host name of its own."""
    return [one | {"HOROVOD_HOSTNAME": f"box{rank}"} for rank, one in enumerate(environments)]


@pytest.mark.parametrize("launcher", [srun, flux])
def test_one_node_needs_no_home(launcher):
    def meeting_files():
        return {name for name in os.listdir("/tmp") if name[:8] == "horovod-" and len(name) == 32}

    before = meeting_files()
    ranks = launcher(2, HOME=NO_HOME)
    assert report_of(by_hand(ranks))["places"] == [[0, 2, 0, 1], [1, 2, 0, 1]]
    # Another job on this machine may have such a file for a moment.
    eventually(lambda: meeting_files() <= before)


@pytest.mark.parametrize("home", ["apart", "read-only"])
def test_master_addr_introduces_ranks_with_no_shared_home_and_leaves_its_port_alone(home, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as torchs_store:
        port = str(torchs_store.getsockname()[1])
        ranks = srun(1, 2, HOME=NO_HOME, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        report = report_of(by_hand(apart(ranks, tmp_path) if home == "apart" else ranks))
    assert report["places"] == [[0, 1, 0, 2], [0, 2, 1, 2], [1, 2, 0, 1]]


def test_with_no_way_to_meet_the_error_names_the_easiest():
    done = run(*REPORTER, **srun(1, 1, HOME=NO_HOME)[0])
    assert "; give srun --mpi=pmi2, or set MASTER_ADDR" in done.stderr.splitlines()[-1]


def test_a_shared_home_serves_where_master_addr_is_wrong(tmp_path):
    ranks = srun(1, 1, HOME=str(tmp_path), MASTER_ADDR="127.0.0.1")
    ranks[1]["MASTER_ADDR"] = "127.0.0.9"
    assert len(report_of(by_hand(ranks))["places"]) == 2


def test_two_steps_with_one_master_addr_stay_apart():
    steps = [srun(*nodes, HOME=NO_HOME, MASTER_ADDR="127.0.0.1") for nodes in ((1, 1), (1, 2))]
    done = by_hand(steps[0] + steps[1])
    assert sorted(len(one["places"]) for one in reports_in(done.stdout)) == [2, 3], done.stderr


@pytest.mark.parametrize("mpi", [True, False])
def test_pmi_introduces_the_ranks_of_srun(mpi):
    """Hydra stands in for the server of `srun --mpi=pmi2`, which speaks the same protocol."""
    as_srun = 'unset MPI_LOCALNRANKS; SLURM_PROCID=$PMI_RANK exec "$@"'
    step = srun(1, 1, HOME=NO_HOME, HOROVOD_GLOO_IFACE="lo")[0]
    step["HOROVOD_MPI_LIBRARY"] = "libmpich.so.12" if mpi else "/none.so"
    del step["SLURM_LOCALID"], step["SLURM_NODEID"]
    job = [*LAUNCHERS["mpich"], "-np", 2, "sh", "-c", as_srun, "sh", *REPORTER]
    report = report_of(run(*job, **step))
    assert (len(report["places"]), report["mpi_threads"]) == (2, mpi)
    assert bool(report["libraries"]) == mpi


@pytest.mark.parametrize(
    ("more", "warning"),
    [
        ({"PMI_FD": "200"}, ""),  # A process on the way has closed it.
        ({"HOROVOD_MPI_LIBRARY": "/none.so"}, ""),
        ({}, ""),  # The system's MPICH would displace this environment's Open MPI.
        (
            {"HOROVOD_MPI_LIBRARY": "libmpich.so.12"},
            "finds only 1 rank; give srun the --mpi option for it, such as --mpi=pmix; going on",
        ),
    ],
)
def test_pmi_that_no_mpi_can_use_stops_nothing(more, warning, tmp_path):
    ranks = srun(2, HOME=str(tmp_path), PMI_SIZE="2", **more)
    done = by_hand(one | {"PMI_RANK": one["SLURM_PROCID"]} for one in ranks)
    assert (len(report_of(done)["places"]), report_of(done)["mpi"]) == (2, False)
    assert warning in done.stderr if warning else done.stderr == ""


@pytest.mark.parametrize("mpirun", ["openmpi5", "mpich"])
def test_mpiruns_local_rank_holds_across_containers(mpirun):
    box = ["sh", "-c", 'HOROVOD_HOSTNAME=box$$ exec "$@"', "sh"]
    report = report_of(run(*LAUNCHERS[mpirun], "-np", 2, *box, *REPORTER))
    assert report["places"] == [[0, 2, 0, 1], [1, 2, 0, 1]]


def test_a_schedulers_local_rank_holds_across_containers(tmp_path):
    report = report_of(by_hand(in_containers(srun(2, 1, HOME=str(tmp_path)))))
    assert report["places"] == [[0, 2, 0, 2], [1, 2, 0, 1], [0, 1, 1, 2]]
    assert not report["is_homogeneous"]
    report = report_of(by_hand(in_containers(flux(2, HOME=str(tmp_path)))))
    assert (report["places"], report["is_homogeneous"]) == ([[0, 2, 0, 1], [1, 2, 0, 1]], True)


def test_pods_with_a_gpu_each_on_one_node_all_have_local_rank_0_and_share_memory():
    done = by_hand(no_launcher(2, HOROVOD_LOCAL_RANK="0", HOROVOD_CPU_OPERATIONS="shm"))
    assert report_of(done)["places"] == [[0, 1, 0, 2], [0, 1, 1, 2]]


def test_a_world_that_comm_has_cut_out_counts_its_own_local_ranks(tmp_path):
    worlds = ["[0]", "[2, 1]", "[2, 1]"]
    done = by_hand(srun(3, HOME=str(tmp_path)), lambda rank: [*REPORTER, worlds[rank]])
    places = sorted((one["places"] for one in reports_in(done.stdout)), key=len)
    assert places == [[[0, 1, 0, 1]], [[0, 2, 0, 1], [1, 2, 0, 1]]], done.stderr


def test_the_limit_on_open_files_is_raised_for_the_jobs_sockets(tmp_path):
    limited = ["sh", "-c", 'ulimit -Sn 16; exec "$@"', "sh", sys.executable, REPORTER[1]]
    ranks = srun(6, HOME=str(tmp_path), HOROVOD_CPU_OPERATIONS="gloo")
    assert report_of(by_hand(ranks, lambda rank: limited))["open_files"] == 1024 + 4 * 6
