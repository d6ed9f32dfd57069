"""horovodrun in a real Slurm's allocation, whose nodes have 1 and 3 stand-ins for GPUs."""

import os

import pytest
from test_slurm import CONFIGURATION

from cluster.testbed import Testbed, why_unavailable
from harness import HOROVODRUN, eventually, succeed

NODES = """GresTypes=gpu
NodeName=node0 CPUs=4 Gres=gpu:1
NodeName=node1 CPUs=4 Gres=gpu:3"""
# Slurm asks only that a GPU's file be a device.
DEVICES = """NodeName=node0 Name=gpu File=/dev/null
NodeName=node1 Name=gpu File=/dev/zero
NodeName=node1 Name=gpu File=/dev/full
NodeName=node1 Name=gpu File=/dev/random
"""


def test_each_gpu_gets_a_rank_and_no_node_gets_anothers_devices(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    configuration = CONFIGURATION.format(folder=tmp_path)
    (tmp_path / "slurm.conf").write_text(configuration.replace("NodeName=node[0-1] CPUs=4", NODES))
    (tmp_path / "gres.conf").write_text(DEVICES)
    (tmp_path / "job").write_text(
        # Without this, only scontrol can say what the second node has.
        "#!/bin/sh\nunset SLURM_GPUS\n"
        f"{HOROVODRUN} 'echo $(hostname) ${{CUDA_VISIBLE_DEVICES-unset}}'\n"
    )
    options = {"env": os.environ | {"SLURM_CONF": f"{tmp_path}/slurm.conf"}, "timeout": 120}
    with Testbed(2) as hosts:
        for index, daemon in ((0, "slurmctld"), (0, "slurmd"), (1, "slurmd")):
            succeed(*hosts.command(index, [f"/usr/sbin/{daemon}"]), **options)
        idle = hosts.command(0, ["sinfo", "--noheader", "--states=idle", "--responding", "-o%D"])
        eventually(lambda: succeed(*idle, **options) == "2\n", 120)
        batch = ["sbatch", "--wait", "--nodes=2", "--gpus=4", "--output=output", "job"]
        succeed(*hosts.command(0, batch), cwd=tmp_path, **options)
    assert sorted((tmp_path / "output").read_text().splitlines()) == [
        "[0]<stdout>:node0 0",
        *(f"[{rank}]<stdout>:node1 unset" for rank in (1, 2, 3)),
    ]
