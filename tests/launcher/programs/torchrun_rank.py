"""A rank that knows only torchrun's variables: `python torchrun_rank.py FUNCTION ARGUMENTS`."""

import importlib
import json
import os
import socket
import sys


def show_variables() -> None:
    print(json.dumps(dict(os.environ)))


def meet_at_the_master() -> None:
    """Rank 0 serves at MASTER_ADDR and MASTER_PORT, and prints the ranks that have called."""
    from events import await_that

    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        with socket.create_server(master) as server:
            others = range(1, int(os.environ["WORLD_SIZE"]))
            print(master[0], *sorted(server.accept()[0].recv(64).decode() for _ in others))
        return

    def call() -> bool:
        with socket.socket() as client:
            place = "{RANK}:{GROUP_RANK}/{GROUP_WORLD_SIZE}".format_map(os.environ)
            return client.connect_ex(master) == 0 and bool(client.send(place.encode()))

    await_that(call)


def try_the_port() -> None:
    with socket.socket() as stranger:
        try:
            stranger.bind(("", int(os.environ["MASTER_PORT"])))
        except OSError as error:
            print(error.strerror)


def sum_on(*backends: str) -> None:
    """Prints each sum, and the addresses on which this rank serves the store."""
    import psutil
    import torch
    import torch.distributed as dist

    if torch.__version__ < (2, 5):  # It has no entry point for back ends.
        importlib.import_module("horovod.torch")
    dist.init_process_group(backends[0])
    for backend in backends:
        total = torch.tensor(int(os.environ["RANK"]) + 1)
        dist.all_reduce(total, group=dist.new_group(backend=backend))
        print(backend, total.item())
    listeners = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    print([one.ip for one in listeners if one.port == int(os.environ["MASTER_PORT"])])
    dist.barrier()
    dist.destroy_process_group()


def join() -> None:
    from horovod.common import basics
    from horovod.common.collectives import allgather_object

    basics.init()
    print(allgather_object(os.environ["RANK"]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
