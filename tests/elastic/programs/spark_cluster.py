"""A Spark application with no executors at first: spark_cluster.py GPU_DISCOVERY_SCRIPT"""

import json
import os
import sys
import time

import psutil
from pyspark.sql import SparkSession

import horovod.spark

STEPS = 12


def gather_gpus():
    from horovod.common import basics, collectives
    from horovod.spark.task import get_available_devices

    basics.init()
    return collectives.allgather_object(get_available_devices())


def train():
    import torch

    import horovod.torch as hvd

    hvd.init()
    worker = os.environ.get("HOROVOD_WORKER")
    torch.manual_seed(0)
    batches = torch.randn(STEPS, 8, 3, dtype=torch.float64)
    model = torch.nn.Linear(3, 1, dtype=torch.float64)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))

    @hvd.elastic.run
    def loop(state):
        while state.step < STEPS:
            if worker == "0" and state.step == 5:
                next(one for one in psutil.Process().parents() if one.name() == "java").kill()
                time.sleep(300)
            x = batches[state.step, hvd.rank() :: hvd.size()]
            optimizer.zero_grad()
            (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
            state.step += 1
            state.commit()

    loop(hvd.elastic.TorchState(model, optimizer, step=0))
    return int(worker or 0), model.weight[0].tolist()


def main():
    settings = {
        "ui.enabled": "false",
        "driver.host": "127.0.0.1",
        "dynamicAllocation.enabled": "true",
        "dynamicAllocation.shuffleTracking.enabled": "true",
        "executor.cores": 1,
        "executor.memory": "512m",
        "worker.resource.gpu.discoveryScript": sys.argv[1],
        "worker.resource.gpu.amount": 2,
        "executor.resource.gpu.amount": 1,
        "task.resource.gpu.amount": 1,
    }
    builder = SparkSession.builder.master("local-cluster[1,2,1024]")
    with builder.config(map={f"spark.{key}": one for key, one in settings.items()}).getOrCreate():
        gpus = horovod.spark.run(gather_gpus, num_proc=2, start_timeout=200)[0]
        workers, weights = zip(*horovod.spark.run_elastic(train, num_proc=2), strict=True)
    print(json.dumps({"gpus": gpus, "workers": workers, "weights": weights, "alone": train()[1]}))


if __name__ == "__main__":
    main()
