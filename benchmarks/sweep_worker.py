"""One rank of one contender in sweep.py. A case is "collective dtype bytes".

The bytes are those of the larger of a rank's two buffers, as in nccl-tests. Each library is called
in its own way: ours returns new tensors, and the others fill tensors that they are given.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import contenders
import torch
from torch import Tensor
from worker import serve

Call = Callable[[], Tensor]

# Calls in a row move at most about this many bytes.
_BYTES_PER_SAMPLE = 4 << 20
# A prime, so that a result which has moved by a power of two is seen.
_PERIOD = 13


def _ours(collective: str, input: Tensor, _: Callable[[], Tensor]) -> Call:
    import horovod.torch as hvd

    calls: dict[str, Call] = {
        "allreduce": lambda: hvd.allreduce_(input, op=hvd.Sum),
        "broadcast": lambda: hvd.broadcast_(input, 0),
        "allgather": lambda: hvd.allgather(input),
        "alltoall": lambda: hvd.alltoall(input),
        "reducescatter": lambda: hvd.reducescatter(input, op=hvd.Sum),
    }
    return calls[collective]


def _giving(output: Tensor, function: Callable[..., object], *arguments: object) -> Call:
    def call() -> Tensor:
        function(*arguments)
        return output

    return call


def _open_mpi(collective: str, input: Tensor, blank: Callable[[], Tensor]) -> Call:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if collective == "allreduce":
        return _giving(input, world.Allreduce, MPI.IN_PLACE, input.numpy())
    if collective == "broadcast":
        return _giving(input, world.Bcast, input.numpy())
    methods = {"allgather": world.Allgather, "alltoall": world.Alltoall}
    method, output = methods.get(collective, world.Reduce_scatter_block), blank()
    return _giving(output, method, input.numpy(), output.numpy())


def _gloo(collective: str, input: Tensor, blank: Callable[[], Tensor]) -> Call:
    import torch.distributed as dist

    if collective == "allreduce":
        return _giving(input, dist.all_reduce, input)
    if collective == "broadcast":
        return _giving(input, dist.broadcast, input, 0)
    functions: dict[str, Any] = {
        "allgather": dist.all_gather_single,
        "alltoall": dist.all_to_all_single,
    }
    output = blank()
    return _giving(output, functions.get(collective, dist.reduce_scatter_single), output, input)


CALLERS = {"Horovod": _ours, "OpenMpi": _open_mpi, "TorchGloo": _gloo}


def _pattern(first: int, count: int, dtype: torch.dtype) -> Tensor:
    """Small whole numbers, whose sums are exact in bfloat16."""
    period = ((torch.arange(_PERIOD) + first) % _PERIOD).to(dtype)
    return period.repeat(count // _PERIOD + 1)[:count]


class Case:
    """One case, whose first call is checked. In-place sums then overflow, which costs no time."""

    def __init__(self, contender: contenders.Contender, kind: str, name: str) -> None:
        self._contender = contender
        collective, dtype_name, size = name.split()
        # Open MPI has no bfloat16, so it moves and sums as many bytes of float32.
        dtype = torch.float32 if kind == "OpenMpi" else getattr(torch, dtype_name)
        rank, ranks = contender.rank, contender.size
        whole = int(size) // dtype.itemsize
        part = max(whole // ranks, 1)
        inputs, outputs = {
            "allgather": (part, part * ranks),
            "alltoall": (part * ranks, part * ranks),
            "reducescatter": (part * ranks, part),
        }.get(collective, (whole, whole))
        input = _pattern(rank, inputs, dtype)
        blank = functools.partial(torch.empty, outputs, dtype=dtype)
        self._call = CALLERS[kind](collective, input, blank)
        self._calls = max(1, min(16, _BYTES_PER_SAMPLE // int(size)))

        result = self._call()
        shift = rank * part if collective in ("alltoall", "reducescatter") else 0
        periods = [_pattern(other + shift, _PERIOD, dtype) for other in range(ranks)]
        if collective in ("allreduce", "reducescatter"):
            periods = [torch.stack(periods).sum(0)]
        elif collective == "broadcast":
            periods = periods[:1]
        for got, period in zip(result.view(len(periods), -1), periods, strict=True):
            head = got[:_PERIOD]
            if not (
                torch.equal(head, period[: len(head)])
                and torch.equal(got[_PERIOD:], got[:-_PERIOD])
            ):
                raise AssertionError(f"{name} has a wrong result")

    def sample(self) -> float:
        call = self._call
        self._contender.barrier()
        start = time.perf_counter()
        for _ in range(self._calls):
            call()
        return (time.perf_counter() - start) / self._calls

    def fingerprint(self) -> float:
        return 0


def main() -> None:
    kind = sys.argv[1]
    contender = getattr(contenders, kind)()
    serve(functools.partial(Case, contender, kind))


if __name__ == "__main__":
    main()
