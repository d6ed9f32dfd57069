"""The program for `spark-submit` that runs a tf.data service, with a worker in each task slot."""

from pyspark.sql import SparkSession

from horovod.spark import run
from horovod.tensorflow.data.compute_service import compute_worker_fn
from horovod.tensorflow.data.compute_worker import parse_arguments, plan, published


def main(dispatchers: int, dispatcher_side: str, configfile: str, timeout: float) -> None:
    """Runs a data service, until a client shuts it down."""
    with SparkSession.builder.getOrCreate() as spark:
        workers = spark.sparkContext.defaultParallelism
        with published(plan(workers, dispatchers, dispatcher_side, timeout), configfile) as config:
            run(compute_worker_fn, args=(config,), num_proc=workers)


if __name__ == "__main__":
    main(**vars(parse_arguments()))
