"""On GPUs, under horovodrun: sums against raw NCCL, and training steps against DDP.

The contenders take turns, and each figure is the median of its turns on rank 0.
"""

import copy
import ctypes
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from workloads import TRAININGS, make_model

import horovod.torch as hvd
from horovod.common import _core

SIZES = [4, 64 << 10, 1 << 20, 16 << 20, 64 << 20, 256 << 20]
TARGET, TARGET_FROM = 1.05, 16 << 20
TURNS, CALLS = 9, 20

Call = Callable[[], object]


class RawNccl:
    """ncclAllReduce on the current stream, from the library that horovod-ng uses."""

    class _Id(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_ubyte * 128),)

    def __init__(self) -> None:
        self._library = ctypes.CDLL(_core.probe("nccl")[1])
        unique = self._Id()
        if hvd.rank() == 0:
            self._call("ncclGetUniqueId", ctypes.byref(unique))
        unique = self._Id.from_buffer_copy(hvd.broadcast_object(bytes(unique)))
        self._comm = ctypes.c_void_p()
        self._call("ncclCommInitRank", ctypes.byref(self._comm), hvd.size(), unique, hvd.rank())

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} gave error {status}; NCCL_DEBUG=WARN says why")

    def prepare_sum(self, tensor: torch.Tensor) -> Call:
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        float32, add = 7, 0
        arguments = data, data, count, float32, add, self._comm, stream
        return lambda: self._call("ncclAllReduce", *arguments)


def report(name: str, ours: Call, theirs: Call, peer: str, target: float | None) -> None:
    turns: tuple[list[float], list[float]] = [], []
    for _ in range(1 + TURNS):  # The first turn is a warm-up.
        for call, times in zip((ours, theirs), turns, strict=True):
            torch.cuda.synchronize()
            hvd.barrier()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / CALLS)
    mine, other = (statistics.median(times[1:]) * 1e6 for times in turns)
    verdict = "" if target is None else f"{target}: {'met' if mine <= target * other else 'missed'}"
    if hvd.rank() == 0:
        print(
            f"| {name} | {mine:.0f} µs | {peer} {other:.0f} µs | {mine / other:.2f} | {verdict} |"
        )


def measure_sum(size: int, raw: RawNccl) -> None:
    tensor = torch.empty(size // 4, device="cuda")
    calls = (lambda: hvd.allreduce_(tensor, name="sum", op=hvd.Sum)), raw.prepare_sum(tensor)
    for call in calls:
        tensor.fill_(hvd.rank() + 1)
        call()
        if not (tensor == sum(range(hvd.size() + 1))).all():
            raise AssertionError(f"the sum of {size} bytes is wrong")
    tensor.zero_()
    report(f"{size} B", *calls, "raw NCCL", TARGET if size >= TARGET_FROM else None)


def measure_training(name: str) -> None:
    model, shape = make_model(name)
    twin = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model.cuda()))
    torch.manual_seed(hvd.rank())
    inputs, targets = torch.randn(2, *shape, device="cuda")

    def stepper(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Call:
        def step() -> None:
            optimizer.zero_grad()
            (module(inputs) - targets).square().mean().backward()
            optimizer.step()

        return step

    ours = stepper(model, hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01)))
    theirs = stepper(twin, torch.optim.SGD(twin.parameters(), lr=0.01))
    ours()
    torch.cuda.synchronize()  # Two libraries' kernels must not wait for each other.
    theirs()
    for mine, other in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, other.grad, rtol=1e-3, atol=1e-6)
    report(name, ours, theirs, "DDP", None)


def main() -> None:
    os.environ["HOROVOD_GPU_OPERATIONS"] = "nccl"
    hvd.init()
    gpus = torch.cuda.device_count()
    is_shared = gpus < hvd.local_size()
    if is_shared:  # NCCL lets ranks share a GPU if it believes they are on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{hvd.rank()}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(hvd.local_rank() % gpus)
    torch.cuda.synchronize()
    if hvd.rank() == 0:
        sharing = ", which they share, so NCCL goes through sockets" if is_shared else ""
        print(f"{hvd.size()} ranks on {gpus} x {torch.cuda.get_device_name()}{sharing}\n")
        print("| workload | horovod-ng | peer | ratio | target |\n" + "| --- " * 5 + "|")
    raw = RawNccl()
    for size in SIZES:
        measure_sum(size, raw)
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{hvd.broadcast_object(folder)}/store"
        dist.init_process_group("nccl", store, rank=hvd.rank(), world_size=hvd.size())
        for name in TRAININGS:
            measure_training(name)
        dist.destroy_process_group()
        hvd.barrier()


if __name__ == "__main__":
    main()
