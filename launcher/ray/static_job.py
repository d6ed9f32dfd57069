"""A fixed set of actors, in a placement group."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from horovod.common.exceptions import HorovodInternalError
from horovod.ray.services import ActorSpec, Callbacks, Services
from horovod.ray.strategy import count_fits, create_placement_group
from horovod.ray.worker import BaseHorovodWorker
from horovod.runner.job.supervisor import SECONDS_TO_NOTICE
from horovod.runner.placement.environment import rank_environments
from ray.util.placement_group import get_current_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_SECONDS_PER_TURN = 0.1


def _error_of(reference: Any) -> Exception | None:
    try:
        ray.get(reference)
    except Exception as error:
        return error
    return None


class StaticJob:
    def __init__(self, spec: ActorSpec, count: int, per_host: int | None) -> None:
        """`count` is the number of hosts if `per_host` is given, and otherwise of actors."""
        self._spec, self._count, self._per_host = spec, count, per_host
        self._size = count * (per_host or 1)
        self._own_group: Any = None
        self._services: Services | None = None
        self.workers: list[Any] = []  # By rank.

    def _choose_group(self, seconds: float, uses_current_group: bool) -> Any:
        needs = {"CPU": self._spec.cpus, "GPU": self._spec.gpus}
        if current := get_current_placement_group() if uses_current_group else None:
            # A caller such as Ray Tune has reserved room for the job. One that has not may still
            # ask for hosts.
            room = sum(count_fits(bundle, needs) for bundle in current.bundle_specs)
            if room >= self._size or not self._per_host:
                return current
        bundle = {kind: amount * (self._per_host or 1) for kind, amount in needs.items()}
        strategy = "STRICT_SPREAD" if self._per_host else "PACK"
        self._own_group, _ = create_placement_group(bundle, self._count, seconds, strategy)
        return self._own_group

    def start(self, seconds: float, uses_current_group: bool) -> None:
        spec, group = self._spec, self._choose_group(seconds, uses_current_group)
        for number in range(self._size):
            bundle = number // (self._per_host or 1) if group is self._own_group else -1
            strategy = PlacementGroupSchedulingStrategy(group, bundle)
            options = {
                "num_cpus": spec.cpus,
                "num_gpus": spec.gpus,
                "scheduling_strategy": strategy,
            }
            self.workers.append(ray.remote(BaseHorovodWorker).options(**options).remote())
        try:
            nodes = ray.get([worker.node_id.remote() for worker in self.workers], timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"Ray has not started {self._size} actors within {seconds:g} s, which is "
                f"placement_group_timeout_s; their placement group has {group.bundle_specs}"
            ) from None
        order = sorted(range(self._size), key=lambda number: nodes.index(nodes[number]))
        self.workers, nodes = [self.workers[i] for i in order], [nodes[i] for i in order]
        self._introduce(nodes, seconds)
        self.gather([worker.start_executable.remote(*spec.executable) for worker in self.workers])

    def _introduce(self, nodes: list[str], seconds: float) -> None:
        hosts = ray.get([worker.hostname.remote() for worker in self.workers])
        gpus = ray.get([worker.get_gpu_ids.remote() for worker in self.workers])
        # Several nodes may have one name.
        first_node = dict(zip(reversed(hosts), reversed(nodes), strict=True))
        pairs = zip(hosts, nodes, strict=True)
        names = [host if first_node[host] == node else f"{host}-{node[:8]}" for host, node in pairs]
        # Each actor sees all of its host's GPUs, in order, so that `local_rank()` indexes its own.
        visible: dict[str, dict[str, None]] = {}
        for name, own in zip(names, gpus, strict=True):
            visible.setdefault(name, {}).update(dict.fromkeys(own))

        self._services = Services(
            self._size, seconds, lambda rank: rendezvous.rank_exited(rank, "has died")
        )
        rendezvous = self._services.store.rendezvous
        rendezvous.hosts.update(enumerate(names))
        calls = []
        for rank, place in enumerate(rank_environments(names)):
            own = (
                {"CUDA_VISIBLE_DEVICES": ",".join(visible[names[rank]])} if self._spec.gpus else {}
            )
            calls.append(
                self.workers[rank].update_env_vars.remote(own | self._spec.variables | place)
            )
            calls.append(self._services.connect(self.workers[rank], rank))
        ray.get(calls)

    def call_all(self, function: Callable[[Any], Any], is_watched: bool) -> list[Any]:
        return [worker.execute.remote(function, is_watched) for worker in self.workers]

    def gather(self, references: Sequence[Any], callbacks: Callbacks = None) -> list[Any]:
        """The results, by rank. On failure, unblocks the other ranks and raises the root cause."""
        assert self._services is not None
        rendezvous = self._services.store.rendezvous
        pending, deadline = list(references), None
        errors: dict[int, Exception] = {}
        freed: list[int] = []
        while pending:
            done, pending = ray.wait(pending, timeout=_SECONDS_PER_TURN)
            self._services.deliver_logs(callbacks)
            if done and (error := _error_of(done[0])):
                errors[references.index(done[0])] = error
                deadline = deadline or time.monotonic() + SECONDS_TO_NOTICE
            if deadline is None or not pending or time.monotonic() < deadline:
                continue
            if freed:  # The rest are computing, not waiting. They raise at their next collective.
                break
            freed, deadline = list(errors), deadline + SECONDS_TO_NOTICE
            for rank in freed:
                rendezvous.rank_exited(rank, "has raised an exception")
                self.workers[rank].abandon.remote()
        for rank in () if pending else freed:
            if isinstance(errors[rank], ray.exceptions.RayTaskError):
                rendezvous.rank_is_back(rank)
        if errors:
            raise min(errors.values(), key=lambda error: isinstance(error, HorovodInternalError))
        return list(ray.get(list(references)))

    def shutdown(self) -> None:
        for worker in self.workers if ray.is_initialized() else ():
            ray.kill(worker)
        if self._own_group is not None and ray.is_initialized():
            ray.util.remove_placement_group(self._own_group)
        if self._services is not None:
            self._services.close()
        self.workers, self._own_group, self._services = [], None, None
