"""horovod-benchmark, in real jobs."""

import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from harness import LAUNCHERS, ROOT, program, slow, succeed

BENCHMARK = str(Path(sys.executable).with_name("horovod-benchmark"))
QUICK = ["-e", "64K", "-f", "128", "-n", "2", "-w", "1"]
ALTERED = program(ROOT / "tests/launcher/programs/altered_benchmark.py")


def run(folder, *command, **variables):
    return subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | variables, timeout=120,
        stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False,
    )  # fmt: skip


def test_a_job_of_its_own_gives_a_table_json_and_a_plot(tmp_path):
    done = run(tmp_path, BENCHMARK, "-np", 3, *QUICK, "--json", "out.json")
    assert (done.returncode, done.stderr) == (0, "")
    assert "3 ranks on 1 host (localhost:3); back end: shared memory\n" in done.stdout
    assert "The plot is in horovod-benchmark.svg" in done.stdout
    assert "bus bandwidth" in (tmp_path / "horovod-benchmark.svg").read_text()
    found = json.loads((tmp_path / "out.json").read_text())
    assert found["correct"]
    assert [row["bytes"] for row in found["rows"]] == [4, 512, 65536]
    last = found["rows"][-1]
    figures = f"{last['seconds'] * 1e6:.1f} {last['algorithm_gb_per_s']:.4f}"
    assert f"64 KiB 16384 {figures} {last['bus_gb_per_s']:.4f} 0" in " ".join(done.stdout.split())


@pytest.mark.parametrize("how", ["its own job", "in place"])
def test_one_wrong_bit_on_one_rank_fails_it(how, tmp_path):
    command = [*LAUNCHERS["horovodrun"], "-np", 2, *ALTERED, "as_a_spoilt_rank", "wrong bit"]
    if how == "its own job":
        command = [*ALTERED, "with_spoilt_ranks", "wrong bit", "-np", 2]
    done = run(tmp_path, *command, *QUICK, "--json", "out.json")
    assert done.returncode == 1
    assert "allreduce of 512 B: rank 1 (on localhost) got 1 wrong element\n" in done.stderr
    assert "was right" not in done.stdout
    found = json.loads((tmp_path / "out.json").read_text())
    assert not found["correct"]
    assert [row["wrong_by_rank"] for row in found["rows"]] == [[0, 0], [0, 1], [0, 0]]


def test_a_rank_that_dies_is_named_below_the_sizes_that_were_measured(tmp_path):
    done = run(tmp_path, *ALTERED, "with_spoilt_ranks", "death", "-np", 2, *QUICK, "--json", "-")
    assert done.returncode != 0
    assert "rank 1" in done.stderr.splitlines()[-1]
    found = json.loads(done.stdout)
    assert (found["correct"], len(found["rows"])) == (False, 1)


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = ["timeout", "120", BENCHMARK, "-np", "2", *QUICK, "--no-plot"]
    options = {"cwd": tmp_path, "env": os.environ | {"TERM": "xterm"}, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, **options) as job:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):
            while data := terminal.read(4096):
                screen += data
        table = job.stdout.read()
    assert job.returncode == 0
    assert [done for done in range(4) if b"%d/3" % done in screen] == [0, 1, 2, 3]
    assert b"busbw" in table
    assert b"\x1b" not in table
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        ("bfloat16", "average"),
        *(slow(*case) for case in [("float16", "product"), ("float64", "average")]),
        *(slow(*case) for case in [("int8", "min"), ("uint8", "sum"), ("int64", "max")]),
    ],
)
def test_other_dtypes_and_ops_on_gloo(dtype, op, tmp_path):
    flags = ["-np", 3, "-d", dtype, "-o", op, *QUICK]
    done = run(tmp_path, BENCHMARK, *flags, HOROVOD_CPU_OPERATIONS="gloo")
    assert done.returncode == 0, done.stderr
    assert "back end: Gloo\n" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        [*LAUNCHERS["openmpi5"], "-np", 2],
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"],
    ],
    ids=["mpirun", "torchrun"],
)
def test_under_another_launcher_rank_0_reports(launcher, tmp_path):
    output = succeed(*launcher, BENCHMARK, *QUICK, cwd=tmp_path, timeout=120)
    assert output.count("2 ranks on 1 host") == output.count("was right") == 1


@pytest.mark.slow
def test_on_the_stand_ins_for_a_gpu(tmp_path):
    command = [*LAUNCHERS["horovodrun"], "-np", 2, *ALTERED, "on_stand_ins"]
    done = run(tmp_path, *command, "--device", "cuda", *QUICK)
    assert done.returncode == 0, done.stderr
    assert "back end: NCCL\n" in done.stdout


def test_a_gpu_needs_pytorch(tmp_path):
    done = run(tmp_path, *ALTERED, "without_pytorch", "--device", "cuda")
    assert done.returncode == 2
    assert "--device cuda needs PyTorch" in done.stderr
