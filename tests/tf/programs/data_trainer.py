"""Reads from a data service, and then shuts it down: `data_trainer.py CONFIG`.

The pipeline reads the file `owner`, which only the service's working directory has.
"""

import sys

import tensorflow as tf

import horovod.tensorflow as hvd
from horovod.tensorflow.data.compute_service import TfDataServiceConfig, tf_data_service

hvd.init()
rank, size = hvd.rank(), hvd.size()
config = TfDataServiceConfig.read(sys.argv[1], wait_for_file_creation=True)
NUMBERS = list(range(40))
source = tf.data.Dataset.range(len(NUMBERS)).map(lambda x: (x, tf.io.read_file("owner")))


def read(dataset):
    """What each rank has got."""
    elements = list(dataset.as_numpy_iterator())
    assert {owner for _, owner in elements} <= {b"service"}
    return hvd.allgather_object(sorted(int(number) for number, _ in elements))


if config.dispatcher_side == "training":
    with tf_data_service(config, rank) as address:
        distribute = tf.data.experimental.service.distribute("distributed_epoch", address)
        assert read(source.apply(distribute)) == [NUMBERS] * size
        # These workers will never stop asking the dispatcher for more, even as the context ends.
        endless = tf.data.Dataset.range(10**12).filter(lambda x: x < 50).apply(distribute)
        unfinished = iter(endless)
        assert hvd.allgather_object(int(next(unfinished)) < 50) == [True] * size
else:
    assert read(source.send_to_data_service(config, rank)) == [NUMBERS] * size
    from_each_worker = source.send_to_data_service(config, rank, size, "parallel_epochs")
    assert read(from_each_worker) == [sorted(NUMBERS * config.workers_per_dispatcher)] * size
    if sys.argv[2:] == ["round-robin"]:
        in_turn = source.repeat().send_to_data_service(
            config, rank, size, "parallel_epochs", reuse_dataset=True, round_robin=True
        )
        for turn, numbers in enumerate(read(in_turn.take(6))):
            assert [number % size for number in numbers] == [turn] * 6
    else:
        shares = read(source.send_to_data_service(config, rank, size, reuse_dataset=True))
        got = sorted(number for share in shares for number in share)
        assert got == sorted(NUMBERS * config.dispatchers)

hvd.allgather_object(None)  # Every rank has left its dispatcher.
if rank == 0:
    config.compute_client(verbose=2).shutdown()
