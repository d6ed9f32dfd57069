"""The program that `horovodrun` starts on each rank of a tf.data service."""

import argparse
import contextlib
import dataclasses
import secrets
from collections.abc import Iterator

from horovod.common import basics, collectives
from horovod.tensorflow.data._registry import ComputeService
from horovod.tensorflow.data.compute_service import TfDataServiceConfig, compute_worker_fn

__all__ = ["main"]


def parse_arguments() -> argparse.Namespace:
    """The keyword arguments of `main`."""
    parser = argparse.ArgumentParser(description="Runs a tf.data service, a worker on each rank.")
    parser.add_argument("configfile", help="where to write the config that the training job reads")
    parser.add_argument(
        "--dispatchers", type=int, default=1, help="1, the default, or one for each training rank"
    )
    parser.add_argument(
        "--dispatcher-side",
        choices=["compute", "training"],
        default="compute",
        help="the job that runs the dispatchers; by default, this one",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=60,
        help="seconds to wait for a dispatcher or its workers; by default, 60",
    )
    return parser.parse_args()


def plan(workers: int, dispatchers: int, side: str, timeout: float) -> TfDataServiceConfig:
    """A checked config, with no addresses or key yet."""
    if dispatchers < 1 or workers % dispatchers:
        raise ValueError(
            f"{dispatchers} dispatchers cannot share {workers} workers equally; the number of "
            "processes must be a multiple of --dispatchers"
        )
    return TfDataServiceConfig(dispatchers, workers // dispatchers, side, {}, b"", timeout)


@contextlib.contextmanager
def published(planned: TfDataServiceConfig, configfile: str) -> Iterator[TfDataServiceConfig]:
    """Runs the registry, and gives the config that it has written to `configfile`."""
    key = secrets.token_bytes(32)
    registry = ComputeService(planned.dispatchers, planned.workers_per_dispatcher, key)
    try:
        config = dataclasses.replace(planned, addresses=registry.addresses(), key=key)
        config.write(configfile)
        yield config
    finally:
        registry.shutdown()


def main(dispatchers: int, dispatcher_side: str, configfile: str, timeout: float) -> None:
    """Runs this rank's part of a data service, until a client shuts it down."""
    basics.init()
    config = planned = plan(basics.size(), dispatchers, dispatcher_side, timeout)
    with contextlib.ExitStack() as stack:
        if basics.rank() == 0:
            config = stack.enter_context(published(planned, configfile))
        compute_worker_fn(collectives.broadcast_object(config, 0, "data_service.config"))


if __name__ == "__main__":
    main(**vars(parse_arguments()))
