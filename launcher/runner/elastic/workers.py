"""An elastic job's workers: which there should be on each host, and what each has asked for."""

import contextlib
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from horovod.common.elastic_protocol import Answer, JoinRequest, ResetNotice, encode
from horovod.runner.elastic.cooldown import Cooldown
from horovod.runner.elastic.settings import Elasticity
from horovod.runner.placement.hosts import Host


@dataclass(eq=False)
class Worker:
    number: int  # Never reused.
    host: Host  # Its `slots` is 0, so that it can be a key.
    slot: int  # Its index among the host's workers.
    rank: int | None = None  # In the present membership.
    link: socket.socket | None = None
    request: JoinRequest | None = None
    spawned_at: float = 0.0
    asked_at: float = 0.0
    is_leaving: bool = False
    why_not_started: str = ""  # While its host is coming up.
    # The pool's variables that depend on `slot`, which may change at the first membership.
    variables_for_slot: Callable[[int], dict[str, str]] = lambda _: {}

    @property
    def host_name(self) -> str:
        return self.host.name + (f":{self.host.port}" if self.host.port else "")

    def __str__(self) -> str:
        rank = "" if self.rank is None else f" (rank {self.rank})"
        return f"worker {self.number}{rank} on {self.host_name}"

    def tell(self, message: Answer | ResetNotice) -> None:
        with contextlib.suppress(OSError):  # Its exit is reported by the pool.
            if self.link is not None:
                self.link.sendall(encode(message), socket.MSG_NOSIGNAL)

    def answer(self, message: Answer) -> None:
        self.request = None
        self.tell(message)


class Pool(Protocol):
    """Runs workers, and tells the driver's `on_exit` of each. Neither call may block."""

    def start(self, worker: Worker, environment: dict[str, str]) -> None: ...

    def end(self, worker: Worker) -> None:
        """Kills the worker if it has not exited, and any process that it has left."""


class WorkerSet:
    """The live workers, and the hosts that they may be on. It starts no process itself."""

    def __init__(self, elasticity: Elasticity) -> None:
        self.by_number: dict[int, Worker] = {}
        self.slots: dict[Host, int] = {}
        self._elasticity = elasticity
        self._cooldowns: dict[Host, Cooldown] = {}
        self._spawned = 0

    def __iter__(self) -> Iterator[Worker]:
        return iter(list(self.by_number.values()))

    def members(self) -> list[Worker]:
        found = {one.rank: one for one in self if one.rank is not None}
        return [found[rank] for rank in sorted(found)]

    def cooldown_of(self, host: Host) -> Cooldown:
        return self._cooldowns.setdefault(host, Cooldown(self._elasticity.cooldown_range))

    def set_hosts(self, hosts: list[Host]) -> None:
        self.slots = {replace(host, slots=0): host.slots for host in hosts}

    def mark_leavers(self) -> None:
        """Marks the workers beyond a host's slots or --max-np. Members stay before newcomers."""
        kept: Counter[Host] = Counter()
        for worker in sorted(self, key=lambda one: (one.rank is None, one.slot)):
            has_slot = kept[worker.host] < self.slots.get(worker.host, 0)
            worker.is_leaving = not has_slot or kept.total() == self._elasticity.most
            kept[worker.host] += not worker.is_leaving

    def spawn(self, now: float, is_needed: bool) -> Iterator[Worker]:
        """Adds and yields a worker for each free slot, up to --max-np."""
        staying = sum(not one.is_leaving for one in self)
        taken = {(one.host, one.slot) for one in self}
        counts = Counter(one.host for one in self)
        for host, slots in self.slots.items():
            if counts[host] >= slots or not self.cooldown_of(host).is_over(now, is_needed):
                continue
            free = [slot for slot in range(slots) if (host, slot) not in taken]
            for slot in free[: slots - counts[host]]:
                if self._elasticity.most is not None and staying >= self._elasticity.most:
                    return
                staying += 1
                worker = self.by_number[self._spawned] = Worker(
                    self._spawned, host, slot, spawned_at=now
                )
                self._spawned += 1
                yield worker
