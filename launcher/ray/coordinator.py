"""For software that starts actors of its own as ranks, as Ray Train does."""

import secrets
import socket
from typing import Any

import ray
from horovod.ray.nodes import call_on
from horovod.runner.placement.environment import rank_environments
from horovod.runner.rendezvous.store import STORE_VARIABLE
from horovod.runner.transport.sockets import KEY_VARIABLE

_PLACE = [f"HOROVOD_{name}" for name in ("LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")]


def _free_endpoint() -> str:
    address = ray.util.get_node_ip_address()
    is_ipv6 = ":" in address
    with socket.create_server(
        ("", 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
    ) as one:
        return f"{f'[{address}]' if is_ipv6 else address}:{one.getsockname()[1]}"


class Coordinator:
    """Works out the variables with which actors form a job. They meet at a port of rank 0's node.

    The caller sets each actor's `HOROVOD_RANK` and `HOROVOD_SIZE`. Of `settings`, only `timeout_s`
    is read: how long the ranks wait for one another in `init()`.
    """

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.node_id_by_rank: dict[str, list[int]] = {}  # Despite its name, each node's ranks.
        self._names: dict[str, str] = {}  # By node.

    @property
    def world_size(self) -> int:
        return sum(map(len, self.node_id_by_rank.values()))

    @property
    def hostnames(self) -> set[str]:
        """A name for each node. One that shares an earlier node's host name adds its id."""
        return set(self._names.values())

    @property
    def node_id_string(self) -> str:
        return ",".join(f"{node}:{len(ranks)}" for node, ranks in self.node_id_by_rank.items())

    def register(self, hostname: str, node_id: str, world_rank: int) -> None:
        if node_id not in self._names:
            is_taken = hostname in self._names.values()
            self._names[node_id] = f"{hostname}-{node_id[:8]}" if is_taken else hostname
        self.node_id_by_rank.setdefault(node_id, []).append(world_rank)

    def _nodes_in_rank_order(self) -> list[str]:
        pairs = sorted(
            (rank, node) for node, ranks in self.node_id_by_rank.items() for rank in ranks
        )
        if not pairs or [rank for rank, _ in pairs] != list(range(len(pairs))):
            raise ValueError(
                f"the registered ranks are {[rank for rank, _ in pairs]}; register each rank "
                "once, from 0 up"
            )
        return [node for _, node in pairs]

    def finalize_registration(self) -> dict[int, dict[str, int]]:
        """Each rank's own variables, by rank."""
        places = rank_environments(self._nodes_in_rank_order())
        return {rank: {name: int(one[name]) for name in _PLACE} for rank, one in enumerate(places)}

    def establish_rendezvous(self) -> dict[str, str]:
        """The variables that all ranks share. They include the job's key."""
        seconds = self.settings.timeout_s
        endpoint = call_on(self._nodes_in_rank_order()[0], _free_endpoint)
        return {
            STORE_VARIABLE: ray.get(endpoint, timeout=seconds),
            KEY_VARIABLE: secrets.token_hex(32),
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_START_TIMEOUT": str(seconds),
        }
