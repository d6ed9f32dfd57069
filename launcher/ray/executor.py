"""Horovod's two executors."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from horovod.ray.discovery import RayHostDiscovery
from horovod.ray.elastic_job import ElasticJob
from horovod.ray.services import ActorSpec, Callbacks
from horovod.ray.settings import MiniSettings
from horovod.ray.static_job import StaticJob
from horovod.runner.elastic.discovery import HostDiscovery
from horovod.runner.elastic.settings import Elasticity


class _Borrowed(HostDiscovery):
    """Any object with `find_available_hosts_and_slots`, as Horovod takes."""

    def __init__(self, discovery: Any) -> None:
        self._discovery = discovery

    def find_available_hosts_and_slots(self) -> Any:
        return self._discovery.find_available_hosts_and_slots()


def _spec(settings: MiniSettings, cpus: float, use_gpu: bool, gpus: float | None) -> ActorSpec:
    if gpus and not use_gpu:
        raise ValueError("a number of GPUs is given, but use_gpu is False; set it to True")
    if use_gpu and gpus is not None and gpus <= 0:
        raise ValueError(f"use_gpu is True, but each worker is to have {gpus} GPUs")
    return ActorSpec(cpus, (gpus or 1) if use_gpu else 0, settings.variables())


def _calling(
    fn: Callable[..., Any], args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> Callable[[Any], Any]:
    return lambda _: fn(*(args or ()), **(kwargs or {}))


class RayExecutor:
    """Runs functions on Ray actors, each of which is a rank and calls `hvd.init()` itself.

    Give `num_workers`; or `num_hosts`, for `num_workers_per_host` on each; or `min_workers`, for an
    elastic job on every node that has room. With `override_discovery=False`, the hosts of that come
    from `settings.discovery`. `num_slots`, `cpus_per_slot` and `gpus_per_slot` are older names for
    `num_workers_per_host`, `cpus_per_worker` and `gpus_per_worker`.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Collection[str] | None = None,
        *,
        verbose: int = 1,
    ) -> MiniSettings:
        """The `settings` for the constructor. `verbose` and the arguments for ssh are unused."""
        return MiniSettings(
            nics,
            verbose,
            ssh_identity_file=ssh_identity_file,
            timeout_s=timeout_s,
            placement_group_timeout_s=placement_group_timeout_s,
        )

    def __init__(
        self,
        settings: MiniSettings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int | None = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
        *,
        num_slots: int | None = None,
        cpus_per_slot: float | None = None,
        gpus_per_slot: float | None = None,
    ) -> None:
        least = min_workers or (1 if max_workers else None)
        given = [count for count in (num_workers, num_hosts, least) if count is not None]
        if len(given) != 1 or given[0] < 1:
            raise ValueError(
                "give exactly one of num_workers, num_hosts and min_workers, and make it at least 1"
            )
        per_host = num_workers_per_host if num_slots is None else num_slots
        if per_host is not None and per_host < 1:
            raise ValueError(f"num_workers_per_host is {per_host}; it must be at least 1")
        self.settings = settings
        settings.elastic = least is not None
        cpus = cpus_per_worker if cpus_per_slot is None else cpus_per_slot
        gpus = gpus_per_worker if gpus_per_slot is None else gpus_per_slot
        self._spec = spec = _spec(settings, cpus, use_gpu, gpus)
        self._uses_current_group = use_current_placement_group
        self._elastic_timeout = elastic_timeout
        self._has_started = False
        self._job: StaticJob | Elasticity
        if least is None:
            self._job = StaticJob(spec, given[0], (per_host or 1) if num_hosts else None)
            return
        own = RayHostDiscovery(use_gpu, spec.cpus, spec.gpus)
        discovery = own if override_discovery else settings.discovery
        if discovery is None:
            raise ValueError("override_discovery is False, so settings.discovery must be set")
        if not isinstance(discovery, HostDiscovery):
            discovery = _Borrowed(discovery)
        self._job = Elasticity(discovery, least, least, max_workers, reset_limit, cooldown_range)

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Starts the actors, and makes an `executable_cls` in each. Elastic ones start in `run`."""
        if self._has_started:
            raise RuntimeError("the executor has been started already")
        self._spec.executable = executable_cls, executable_args, executable_kwargs
        self._spec.variables |= {name: str(one) for name, one in (extra_env_vars or {}).items()}
        if isinstance(self._job, StaticJob):
            try:
                self._job.start(self.settings.placement_group_timeout_s, self._uses_current_group)
            except BaseException:
                self._job.shutdown()
                raise
        self._has_started = True

    def _started(self) -> StaticJob | Elasticity:
        if not self._has_started:
            raise RuntimeError("the executor is not running; call start() first")
        return self._job

    def _static(self, method: str) -> StaticJob:
        if not isinstance(job := self._started(), StaticJob):
            raise NotImplementedError(f"{method} needs a fixed set of workers; use run() instead")
        return job

    def execute(self, fn: Callable[[Any], Any], callbacks: Callbacks = None) -> list[Any]:
        """Calls `fn` with each rank's executable, and returns the results in rank order.

        Each of the `callbacks` gets each value that rank 0 gives `horovod.ray.ray_logger.log`; in
        an elastic job, that any worker gives it.
        """
        if isinstance(job := self._started(), StaticJob):
            return job.gather(job.call_all(fn, is_watched=True), callbacks)
        timeouts = self._elastic_timeout, self.settings.placement_group_timeout_s
        return ElasticJob(self._spec, fn).run(job, *timeouts, callbacks)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks = None,
    ) -> list[Any]:
        """Like `execute`, but it calls `fn(*args, **kwargs)`."""
        return self.execute(_calling(fn, args, kwargs), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Like `run`, but it returns at once, with a reference for `ray.get` from each rank."""
        return self._static("run_remote").call_all(_calling(fn, args, kwargs), is_watched=False)

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """Calls `fn` with rank 0's executable, and returns the result."""
        job = self._static("execute_single")
        return job.gather([job.workers[0].execute.remote(fn)])[0]

    def shutdown(self) -> None:
        """Ends the actors, and frees their placement group."""
        self._has_started = False
        if isinstance(self._job, StaticJob):
            self._job.shutdown()


