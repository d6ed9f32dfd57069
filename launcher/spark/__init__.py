"""Jobs whose ranks run in Spark tasks."""

from horovod.common.importing import require

require("horovod.spark", "pyspark", "spark")

from horovod.spark.runner import run, run_elastic  # noqa: E402

__all__ = ["run", "run_elastic"]


def no_estimators(module: str) -> ImportError:
    return ImportError(
        f"{module} is part of Horovod's Spark estimators, which horovod-ng does not have; train in "
        "a function of your own, with horovod.spark.run",
        name=module,
    )
