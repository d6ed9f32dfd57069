"""Batch normalization over all ranks' batches together."""

from typing import Any

from horovod.keras._flavour import IS_KERAS_3, backend, keras, unconverted


class SyncBatchNormalization(keras.layers.BatchNormalization):
    """Trains on the statistics of all ranks' batches, which may differ in size."""

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused:
            raise ValueError("SyncBatchNormalization cannot be fused; leave `fused` out")
        if not IS_KERAS_3:
            kwargs["fused"] = False
        if kwargs.get("name") is None:
            number = keras.backend.get_uid("sync_batch_normalization") - 1
            kwargs["name"] = "sync_batch_normalization" + f"_{number}" * bool(number)
        super().__init__(**kwargs)

    @unconverted
    def _moments(self, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        plain = keras.layers.BatchNormalization._moments
        return backend.layer_moments(plain, self, inputs, *arguments, **keywords)


# Keras loads a layer by its registered name if it knows that, and otherwise by module and class
# name. So without this library, a saved model loads with plain batch normalization.
keras.utils.register_keras_serializable("horovod", "SyncBatchNormalization")(SyncBatchNormalization)
SyncBatchNormalization.__name__ = "BatchNormalization"
SyncBatchNormalization.__module__ = keras.layers.BatchNormalization.__module__
