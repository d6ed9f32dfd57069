"""Horovod's helpers for software that starts actors of its own, as Ray Train does."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import ray
from horovod.ray.nodes import call_on, find_node
from horovod.ray.settings import list_nics
from horovod.runner.placement.network import Links


def _interface_of_node(_: object = None) -> str | None:
    by_address = {address: name for name, address in Links.here().addresses.items()}
    return by_address.get(ray.util.get_node_ip_address())


def _id_of(name: str) -> str:
    if (node := find_node(name)) is None:
        raise ValueError(f"Ray has no live node whose name or address is {name!r}")
    return str(node["NodeID"])


def detect_nics(
    settings: Any, all_host_names: Iterable[str], node_workers: Sequence[Any] | None = None
) -> list[str]:
    """`settings.nics`, if it is set; or else the interfaces that have the nodes' addresses in Ray.

    `node_workers` are an actor on each node, with the method `execute` of `BaseHorovodWorker`. If a
    node's address is no interface's, as behind NAT, the list is empty, and `init()` finds a route.
    """
    if settings.nics:
        return list_nics(settings.nics)
    if node_workers:
        answers = [worker.execute.remote(_interface_of_node) for worker in node_workers]
    else:
        answers = [call_on(_id_of(name), _interface_of_node) for name in all_host_names]
    found = set(ray.get(answers, timeout=settings.start_timeout.remaining()))
    return [] if None in found else sorted(found)


def nics_to_env_var(nics: Collection[str]) -> dict[str, str]:
    """The variables that keep a job's traffic, NCCL's too, on these interfaces."""
    names = ",".join(list_nics(nics))
    return dict.fromkeys(["HOROVOD_GLOO_IFACE", "NCCL_SOCKET_IFNAME"], names) if names else {}


def map_blocking(fn: Callable[[Any], Any], collection: Iterable[Any]) -> list[Any]:
    """The values of the references that `fn` returns."""
    return list(ray.get(list(map(fn, collection))))
