"""What each rank of a `KerasEstimator` runs."""

import contextlib
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

import horovod.keras as hvd
from horovod.keras._flavour import FRAMEWORK, IS_KERAS_3, assign, keras, value_of
from horovod.keras._optimizer import build
from horovod.spark.common.columns import blank_rows
from horovod.spark.common.reader import Block, Reader
from horovod.spark.common.run import Outputs, Progress, Run
from horovod.spark.keras import pickling
from horovod.spark.keras.arrays import Layout
from horovod.spark.keras.joint import JointBatches

_PROGRESS_FILE = "horovod.json"  # In the archive of the checkpoint.


def _choose_device(run: Run) -> None:
    if FRAMEWORK == "torch":
        import torch

        if run.use_gpu and torch.cuda.is_available():
            torch.cuda.set_device(run.gpu_index())
        return
    import tensorflow as tf

    if gpus := tf.config.list_physical_devices("GPU"):
        own = [gpus[run.gpu_index()]] if run.use_gpu else []
        tf.config.set_visible_devices(own, "GPU")
        for gpu in own:
            tf.config.experimental.set_memory_growth(gpu, True)


def _layouts(run: Run, model: Any) -> tuple[Layout, Layout]:
    """Those of the inputs and of the labels."""
    params, rows = run.params, {name: one.shape for name, one in run.columns.items()}
    inputs = Layout.of_inputs(model, params.feature_cols, rows)
    blank = inputs.arrange(blank_rows(run.columns))
    return inputs, Layout.of_labels(model, params.label_cols, rows, params.label_shapes, blank)


def _feed(run: Run, layouts: tuple[Layout, Layout], reader: Reader, epochs: range) -> Any:
    """The batches of these epochs, in the form that the back end reads fastest."""
    params, (inputs, labels) = run.params, layouts

    def arrange(block: Block, leading: int) -> tuple[Any, ...]:
        data = inputs.arrange(block, leading), labels.arrange(block, leading)
        if (weights := block.get(params.sample_weight_col)) is None:
            return data
        return (*data, weights.reshape(weights.shape[:leading]))

    def blocks() -> Iterator[Block]:
        return (block for epoch in epochs for block in reader.epoch(epoch))

    if FRAMEWORK == "torch":
        from torch.utils.data import DataLoader, IterableDataset

        class Batches(IterableDataset[Any]):
            def __iter__(self) -> Iterator[Any]:
                for block in blocks():
                    for arrays in zip(*block.values(), strict=True):
                        yield arrange(dict(zip(block, arrays, strict=True)), 1)

        return DataLoader(Batches(), batch_size=None)
    import tensorflow as tf

    def spec(one: Any) -> Any:
        return tf.TensorSpec((None, None, *one.shape[2:]), tf.as_dtype(one.dtype))

    blank = {name: np.empty((1, 1, *one.shape), one.dtype) for name, one in reader.columns.items()}
    signature = tf.nest.map_structure(spec, arrange(blank, 2))
    # Python hands over a whole block, which TensorFlow cuts into batches.
    data = tf.data.Dataset.from_generator(
        lambda: (arrange(block, 2) for block in blocks()), output_signature=signature
    )
    return data.unbatch()


