"""What each of the two ranks of a trial runs: one sum, whose every element is checked."""

import os
import sys

from horovod.common import _core, basics
from horovod.common.constants import ALLREDUCE, WAIT_FOLLOWS, Sum
from horovod.common.process_sets import global_process_set

FAILURE_MARK = "the sum failed: "
# With this many repeats, the data takes several steps of every back end's pipeline.
_REPEATS = 20_000


def _values(factor: int) -> bytearray:
    return bytearray(factor * number for number in range(1, 80)) * _REPEATS


def _sum_bytes(data: bytearray) -> bytearray:
    bridge = _core.Bridge(bytes, id, None)  # It converts tensors, and is given none.
    bridge.submit(
        ALLREDUCE, data, None, "trial", global_process_set, Sum, 1.0, 1.0, WAIT_FOLLOWS, None, None
    ).wait()
    return data


def _sum_on_gpu(data: bytearray) -> bytearray:
    import torch

    import horovod.torch as hvd

    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    tensor = torch.frombuffer(data, dtype=torch.uint8).cuda().float()
    return bytearray(hvd.allreduce(tensor, op=hvd.Sum).byte().tolist())


def main(gpus: int) -> None:
    """With no GPUs, sums in host memory."""
    if gpus == 1:  # NCCL refuses two ranks on one GPU, unless they seem to be on two hosts.
        os.environ["NCCL_HOSTID"] = f"trial-{os.environ['HOROVOD_RANK']}"
    try:
        basics.init()
        total = (_sum_on_gpu if gpus else _sum_bytes)(_values(basics.rank() + 1))
    except Exception as error:
        sys.exit(FAILURE_MARK + " ".join(f"{type(error).__name__}: {error}".split()))
    if total != _values(1 + 2):
        sys.exit(f"{FAILURE_MARK}the result is wrong, with {basics.size()} ranks")
