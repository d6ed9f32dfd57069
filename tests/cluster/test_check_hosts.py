"""`horovodrun --check-build -H`: where hosts differ, and which cannot be reached."""

import json

import pytest

from checked_host import CheckedHost, flowing, write
from cluster.jobs import finish, home_file, mounted
from harness import HOROVODRUN
from horovod.common import util


@pytest.fixture
def host(tmp_path):
    return CheckedHost(tmp_path)


def check(testbed, host, *flags):
    command = testbed.command(0, [HOROVODRUN, "--check-build", *flags])
    return finish(testbed, command, env=host.variables)


def test_only_differences_are_shown(testbed, host):
    host.torch("2.5.1", None)
    other = write(host.folder / "version.py", "__version__ = '2.0.1'")
    with mounted(testbed, 2, other, host.site / "torch" / "version.py"):
        done = check(testbed, host, "-H", "node0:2,node1:2,node2:2")
    assert (done.returncode, done.stderr) == (0, "")
    assert flowing(done.stdout).startswith(
        f"Checked 3 of 3 hosts, and they differ. PyTorch: node0, node1 usable 2.5.1, for the CPU, "
        f"{host.site}/torch node2 not usable: it is older than 2.1 2.0.1,"
    )
    assert "MPI" not in done.stdout


@pytest.mark.skipif(not util.cuda_built(), reason="the CUDA plugin is not built")
def test_a_login_node_beside_a_gpu_node_as_json(testbed, host):
    driver = CheckedHost(host.folder / "other").driver("13.0", gpus=8)
    hostfile = write(host.folder / "hosts", "node0 slots=0\nnode1 slots=8\n")
    with mounted(testbed, 1, driver, host.libraries / "libcuda.so.1"):
        comparison = json.loads(check(testbed, host, "--hostfile", hostfile, "--json").stdout)
    gpus = {name: report["cuda"]["gpus"] for name, report in comparison["hosts"].items()}
    assert (comparison["format"], gpus) == (1, {"node0": 0, "node1": 8})
    groups = comparison["differences"]["CUDA driver"]
    assert [group["hosts"] for group in groups] == [["node0"], ["node1"]]


@pytest.mark.wide
def test_hosts_that_cannot_be_reached_are_named_and_the_rest_compared(testbed, host):
    hosts = f"node0,{testbed.VACANT_ADDRESS},silent,node1"
    with home_file(testbed, ".ssh/config", "Host silent\nProxyCommand sleep 300"):
        done = check(testbed, host, "-H", hosts, "--start-timeout", 4)
    assert done.returncode == 1
    assert done.stderr == f"horovodrun: could not check {testbed.VACANT_ADDRESS}, silent\n"
    for line in (
        "Checked 2 of 4 hosts, and they do not differ.",
        f"{testbed.VACANT_ADDRESS} ssh exited with status 255",
        "silent it did not answer over ssh within 4 s, which is --start-timeout",
    ):
        assert line in flowing(done.stdout)


def test_one_host_gives_its_whole_report_through_a_port_and_a_key(testbed, host):
    # Without -p, this would go to the wrong port.
    flags = ["-p", testbed.OTHER_PORT, "-i", testbed.identity_file, "--verbose"]
    host.variables["HOROVOD_MPI_LIBRARY"] = "/absent"
    with home_file(testbed, ".ssh/config", "Port 9"):
        done = check(testbed, host, "-H", "node1", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    assert "    [X] PyTorch\n" in done.stdout
    assert "correct HOROVOD_MPI_LIBRARY" in done.stdout
    assert "sum on Shared memory passed" in flowing(done.stdout)


def test_a_check_that_dies_on_a_host(testbed, host):
    host.own_copy()
    broken = write(host.folder / "broken.py", "raise ImportError('half installed')")
    with mounted(testbed, 1, broken, host.site / "horovod/runner/check_build/gather.py"):
        done = check(testbed, host, "-H", "node1")
    assert done.returncode == 1
    line = "node1 the check there exited with status 1 (ImportError: half installed)"
    assert line in flowing(done.stdout)
