"""What a rank can learn about its Spark task."""

import json
import os

GPUS_VARIABLE = "HOROVOD_SPARK_TASK_GPUS"  # A JSON list, which the task sets for its rank.
_BY_LOCAL_RANK_VARIABLE = "HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX"


def get_available_devices() -> list[str]:
    """The addresses of the GPUs that Spark has given this rank's task, such as `["2"]`.

    With `HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX=1`, the only address is the local rank. Outside a
    rank of `horovod.spark.run` or `run_elastic`, there are none.
    """
    if GPUS_VARIABLE not in os.environ:
        return []
    choice = os.environ.get(_BY_LOCAL_RANK_VARIABLE) or "0"
    if choice not in ("0", "1"):
        raise ValueError(f"{_BY_LOCAL_RANK_VARIABLE} is {choice!r}; it must be 0 or 1")
    if choice == "1":
        return [os.environ["HOROVOD_LOCAL_RANK"]]
    return list(json.loads(os.environ[GPUS_VARIABLE]))
