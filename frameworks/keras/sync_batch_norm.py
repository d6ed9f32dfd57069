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
    def _moments(self, inputs: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        if backend.is_saving():  # A SavedModel must load without our ops.
            return super()._moments(inputs, *arguments, **keywords)  # type: ignore[no-any-return]
        if IS_KERAS_3:
            mean, variance = backend.moments(inputs, self._reduction_axes, *arguments, **keywords)
            return keras.ops.reshape(mean, [-1]), keras.ops.reshape(variance, [-1])
        return self._moments_for_keras_2(inputs, *arguments, **keywords)

    def _moments_for_keras_2(
        self, inputs: Any, reduction_axes: Any, keep_dims: bool, mask: Any = None
    ) -> tuple[Any, Any]:
        mean, variance = backend.moments(inputs, reduction_axes, mask)
        if keep_dims:
            return mean, variance
        return keras.backend.flatten(mean), keras.backend.flatten(variance)


# Keras loads a layer by its registered name if it knows that, and otherwise by module and class
# name. So without this library, a saved model loads with plain batch normalization.
keras.utils.register_keras_serializable("horovod", "SyncBatchNormalization")(SyncBatchNormalization)
SyncBatchNormalization.__name__ = "BatchNormalization"
SyncBatchNormalization.__module__ = keras.layers.BatchNormalization.__module__
