"""The classes of `horovod.ray.elastic`, with "worker" for "slot" in their arguments' names."""

from horovod.ray import discovery


class RayHostDiscovery(discovery.RayHostDiscovery):
    def __init__(
        self, use_gpu: bool = False, cpus_per_worker: float = 1, gpus_per_worker: float = 1
    ) -> None:
        super().__init__(use_gpu, cpus_per_worker, gpus_per_worker)


class TestDiscovery(discovery.TestDiscovery):
    def __init__(
        self,
        min_hosts: int,
        max_hosts: int,
        change_frequency_s: float,
        use_gpu: bool = False,
        cpus_per_worker: float = 1,
        gpus_per_worker: float = 1,
        verbose: bool = True,
        _graceful: bool = True,
    ) -> None:
        needs = use_gpu, cpus_per_worker, gpus_per_worker
        super().__init__(min_hosts, max_hosts, change_frequency_s, *needs, verbose, _graceful)
