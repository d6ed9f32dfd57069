"""From a DataFrame's columns to a Keras model's inputs."""

import contextlib
import math
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pyspark import TaskContext

from horovod.spark.common.columns import Array, Shape, batch_shape
from horovod.spark.common.prediction import Predict


def _by_column(tensors: Any, names: Sequence[str], what: str) -> list[Any]:
    """A functional model's inputs or outputs, in the order of their columns."""
    if isinstance(tensors, dict) and set(tensors) == set(names):
        return [tensors[name] for name in names]
    if isinstance(tensors, dict):
        raise ValueError(f"the model's {what} are {list(tensors)}, and the columns {list(names)}")
    listed = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    if len(listed) != len(names):
        raise ValueError(f"the model has {len(listed)} {what} for the columns {list(names)}")
    return listed


def _ends(model: Any, end: str) -> Any:
    """The model's `input` or `output`, or None if it has no graph, as a subclass has not."""
    listed = getattr(model, f"{end}s", None)
    if not listed:
        return None
    return listed if hasattr(model, "add") else getattr(model, end)  # A Sequential has only lists.


class Layout:
    """The shapes and the structure in which a model takes some columns."""

    def __init__(self, names: Sequence[str], shapes: list[Shape], is_dict: bool) -> None:
        self.names, self.shapes, self._is_dict = names, shapes, is_dict

    @classmethod
    def of_inputs(cls, model: Any, names: Sequence[str], rows: Mapping[str, Shape]) -> "Layout":
        if (inputs := _ends(model, "input")) is None:
            return cls(names, [(-1, *(rows[name] or (1,))) for name in names], False)
        pairs = zip(names, _by_column(inputs, names, "inputs"), strict=True)
        shapes = [batch_shape(name, rows[name], [None, *one.shape[1:]]) for name, one in pairs]
        return cls(names, shapes, isinstance(inputs, dict))

    @classmethod
    def of_labels(
        cls,
        model: Any,
        names: Sequence[str],
        rows: Mapping[str, Shape],
        wanted: Any,
        blank_inputs: Any,
    ) -> "Layout":
        """Shapes a label like its output if their sizes match. Class indices stay as they are."""
        outputs = _ends(model, "output")
        if not wanted and outputs is not None:
            shapes = [tuple(one.shape[1:]) for one in _by_column(outputs, names, "outputs")]
            wanted = [
                (-1, *shape)
                if None not in shape and math.prod(shape) == math.prod(rows[name])
                else None
                for name, shape in zip(names, shapes, strict=True)
            ]
        pairs = zip(names, wanted or [None] * len(names), strict=True)
        shapes = [batch_shape(name, rows[name], shape) for name, shape in pairs]
        if outputs is None and len(names) > 1:
            outputs = model(blank_inputs)  # A subclass shows its structure only when it is called.
            if isinstance(outputs, dict):
                _by_column(outputs, names, "outputs")
        return cls(names, shapes, isinstance(outputs, dict))

    def key(self, values: Any) -> Any:
        """Names a list's entries, since Keras would pair them with a dict's keys by alphabet."""
        is_listed = isinstance(values, list | tuple) and len(values) == len(self.names)
        return dict(zip(self.names, values, strict=True)) if self._is_dict and is_listed else values

    def arrange(self, arrays: Mapping[str, Array], leading: int = 1) -> Any:
        """The first `leading` axes of each array stay as they are."""
        values = [
            arrays[name].reshape(*arrays[name].shape[:leading], *shape[1:])
            for name, shape in zip(self.names, self.shapes, strict=True)
        ]
        if self._is_dict:
            return dict(zip(self.names, values, strict=True))
        return values[0] if len(values) == 1 else tuple(values)


def load_predictor(
    pickled: bytes, names: list[str], labels: list[str], variables: dict[str, str]
) -> Predict:
    if TaskContext.get() is not None:  # The driver's Keras is already set up.
        os.environ.update(variables)
        if variables["KERAS_BACKEND"] == "tensorflow":
            import tensorflow as tf

            # Each task would take all of a GPU's memory. It is too late if a UDF has used one.
            with contextlib.suppress(RuntimeError):
                tf.config.set_visible_devices([], "GPU")
    model = pickle.loads(pickled)

    def predict(arrays: dict[str, Array]) -> list[Array]:
        layout = Layout.of_inputs(model, names, {k: v.shape[1:] for k, v in arrays.items()})
        outputs = model.predict_on_batch(layout.arrange(arrays))
        return list(map(np.asarray, _by_column(outputs, labels, "outputs")))

    return predict
