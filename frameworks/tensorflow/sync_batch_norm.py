"""Where Horovod has the layer."""

from horovod.keras.sync_batch_norm import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