def _rate_of(optimizer: Any) -> Any:
    """The variable with the learning rate, or None if it has a schedule."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    rate = inner.learning_rate
    is_scheduled = callable(getattr(inner, "_learning_rate", None)) or not hasattr(rate, "assign")
    return None if is_scheduled else rate


@contextlib.contextmanager
def _unscaled(model: Any) -> Iterator[None]:
    """Divides the learning rate by the size while saving, so any number of ranks can resume."""
    if (rate := _rate_of(model.optimizer)) is None:
        yield
        return
    scaled = value_of(rate)
    assign(rate, scaled / hvd.size())
    yield
    assign(rate, scaled)


def _compiled(run: Run, outputs: Outputs) -> tuple[Any, tuple[Layout, Layout], Progress]:
    params, saved = run.params, None
    model = params.model
    optimizer = (
        model.optimizer if params.optimizer is None else keras.optimizers.get(params.optimizer)
    )
    if (rate := _rate_of(optimizer)) is not None:
        for callback in params.callbacks:
            if isinstance(callback, hvd.callbacks.LearningRateScheduleCallback):
                callback.initial_lr = float(value_of(rate)) * hvd.size()
    if outputs.checkpoint.exists():
        archive, known = outputs.checkpoint.read_bytes(), params.custom_objects
        model = pickling.restore_model(keras.__name__, archive, known)
        optimizer = model.optimizer
        with zipfile.ZipFile(outputs.checkpoint) as files:
            saved = files.read(_PROGRESS_FILE).decode()
    elif params.optimizer is not None and (state := pickling.optimizer_state(optimizer)):
        build(optimizer, model.trainable_variables)
        optimizer.set_weights(state)
    if (rate := _rate_of(optimizer)) is not None:
        assign(rate, value_of(rate) * hvd.size())
    optimizer = hvd.DistributedOptimizer(
        optimizer,
        compression=params.gradient_compression or hvd.Compression.none,
        backward_passes_per_step=params.backward_passes_per_step,
        average_aggregated_gradients=True,
    )
    layouts = _layouts(run, model)
    labels, metrics = layouts[1], params.metrics or None
    # Keras 2 applies a flat list of metrics to every output.
    if IS_KERAS_3 or any(isinstance(one, list | tuple) for one in params.metrics):
        metrics = labels.key(metrics)
    loss, loss_weights = labels.key(params.loss), labels.key(params.loss_weights)
    model.compile(optimizer, loss, loss_weights=loss_weights, metrics=metrics)
    return model, layouts, run.progress(saved)


class _Checkpoints(keras.callbacks.Callback):
    def __init__(self, run: Run, outputs: Outputs, progress: Progress) -> None:
        super().__init__()
        self._run, self._outputs, self._progress = run, outputs, progress

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        progress = self._progress
        progress.history.append({name: np.asarray(one).tolist() for name, one in logs.items()})
        if self.model.stop_training:
            progress.epochs = len(progress.history)
        if hvd.rank() == 0:
            with _unscaled(self.model):
                self.model.save(str(self._outputs.checkpoint))
            with zipfile.ZipFile(self._outputs.checkpoint, "a") as files:
                files.writestr(_PROGRESS_FILE, progress.to_json())
            self._outputs.publish(progress)


def train(run: Run, floatx: str) -> tuple[list[dict[str, Any]], bytes] | None:
    """Returns the history and the model's archive, on rank 0."""
    hvd.init()
    _choose_device(run)
    keras.backend.set_floatx(floatx)
    if (seed := run.framework_seed(0)) is not None:  # Layers draw their seeds as they are loaded.
        keras.utils.set_random_seed(seed)
    params = run.params
    with run.started(".keras") as outputs:
        model, layouts, progress = _compiled(run, outputs)
        floats = "float64" if "float64" in (floatx, model.dtype) else "float32"
        dtypes = {name: floats for name, one in run.columns.items() if "float" in one.dtype}
        training, validation = run.readers(progress, dtypes)

        for callback in params.callbacks:
            if isinstance(callback, keras.callbacks.TensorBoard):
                callback.log_dir = str(outputs.logs)
        best = params.checkpoint_callback if hvd.rank() == 0 else None
        if best is not None:
            name = "best.weights.h5" if best.save_weights_only else "best.keras"
            best.filepath = str(outputs.folder / name)
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            JointBatches(model, training, validation),
            *params.callbacks,
            *([] if best is None else [best]),
            _Checkpoints(run, outputs, progress),
        ]
        model.fit(
            _feed(run, layouts, training, progress.remaining),
            steps_per_epoch=training.steps,
            validation_data=validation and _feed(run, layouts, validation, range(1)),
            validation_steps=validation and validation.steps,
            initial_epoch=progress.remaining.start,
            epochs=progress.remaining.stop,
            callbacks=callbacks,
            shuffle=False,
            verbose=2 if params.verbose and hvd.rank() == 0 else 0,  # A line for each epoch.
        )
        if hvd.rank() != 0:
            return None
        outputs.publish(progress)
        if best is not None:
            if not (outputs.folder / name).exists():
                raise ValueError(
                    f"checkpoint_callback saved no model; it monitors {best.monitor!r}, and the "
                    f"metrics are {list(progress.history[-1])}"
                )
            model.load_weights(best.filepath)
        with _unscaled(model):
            return progress.history, pickling.to_archive(model)
