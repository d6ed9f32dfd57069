"""The ranks of the tests of ssh, and scripts that start such jobs."""

import hashlib
import os
import pty
import signal
import subprocess
import sys
import threading
import time

import horovod


def show_place():
    names = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "HOSTNAME"]
    print(*(os.environ[f"HOROVOD_{name}"] for name in names), os.uname().nodename)


def digest_what_has_arrived():
    values = [os.environ[f"BULK_{n}"] for n in range(4)], sys.argv[1:], os.getcwd()
    print(hashlib.sha256(ascii(values).encode()).hexdigest(), len(sys.stdin.read()))


def show_ignored_signals():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    print([n for n in (*range(1, 13), 15, 20) if signal.getsignal(n) == signal.SIG_IGN])
    signal.sigwait([signal.SIGUSR1])


def print_much():
    for number in range(2000):
        for stream in (sys.stdout, sys.stderr):
            print(number, os.environ["HOROVOD_RANK"] * 500, file=stream)
    with open("/dev/stdout", "w") as reopened:
        reopened.write("end")


def start_a_child(ignores_sigterm):
    """It has a session and an environment of its own."""
    script = "trap '' TERM; " * ignores_sigterm + "exec sleep 300"
    subprocess.Popen(["/bin/sh", "-c", script], start_new_session=True, env={})
    print(os.getpid())


def sleep_beside_a_child(ignores_sigterm):
    start_a_child(ignores_sigterm)
    time.sleep(300)


def save_at_sigterm():
    def save(*_):
        time.sleep(0.5)
        print("saved")
        sys.exit()

    # The signal may come while `print` is still at work, and that cannot be entered twice.
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"noted\n"))
    signal.signal(signal.SIGTERM, save)
    os.write(1, b"%d\n" % os.getpid())
    time.sleep(300)


def run_in_a_terminals_background(*command):
    """Prints 0 if the command has succeeded, and has left what was typed to the foreground."""
    pid, terminal = pty.fork()
    if pid == 0:
        job = subprocess.Popen(command, preexec_fn=os.setpgrp)  # noqa: PLW1509
        status = os.waitpid(job.pid, os.WUNTRACED)[1]
        os._exit(int(status != 0 or input() != "typed"))
    os.write(terminal, b"typed\n")
    print(os.waitpid(pid, 0)[1])


def run_a_function():
    def work(data, fail):  # Being local, it is sent by value.
        if os.environ["HOROVOD_RANK"] == fail:
            raise KeyError("missing")
        return os.uname().nodename, os.environ["HOROVOD_GLOO_IFACE"], data * 2

    where = {"num_proc": 3, "hostfile": "hosts", "ssh_port": 2222}
    where["network_interfaces"] = ["enp1s0", "bond2"]
    results = horovod.run(work, (bytes(10 << 20), None), use_gloo=True, **where)
    for name, interfaces, data in results:
        print(name, interfaces, len(data) >> 20)
    try:
        horovod.run(work, (b"", "2"), **where)
    except KeyError as error:
        print(error, *str(error.__cause__).split()[:2], "in work" in str(error.__cause__))


def give_up_on_a_host():
    import psutil
    import pytest

    with pytest.raises(RuntimeError):
        horovod.run(print, hosts="nowhere", start_timeout=1)
    for thread in threading.enumerate():
        if thread.daemon:
            thread.join(60)
    print(threading.active_count(), psutil.Process().children())
