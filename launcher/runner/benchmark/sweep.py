"""What every rank does: times and checks an allreduce of each size."""

import importlib.util
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from horovod.common import basics
from horovod.common.collectives import allgather_object, barrier
from horovod.runner.benchmark import cpu
from horovod.runner.benchmark.dtypes import DTYPES
from horovod.runner.benchmark.records import Cluster, Plan, Row
from horovod.runner.benchmark.reference_data import ReferenceData, rounds_needed
from horovod.runner.benchmark.units import show_size


class Allreduce(Protocol):
    input: memoryview

    def load(self) -> None:
        """Takes what has been written to `input`, and sets the output to zero."""

    def repeat(self, times: int) -> None:
        """Returns when the last result is in the output."""

    def output(self) -> memoryview: ...


def _measure(plan: Plan, size: int, allreduce: Allreduce) -> Row:
    dtype = DTYPES[plan.dtype]
    count, ranks = size // dtype.size, basics.size()
    rounds = rounds_needed(plan.op, ranks, count)
    wrong, seconds = 0, 0.0
    for turn in range(rounds):
        reference = ReferenceData(dtype, plan.op, basics.rank(), ranks, count, turn)
        reference.write_input(allreduce.input)
        allreduce.load()
        if turn < rounds - 1:
            allreduce.repeat(1)
        else:
            allreduce.repeat(plan.warmup)
            allreduce.load()
            barrier()
            start = time.perf_counter()
            allreduce.repeat(plan.iterations)
            seconds = (time.perf_counter() - start) / plan.iterations
            barrier()  # A rank that checked at once would take a core from those still timed.
        wrong = max(wrong, reference.count_wrong(allreduce.output()))
    found = allgather_object((seconds, wrong))
    return Row(size, [one[0] for one in found], [one[1] for one in found])


def sweep(plan: Plan) -> Iterator[Cluster | Row]:
    """Joins the job, and yields the cluster and then each size's row, the same on every rank."""
    make: Callable[[Plan, int], Allreduce] = cpu.CpuAllreduce
    backend = ""
    if plan.device == "cuda":
        if importlib.util.find_spec("torch") is None:
            raise ValueError("--device cuda needs PyTorch on every host; run `pip install torch`")
        from horovod.runner.benchmark import cuda

        make, backend = cuda.CudaAllreduce, cuda.choose_backend()
    basics.init()
    for rank, theirs in enumerate(allgather_object(plan)):
        if theirs != plan:
            raise ValueError(f"rank {rank} has other flags; give every rank the same")
    name = os.environ.get("HOROVOD_HOSTNAME") or socket.gethostname()
    places = allgather_object((name, basics.local_rank()))
    host_count = sum(local_rank == 0 for _, local_rank in places)
    hosts = [host for host, _ in places]
    yield Cluster(hosts, host_count, backend or cpu.describe_backend(host_count))
    for size in plan.sizes:
        try:
            allreduce = make(plan, size)
        except (MemoryError, OSError, OverflowError):
            raise ValueError(
                f"{name} has no memory for two buffers of {show_size(size)}; lower --max-bytes"
            ) from None
        yield _measure(plan, size, allreduce)
        del allreduce  # Before the next is made.
