"""How horovodrun starts a job, reports its end, and leaves nothing behind."""

import os
import select
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

import horovod
from harness import (
    HOROVODRUN,
    ROOT,
    eventually,
    horovodrun,
    is_running,
    lines_of,
    program,
    run_script,
    wide,
)
from horovod.runner import launch
from horovod.runner.remote import handles

JOB = program(ROOT / "tests/launcher/programs/job.py")


def start(*arguments):
    command = [HOROVODRUN, "-np", "2", *JOB, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def pids_in(lines):
    return [int(pid) for line in lines for pid in line.partition(":")[2].split()]


def test_ranks_get_their_place_their_arguments_and_the_flags_settings():
    names = (
        "RANK SIZE LOCAL_RANK LOCAL_SIZE CROSS_RANK CROSS_SIZE FUSION_THRESHOLD STALL_CHECK_DISABLE"
    )
    values = f"(os.environ['HOROVOD_' + name] for name in {names.split()})"
    source = f"import os, sys; print(*{values}, sys.argv[1:])"
    flags = ["--fusion-threshold-mb", "0.5", "--no-stall-check", "--gloo", "-H", "localhost:4"]
    done = horovodrun("-np", 3, *flags, sys.executable, "-c", source, "-np", "$(a) 'b'")
    assert lines_of(done.stdout, 2) == ["2 3 2 3 0 1 524288 1 ['-np', \"$(a) 'b'\"]"]
    assert (done.returncode, done.stderr) == (0, "")


def test_variables_may_come_before_the_command_and_an_empty_folder_name_is_none(tmp_path):
    command = ["A=1 2", "_b=c=d", "printenv", "A", "_b"]
    done = horovodrun("-np", 1, "--output-filename", "", *command, cwd=tmp_path)
    assert (lines_of(done.stdout, 0), list(tmp_path.iterdir())) == (["1 2", "c=d"], [])


def test_omp_num_threads_shares_the_cores_unless_it_is_set():
    def threads(size, given, **options):
        done = horovodrun(
            "-np", size, "echo $OMP_NUM_THREADS", env={"OMP_NUM_THREADS": given}, **options
        )
        return int(lines_of(done.stdout, 0)[0])

    assert threads(2, "7") == 7
    assert 1 <= threads(1, None) <= len(os.sched_getaffinity(0))
    assert threads(2, None) == max(1, threads(1, None) // 2)
    one_core = {min(os.sched_getaffinity(0))}
    assert threads(1, None, preexec_fn=lambda: os.sched_setaffinity(0, one_core)) == 1


def test_only_rank_0_reads_the_input():
    done = run_script(2, "import sys; print(repr(sys.stdin.read()))", input="typed")
    assert [lines_of(done.stdout, rank) for rank in (0, 1)] == [["'typed'"], ["''"]]


@pytest.mark.parametrize(
    ("ending", "status", "report"),
    [
        ("exits", 7, "exited with status 7"),
        ("is killed", 137, "was killed by SIGKILL"),
        ("leaves first", 3, "exited with status 3"),
    ],
)
def test_the_first_failure_is_reported_and_returned(ending, status, report, tmp_path):
    done = horovodrun("-np", 3, *JOB, "rank_1_fails", ending, env={"TEST_EVENTS": str(tmp_path)})
    assert done.returncode == status
    assert done.stderr.splitlines()[-1].startswith("horovodrun: rank 1 on ")
    assert done.stderr.splitlines()[-1].endswith(f"failed first: it {report}")
    for rank in (0, 2):
        assert "barrier: rank 1 " in lines_of(done.stderr, rank, "stderr")[-1]


def test_a_rank_that_exits_early_with_status_0_is_named():
    done = horovodrun("-np", 2, *JOB, "only_rank_0_goes_on")
    assert done.returncode == 1
    assert done.stderr.endswith("it exited with status 0 while other ranks still needed it\n")


@pytest.mark.parametrize("status", [0, wide(5)])
def test_no_process_is_left(status):
    done = horovodrun("-np", 2, *JOB, "stubborn_family", status)
    assert (done.returncode, done.stderr.count("\n")) == (status, status != 0)
    assert [is_running(pid) for pid in pids_in(done.stdout.splitlines())] == [False] * 4


@pytest.mark.parametrize("number", [signal.SIGINT, wide(signal.SIGTERM), signal.SIGKILL])
def test_no_process_outlives_a_launcher_that_is_signalled(number):
    with start("sleeping_family") as launcher:
        pids = pids_in(launcher.stdout.readline() for _ in range(2))
        pids += [child.pid for child in psutil.Process(launcher.pid).children()]
        launcher.send_signal(number)
        assert launcher.wait(60) == (-9 if number == signal.SIGKILL else 128 + number)
    eventually(lambda: not any(map(is_running, pids)))


def test_a_process_that_will_not_end_does_not_hold_the_launcher(monkeypatch, capsys):
    def dismiss(site):
        keepers.append(site._process)
        site._process.send_signal(signal.SIGSTOP)
        handles.ReaperHandle.dismiss(site)

    keepers = []
    monkeypatch.setattr(handles.LocalReaper, "dismiss", dismiss)
    monkeypatch.setattr(handles, "_SECONDS_TO_END", 0.05)
    assert launch.main(["-np", "1", "true"]) == 0
    keepers[0].send_signal(signal.SIGCONT)
    assert keepers[0].wait(60) == 0
    assert capsys.readouterr().err.endswith(f"processes on {os.uname().nodename} have not ended\n")


def test_a_blocked_collective_lets_the_scripts_handler_run(tmp_path):
    with start("save_while_blocked", tmp_path) as launcher:
        assert all("waiting" in launcher.stdout.readline() for _ in range(2))
        launcher.terminate()
        assert launcher.communicate(timeout=60)[0].count("saved") == 2


@pytest.mark.wide
def test_a_program_under_a_wrapper_script_has_time_to_save(tmp_path):
    command = [HOROVODRUN, "-np", "1", f"{shlex.join(JOB)} save_slowly; true"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as launcher:
        launcher.stdout.readline()
        psutil.Process(launcher.pid).children()[0].send_signal(signal.SIGUSR1)  # The keeper.
        launcher.terminate()
        assert launcher.communicate(timeout=60)[0] == "[0]<stdout>:saved\n"


@pytest.mark.wide
def test_a_launcher_whose_output_is_blocked_can_be_stopped():
    with start("print_long_lines_forever") as launcher:
        launcher.stdout.readline()
        with open(f"/proc/{launcher.pid}/fd/1", "wb") as pipe:
            eventually(lambda: not select.select([], [pipe], [], 0)[1])
        launcher.terminate()
        assert launcher.wait(60) == 143


def test_ctrl_c_outside_the_job_prints_no_traceback(tmp_path):
    os.mkfifo(hosts := tmp_path / "hosts")
    # A shell starts a background job, as the tests may be, with this signal ignored.
    command = ["env", "--default-signal=INT", HOROVODRUN, "-np", "1", "--hostfile", hosts, "true"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        with hosts.open("w"):
            launcher.send_signal(signal.SIGINT)
        assert launcher.communicate(timeout=60)[1] == "horovodrun: stopped by SIGINT\n"
    assert launcher.returncode == 130


def test_closed_standard_streams():
    done = horovodrun("-np", 1, "cat; echo x", preexec_fn=lambda: os.closerange(0, 2))
    assert (done.returncode, done.stderr) == (0, "")


def test_a_closed_output_ends_the_job():
    with start("print_the_pid_forever") as launcher:
        pids = pids_in([launcher.stdout.readline()])
        launcher.stdout.close()
        assert launcher.wait(60) == 141
    assert not is_running(pids[0])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["python", "x.py"], 2, "-np is required"),
        (["-np", "0", "true"], 2, "'0' is not a whole number, at least 1"),
        (["-np", "2"], 2, "a command is required"),
        (["-np", "2", "no-such-program"], 127, "cannot run 'no-such-program': No such file"),
        (["-np", "2", __file__], 126, "put `python` before a script's name"),
        (["-np", "2", "--log-level", "loud", "true"], 2, "it must be one of: trace, debug"),
        (["-np", "2", "--fusion-threshold-mb", "big", "true"], 2, "'big' is not a number of MiB"),
        (["-np", "2", "--jsrun", "true"], 2, "--jsrun is not supported; leave it out"),
        (["-np", "3", "-H", "localhost:2", "true"], 2, "only 2 slots"),
        (["-np", "2", "-H", "localhost:x", "true"], 2, "NAME:SLOTS"),
        (["-np", "1", "--output-filename", __file__, "true"], 1, "Not a directory"),
    ],
)
def test_a_bad_command_line(arguments, status, message):
    done = horovodrun(*arguments)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr
    assert "Traceback" not in done.stderr


def test_a_bad_variable_is_reported_once_before_any_rank_starts():
    done = horovodrun("-np", 2, "echo started", env={"HOROVOD_FUSION_THRESHOLD": "64MB"})
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("horovodrun: HOROVOD_FUSION_THRESHOLD is '64MB'; it must be a")


def test_version():
    assert horovodrun("--version").stdout == f"{horovod.__version__}\n"
