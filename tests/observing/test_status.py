import re

import pytest

from faults.calls import calls_into
from faults.jobs import SETUPS, Job, on_setups
from harness import LAUNCHERS, eventually, horovodrun, slow

program = calls_into("observing.programs.status")

WAITING = program("wait_for_rank_1")


def await_status(process, *patterns):
    """Returns when the ranks' lines match."""
    seen = []

    def matches():
        seen[:] = horovodrun("--status", process).stdout.splitlines()
        return len(seen) == len(patterns) + 1 and all(map(re.search, patterns, seen[1:]))

    try:
        eventually(matches, 120)
    except AssertionError:
        pytest.fail("\n".join(seen))
    return seen[0]


def lines_for(host):
    completed = r"completed allreduce 'loss' [\d.]+ s ago; "
    lacking = (
        rf"{completed}waits for allreduce 'poids é', which has lacked rank 1 on {host} for \d+ s$"
    )
    return lacking, f"{completed}waits for nothing$", lacking


@on_setups("shm")
def test_what_each_rank_last_completed_and_waits_for(setup):
    with Job(WAITING, setup=setup) as job:
        ranks = job.await_ranks()
        lines = lines_for(setup.host_of(1))
        title = await_status(job.launcher.pid, *lines)
        assert title.startswith(f"horovodrun (process {job.launcher.pid}): ")
        ranks[1].suspend()
        frozen = (
            rf"rank 1 on \S+ \(process {ranks[1].pid}\): has given no heartbeat for \d+ s; compl"
        )
        await_status(job.launcher.pid, lines[0], frozen, lines[2])
        assert title in horovodrun("--status").stdout


def test_ranks_that_have_not_joined_have_left_or_are_in_a_transfer():
    source = program("be_in_every_state")
    with Job(source, size=5, env={"HOROVOD_SHM_CHUNK_BYTES": "16"}) as job:
        moving = "completed barrier .* is transferring allreduce 'gradient'$"
        others = "exited with status 0; has completed", "has shut down; has completed nothing$"
        await_status(job.launcher.pid, "has not joined the job yet", moving, moving, *others)


def test_under_another_launcher():
    with Job(WAITING, launcher=LAUNCHERS["openmpi5"]) as job:
        eventually(lambda: "ready" in job.stdout, 120)
        process = re.search(r"ready (\d+)", job.stdout)[1]
        assert await_status(process, *lines_for(r"\S+")) == "a job of 3 ranks, with 3 on this host"


def test_a_launcher_that_is_not_there():
    done = horovodrun("--status", 1)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "horovodrun: no job of yours with the process 1 is running on this host\n"
    assert "--status takes nothing, or the id" in horovodrun("--status", "python").stderr


@pytest.mark.parametrize(
    ("level", "shown"),
    [("TRACE", {"trace", "debug", "info"}), slow("info", {"info"}), ("warning", set())],
)
def test_the_log_level(level, shown):
    with Job("join()", "--log-level", level, setup=SETUPS["shm+gloo"]) as job:
        assert job.finish() == 0
    assert set(re.findall(r"horovod (\w+)\] ", job.stderr)) == shown
