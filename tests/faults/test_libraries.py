"""MPI's start and end, and what follows when a call of MPI's or Gloo's fails or never returns."""

import os
import re
import subprocess
import sys

import pytest

from harness import LAUNCHERS, ROOT, run_script, slow, succeed

MPIRUNS = ["mpich", slow("openmpi4"), slow("openmpi5")]
PRELUDE = f"""
import ctypes, os, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
if "PMI_RANK" in os.environ:
    os.environ["OMPI_COMM_WORLD_RANK"] = os.environ["PMI_RANK"]
from faults.rank import *
def attempt(call, *arguments):
    try:
        call(*arguments)
    except (Exception, KeyboardInterrupt) as error:
        say(RANK, type(error).__name__, error)
"""

# The variable BROKEN names the call that misbehaves.
BROKEN_MPICH = """
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
static int is_broken(const char* call) {
  return getenv("BROKEN") && !strcmp(getenv("BROKEN"), call);
}
int MPI_Irecv(void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  if (is_broken("link")) tag = 12345;
  return PMPI_Irecv(data, count, type, peer, tag, comm, request);
}
int MPI_Testall(int count, MPI_Request* requests, int* done, MPI_Status* statuses) {
  if (!is_broken("MPI_Testall")) return PMPI_Testall(count, requests, done, statuses);
  for (int i = 0; statuses != MPI_STATUSES_IGNORE && i < count; ++i) {
    statuses[i].MPI_ERROR = i == count - 1 ? MPI_ERR_TRUNCATE : MPI_ERR_PENDING;
  }
  return MPI_ERR_IN_STATUS;
}
"""
# Only Gloo connects from a rank's other threads.
UNANSWERED_CONNECT = """
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
int connect(int socket, const void* address, unsigned size) {
  if (getenv("HOROVOD_RANK") && gettid() != getpid()) {
    write(1, "connecting\\n", 11);
    if (chdir(getenv("TEST_EVENTS")) == 0) mkdir("connecting", 0700);
    sleep(1000);
  }
  return syscall(SYS_connect, socket, address, size);
}
"""


@pytest.fixture(autouse=True)
def folder_for_events(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_EVENTS", str(tmp_path))


def build(compiler, source, folder):
    library = folder / "broken.so"
    succeed(compiler, "-shared", "-fPIC", "-o", library, "-xc", "-", input=source, timeout=60)
    return str(library)


@pytest.fixture(scope="module")
def on_broken_mpich(tmp_path_factory):
    library = build("mpicc.mpich", BROKEN_MPICH, tmp_path_factory.mktemp("mpich"))
    start = f"ctypes.CDLL({library!r}, ctypes.RTLD_GLOBAL); basics.init()\n"
    return lambda source, **more: under(
        "mpich", start + source, HOROVOD_CPU_OPERATIONS="mpi", **more
    )


@pytest.fixture(scope="module")
def unanswered(tmp_path_factory):
    return {"LD_PRELOAD": build("cc", UNANSWERED_CONNECT, tmp_path_factory.mktemp("connect"))}


def under(mpirun, source, size=2, **environment):
    command = [*LAUNCHERS[mpirun], "-np", str(size), sys.executable, "-c", PRELUDE + source]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **options) as job:
        try:
            output = job.communicate(timeout=120)
        finally:
            job.terminate()  # Unlike SIGKILL, this has mpirun end its ranks.
    return subprocess.CompletedProcess(command, job.returncode, *output)


def on_gloo(source, **environment):
    environment["HOROVOD_CPU_OPERATIONS"] = "gloo"
    return run_script(2, PRELUDE + source, env=environment)


@pytest.mark.parametrize("mpirun", MPIRUNS)
def test_a_rank_that_comm_leaves_out_finalizes_mpi(mpirun):
    source = """
attempt(basics.init, [0, 1])
if not basics.is_initialized():  # The library's own handler, which finalizes MPI, follows this one.
    __import__("atexit").register(events.mark, "exiting")
else:
    events.await_mark("exiting")
    time.sleep(0.5)  # For mpirun to end the job, if that rank were to go without finalizing.
    say(collectives.allgather_object(RANK))
"""
    done = under(mpirun, source, size=3)
    assert (done.returncode, done.stdout.count("[0, 1]\n")) == (0, 2), done.stderr
    assert "leaves out this rank, 2" in done.stdout


@pytest.mark.parametrize("mpirun", MPIRUNS)
def test_init_may_be_tried_again_after_it_has_timed_out(mpirun):
    source = """
basics.init([RANK]), basics.shutdown()
if RANK == 0:
    os.environ["HOROVOD_START_TIMEOUT"] = "0.2"
    attempt(basics.init)
    events.mark("timed out")
events.await_mark("timed out")
os.environ["HOROVOD_START_TIMEOUT"] = "100"
basics.init()
say(collectives.allgather_object(RANK))
"""
    done = under(mpirun, source)
    assert (done.returncode, done.stdout.count("[0, 1]\n")) == (0, 2), done.stderr
    assert "timed out waiting for the other ranks to call init()" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("mpirun", ["mpich", "openmpi5"])
def test_finalizing_is_limited_after_init_has_timed_out(mpirun):
    source = """
basics.init([RANK]), basics.shutdown()
os.environ["HOROVOD_START_TIMEOUT"] = "0.2"
attempt(basics.init) if RANK == 0 else time.sleep(1000)
"""
    assert "MPI_Finalize would wait for ever" in under(mpirun, source).stderr


