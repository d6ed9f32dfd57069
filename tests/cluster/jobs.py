"""Runs horovodrun on a testbed's first host."""

import contextlib
import os
import subprocess
import sys

from harness import HOROVODRUN, eventually


def launcher_command(testbed, hosts, source, *flags, arguments=()):
    size = sum(int(host.rpartition(":")[2]) for host in hosts.split(","))
    script = [sys.executable, "-c", "import os, signal, subprocess, sys, time\n" + source]
    return testbed.command(0, [HOROVODRUN, "-np", size, "-H", hosts, *flags, *script, *arguments])


def _all_processes(testbed):
    return set().union(*map(testbed.processes, range(len(testbed.names))))


@contextlib.contextmanager
def started(testbed, command, env=None, **options):
    """Yields the launcher, and afterwards checks that the job has left nothing on any host."""
    before = _all_processes(testbed)
    environment = {k: v for k, v in (os.environ | (env or {})).items() if v is not None}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment, text=True, **pipes | options) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()
    eventually(lambda: _all_processes(testbed) <= before)


def finish(testbed, command, typed="", **options):
    with started(testbed, command, **options) as launcher:
        stdout, stderr = launcher.communicate(typed, timeout=120)
    assert "Exception in thread" not in stderr, stderr
    return subprocess.CompletedProcess(command, launcher.returncode, stdout, stderr)


def run(testbed, hosts, source, *flags, arguments=(), **options):
    command = launcher_command(testbed, hosts, source, *flags, arguments=arguments)
    return finish(testbed, command, **options)


def start(testbed, hosts, source, *flags, **options):
    return started(testbed, launcher_command(testbed, hosts, source, *flags), **options)


@contextlib.contextmanager
def mounted(testbed, index, source, target):
    """On one host, `source` takes the place of `target`."""
    subprocess.run(testbed.command(index, ["mount", "--bind", source, target]), check=True)
    try:
        yield
    finally:
        subprocess.run(testbed.command(index, ["umount", "--lazy", target]), check=True)


@contextlib.contextmanager
def home_file(testbed, name, text):
    path = testbed.home / name
    path.write_text(text)
    try:
        yield path
    finally:
        path.unlink()
