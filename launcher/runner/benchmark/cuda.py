"""An allreduce on a GPU, whose memory comes from PyTorch."""

import os

import torch
from torch.utils import dlpack

from horovod.common import _core, basics
from horovod.common.constants import ALLREDUCE, WAIT_FOLLOWS
from horovod.common.process_sets import global_process_set
from horovod.runner.benchmark.records import OPS, Plan

_bridge = _core.Bridge(
    torch.Tensor, dlpack.to_dlpack, lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
_VARIABLE = "HOROVOD_GPU_OPERATIONS"


def choose_backend() -> str:
    """Call it before `init()`. It forces NCCL, or the core might fall back to staging unseen."""
    if not torch.cuda.is_available():
        raise ValueError(
            "--device cuda needs a GPU, and PyTorch finds none; `horovodrun --check-build` says why"
        )
    if os.environ.get(_VARIABLE, "").strip().lower() in ("cpu", "mpi"):
        return "staged through host memory"
    os.environ[_VARIABLE] = "nccl"
    return "NCCL"


class CudaAllreduce:
    def __init__(self, plan: Plan, size: int) -> None:
        torch.cuda.set_device(basics.local_rank() % torch.cuda.device_count())
        self._op = OPS[plan.op]
        self.input = memoryview(bytearray(size))
        self._staged = torch.frombuffer(self.input, dtype=getattr(torch, plan.dtype))
        self._input, self._output = self._staged.cuda(), self._staged.cuda()

    def load(self) -> None:
        self._input.copy_(self._staged)
        self._output.zero_()
        torch.cuda.synchronize()

    def repeat(self, times: int) -> None:
        for _ in range(times):
            _bridge.submit(
                ALLREDUCE, self._input, self._output, "benchmark", global_process_set, self._op,
                1.0, 1.0, WAIT_FOLLOWS, None, None,
            ).wait()  # fmt: skip
        torch.cuda.synchronize()

    def output(self) -> memoryview:
        memory = memoryview(bytearray(len(self.input)))
        torch.frombuffer(memory, dtype=self._output.dtype).copy_(self._output)
        return memory
