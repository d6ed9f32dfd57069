"""Hooks a parameter, so that the native code knows what its `.grad` holds."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from horovod.common import _core
from horovod.torch import _internals
from horovod.torch._dtypes import NUMBERS
from horovod.torch._optim.checksums import has_sample, sample_of
from torch import Tensor
from torch.utils import dlpack

AUTOGRAD = _core.Autograd(
    _core.Bridge(Tensor, dlpack.to_dlpack, _internals.current_stream, NUMBERS),
    plain_class=Tensor,
    current_pass=_internals.current_pass,
    use_count=_internals.storage_use_count,
    copy_all=_internals.copy_all,
    mark_written=_internals.mark_written,
    sample_of=sample_of,
    has_sample=has_sample,
)


@contextlib.contextmanager
def _unfrozen(parameter: Tensor) -> Iterator[None]:
    """Lets a frozen parameter take hooks, which it keeps for when it is unfrozen."""
    was_trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    try:
        yield
    finally:
        parameter.requires_grad_(was_trainable)


_by_parameter: "weakref.WeakValueDictionary[int, Gradient]" = weakref.WeakValueDictionary()


class Gradient:
    """A parameter's gradient state, shared by all its optimizers, so nothing is reduced twice.

    It lives as long as one of those optimizers does, and removes its hooks when it is freed.
    """

    @classmethod
    def of(cls, parameter: Tensor) -> "Gradient":
        return _by_parameter.get(id(parameter)) or cls(parameter)

    def __init__(self, parameter: Tensor) -> None:
        _watch_swaps()
        _by_parameter[id(parameter)] = self
        self.parameter = parameter
        self.state = _core.Gradient(AUTOGRAD, parameter)
        self._hooks: dict[str, Any] = {}
        self._accumulator: Any = None  # Its hooks last only as long as it is kept.
        weakref.finalize(self, _retire, self.state, self._hooks).atexit = False
        self._watch_arrivals()

    def _can_have_gradient(self) -> bool:
        parameter = self.parameter
        return parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())

    def _watch_arrivals(self) -> None:
        with _internals.even_if_lazy():
            if self._can_have_gradient():
                with _unfrozen(self.parameter):
                    hook = self.parameter.register_post_accumulate_grad_hook(self.state.on_arrival)
                self._replace_hook("arrival", hook)

    def watch_additions(self) -> None:
        if self._can_have_gradient():
            with _unfrozen(self.parameter):
                self._accumulator = _internals.accumulator_of(self.parameter)
            self._replace_hook(
                "addition", self._accumulator.register_prehook(self.state.on_addition)
            )

    def _replace_hook(self, kind: str, hook: Any) -> None:
        if kind in self._hooks:
            self._hooks[kind].remove()
        self._hooks[kind] = hook

    def after_swap(self) -> None:
        self._watch_arrivals()
        _internals.reconnect_hooks(self.parameter)
        if "addition" in self._hooks:
            self.watch_additions()


def _retire(state: _core.Gradient, hooks: dict[str, Any]) -> None:
    for hook in hooks.values():
        hook.remove()
    state.retire()


@contextlib.contextmanager
def _around_swap(*tensors: Tensor) -> Iterator[None]:
    """Lets go of what would make PyTorch refuse the swap."""
    for tensor in tensors:
        if gradient := _by_parameter.get(id(tensor)):
            gradient._accumulator = None
    results = [
        (gradient.state, tensor, gradient.state.release_result(tensor))
        for tensor in filter(weakref.getweakrefcount, tensors)
        for gradient in list(_by_parameter.values())
        if gradient.state.keeps_result(tensor)
    ]
    try:
        yield
    finally:
        for state, tensor, is_changed in results:
            state.retake_result(tensor, is_changed)


def _after_swap(*tensors: Tensor) -> None:
    for tensor in tensors:
        if gradient := _by_parameter.get(id(tensor)):
            gradient.after_swap()


@functools.cache
def _watch_swaps() -> None:
    """Casting a module, or loading its state, may swap its tensors, and their hooks with them."""
    _internals.watch_swaps(_around_swap, _after_swap)
