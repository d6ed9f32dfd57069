"""A Ray cluster on a testbed of its own, from which nothing can reach the outside."""

import contextlib
import os
import secrets
import sys
from pathlib import Path

import pytest

from cluster.testbed import Testbed, why_unavailable
from harness import ROOT, offline_ray, succeed

CLIENT_PORT = 10001


@contextlib.contextmanager
def ray_cluster(cpus, python=sys.executable, **variables):
    """Each of `cpus` is a node, and the first is the head. One more host has no Ray.

    Yields the testbed, and a function that runs a command on a host and returns its output.
    """
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Testbed(len(cpus) + 1) as testbed:
        environment = os.environ | offline_ray(testbed.home) | variables
        # The paths of Ray's sockets must be short.
        environment |= {"RAY_TMPDIR": "/run", "PYTHONPATH": str(ROOT / "tests")}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # Ray's client server forks to start each client's own, and gRPC's fork handlers may crash.
        environment |= {"GRPC_ENABLE_FORK_SUPPORT": "0"}

        def run_on(index, *command):
            return succeed(*testbed.command(index, command), env=environment, cwd=testbed.home)

        head = ["--head", "--include-dashboard=false", f"--ray-client-server-port={CLIENT_PORT}"]
        for index, count in enumerate(cpus):
            role = [f"--address={testbed.addresses[0]}:6379"] if index else head
            place = [f"--node-ip-address={testbed.addresses[index]}", f"--num-cpus={count}"]
            memory = f"--object-store-memory={80 << 20}"
            run_on(index, Path(python).with_name("ray"), "start", *role, *place, memory)
        yield testbed, run_on
