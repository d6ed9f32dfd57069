"""Initializes Horovod for torch.distributed, and the reverse, under any launcher or none."""

import datetime
import functools
import os
import socket
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from horovod.common import _core, basics, membership, torchrun
from horovod.common.collectives import broadcast_object
from horovod.common.exchange import warn_if_tuning
from horovod.common.job import place
from horovod.common.process_sets import private_set
from horovod.torch._c10d.group import ProcessGroupHorovod

Rendezvous = Iterator[tuple[Any, int, int]]  # A store, this rank, and the size.


def _init() -> None:
    if membership.is_elastic():
        raise ValueError(
            "torch.distributed's groups cannot change their ranks, so they do not work in an "
            "elastic job; use DistributedOptimizer, or give horovodrun a fixed -np"
        )
    warn_if_tuning("torch.distributed, whose callers make their own buckets,")
    basics.init()


def rendezvous(original: Callable[..., Rendezvous], url: str, **options: Any) -> Rendezvous:
    """The `env://` rendezvous, under a launcher that does not set torchrun's variables."""
    _init()
    here = place()
    given = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(url).query))
    if (
        int(given.get("rank", here.rank)) != here.rank
        or int(given.get("world_size", here.size)) != here.size
    ):
        needed = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")
        missing = ", ".join(n for n in needed if not os.environ.get(n) and n.lower() not in given)
        raise ValueError(
            f"init_process_group was given {given}, but no {missing}, and Horovod takes this "
            f"process for rank {here.rank} of {here.size}; set what is missing, or pass init_method"
        )
    torchrun.export_variables(here.rank, here.size, here.local_rank, here.local_size)
    if os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
        return original(url, **options)
    timeout = options.get("timeout", dist.default_pg_timeout)
    return iter([(_make_store(timeout), here.rank, here.size)])


def _make_store(timeout: datetime.timedelta) -> Any:
    """A TCPStore served by rank 0. PyTorch needs one, though our back end does not use it."""
    here = place()
    store, port, addresses = None, 0, []
    if here.rank == 0:
        addresses = [_core.address_for(rank) for rank in range(here.size)]
        # The store has no authentication, so it listens on all addresses only if it has to.
        own = addresses[0] if len(set(addresses)) == 1 else ""
        has_ipv6 = any(":" in address for address in addresses)
        family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
        listener = socket.create_server(
            (own, 0), family=family, backlog=here.size, dualstack_ipv6=has_ipv6 and not own
        )
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            addresses[0],
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    addresses, port = broadcast_object((addresses, port), 0, "torch.distributed store")
    return store or dist.TCPStore(addresses[here.rank], port, is_master=False, timeout=timeout)


def create_group(options: Any) -> ProcessGroupHorovod:
    """PyTorch calls this on the members of each new group."""
    rank, size = options.group_rank, options.group_size
    ranks = list(options.global_ranks_in_group) or list(range(size))
    if ranks != sorted(ranks):
        raise NotImplementedError(
            f"the horovod back end numbers a group's ranks in ascending order, not as {ranks}; "
            "leave sort_ranks at True"
        )
    world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (rank, size)
    has_no_launcher = not basics.is_initialized() and not _core.has_launched_peers()
    leaves = has_no_launcher and world[1] > 1
    if leaves:
        _init_without_launcher(options, len(ranks), *world)
    _init()
    if (place().rank, place().size) != world:
        raise ValueError(
            f"torch.distributed takes this process for rank {world[0]} of {world[1]}, and Horovod "
            f"for rank {place().rank} of {place().size}; leave out rank and world_size, and call "
            "hvd.init() only after init_process_group()"
        )
    return ProcessGroupHorovod(private_set(ranks), options, basics.shutdown if leaves else None)


def _init_without_launcher(options: Any, members: int, rank: int, size: int) -> None:
    """For processes that a script has started itself, as by `torch.multiprocessing.spawn`."""
    if members != size:
        raise ValueError(
            "all ranks must join Horovod before some of them can form a group; first make a "
            'group of all with the back end "horovod"'
        )
    with torchrun.using_store(functools.partial(torchrun.ask, options.store), rank, size):
        basics.init()
