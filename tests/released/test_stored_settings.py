"""The launcher reads a release's timeline, config file and hostfile as that release did."""

from pathlib import Path

import pytest

from harness import HOROVODRUN, horovodrun, succeed

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda one: one.name)


def test_a_timeline(release):
    summary = succeed(HOROVODRUN, "--summarize-timeline", release / "timeline.json")
    assert summary == (release / "timeline.txt").read_text()


def test_a_config_file_and_a_hostfile(release):
    """variables.txt has what the release gave the last rank."""
    files = ["--config-file", release / "config.yaml", "--hostfile", release / "hostfile"]
    done = horovodrun("-np", 3, *files, "env")
    assert (done.returncode, done.stderr) == (0, "")
    expected = (release / "variables.txt").read_text().splitlines()
    assert len(expected) > 25
    assert set(expected) - set(done.stdout.splitlines()) == set()
