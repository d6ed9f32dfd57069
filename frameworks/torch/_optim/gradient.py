"""What one parameter's `.grad` holds: this rank's own values, or the result of a reduction."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Final, Protocol

import torch
from horovod.torch._internals import accumulator_of, even_if_lazy, version_of
from horovod.torch._optim.checksums import Sample, has_sample, sample_of
from torch import Tensor

# What a `.grad` holds. Plain ints, because an Enum is slow to read, and each step reads hundreds.
ABSENT: Final = 0  # There is none.
FINAL: Final = 1  # A result, as the last exchange left it.
EDITED: Final = 2  # Made from a result, as by clipping. Final too, if every rank did the same.
LOCAL: Final = 3  # It has yet to be reduced.


class Owner(Protocol):
    def gradient_arrived(self, gradient: "Gradient") -> None: ...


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
        _by_parameter[id(parameter)] = self
        self.parameter = parameter
        self.owners: list[weakref.ref[Owner]] = []  # The last live owner is told of arrivals.
        self.arrived = False  # Autograd has added to it since the last exchange.
        self._result: weakref.ref[Tensor] | None = None  # The tensor that held the last result,
        self._version = 0  # its version then,
        self._stepped = False  # and whether the optimizer has used it since.
        self._sample: Sample = 0  # A sample of its values after that step, if `_weight` is not 1.
        self._by_hand = False  # The script, not autograd, made this rank's part of it.
        # If every rank scales a result by this factor, reducing it again leaves it unchanged.
        self._weight = 1.0
        self._accumulator: tuple[object, Any] | None = None
        with even_if_lazy():
            if parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex()):
                self._watch_arrivals()

    def _watch_arrivals(self) -> None:
        reference = weakref.ref(self)

        def arrived(parameter: Tensor) -> None:
            self = reference()
            if self is not None:
                self.arrived = True
                owner = (self.owners and self.owners[-1]()) or self.owner()
                if owner is not None:
                    owner.gradient_arrived(self)

        with _unfrozen(self.parameter):
            hook = self.parameter.register_post_accumulate_grad_hook(arrived)
        weakref.finalize(self, hook.remove).atexit = False

    def _watch_additions(self) -> None:
        """Scales a result by `_weight` just before autograd adds local values to it."""
        kind = (self.parameter.dtype, self.parameter.device)  # A change replaces the accumulator.
        if not self.parameter.is_leaf or (self._accumulator and self._accumulator[0] == kind):
            return
        reference = weakref.ref(self)

        def adding(_: object) -> None:
            self = reference()
            if self is not None and self._weight != 1 and self._holds_result():
                assert self.parameter.grad is not None
                with torch.no_grad():
                    self.parameter.grad.mul_(self._weight)
                self.arrived = True

        with _unfrozen(self.parameter):
            accumulator = accumulator_of(self.parameter)
        weakref.finalize(self, accumulator.register_prehook(adding).remove).atexit = False
        self._accumulator = kind, accumulator

    def owner(self) -> Owner | None:
        while self.owners:
            owner = self.owners[-1]()
            if owner is not None:
                return owner
            self.owners.pop()
        return None

    def disown(self, owner: Owner) -> None:
        self.owners = [other for other in self.owners if other() not in (owner, None)]

    def claim(self, owner: Owner) -> None:
        self.disown(owner)
        self.owners.append(weakref.ref(owner))

    def _holds_result(self) -> bool:
        # A tensor that replaced the result before the step is assumed to be computed from it.
        if self.arrived or self._result is None or self.parameter.grad is None:
            return False
        return not self._stepped or self._result() is self.parameter.grad

    def state(self, grad: Tensor) -> int:
        """What `grad`, the parameter's present gradient, holds."""
        if self.arrived or self._result is None:
            return LOCAL
        if self._result() is not grad or version_of(grad) != self._version:
            return LOCAL if self._stepped else EDITED
        # A write through `.data` leaves no trace, so where one is likely the values are checked.
        if self._stepped and self._weight != 1 and not has_sample(grad, self._sample):
            return LOCAL
        return EDITED if self._stepped or self._by_hand else FINAL

    def was_zeroed(self) -> bool:
        """Whether the last result has since been filled with zeros."""
        grad = self.parameter.grad
        return grad is not None and version_of(grad) != self._version and not grad.any()

    def keeps_result(self) -> bool:
        """Whether the last result, perhaps added to, is still there."""
        grad = self.parameter.grad
        return grad is not None and self._result is not None and self._result() is grad

    def contribution(self, grad: Tensor) -> Tensor:
        """What this rank puts into a reduction for `grad`, which is left as it is."""
        if self._weight != 1 and self.state(grad) != LOCAL:
            return grad.detach() * self._weight
        return grad

    def mark_final(self, weight: float) -> None:
        grad = self.parameter.grad
        assert grad is not None
        self._by_hand = not self.arrived and (self._by_hand or self._result is None)
        self.arrived = self._stepped = False
        self._result = weakref.ref(grad)
        self._version = version_of(grad)
        self._weight = weight
        if weight != 1:
            self._watch_additions()

    def mark_stepped(self) -> None:
        grad = self.parameter.grad
        if grad is not None:
            self._version = version_of(grad)  # Some optimizers modify the gradient.
            self._sample = sample_of(grad) if self._weight != 1 else 0
        self._stepped = True

    def mark_cleared(self) -> None:
        self.arrived = False
        self._result = None
