"""As much of PyTorch as the trial on NCCL uses. Its sum is wrong: each rank keeps its own."""

import os
import sys
import types

import horovod


class Tensor(list):
    cuda = float = byte = tolist = lambda self: self


def frombuffer(data, dtype):
    return Tensor(data)


def allreduce(tensor, op):
    from horovod.common import collectives

    with open(os.environ["NOTES"], "a") as notes:
        print(os.environ["NCCL_HOSTID"], os.environ["HOROVOD_GPU_OPERATIONS"], file=notes)
    collectives.barrier()
    return tensor


uint8 = None
cuda = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 1, set_device=id)
horovod.torch = types.SimpleNamespace(local_rank=lambda: 0, Sum=1, allreduce=allreduce)
sys.modules["horovod.torch"] = horovod.torch
