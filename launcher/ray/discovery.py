"""The hosts of an elastic job on Ray."""

import os
import random
import time

from horovod.ray.nodes import nodes_by_name
from horovod.ray.strategy import count_fits
from horovod.runner.base.console import tell_user
from horovod.runner.elastic.discovery import HostDiscovery


class RayHostDiscovery(HostDiscovery):
    """Every node, with as many slots as its resources allow."""

    def __init__(
        self, use_gpu: bool = False, cpus_per_slot: float = 1, gpus_per_slot: float = 1
    ) -> None:
        self.use_gpu, self.cpus_per_slot, self.gpus_per_slot = use_gpu, cpus_per_slot, gpus_per_slot

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        needs = {"CPU": self.cpus_per_slot, "GPU": self.gpus_per_slot if self.use_gpu else 0}
        if not any(needs.values()):
            raise ValueError(
                "a worker needs neither CPUs nor GPUs, so a node's slots have no limit"
            )
        slots = {
            name: int(count_fits(node["Resources"], needs))
            for name, node in nodes_by_name().items()
        }
        return {name: count for name, count in slots.items() if count}


class TestDiscovery(RayHostDiscovery):
    """Exercises a script's resets: every `change_frequency_s`, it hides a node or shows one again.

    It keeps from `min_hosts` to `max_hosts` listed, where there are so many. With
    `_graceful=False`, Ray's cluster launcher terminates a worker node's machine instead.
    """

    __test__ = False  # For pytest, despite the name.

    def __init__(
        self,
        min_hosts: int,
        max_hosts: int,
        change_frequency_s: float,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float = 1,
        verbose: bool = True,
        _graceful: bool = True,
    ) -> None:
        if not 0 <= min_hosts <= max_hosts:
            raise ValueError(f"min_hosts is {min_hosts}; it must be from 0 to {max_hosts=}")
        super().__init__(use_gpu, cpus_per_slot, gpus_per_slot)
        self._least, self._most, self._seconds = min_hosts, max_hosts, change_frequency_s
        self._is_verbose, self._is_graceful = verbose, _graceful
        self._hidden: set[str] = set()
        self._changed_at: float | None = None
        self._random = random.Random()  # The script's own seed is left alone.

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        slots, now = super().find_available_hosts_and_slots(), time.monotonic()
        self._hidden &= slots.keys()
        if self._changed_at is None:
            self._changed_at = now
        elif now - self._changed_at >= self._seconds:
            self._changed_at = now
            self._change([name for name in slots if name not in self._hidden])
        return {name: count for name, count in slots.items() if name not in self._hidden}

    def _change(self, listed: list[str]) -> None:
        may_show = bool(self._hidden) and len(listed) < self._most
        may_hide = len(listed) > self._least
        if may_show and (not may_hide or self._random.random() < 0.5):
            self._hidden.remove(name := self._random.choice(sorted(self._hidden)))
            self._say(f"lists {name} again")
        elif may_hide and (name := self._victim(listed)):
            self._hidden.add(name)
            self._say(f"takes {name} away")

    def _victim(self, listed: list[str]) -> str:
        if self._is_graceful:
            return self._random.choice(listed)
        from ray.autoscaler._private.commands import kill_node

        config = os.path.expanduser("~/ray_bootstrap_config.yaml")
        return kill_node(config, yes=True, hard=False, override_cluster_name=None) or ""

    def _say(self, text: str) -> None:
        if self._is_verbose:
            tell_user(f"TestDiscovery {text}")
