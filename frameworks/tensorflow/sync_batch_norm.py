"""SyncBatchNormalization, under its module path in Horovod."""

from horovod.keras.sync_batch_norm import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
