"""On a real Ray, with nodes that are processes of this machine. Its GPUs are only numbers."""

import os
import sys

import pytest
import ray
from ray.cluster_utils import Cluster

from harness import ROOT, eventually, offline_ray
from horovod.ray import ElasticRayExecutor, RayExecutor, ray_logger

SETTINGS = RayExecutor.create_settings(timeout_s=120, placement_group_timeout_s=120)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"))
        for name, value in offline_ray(tmp_path_factory.mktemp("home")).items():
            patch.setenv(name, value)
        node = {"num_cpus": 2, "num_gpus": 2, "object_store_memory": 80 << 20}
        head = node | {"include_dashboard": False}
        cluster = Cluster(initialize_head=True, connect=True, head_node_args=head)
        cluster.add_node(**node)
        yield cluster
        ray.shutdown()
        cluster.shutdown()
    ray.cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def started(cluster):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    executors = []

    def start(*arguments, **options):
        executors.append(RayExecutor(SETTINGS, **options))
        executors[-1].start(*arguments)
        return executors[-1]

    yield start
    for executor in executors:
        executor.shutdown()
    eventually(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def gather_places():
    from faults.rank import basics, collectives

    basics.init()
    ray_logger.log({"size": basics.size()})
    return collectives.allgather_object((basics.local_rank(), basics.cross_rank()))


def test_each_way_to_call_the_ranks(started):
    class Trainer:
        def __init__(self, start):
            self.value = start + int(os.environ["HOROVOD_RANK"])

    options = {"num_hosts": 2, "num_workers_per_host": 2, "use_gpu": True}
    executor = started(Trainer, [10], None, {"EXTRA": 7}, **options)
    logged, places = [], [(0, 0), (1, 0), (0, 1), (1, 1)]
    assert executor.run(gather_places, callbacks=[logged.append]) == [places] * 4
    assert logged == [{"size": 4}]
    assert ray.get(executor.run_remote(gather_places)) == [places] * 4
    assert executor.execute(lambda trainer: trainer.value) == [10, 11, 12, 13]
    assert executor.execute_single(lambda trainer: trainer.value) == 10
    read = executor.run(lambda name, suffix: os.environ[name] + suffix, ["EXTRA"], {"suffix": "!"})
    assert read == ["7!"] * 4
    visible = executor.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    assert [sorted(gpus.split(",")) for gpus in visible] == [["0", "1"]] * 4


@pytest.mark.wide
def test_a_rank_that_raises_frees_the_others_and_is_the_one_reported(started):
    def fail(when):
        from faults.rank import RANK, basics, collectives

        basics.shutdown()
        assert (RANK, when) != (1, "before init"), when
        basics.init()
        assert (RANK, when) != (1, "later"), when
        return collectives.allgather_object(RANK)

    executor = started(num_workers=2)
    for when in ("before init", "later"):
        with pytest.raises(AssertionError, match=when):
            executor.run(fail, [when])
    assert executor.run(fail, ["never"]) == [[0, 1]] * 2
    with pytest.raises(Exception, match="has failed: it raised AssertionError: later"):
        ray.get(executor.run_remote(fail, ["later"])[0])


def test_what_cannot_be_started(cluster):
    hurried = RayExecutor.create_settings(placement_group_timeout_s=0.5)
    with pytest.raises(TimeoutError, match=r"Ray has not found 9 times .* it has .*CPU"):
        RayExecutor(hurried, num_workers=9).start()
    with pytest.raises(ValueError, match="exactly one of num_workers, num_hosts and min_workers"):
        RayExecutor(SETTINGS, num_workers=2, min_workers=1)
    with pytest.raises(RuntimeError, match=r"call start\(\) first"):
        RayExecutor(SETTINGS, num_workers=2).run(print)


def test_an_actor_dies_and_then_a_node_comes(started, cluster):
    def train():
        from elastic.worker import WORKER, basics, count, die, sizes_end_with

        def before_step(state):
            if WORKER == 0 and state.step == 2:
                die()
            ray_logger.log(basics.size())

        assert ray.util.get_current_placement_group().bundle_count == 1
        return WORKER, count(sizes_end_with(5), before_step).sizes

    sizes, nodes = [], []

    def add_node(size):
        sizes.append(size)
        if size == 3 and not nodes:
            nodes.append(cluster.add_node(num_cpus=1, object_store_memory=80 << 20))

    results = started(min_workers=2, max_workers=5).run(train, callbacks=[add_node])
    cluster.remove_node(nodes[0])
    workers, logs = zip(*results, strict=True)
    assert (sorted(workers), logs[0][:3], logs[1:]) == ([1, 2, 3, 4, 5], [4, 4, 3], logs[:-1])


@pytest.mark.slow
def test_the_older_executor_and_a_bug(started):
    def train():
        from elastic.worker import count

        count(lambda state: False, lambda state: {}["label"])

    executor = ElasticRayExecutor(ElasticRayExecutor.create_settings(min_np=2, max_np=2))
    executor.start()
    with pytest.raises(RuntimeError, match=r"every worker .*is lost.*KeyError"):
        executor.run(train)
