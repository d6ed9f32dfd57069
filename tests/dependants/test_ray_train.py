"""Ray Train's `HorovodTrainer`, which only Train v1 runs."""

import json

import pytest

from cluster.ray_nodes import ray_cluster
from harness import ROOT

PYTHON = ROOT / "build/dependants/ray_train/bin/python"


@pytest.mark.parametrize(
    ("cpus", "places"),
    [
        ([2], [["node0", 0, 2], ["node0", 1, 2]]),
        ([2, 1], [["node0", 0, 2], ["node0", 1, 2], ["node1", 0, 1]]),
    ],
    ids=["one node", "several nodes"],
)
def test_it_trains_the_weights_of_one_process(cpus, places):
    program = ROOT / "tests/dependants/programs/ray_train.py"
    with ray_cluster(cpus, PYTHON, RAY_TRAIN_V2_ENABLED="0") as (_, run_on):
        output = run_on(0, PYTHON, program, sum(cpus))
    (line,) = [line for line in output.splitlines() if line.startswith('{"ranks"')]
    found = json.loads(line)
    assert sorted(rank["place"] for rank in found["ranks"]) == places
    for rank in found["ranks"]:
        assert rank["weights"] == pytest.approx(found["alone"], abs=1e-12)
