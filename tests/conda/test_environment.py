"""environment.yml, solved and built afresh. `make test-conda` runs this; it needs micromamba."""

import json

import pytest

from environments import INSTALLED
from harness import ROOT, lines_of, succeed


@pytest.mark.timeout(1800)
def test_the_environment_has_everything_together(tmp_path):
    prefix = tmp_path / "environment"
    create = ["micromamba", "create", "--yes", "--prefix", prefix]
    succeed(*create, "--file", ROOT / "environment.yml", cwd=ROOT, timeout=1500)

    def run(*command):
        return succeed("micromamba", "run", "--prefix", prefix, *command, cwd=tmp_path, timeout=120)

    manifest = next(prefix.glob("lib/*/site-packages/horovod/lib/horovod-plugins/manifest.json"))
    parts = json.loads(manifest.read_text())["parts"]
    assert parts["openmpi"]["version"] in run("mpirun", "--version")
    assert "set CXX to the system's g++" in parts["gloo"]["reason"]
    report = run("horovodrun", "--check-build")
    assert "[X] PyTorch\n" in report
    assert "[X] TensorFlow\n" in report

    job = ["python", INSTALLED, "sum_with_everything"]
    assert lines_of(run("horovodrun", "-np", 2, *job), 1) == ["3.0 1 False"]
    assert lines_of(run("horovodrun", "-np", 2, "--mpi", *job), 1) == ["3.0 2 True"]
