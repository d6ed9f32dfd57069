"""The loss and the optimizer that an estimator's parameters describe."""

import collections
import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import horovod.torch as hvd
from horovod.spark.common.columns import Column, require_columns
from horovod.spark.torch.tensors import Batch, as_list, reshaped, shapes_of

Loss = Callable[..., Tensor]

_BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss)
_FUNCTIONS_BY_CLASS = (nn.functional.cross_entropy, nn.functional.nll_loss)


def for_each_label(name: str, given: Any, labels: Sequence[str]) -> list[Any]:
    values = as_list(given)
    if len(values) not in (1, len(labels)):
        raise ValueError(f"{name} must have one entry, or one for each of {list(labels)}")
    return values * (len(labels) // len(values))


def optimizer_for(model: torch.nn.Module, optimizer: Any) -> Any:
    """The optimizer, or one like it if it was made for another model, as in a parameter grid."""
    own = set(model.parameters())
    if any(one in own for group in optimizer.param_groups for one in group["params"]):
        return optimizer
    if len(optimizer.param_groups) > 1:
        raise ValueError("the optimizer's groups have none of the model's parameters")
    like = object.__new__(type(optimizer))
    like.__setstate__(
        {"defaults": optimizer.defaults, "state": collections.defaultdict(dict), "param_groups": []}
    )
    settings = {k: v for k, v in optimizer.param_groups[0].items() if k != "param_names"}
    like.add_param_group(settings | {"params": list(model.parameters())})
    return like


def _is_pytorchs(loss: Loss) -> bool:
    return str(getattr(loss, "__module__", "")).startswith("torch.")


def _unreduced(loss: Loss) -> Loss:
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        copied: Any = copy.copy(loss)
        copied.reduction = "none"
        return copied  # type: ignore[no-any-return]
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind_partial(reduction="none")
    except TypeError:
        raise ValueError(
            f"sample_weight_col needs a loss that takes reduction='none', and {loss} does not"
        ) from None
    return functools.partial(loss, reduction="none")


def _joint_class_loss(loss: Loss, output: Tensor, classes: Tensor) -> Tensor:
    """This rank's part of a mean that divides by the classes' weights, and leaves out ignored ones.

    That divisor is the joint batch's. The result is scaled like a mean over this rank's rows.
    """
    counted = classes[classes != getattr(loss, "ignore_index", -100)]
    weight = getattr(loss, "weight", None)
    own = len(counted) if weight is None else weight[counted].sum().item()
    totals = torch.tensor([own, len(output)], dtype=torch.float64, device="cpu")
    divisor, rows = hvd.allreduce_(totals, name="estimator.class_weights", op=hvd.Sum).tolist()
    part: Tensor = _unreduced(loss)(output, classes).sum() * rows / (divisor * len(output))
    return part


class Objective:
    def __init__(self, params: Any, columns: Mapping[str, Column], **context: Any) -> None:
        """`context` is for the `loss_constructors`."""
        self._features, self._labels = params.feature_cols, params.label_cols
        self._weight = params.sample_weight_col
        names = [*self._features, *self._labels, *filter(None, [self._weight])]
        require_columns(names, list(columns), "the result of transformation_fn")
        rows = {name: column.shape for name, column in columns.items()}
        self._input_shapes = shapes_of(self._features, rows, params.input_shapes)
        self._label_shapes = shapes_of(self._labels, rows, params.label_shapes)
        self._has_label_shapes = bool(params.label_shapes)
        if makers := params.loss_constructors:
            makers = for_each_label("loss_constructors", makers, self._labels)
            self.losses = [make(model=params.model, **context) for make in makers]
        else:
            self.losses = for_each_label("loss", params.loss, self._labels)
        for name, loss in zip(self._labels, self.losses, strict=True):
            if columns[name].dtype == "object" and _is_pytorchs(loss):
                raise ValueError(
                    f"the label column {name!r} holds text or bytes, and the loss needs numbers; "
                    "cast it, or number its classes with Spark's StringIndexer"
                )
        self._takes_classes = [
            isinstance(loss, _BY_CLASS) or loss in _FUNCTIONS_BY_CLASS for loss in self.losses
        ]
        if self._weight:
            self.losses = list(map(_unreduced, self.losses))
        self._factors = params.loss_weights or [1 / len(self._labels)] * len(self._labels)

    def split(self, batch: Batch) -> tuple[list[Any], list[Any], Tensor | None]:
        """The inputs, the labels and the sample weights."""
        return (
            reshaped(batch, self._features, self._input_shapes),
            reshaped(batch, self._labels, self._label_shapes),
            batch[self._weight].flatten() if self._weight else None,
        )

    def match(self, outputs: Any, labels: list[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs as a list, and each label in the shape of its output if it has the size."""
        outputs = as_list(outputs)
        if len(outputs) < len(labels):
            raise ValueError(f"the model has {len(outputs)} outputs for the labels {self._labels}")
        if self._has_label_shapes:
            return outputs, labels
        return outputs, [
            label.reshape(output.shape) if _have_one_size(output, label) else label
            for output, label in zip(outputs, labels, strict=False)
        ]

    def __call__(self, outputs: list[Any], labels: list[Any], weights: Tensor | None) -> Tensor:
        terms: list[Tensor] = []
        for place, (label, factor) in enumerate(zip(labels, self._factors, strict=True)):
            output = outputs[place]
            is_class = self._takes_classes[place] and label.shape != output.shape
            function, target = self.losses[place], label.long() if is_class else label
            if is_class and weights is None and getattr(function, "reduction", "mean") == "mean":
                loss = _joint_class_loss(function, output, target)
            else:
                loss = function(output, target)
            if weights is not None:
                loss = (loss.reshape(len(weights), -1).mean(1) * weights).mean()
            terms.append(loss if factor == 1 else loss * factor)
        return functools.reduce(torch.add, terms)


def _have_one_size(output: Any, label: Any) -> bool:
    are_tensors = isinstance(output, Tensor) and isinstance(label, Tensor)
    return are_tensors and output.numel() == label.numel()