@pytest.mark.slow
def test_finalizing_is_limited_after_a_stuck_transfer(on_broken_mpich):
    source = """
os.environ["BROKEN"] = "link"
attempt(checked_sum, 0)
"""
    done = on_broken_mpich(source, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1")
    assert "has moved no data for" in done.stdout
    assert "MPI_Finalize would wait for ever" in done.stderr


def test_a_failed_transfer_has_its_own_error_and_peer(on_broken_mpich):
    done = on_broken_mpich('if RANK == 0: os.environ["BROKEN"] = "MPI_Testall"\nchecked_sum(0)')
    assert re.search("MPI's (send to|receive from) rank 1 failed: Message truncated", done.stdout)


def test_an_error_in_finalizing_does_not_abort(on_broken_mpich):
    done = on_broken_mpich('basics.shutdown(); os.environ["BROKEN"] = "MPI_Testall"')
    assert "could not prepare for MPI_Finalize" in done.stderr
    assert "terminate called" not in done.stderr


def test_the_scripts_own_finalize_shuts_down_first():
    source = """
from mpi4py import MPI
basics.init()
if RANK == 0:
    attempt(collectives.barrier)
MPI.Finalize()
attempt(collectives.barrier)
"""
    done = under("openmpi5", source, HOROVOD_CPU_OPERATIONS="mpi")
    assert done.returncode == 0, done.stderr
    assert re.search("0 HorovodInternalError .*rank 1 .*has shut down", done.stdout)
    assert done.stdout.count("MPI_Finalize has shut Horovod down") == 2


@pytest.mark.parametrize(
    ("hosts", "operations", "carrier", "warning"),
    [
        ("aa", "auto", "shared memory, since", ""),
        ("ab", "auto", "Gloo between", "Gloo carries the tensors between hosts"),
        ("ab", "mpi", "MPI alone", "MPI may crash"),
    ],
)
def test_mpi_that_only_one_thread_may_call(hosts, operations, carrier, warning):
    source = """
import mpi4py
mpi4py.rc.thread_level = "funneled" if RANK == 1 else "multiple"
from mpi4py import MPI
basics.init()
checked_sum(0)
"""
    settings = {"HOROVOD_CPU_OPERATIONS": operations, "HOROVOD_LOG_LEVEL": "info"}
    done = under("openmpi5", source, PRETENDED_HOSTS=hosts, **settings)
    assert (done.returncode, done.stdout, done.stderr.count(carrier)) == (0, "", 2), done.stderr
    assert done.stderr.count("MPI_THREAD_MULTIPLE") == bool(warning)
    assert warning in done.stderr


def test_an_intercommunicator_is_refused():
    source = """
from mpi4py import MPI
attempt(basics.init, MPI.COMM_SELF.Create_intercomm(0, MPI.COMM_WORLD, 1 - RANK))
"""
    done = under("openmpi5", source)
    assert done.stdout.count("ValueError init: comm is an intercommunicator") == 2, done.stderr


@pytest.mark.slow
def test_suspension_does_not_count_while_some_ranks_make_a_communicator():
    source = """
basics.init([RANK]), basics.shutdown()
os.environ["HOROVOD_START_TIMEOUT"] = "3"
first = meet("started", range(2))[0]
if RANK == 0:
    events.once(events.is_blocked_in("init", "RS"), lambda: os.kill(first, signal.SIGSTOP))
else:
    events.await_that(lambda: events.state_of(first) == "T")
    time.sleep(4)
    os.kill(first, signal.SIGCONT)
    time.sleep(0.3)  # A few of its turns, in which it would find the time to be up.
basics.init([1, 0])
say(collectives.allgather_object(RANK))
"""
    done = under("mpich", source)
    assert (done.returncode, done.stdout) == (0, "[1, 0]\n" * 2), done.stderr


def test_a_broken_connection_of_gloos_raises_no_sigpipe():
    source = """
import psutil, socket
signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # As in a C program.
basics.init()
peer = psutil.Process(collectives.allgather_object(os.getpid())[1])
if RANK == 1:  # Frozen, it cannot close its end, which would tell Gloo before it writes.
    pending = start_sum(bytearray(8), "gradient")
    pending.poll()
    events.await_that(events.waits_for("has lacked rank 0", os.getpid()))
    os.kill(os.getpid(), signal.SIGSTOP)
while peer.status() != psutil.STATUS_STOPPED:
    time.sleep(0.01)
for connection in psutil.Process().net_connections("tcp"):
    if connection.status == psutil.CONN_ESTABLISHED:
        socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_WR)
checked_sum(0, 8)
"""
    done = on_gloo(source, HOROVOD_GLOO_TIMEOUT_SECONDS="3")
    assert "raised" in done.stdout, done.stderr


def test_gloo_connects_for_no_longer_than_the_timeout(unanswered):
    done = on_gloo("basics.init()", HOROVOD_GLOO_TIMEOUT_SECONDS="1", **unanswered)
    assert re.search(r"timed out waiting for Gloo to connect to rank \d", done.stderr)


def test_a_signal_ends_the_wait_for_gloo_to_connect(unanswered):
    source = """
signal.signal(signal.SIGINT, signal.default_int_handler)
events.once(events.path_of("connecting").exists, lambda: os.kill(os.getpid(), signal.SIGINT))
attempt(basics.init)
"""
    done = on_gloo(source, HOROVOD_GLOO_TIMEOUT_SECONDS="1000", **unanswered)
    assert "connecting" in done.stdout
    assert "KeyboardInterrupt" in done.stdout, done.stderr
