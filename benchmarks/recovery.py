"""How soon an elastic job of 8 ranks trains again after a worker is killed.

`python recovery.py` starts the job, whose workers run this file too. Whenever the job has all its
workers, one of them records the time and kills itself. The measurement ends at the next step that
all survivors finish.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SIZE = 8
DEATHS = 8


def work(folder: Path) -> None:
    import torch
    from workloads import make_model

    import horovod.torch as hvd

    hvd.init()
    model, shape = make_model("train-transformer")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    hvd.DistributedOptimizer(optimizer, model.named_parameters())
    batch, note = torch.randn(shape), folder / "death"

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        hvd.barrier()

    @hvd.elastic.run
    def train(state: Any) -> None:
        called = time.monotonic()
        step()
        if hvd.rank() == 0 and note.exists():
            death, ordinary_step = json.loads(note.read_text())
            note.unlink()
            state.times.append([called - death, time.monotonic() - death, ordinary_step])
        state.times = hvd.broadcast_object(state.times)
        while len(state.times) < DEATHS:
            state.commit()
            start = time.monotonic()
            for _ in range(5):
                step()
            # Rank 0 is every other victim.
            if hvd.size() == SIZE and hvd.rank() == len(state.times) % 2 * len(state.times):
                note.write_text(json.dumps([time.monotonic(), (time.monotonic() - start) / 5]))
                os.kill(os.getpid(), signal.SIGKILL)
        if hvd.rank() == 0:
            (folder / "times").write_text(json.dumps(state.times))

    train(hvd.elastic.TorchState(model, optimizer, times=[]))


def main() -> None:
    from run import print_rows

    launcher = [
        str(Path(sys.executable).with_name("horovodrun")),
        "-np",
        str(SIZE),
        "--min-np",
        "2",
    ]
    launcher += ["--blacklist-cooldown-range", "1", "1"]
    rows = []
    for backend in ("shm", "gloo"):
        with tempfile.TemporaryDirectory() as folder:
            command = [
                *launcher,
                f"HOROVOD_CPU_OPERATIONS={backend}",
                sys.executable,
                __file__,
                folder,
            ]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                sys.exit(done.stderr)
            columns = zip(*json.loads(Path(folder, "times").read_text()), strict=True)
        rows.append([backend, *(f"{statistics.median(c):.2f} s, {max(c):.2f} s" for c in columns)])
    print_rows(
        ["back end", "the function runs again", "its first step is done", "a usual step"], rows
    )


if __name__ == "__main__":
    work(Path(sys.argv[1])) if len(sys.argv) > 1 else main()
