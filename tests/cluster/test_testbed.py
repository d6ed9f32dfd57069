"""The hosts that the other tests run on are as separate, and as short-lived, as they assume."""

import os
import socket
import subprocess

from cluster.testbed import Testbed
from harness import is_running, succeed


def test_each_host_has_its_own_name_and_interfaces_and_reaches_the_next(testbed, tmp_path):
    for index, name in enumerate(testbed.names):
        look = testbed.command(index - 1, ["ssh", name, "uname -n; ls /sys/class/net"])
        host, *interfaces = succeed(*look, timeout=60).split()
        assert host == name
        assert "docker0" in interfaces
        assert set(interfaces) & set(testbed.interfaces) == {testbed.interfaces[index]}
    assert succeed(*testbed.command(1, ["pwd"]), cwd=tmp_path) == f"{tmp_path}\n"


def test_a_rate_limit_comes_and_goes(testbed):
    show = testbed.command(1, ["tc", "qdisc", "show", "dev", testbed.interfaces[1]])
    testbed.limit_rate("1gbit")
    limited = succeed(*show)
    testbed.limit_rate(None)
    assert "rate 1Gbit" in limited
    assert "tbf" not in succeed(*show)


def test_a_second_testbed_leaves_nothing(testbed):
    before = socket.if_nameindex(), os.listdir("/proc/self/fd")
    with Testbed(1) as other:
        stray = other.command(0, ["sh", "-c", "setsid sleep 300 & echo $!"])
        with subprocess.Popen(stray, stdout=subprocess.PIPE) as shell:
            pid = int(shell.stdout.readline())
        started = other.processes(0)
        assert pid in started - testbed.processes(0)
    assert not any(map(is_running, started))
    assert not other.folder.exists()
    assert (socket.if_nameindex(), os.listdir("/proc/self/fd")) == before
