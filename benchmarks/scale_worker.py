"""One rank of scale.py. It imports no framework, so that 64 fit on a small machine."""

import json
import statistics
import sys
import time
from collections.abc import Callable

from horovod.common import basics
from horovod.common._core import Handle
from horovod.common.byte_collectives import run
from horovod.common.collectives import allgather_object, barrier, join
from horovod.common.constants import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, Sum
from horovod.common.process_sets import global_process_set as world


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise RuntimeError(f"{what} gave a wrong result on rank {basics.rank()}")


def taken(handle: Handle) -> bytes:
    return handle.take_bytes(0)


def filled(value: int, length: int) -> bytearray:
    return bytearray([value % 256]) * length


def allreduce(length: int, turn: int) -> None:
    size = basics.size()
    data = filled(basics.rank() + turn, length)
    run(ALLREDUCE, data, None, world, argument=Sum)
    expect("allreduce", data, filled(sum(range(size)) + size * turn, length))


def broadcast(length: int, turn: int) -> None:
    root = turn % basics.size()
    data = filled(basics.rank(), length)
    run(BROADCAST, data, None, world, argument=root)
    expect("broadcast", data, filled(root, length))


def allgather(turn: int) -> None:
    parts = [filled(rank + turn, rank + 1) for rank in range(basics.size())]
    found = run(ALLGATHER, parts[basics.rank()], None, world, finish=taken)
    expect("allgather", found, b"".join(parts))


def alltoall(turn: int) -> None:
    me, ranks = basics.rank(), range(basics.size())
    sent = bytes(byte % 256 for to in ranks for byte in (me, to, turn))
    found = run(ALLTOALL, sent, None, world, finish=taken)
    expect("alltoall", found, bytes(byte % 256 for source in ranks for byte in (source, me, turn)))


OPERATIONS: dict[str, Callable[[int], None]] = {
    "allreduce 4 B": lambda turn: allreduce(4, turn),
    "allreduce 1 MiB": lambda turn: allreduce(1 << 20, turn),
    "broadcast 1 MiB": lambda turn: broadcast(1 << 20, turn),
    "uneven allgather": allgather,
    "alltoall": alltoall,
}


def median_seconds(operation: Callable[[int], None], turns: int) -> float:
    """The slowest rank's time in each turn, after one untimed warm-up."""
    times = []
    for turn in range(turns + 1):
        barrier()
        start = time.perf_counter()
        operation(turn)
        times.append(time.perf_counter() - start)
    return float(statistics.median(map(max, zip(*allgather_object(times[1:]), strict=True))))


def check_join() -> None:
    """The odd ranks join, and the even ones count themselves first."""
    if basics.rank() % 2 == 0:
        count = filled(1, 1)
        run(ALLREDUCE, count, None, world, argument=Sum)
        expect("allreduce during join", count, filled((basics.size() + 1) // 2, 1))
    expect("join", join() % 2, 0)


def main() -> None:
    basics.init()
    ready_at = max(allgather_object(time.time()))
    seconds = {name: median_seconds(one, int(sys.argv[1])) for name, one in OPERATIONS.items()}
    check_join()
    if basics.rank() == 0:
        job = {"ranks": basics.size(), "hosts": basics.cross_size(), "ready_at": ready_at}
        print(json.dumps(job | {"seconds": seconds}))


if __name__ == "__main__":
    main()
