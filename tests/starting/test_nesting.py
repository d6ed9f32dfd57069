"""Which launcher counts where a process has the variables of several, and what it waits for."""

import contextlib
import os
import subprocess
import sys

import pytest

from harness import HOROVODRUN, LAUNCHERS, slow
from starting.ranks import REPORTER, by_hand, flux, free_port, report_of, reports_in, run, srun

# As in a pod of Kubeflow's PyTorchJob.
POD = {"WORLD_SIZE": "4", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}
ALONE = [[0, 1, 0, 1]]
PAIR = [[0, 2, 0, 1], [1, 2, 0, 1]]


def torchrun(size):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}", *place]


def launcher(name, size):
    return torchrun(size) if name == "torchrun" else [*LAUNCHERS[name], "-np", size]


@pytest.mark.parametrize(("mpirun", "size"), [("openmpi4", 2), ("openmpi5", 1), ("mpich", 2)])
def test_mpirun_wins_over_the_variables_of_its_pod(mpirun, size):
    done = run(*launcher(mpirun, size), *REPORTER, **POD, MASTER_PORT=free_port())
    report = report_of(done)
    assert (len(report["places"]), report["mpi"]) == (size, True)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("horovodrun", "mpich"),
        slow("horovodrun", "torchrun"),
        ("mpich", "horovodrun"),
        slow("horovodrun", "openmpi5"),
        slow("torchrun", "openmpi5"),
        slow("torchrun", "horovodrun"),
        slow("openmpi5", "torchrun"),
        slow("openmpi5", "mpich"),
    ],
)
def test_the_innermost_of_two_real_launchers_wins(outer, inner):
    report = report_of(run(*launcher(outer, 1), *launcher(inner, 2), *REPORTER))
    assert (report["places"], report["mpi"]) == (PAIR, "mpi" in inner)


@pytest.mark.parametrize(
    "copies",
    [
        "OMPI_COMM_WORLD_RANK=$HOROVOD_RANK OMPI_COMM_WORLD_SIZE=$HOROVOD_SIZE",
        "RANK=$HOROVOD_RANK WORLD_SIZE=$HOROVOD_SIZE MASTER_ADDR=nowhere MASTER_PORT=1",
    ],
)
def test_numbers_that_a_wrapper_has_copied_make_no_launcher(copies):
    wrapper = ["sh", "-c", f'export {copies}; "$@"; exit', "sh"]
    report = report_of(run(HOROVODRUN, "-np", 2, *wrapper, *REPORTER))
    assert (report["places"], report["mpi"]) == (PAIR, False)


def test_flux_inside_a_step_of_srun(tmp_path):
    broker = srun(1, 1, HOME=str(tmp_path))[0]
    assert report_of(by_hand(broker | task for task in flux(2)))["places"] == PAIR


def test_a_script_in_the_shell_of_srun_pty_is_alone():
    shell = srun(4, SLURM_PTY_PORT="40000", PMIX_RANK="0", WORLD_SIZE="4", RANK="0")[0]
    report = report_of(run(*REPORTER, **shell, HOROVOD_CPU_OPERATIONS="MPI"))
    assert (report["places"], report["libraries"]) == (ALONE, [])


def test_a_launcher_of_one_rank_gives_way_where_ancestors_do_not_show_the_order(tmp_path):
    outer = {"HOROVOD_SIZE": "1", "HOROVOD_RANK": "0", "HOROVOD_RENDEZVOUS": "@store"}
    assert report_of(by_hand(srun(2, HOME=str(tmp_path), **outer)))["places"] == PAIR


def test_a_script_that_is_itself_the_task_of_srun_pty_is_not_alone(tmp_path):
    tasks = srun(2, SLURM_PTY_PORT="40000", HOME=str(tmp_path))
    as_task = ["sh", "-c", 'SLURM_TASK_PID=$$ exec "$@"', "sh", *REPORTER]
    assert report_of(by_hand(tasks, lambda rank: as_task))["places"] == PAIR


def test_rank_0_of_a_launcher_that_gives_no_size_warns_if_mpi_finds_no_others():
    done = run(*REPORTER, ALPS_APP_PE="0")
    assert reports_in(done.stdout)[0]["places"] == ALONE
    assert "ALPS_APP_PE is 0, as under aprun, and MPI (" in done.stderr


@pytest.mark.wide
def test_a_rank_that_waits_says_for_what_and_why(tmp_path):
    first, _, third = srun(3, HOME=str(tmp_path))
    late = 'if [ "$PMI_RANK$HOROVOD_RANK" = 1 ]; then exec sleep 1000; fi; exec "$@"'
    with_late_rank = ["-np", "2", "sh", "-c", late, "sh", *REPORTER]
    cases = [
        (REPORTER, first, "rank 0 is still waiting for ranks 1-2", "SLURM_STEP_NUM_TASKS is 3"),
        (REPORTER, third | {"SLURM_STEP_ID": "1"}, "waiting for rank 0", "as under srun"),
        (
            REPORTER,
            POD | {"RANK": "1", "MASTER_PORT": free_port()},
            "for rank 0",
            "WORLD_SIZE is 4",
        ),
        ([*LAUNCHERS["mpich"], *with_late_rank], {}, "to start MPI", "PMI_SIZE is 2"),
        ([HOROVODRUN, *with_late_rank], {}, "for rank 1 on", "since the job has 2 ranks"),
    ]
    with contextlib.ExitStack() as cleanup:
        waiting = []
        for command, variables, *_ in cases:
            options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
            environment = os.environ | variables | {"HOROVOD_START_TIMEOUT": "25"}
            waiting.append(
                cleanup.enter_context(subprocess.Popen(command, env=environment, **options))
            )
            cleanup.callback(waiting[-1].terminate)
        for process, (*_, what, why) in zip(waiting, cases, strict=True):
            line = process.stderr.readline()
            assert "still waiting" in line
            assert what in line
            assert why in line
