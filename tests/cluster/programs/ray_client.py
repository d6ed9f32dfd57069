"""Jobs through Ray Client, on nodes with 1 and 2 CPUs: ray_client.py RAY_ADDRESS OWN_ADDRESS"""

import socket
import sys

import pytest
import ray

from horovod.ray import RayExecutor, ray_logger

SETTINGS = RayExecutor.create_settings(timeout_s=120, placement_group_timeout_s=200)


def gather_hosts(failing=None):
    from faults.rank import RANK, basics, collectives

    basics.shutdown()
    assert failing != RANK, "on purpose"
    basics.init()
    ray_logger.log(bytes(1 << 20))  # More than a tunnel's window.
    return sorted(collectives.allgather_object(socket.gethostname()))


def train():
    from elastic.worker import WORKER, count, dies_at, sizes_end_with

    ray_logger.log(WORKER)
    return count(sizes_end_with(3, 2, 3), dies_at(2, 0)).sizes


def unreachable():
    def call(place):
        with socket.socket() as connection:
            connection.settimeout(2)
            return connection.connect_ex(place)

    with socket.create_server((sys.argv[2], 0)) as server:
        assert call(server.getsockname()) == 0
        assert ray.get(ray.remote(call).remote(server.getsockname())) != 0


def fixed():
    executor, logged = RayExecutor(SETTINGS, num_workers=3), []
    executor.start()
    expected = [["node0", "node1", "node1"]] * 3
    assert executor.run(gather_hosts, callbacks=[logged.append]) == expected
    assert logged == [bytes(1 << 20)]
    assert ray.get(executor.run_remote(gather_hosts)) == expected
    executor.shutdown()


def failing():
    executor = RayExecutor(SETTINGS, num_hosts=2)
    executor.start()
    with pytest.raises(AssertionError, match="on purpose"):
        executor.run(gather_hosts, [1])
    assert executor.run(gather_hosts) == [["node0", "node1"]] * 2
    executor.shutdown()


def elastic():
    executor, workers = RayExecutor(SETTINGS, min_workers=2), []
    executor.start()
    results = executor.run(train, callbacks=[workers.append])
    assert results == [[3, 3, 2, *results[0][3:-3], 3, 3, 3]] * 3
    assert sorted(workers) == [0, 1, 2, 3]


def relay_lost():
    executor = RayExecutor(SETTINGS, num_workers=2)
    executor.start()
    ray.kill(executor._job._services._listener._actor)
    with pytest.raises(RuntimeError, match="init"):
        executor.run(gather_hosts)
    executor.shutdown()


if __name__ == "__main__":
    ray.init(sys.argv[1])
    for case in (unreachable, fixed, failing, elastic, relay_lost):
        case()
        print("passed", case.__name__, flush=True)