class ElasticRayExecutor:
    """Horovod's older form of `RayExecutor(settings, min_workers=...)`."""

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: Collection[str] | str | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **kwargs: Any,
    ) -> MiniSettings:
        """The `settings` for the constructor. Of `kwargs`, only `discovery` has an effect."""
        if unused := sorted(kwargs.keys() - {"discovery", "verbose"}):
            warnings.warn(f"create_settings ignores {', '.join(unused)}", stacklevel=2)
        return MiniSettings(
            nics,
            timeout_s=timeout_s,
            discovery=kwargs.get("discovery"),
            min_num_proc=min_np or min_num_proc,
            max_num_proc=max_np or max_num_proc,
            reset_limit=reset_limit,
            elastic_timeout=elastic_timeout,
        )

    def __init__(
        self,
        settings: MiniSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, object] | None = None,
        override_discovery: bool = True,
    ) -> None:
        self.settings = settings
        self._variables = env_vars
        self._executor = RayExecutor(
            settings,
            cpus_per_worker=cpus_per_slot,
            use_gpu=use_gpu,
            gpus_per_worker=gpus_per_slot,
            min_workers=settings.min_num_proc,
            max_workers=settings.max_num_proc,
            reset_limit=settings.reset_limit,
            elastic_timeout=settings.elastic_timeout,
            override_discovery=override_discovery,
        )

    def start(self) -> None:
        """Must come before `run`, which starts the actors."""
        self._executor.start(extra_env_vars=self._variables)

    def run(self, worker_fn: Callable[[], Any], callbacks: Callbacks = None) -> list[Any]:
        """Calls `worker_fn()` on every rank, and returns the results of the last ranks."""
        return self._executor.run(worker_fn, callbacks=callbacks)
