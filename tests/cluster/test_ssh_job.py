"""A job on several hosts runs and ends as one on a single host does.

`cluster.jobs` checks after each that no process is left on any host.
"""

import contextlib
import signal
import sys

import awaiting
import psutil
import pytest

from cluster.jobs import finish, home_file, launcher_command, run, start
from harness import eventually, is_running, lines_of, succeed

# Speaks to the store as the core does, so that a test chooses each step.
STORE = """
import horovod
from horovod.runner.transport.sockets import connect
from horovod.runner.rendezvous.store import encode_frame, read_frame
RANK = int(os.environ["HOROVOD_RANK"])
def tell(store, *fields):
    store.sendall(encode_frame([os.fsencode(field) for field in fields]))
def hello(key=os.environ["HOROVOD_SECRET_KEY"]):
    store = connect(os.environ["HOROVOD_RENDEZVOUS"])
    tell(store, "hello", key, horovod.__version__, str(RANK))
    return store, read_frame(store)
def gather(store, card=""):
    tell(store, "gather", " ".join(map(str, range(int(os.environ["HOROVOD_SIZE"])))), "100", card)
    return read_frame(store, 1 << 30)
"""
# Each rank starts a grandchild that ignores SIGTERM, in a session and an environment of its own.
FAMILY = """
subprocess.Popen(["/bin/sh", "-c", "trap '' TERM; exec sleep 300"], start_new_session=True, env={})
print(os.getpid())
"""


def read_ranks(launcher, size):
    """The ranks' processes in order, from the ids that they print."""
    lines = sorted(launcher.stdout.readline() for _ in range(size))
    return [psutil.Process(int(line.partition(":")[2])) for line in lines]


def test_the_store_serves_other_hosts(testbed):
    source = """
assert hello("wrong")[1][0] == b"refused"
for _ in range(50):  # A rank that has left may come again at once.
    store, answer = hello()
    assert answer == [b"ok"], answer
    store.close()
store, _ = hello()
assert b"already rank" in hello()[1][1]
print(gather(store, str(RANK) * 1000000) == [b"ok", *(b"%d" % r * 1000000 for r in range(5))])
"""
    done = run(testbed, "node0:1,node1:2,node2:2", STORE + source)
    assert done.stdout.count(":True\n") == 5, done.stderr


def test_blame_crosses_hosts_even_behind_much_output(testbed):
    source = """
store, _ = hello()
_, *pids = gather(store, str(os.getpid()))
if RANK == 2:
    until_gone(int(pids[1]))
    sys.exit(7)
print("x" * 3000000)
tell(store, "blame", "gone", str(RANK + 1), "it has died")
os._exit(1)
"""
    done = run(testbed, "node0:1,node1:1,node2:1", STORE + awaiting.IMPORT + source)
    assert done.stderr == "horovodrun: rank 2 on node2 failed first: it exited with status 7\n"
    assert (done.returncode, lines_of(done.stdout, 1)) == (7, ["x" * 3000000])


def test_output_is_whole_and_saved_on_the_launchers_host(testbed):
    source = """
for number in range(2000):
    for stream in (sys.stdout, sys.stderr):
        print(number, os.environ["HOROVOD_RANK"] * 500, file=stream)
open("/dev/stdout", "w").write("end")
"""
    done = run(testbed, "node1:2,node2:1", source, "--output-filename", "/run/output")
    for rank in range(3):
        lines = [f"{number} {str(rank) * 500}" for number in range(2000)]
        assert lines_of(done.stdout, rank) == [*lines, "end"]
        assert lines_of(done.stderr, rank, "stderr") == lines
    saved = succeed(*testbed.command(0, ["cat", "/run/output/rank.2/stderr"]))
    assert saved.splitlines() == lines


def test_a_failure_ends_ranks_that_resist(testbed):
    source = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
gather(hello()[0])
os.kill(os.getpid(), signal.SIGKILL) if RANK == 1 else time.sleep(300)
"""
    done = run(testbed, "node1:1,node2:2", STORE + FAMILY + source)
    assert done.returncode == 137
    assert done.stderr == "horovodrun: rank 1 on node2 failed first: it was killed by SIGKILL\n"


def test_signals_reach_other_hosts_even_if_ssh_gets_them_too(testbed):
    source = """
