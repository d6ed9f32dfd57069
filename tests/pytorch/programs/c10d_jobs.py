"""What test_c10d_training.py starts: `python c10d_jobs.py FUNCTION ARGUMENTS`."""

import importlib
import os
import signal
import sys

import psutil
import torch
import torch.distributed as dist


def start_own_processes(store):
    def main(rank):
        for round in range(2):
            dist.init_process_group("horovod", f"file://{store}{round}", rank=rank, world_size=2)
            dist.all_reduce(value := torch.tensor(rank + round + 1))
            os.write(1, f"{value} {'RANK' in os.environ}\n".encode())
            dist.destroy_process_group()

    importlib.import_module("horovod.torch")
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")


def show_variables_and_lose_rank_1():
    if torch.__version__ < (2, 5):
        importlib.import_module("horovod.torch")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # So that the survivor has time to raise.
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    print(*map(os.environ.get, names))
    dist.init_process_group("horovod")
    print(*map(os.environ.get, names))
    print({c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"})
    # The first of these imports for seconds.
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(3)
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
