"""On Spark's `local-cluster`, whose executors are processes that dynamic allocation starts."""

import json
import os
import sys

import pytest

from harness import ROOT, succeed

pytestmark = pytest.mark.slow


def test_executors_on_demand_with_gpus_and_one_that_is_killed(tmp_path):
    script = tmp_path / "gpus.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["4", "6"]}'\n""")
    script.chmod(0o755)
    environment = os.environ | {
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": str(ROOT / "tests"),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_WORKER_DIR": str(tmp_path),
    }
    program = ROOT / "tests/elastic/programs/spark_cluster.py"
    found = json.loads(succeed(sys.executable, program, script, env=environment).splitlines()[-1])
    assert sorted(found["gpus"]) == [["4"], ["6"]]
    assert found["workers"] == [1, 2]
    assert found["weights"] == [pytest.approx(found["alone"], abs=1e-9)] * 2
