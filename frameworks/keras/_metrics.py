"""Averages an epoch's metrics over the ranks."""

from typing import Any

import numpy as np

from horovod.common.collectives import gather_by_rank
from horovod.common.constants import WITHOUT_JOINED
from horovod.common.process_sets import global_process_set
from horovod.keras._flavour import value_of

_NAME = "MetricAverageCallback"


def sample_counts(model: Any) -> dict[str, float]:
    """How many samples each of the model's means has had, or the sum of their weights."""
    metrics = list(model.metrics)
    for metric in metrics:
        metrics += getattr(metric, "metrics", ())  # Keras 3 has the compiled metrics inside one.
    means = [metric for metric in metrics if hasattr(getattr(metric, "count", None), "assign")]
    return {mean.name: float(np.mean(value_of(mean.count))) for mean in means}


def _count_for(name: str, counts: dict[str, float]) -> float | None:
    """What is not a mean, such as an AUC, goes by the loss's samples."""
    loss = "val_loss" if name.startswith("val_") else "loss"
    return counts.get(name, counts.get(loss))


def average(logs: dict[str, Any], counts: dict[str, float] | None) -> None:
    """In place. Each rank weighs the same if there are no `counts`, and a joined rank nothing."""
    values = {name: np.asarray(value) for name, value in logs.items()}
    own = {
        name: (value, 1.0 if counts is None else _count_for(name, counts))
        for name, value in values.items()
        if value.dtype.kind in "biuf"
    }
    everyones = gather_by_rank(own, _NAME, global_process_set, WITHOUT_JOINED).values()
    for name in dict.fromkeys(name for theirs in everyones for name in theirs):
        pairs = [theirs[name] for theirs in everyones if name in theirs]
        pairs = [(value, weight) for value, weight in pairs if weight != 0]
        if not pairs or any(weight is None for _, weight in pairs):
            raise ValueError(
                f"{_NAME} cannot tell how many samples '{name}' is of; in train_step and "
                f"test_step, update a keras.metrics.Mean of that name, or one named 'loss', with "
                "the batch's size as its sample_weight"
            )
        found, weights = zip(*pairs, strict=True)
        mean = np.average(np.asarray(found, np.float64), 0, weights)
        logs[name] = mean if mean.ndim else float(mean)
