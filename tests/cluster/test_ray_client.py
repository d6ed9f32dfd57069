"""A Ray Client driver that the cluster cannot reach, like a laptop behind NAT."""

import sys

import pytest

from cluster.ray_nodes import CLIENT_PORT, ray_cluster
from harness import ROOT

pytestmark = pytest.mark.slow


def test_fixed_and_elastic_jobs():
    with ray_cluster([1, 2]) as (testbed, run_on):
        # The driver's host sends nothing but what goes to the client server, so it answers nobody.
        for rule in (f"ipproto tcp dport {CLIENT_PORT} table main pref 1", "prohibit pref 2"):
            run_on(2, "ip", "rule", "add", "to", "10.77.0.0/24", *rule.split())
        program = ROOT / "tests/cluster/programs/ray_client.py"
        address = f"ray://{testbed.addresses[0]}:{CLIENT_PORT}"
        output = run_on(2, sys.executable, program, address, testbed.addresses[2])
    passed = [line.split()[1] for line in output.splitlines() if line.startswith("passed ")]
    assert passed == ["unreachable", "fixed", "failing", "elastic", "relay_lost"]
