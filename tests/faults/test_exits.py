"""A script has ended, or is told to, and its threads, children or readers are in the way."""

import re
import signal
import subprocess
import sys
import time

import pytest

from faults.jobs import SETUPS, Job, on_setups, run
from harness import HOROVODRUN, eventually

BLOCKED_EXECUTOR = """
from concurrent.futures import ThreadPoolExecutor
executor = ThreadPoolExecutor()
executor.submit(time.sleep, 300)
"""


def test_every_rank_is_kept_by_a_thread_after_one_has_raised():
    source = f"join()\n{BLOCKED_EXECUTOR}\n1 / (RANK - 1); train()"
    job = run(source, "--gloo-timeout-seconds", 5)
    assert job.error_of(0).endswith("it raised ZeroDivisionError: division by zero")
    assert re.fullmatch(r"rank 1 on \S+ failed first: it raised ZeroDivisionError.*", job.verdict)
    assert job.status == 1


def test_a_rank_raises_while_the_others_wait_in_mpi4py():
    source = "from mpi4py import MPI\njoin(); 1 / (RANK - 1); MPI.COMM_WORLD.Barrier()"
    job = run(source, "--gloo-timeout-seconds", 5, setup=SETUPS["openmpi5"])
    assert (job.status, "it raised ZeroDivisionError" in job.verdict) == (1, True), job.stderr


def test_a_child_that_python_waits_for_does_not_hide_an_exit():
    source = """
import multiprocessing
join()
if RANK == 1:
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,)).start()
    sys.exit(3)
train()
"""
    assert re.search("rank 1 on .* has shut down", run(source).error_of(0))


HANDLED = "try: next(iter([]))\nexcept StopIteration: basics.shutdown()\n"
MISMATCHED = (
    "try: checked_sum(0, 4 + (RANK == 2))\nexcept HorovodInternalError: basics.shutdown()\n"
)


@pytest.mark.parametrize(
    ("earlier", "end", "verdict"),
    [
        (HANDLED, "os.kill(os.getpid(), 9)", "it was killed by SIGKILL, after it raised StopIter"),
        (HANDLED, "int('x')", "it raised ValueError"),
        (MISMATCHED, "sys.exit(5)", r"it exited with status 5, after .*uint8\[5\]"),
        (MISMATCHED, "int('x')", "it raised ValueError"),
    ],
    ids=["handled, killed", "handled, raises", "mismatch, exits", "mismatch, raises"],
)
def test_an_error_that_was_handled_is_not_the_cause(earlier, end, verdict):
    job = run(f"join()\n{earlier}if RANK == 0: {end}")
    assert re.match(rf"rank 0 on \S+ failed first: {verdict}", job.verdict), job.stderr


def test_an_error_in_init_is_named():
    job = run("join()", "--timeline-filename", "/absent/t.json")
    assert "cannot write the timeline to '/absent/t.json'" in job.verdict
    assert run("join(); train(3)", "--timeline-filename", "/dev/null").status == 0


def test_a_death_that_the_survivors_catch_is_warned_of():
    source = "join(); RANK == 1 and os._exit(0)\ntry: train()\nexcept HorovodInternalError: pass"
    job = run(source)
    assert re.match("warning: every rank has exited with status 0, but rank 1 ", job.verdict)


@on_setups("shm", "openmpi5")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_children_outlast_the_handler(setup, number):
    source = f"""
import subprocess
child = subprocess.Popen(["sleep", "300"])
def save(*_):
    time.sleep(0.5)
    say("saved", child.poll())
    os._exit(0)
signal.signal({number}, save)
join(); time.sleep(300)
"""
    with Job(source, setup=setup) as job:
        job.await_ranks()
        job.launcher.send_signal(number)
        job.finish()
    assert [job.said(rank, "saved") for rank in range(3)] == [["None"]] * 3


@on_setups("shm")
def test_the_time_for_which_a_starting_job_is_suspended_does_not_count(setup, tmp_path):
    source = f"""
meet("started")
if RANK == 1:
    say("waiting", os.getpid())
    events.await_that(lambda: os.path.exists("{tmp_path}/go"))
else:
    events.once(events.is_blocked_in("init"), lambda: say("waiting", os.getpid()))
join()
"""
    with Job(source, "--start-timeout", 6, setup=setup) as job:
        job.await_ranks("waiting")
        processes = job.processes()
        for process in processes:
            process.suspend()
        time.sleep(9)
        for process in processes:
            process.resume()
        time.sleep(0.5)  # A turn of the launcher's, in which it would find the time to be up.
        (tmp_path / "go").touch()
        assert job.finish() == 0, job.stderr


def test_the_cause_is_told_though_nobody_reads_the_output(tmp_path):
    script = "import os; os.write(1, b'line\\n' * 12000); os._exit(3)"
    command = [HOROVODRUN, "-np", "1", sys.executable, "-c", script]
    with (
        open(tmp_path / "stderr", "w") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as launcher,
    ):
        eventually(lambda: "it exited with status 3" in (tmp_path / "stderr").read_text(), 120)
        assert launcher.communicate(timeout=120)[0].count(b"line") == 12000
