"""What a rank costs when it is not computing:  horovodrun -np 2 python resources.py"""

import statistics
import time

import torch

import horovod.torch as hvd

SECONDS = 5


def share_of_a_core(sleeps: bool) -> float:
    hvd.barrier()
    start = time.process_time()
    if sleeps:
        time.sleep(SECONDS)
    hvd.barrier()
    return (time.process_time() - start) / SECONDS


def main() -> None:
    # The rank that comes last to the first init() waits for nobody.
    starts = []
    for _ in range(21):
        hvd.shutdown()
        start = time.perf_counter()
        hvd.init()
        starts.append(hvd.allreduce(torch.tensor(time.perf_counter() - start), op=hvd.Min).item())
    idle = share_of_a_core(sleeps=True)
    waiting = share_of_a_core(sleeps=hvd.rank() != 0)
    if hvd.rank() == 0:
        later = statistics.median(starts[1:])
        print(f"init(): {starts[0] * 1e3:.1f} ms the first time, then {later * 1e3:.1f} ms")
        print(f"share of a core: {idle:.3%} when idle, {waiting:.3%} waiting for a late peer")


if __name__ == "__main__":
    main()
