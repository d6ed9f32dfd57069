"""Actors that come and go with the cluster's nodes, under horovodrun's own elastic driver."""

import contextlib
import functools
import inspect
import queue
from collections.abc import Callable
from typing import Any

import ray
from horovod.common import membership
from horovod.ray.nodes import Node, find_node
from horovod.ray.services import ActorSpec, Callbacks, Services
from horovod.ray.worker import BaseHorovodWorker
from horovod.runner.elastic.driver import SECONDS_PER_TURN, Driver
from horovod.runner.elastic.settings import Elasticity
from horovod.runner.elastic.workers import Worker
from horovod.runner.transport import sockets
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_KILLED = 137  # The status of a process that SIGKILL has ended.


def _show_own_gpus(own: list[str], of_node: list[str], slot: int) -> dict[str, str]:
    """Orders the GPUs so that `local_rank()` indexes the worker's own, as in a fixed job."""
    others = [gpu for gpu in of_node if gpu not in own]
    return {"CUDA_VISIBLE_DEVICES": ",".join(others[:slot] + own + others[slot:])}


def _reserve_on(node: Node, spec: ActorSpec) -> Any:
    """A placement group for one worker, since a group cannot grow or shrink."""
    bundle = {"CPU": spec.cpus, "GPU": spec.gpus, f"node:{node['NodeManagerAddress']}": 0.001}
    # Older versions know a node only by its address, which several may share.
    has_labels = "bundle_label_selector" in inspect.signature(placement_group).parameters
    by_id = {"bundle_label_selector": [{"ray.io/node-id": node["NodeID"]}]} if has_labels else {}
    return placement_group([bundle], **by_id)


class ElasticJob:
    """One run of a function, and the driver's `Pool`. Its threads only wait for actors."""

    def __init__(self, spec: ActorSpec, function: Callable[[Any], Any]) -> None:
        self._spec, self._function = spec, function
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._actors: dict[int, tuple[Any, Any]] = {}  # By worker, each with its placement group.
        self._results: dict[int, Any] = {}  # By last rank.
        self._errors: dict[int, Exception] = {}  # By worker.

    def start(self, worker: Worker, environment: dict[str, str]) -> None:
        if (node := find_node(worker.host.name)) is None:
            how = "cannot start: Ray has no such node"
            self._calls.put(lambda: self._driver.on_exit(worker.number, _KILLED, how))
            return
        group = _reserve_on(node, self._spec)
        strategy = PlacementGroupSchedulingStrategy(group, 0)
        options = {"num_cpus": self._spec.cpus, "num_gpus": self._spec.gpus}
        actor = (
            ray.remote(BaseHorovodWorker).options(**options, scheduling_strategy=strategy).remote()
        )
        self._actors[worker.number] = actor, group

        def work() -> None:
            try:
                own = ray.get(actor.get_gpu_ids.remote())
                if own and "CUDA_VISIBLE_DEVICES" not in self._spec.variables:
                    count = int(node["Resources"]["GPU"])
                    of_node = ray.get(actor.gpu_ids_of_node.remote(count))
                    worker.variables_for_slot = functools.partial(_show_own_gpus, own, of_node)
                gpus = worker.variables_for_slot(worker.slot)
                actor.update_env_vars.remote(gpus | self._spec.variables | environment)
                ray.get(self._services.connect(actor, worker.number))
                ray.get(actor.start_executable.remote(*self._spec.executable))
                outcome = ray.get(actor.run_elastically.remote(self._function))
            except Exception as error:
                outcome = error
            self._calls.put(functools.partial(self._on_outcome, worker, outcome))

        sockets.start_thread(work)

    def _on_outcome(self, worker: Worker, outcome: tuple[int, Any] | Exception | None) -> None:
        status, how = 0, "has returned"
        if isinstance(outcome, ray.exceptions.RayTaskError):
            self._errors[worker.number] = outcome
            status, how = 1, f"raised {outcome.cause!r}"
        elif isinstance(outcome, Exception):
            status, how = _KILLED, "has died"
        elif outcome is not None and worker.rank is not None:
            self._results[outcome[0]] = outcome[1]
        self._driver.on_exit(worker.number, status, how)
        self.end(worker)

    def end(self, worker: Worker) -> None:
        self._release(worker.number)

    def _release(self, number: int) -> None:
        if number in self._actors:
            actor, group = self._actors.pop(number)
            ray.kill(actor)
            remove_placement_group(group)

    def run(
        self, elasticity: Elasticity, timeout: float, start_timeout: float, callbacks: Callbacks
    ) -> list[Any]:
        with contextlib.ExitStack() as cleanup:
            self._services = services = Services(0, start_timeout)
            cleanup.callback(services.close)
            self._driver = driver = Driver(
                elasticity, timeout, start_timeout, services.store, self, self._calls.put
            )
            cleanup.callback(lambda: list(map(self._release, list(self._actors))))
            cleanup.callback(driver.close)
            services.addresses[membership.ADDRESS_VARIABLE] = driver.address
            driver.start()
            while driver.result is None:
                with contextlib.suppress(queue.Empty):
                    self._calls.get(timeout=SECONDS_PER_TURN)()
                driver.advance()
                services.deliver_logs(callbacks)
        result = driver.result
        if result.status != 0:
            cause = None if result.rank is None else self._errors.get(result.rank)
            raise RuntimeError(result.message) from cause
        return [result for _, result in sorted(self._results.items())]
