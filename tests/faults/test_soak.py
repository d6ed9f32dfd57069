import os
import random

import pytest

from cluster.testbed import Testbed, why_unavailable
from faults import soak_network, soak_signals
from faults.jobs import SETUPS, run
from faults.soak import soak, table
from faults.soak_outcome import Outcome


@pytest.fixture
def hosts_can_be_made():
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def problems_of(outcomes):
    return [problem for outcome in outcomes for problem in outcome.problems]


@pytest.mark.wide
def test_a_rank_is_killed_and_one_is_frozen():
    assert problems_of(soak(range(2), 2, list(soak_signals.FAULTS))) == []


@pytest.mark.wide
@pytest.mark.usefixtures("hosts_can_be_made")
def test_a_connection_is_cut_and_one_is_delayed():
    outcomes = soak(range(2), 2, ["control connection cut, elastic", "data connection delayed"])
    assert problems_of(outcomes) == []
    assert "| control connection cut, elastic | 1 | 0 | 3 of 3 |" in table(outcomes)


@pytest.mark.slow
@pytest.mark.usefixtures("hosts_can_be_made")
def test_the_launcher_does_not_take_open_mpis_abort_for_the_scripts_exit(monkeypatch):
    monkeypatch.setattr(soak_network, "NETWORKS", ["openmpi5"])
    outcome = Outcome("data connection reset")
    with Testbed(3) as testbed:
        soak_network.try_job(outcome, random.Random(5), testbed)
    assert outcome.problems == []
    assert "failed first" not in outcome.log.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("is_abrupt", [False, True])
def test_an_abort_between_transfers_is_told_from_an_exit_with_its_status(is_abrupt):
    source = soak_signals.program("exit_between_transfers", is_abrupt)
    job = run(source, setup=SETUPS["openmpi5"])
    assert job.status == 14
    assert ("was probably aborted by MPI" in job.verdict) == is_abrupt, job.stderr


@pytest.mark.parametrize(
    ("message", "is_right"),
    [
        ("rank 1 on node1 is frozen or cut off", True),
        ("rank 0 on node0 has moved no data with rank 1 on node1", True),
        ("rank 0 on node0 has moved no data", False),
        ("rank 0 on node0 has moved no data with rank 2 on node2", False),
        ("rank 1 on node0 has died", False),
        ("the connection closed", False),
    ],
)
def test_what_counts_as_naming_the_pair(message, is_right):
    assert soak_network.names_only({"rank 0 on node0", "rank 1 on node1"}, message) == is_right
