"""Starts `reporter.py` as launchers do, and reads its report.

The functions named after launchers are stand-ins: each gives the variables that the launcher's
source sets for a rank. tests/slurm has the real srun.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

REPORTER = [sys.executable, str(Path(__file__).with_name("reporter.py"))]


def reports_in(output):
    found = (line.partition("report ")[2] for line in output.splitlines())
    return [json.loads(text) for text in found if text.startswith("{")]


def report_of(done):
    """Of a job that must have succeeded, as one world."""
    assert done.returncode == 0, done.stdout + done.stderr
    (report,) = reports_in(done.stdout)
    return report


def run(*command, **variables):
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def by_hand(environments, command_of=lambda rank: REPORTER):
    """Starts a process with each environment, and returns their outputs together."""
    with contextlib.ExitStack() as cleanup:
        out, err = (cleanup.enter_context(tempfile.TemporaryFile("a+")) for _ in range(2))
        ranks = []
        for rank, own in enumerate(environments):
            ranks.append(
                subprocess.Popen(command_of(rank), env=os.environ | own, stdout=out, stderr=err)
            )
            cleanup.callback(ranks[-1].kill)
        statuses = [one.wait(120) for one in ranks]
        out.seek(0), err.seek(0)
        return subprocess.CompletedProcess([], max(statuses, key=abs), out.read(), err.read())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def srun(*tasks_per_node, **more):
    job = {
        "SLURM_JOB_ID": str(secrets.randbelow(1 << 30)),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(sum(tasks_per_node)),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, tasks_per_node)),
    }
    seats = [(node, local) for node, count in enumerate(tasks_per_node) for local in range(count)]
    names = "SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"
    return [
        job | dict(zip(names, map(str, (rank, *seat)), strict=True)) | more
        for rank, seat in enumerate(seats)
    ]


def flux(size, **more):
    job = {"FLUX_JOB_ID": f"f{secrets.token_hex(5)}", "FLUX_JOB_NNODES": "1"}
    job["FLUX_JOB_SIZE"] = str(size)
    own = ("FLUX_TASK_RANK", "FLUX_TASK_LOCAL_ID")
    return [job | dict.fromkeys(own, str(rank)) | more for rank in range(size)]


def no_launcher(size, host="127.0.0.1", **more):
    job = {"HOROVOD_SIZE": str(size), "HOROVOD_RENDEZVOUS": f"{host}:{free_port()}"}
    job["HOROVOD_SECRET_KEY"] = secrets.token_hex(16)
    return [job | {"HOROVOD_RANK": str(rank)} | more for rank in range(size)]
