"""Finds the closure among `step()`'s arguments, and makes it evaluate the joint batch."""

import copy
import dataclasses
import functools
import inspect
from collections import UserDict
from collections.abc import Callable
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from horovod.common.constants import Average, Sum
from horovod.torch._internals import never_compiled, tree_flatten, tree_unflatten
from horovod.torch._optim.options import Options
from horovod.torch.mpi_ops import allreduce_
from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Found(NamedTuple):
    place: int | str  # Its position or its keyword.
    function: Callable[..., Any]
    is_certain: bool  # If not, only what it does when called shows whether it is a closure.

    def replaced(self, args: tuple[Any, ...], kwargs: dict[str, Any], new: Any) -> Arguments:
        if isinstance(self.place, str):
            return args, kwargs | {self.place: new}
        return (*args[: self.place], new, *args[self.place + 1 :]), kwargs


@functools.cache
def _positional_names(optimizer_class: Any) -> list[str]:
    parameters = list(inspect.signature(optimizer_class.step).parameters.values())[1:]
    return [
        one.name
        for one in parameters
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
    ]


@never_compiled
def find_closure(
    optimizer_class: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Found | None:
    names = _positional_names(optimizer_class)
    given: list[tuple[int | str, str, Any]] = [
        (index, names[index] if index < len(names) else "", value)
        for index, value in enumerate(args)
    ]
    given += [(key, key, value) for key, value in kwargs.items()]
    for place, name, value in given:
        if "closure" in name and callable(value):
            return Found(place, value, is_certain=True)
    for place, name, value in given:
        if callable(value) and not isinstance(value, torch.nn.Module | type):
            # A subclass's `step(self, *args)` mostly passes them on to one of PyTorch's.
            return Found(place, value, place == 0 and (not name or "loss" in name))
    return None


class Reducing(Protocol):
    options: Options
    passes_begun: int
    must_reduce_each_pass: bool

    @property
    def name(self) -> str: ...
    def synchronize(self) -> None: ...
    def joined(self, *pairs: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]: ...


def _is_loss(value: object, is_first: bool) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and (value.numel() == 1 if is_first else value.dim() == 0)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # From NumPy.
        value = value.item()
    return isinstance(value, Real) and not isinstance(value, bool if is_first else Integral)


class JointClosure:
    """Reduces the gradients and the losses after each call: a line search needs them to match."""

    def __init__(self, closure: Callable[..., Any], reducer: Reducing, is_certain: bool) -> None:
        self.__wrapped__, self._reducer, self._is_certain = closure, reducer, is_certain

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reducer = self._reducer
        passes, before = reducer.passes_begun, reducer.must_reduce_each_pass
        reducer.must_reduce_each_pass = False
        try:
            result = self.__wrapped__(*args, **kwargs)
        finally:
            reducer.must_reduce_each_pass = before
        return self._joint(result, reducer.passes_begun != passes)

    @never_compiled
    def _joint(self, result: Any, has_run_a_pass: bool) -> Any:
        is_record = dataclasses.is_dataclass(result) or isinstance(
            result, SimpleNamespace | UserDict
        )
        if is_record and hasattr(result, "__dict__") and not isinstance(result, dict | type):
            record = copy.copy(result)
            vars(record).update(self._joint(dict(vars(result)), has_run_a_pass))
            return record
        leaves, structure = tree_flatten(result)
        losses = {i: leaf for i, leaf in enumerate(leaves) if _is_loss(leaf, i == 0)}
        has_graph = [i for i, loss in losses.items() if getattr(loss, "requires_grad", False)]
        # It stays a closure, since a line search may go on to call it with no gradients.
        self._is_certain |= has_run_a_pass or bool(has_graph)
        if not self._is_certain:
            return result
        reducer, options = self._reducer, self._reducer.options
        reducer.synchronize()
        # A rank that has no loss in this step adds a zero.
        own = [float(x.detach() if isinstance(x, Tensor) else x) for x in losses.values()] or [0.0]
        joint = torch.tensor(own, dtype=torch.float64, device="cpu")
        op = Sum if options.op == Sum else Average
        allreduce_(joint, name=f"{reducer.name}.loss", op=op, process_set=options.process_set)
        for (i, loss), value in zip(losses.items(), joint.tolist(), strict=False):
            leaves[i] = torch.full_like(loss, value) if isinstance(loss, Tensor) else value
        for i in has_graph:
            (leaves[i],) = reducer.joined((losses[i], leaves[i]))
        return tree_unflatten(leaves, structure) if losses else result