signal.signal(signal.SIGUSR1, lambda *_: print("noted"))
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print("saved"), sys.exit()))
print(os.getpid())
time.sleep(300)
"""
    with start(testbed, "node1:1,node2:1", source) as launcher:
        ranks = read_ranks(launcher, 2)
        processes = [launcher, *psutil.Process(launcher.pid).children()]
        launcher.send_signal(signal.SIGTSTP)
        waiting = [psutil.Process(launcher.pid), *ranks]
        eventually(lambda: {one.status() for one in waiting} == {psutil.STATUS_STOPPED})
        launcher.send_signal(signal.SIGCONT)
        for process in processes:
            process.send_signal(signal.SIGUSR1)
        assert all("noted" in launcher.stdout.readline() for _ in ranks)
        for process in processes:
            process.terminate()
        assert launcher.stdout.read().count("saved") == 2
        assert launcher.wait(60) == 143


def test_no_process_outlives_a_launcher_that_is_killed(testbed):
    with start(testbed, "node0:1,node1:1", FAMILY + "time.sleep(300)") as launcher:
        ranks = read_ranks(launcher, 2)
        launcher.kill()
    assert psutil.wait_procs(ranks, 30)[1] == []


def test_a_launcher_whose_output_is_blocked_can_be_stopped(testbed):
    with start(testbed, "node1:1", "print(os.getpid())\nwhile True: print('x' * 999)") as launcher:
        (rank,) = read_ranks(launcher, 1)
        eventually(lambda: rank.status() == psutil.STATUS_SLEEPING)
        launcher.terminate()
        assert launcher.wait(60) == 143


def test_a_launcher_that_waits_for_a_host_can_be_stopped(testbed, tmp_path):
    stall = home_file(testbed, ".bashrc", f"touch {tmp_path}/here; cat > /dev/null")
    with stall, start(testbed, "node1:1", "") as launcher:
        eventually((tmp_path / "here").exists)
        launcher.send_signal(signal.SIGINT)
        assert launcher.communicate(timeout=60)[1] == "horovodrun: stopped by SIGINT\n"


@pytest.mark.parametrize(
    ("generation", "message"),
    [
        (0, "the process that keeps the ranks on node2 was killed"),
        (1, "lost the connection to node2, the host of ranks 1, 2: ssh exited with status 255"),
        (2, "lost the connection to node2, the host of ranks 1, 2: ssh exited with status 255"),
    ],
    ids=["keeper", "agent", "sshd"],
)
def test_a_process_between_the_launcher_and_the_ranks_is_killed(testbed, generation, message):
    source = FAMILY.replace("trap '' TERM; ", "") + "time.sleep(300)"
    with start(testbed, "node1:1,node2:2", source) as launcher:
        read_ranks(launcher, 3)[2].parents()[generation].kill()
        assert launcher.communicate(timeout=60)[1].startswith(f"horovodrun: {message}")
        assert launcher.returncode == 1


@contextlib.contextmanager
def unplugged(testbed, index):
    link = ["ip", "link", "set", testbed.interfaces[index]]
    succeed(*testbed.command(index, [*link, "down"]))
    try:
        yield
    finally:
        succeed(*testbed.command(index, [*link, "up"]))


def test_a_host_that_falls_silent(testbed):
    flags = ["--gloo-timeout-seconds", 2]
    with start(testbed, "node0:1,node1:1", "print(os.getpid()); time.sleep(300)", *flags) as job:
        rank = read_ranks(job, 2)[1]
        helpers = rank.parents()[:2]
        with unplugged(testbed, 1):
            message = job.communicate(timeout=60)[1]
            eventually(lambda: not any(is_running(one.pid) for one in (rank, *helpers)))
    assert "lost the connection to node1, the host of rank 1: nothing has come from it" in message


def test_ctrl_z_may_last_longer_than_a_host_may_be_silent(testbed):
    source = "print(os.getpid()); input()"
    with start(testbed, "node1:1", source, "--gloo-timeout-seconds", 1) as job:
        (rank,) = read_ranks(job, 1)
        job.send_signal(signal.SIGTSTP)
        eventually(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
        assert psutil.wait_procs([rank], 4)[0] == []
        job.send_signal(signal.SIGCONT)
        assert (job.communicate("\n", timeout=60)[1], job.returncode) == ("", 0)


def test_a_launcher_in_the_background_leaves_the_terminal_alone(testbed):
    source = """
import os, pty, subprocess, sys
pid, terminal = pty.fork()
if pid == 0:
    job = subprocess.Popen(sys.argv[1:], preexec_fn=os.setpgrp)
    status = os.waitpid(job.pid, os.WUNTRACED)[1]
    os._exit(int(status != 0 or input() != "typed"))
os.write(terminal, b"typed\\n")
print(os.waitpid(pid, 0)[1])
"""
    job = launcher_command(testbed, "node1:1", "time.sleep(0.3)")
    assert finish(testbed, [sys.executable, "-c", source, *job]).stdout == "0\n"


def test_a_function_needs_no_shared_files(testbed, tmp_path):
    source = """
import os, horovod
def work(data, fail):
    if os.environ["HOROVOD_RANK"] == fail:
        raise KeyError("missing")
    return os.uname().nodename, os.environ["HOROVOD_GLOO_IFACE"], data * 2
where = dict(num_proc=3, hostfile="hosts", ssh_port=2222, network_interfaces=["enp1s0", "bond2"])
for name, interfaces, data in horovod.run(work, (bytes(10 << 20), None), use_gloo=True, **where):
    print(name, interfaces, len(data) >> 20)
try:
    horovod.run(work, (b"", "2"), **where)
except KeyError as error:
    print(error, *str(error.__cause__).split()[:2], "in work" in str(error.__cause__))
"""
    (tmp_path / "hosts").write_text("node1 slots=2\nnode2\n")
    command = testbed.command(0, [sys.executable, "-c", source])
    done = finish(testbed, command, cwd=tmp_path, env={"TMPDIR": "/dev/shm"})
    assert done.stdout.splitlines() == [
        *(f"{name} enp1s0,bond2 20" for name in ("node1", "node1", "node2")),
        "'missing' rank 2 True",
    ], done.stderr
