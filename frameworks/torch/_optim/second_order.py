"""Makes a reduced gradient or loss differentiable, as that of one process would be.

Its derivative is the reduction of the ranks' own. After `backward()` the exchange does that, as for
any gradient. `torch.autograd.grad` passes no accumulator, so there a hook on each parameter does.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from horovod.common.constants import ALLREDUCE, YIELDING, Average, Max, Sum
from horovod.common.exceptions import HorovodMismatchError, OperationWithdrawn
from horovod.torch import _internals
from horovod.torch._functional import FunctionalCall, run
from horovod.torch._optim.options import Options
from torch import Tensor

Named = Callable[[], list[tuple[str, Tensor]]]


class _Origin(NamedTuple):
    name: str
    named: Named
    options: Options


def _reduce(tensors: Sequence[Tensor], name: str, op: int, options: Options) -> list[Tensor]:
    try:
        return run(
            FunctionalCall(ALLREDUCE, name, options.process_set, op, flags=YIELDING), tensors
        )
    except OperationWithdrawn as reason:
        raise HorovodMismatchError(
            f"{reason}; every rank must differentiate a reduced gradient or loss in the same way, "
            "with respect to the same parameters"
        ) from None


def _joint(own: Sequence[Tensor], name: str, origin: _Origin) -> Sequence[Tensor]:
    """The ranks' derivatives combined by the optimizer's op, and differentiable in turn."""
    op = Sum if origin.options.op == Sum else Average
    results = _reduce([one.detach() for one in own], name, op, origin.options)
    joint: Sequence[Tensor] = _Reduced.apply(origin, results, *own)
    return joint


class _Captures:
    """Reduces the gradients that one call of `torch.autograd.grad` returns.

    Autograd holds the only reference, so the hooks go even if the pass raises.
    """

    def __init__(self) -> None:
        self._hooks: dict[int, Any] = {}
        weakref.finalize(self, _Captures._remove, self._hooks)

    @staticmethod
    def _remove(hooks: dict[int, Any]) -> None:
        while hooks:
            hooks.popitem()[1].remove()

    def end(self) -> None:
        self._remove(self._hooks)

    def add(self, parameter: Tensor, name: str, origin: _Origin) -> None:
        own_pass = _internals.current_pass()

        def reduce(grad: Tensor | None) -> Tensor | None:
            if grad is None or _internals.current_pass() != own_pass:
                return None
            return _joint([grad], name, origin)[0]

        if id(parameter) not in self._hooks:
            self._hooks[id(parameter)] = parameter.register_hook(reduce)


_by_pass: weakref.WeakValueDictionary[int, _Captures] = weakref.WeakValueDictionary()


def _require_same(
    own: Sequence[Tensor], means: Sequence[Tensor], name: str, options: Options
) -> None:
    # Not bit for bit: a GPU's kernels need not be deterministic.
    pairs = zip(own, means, strict=True)
    differs = any((mine - mean).norm() > 0.02 * mean.norm() for mine, mean in pairs)
    if _reduce([torch.tensor([differs], device="cpu")], name, Max, options)[0]:
        raise HorovodMismatchError(
            f"{name}: the ranks multiply the reduced gradients by different vectors, so their "
            "products cannot be those of one process; draw random vectors from a generator that "
            "has the same seed on every rank"
        )


class _Spread(torch.autograd.Function):
    """Hands a value that the ranks share to each rank's own graph. It is `_Reduced`'s adjoint."""

    @staticmethod
    def forward(ctx: Any, origin: _Origin, *shared: Tensor) -> tuple[Tensor, ...]:
        ctx.origin = origin
        return tuple(_reduce(shared, origin.name, Average, origin.options))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_joint(incoming, f"{ctx.origin.name}.spread", ctx.origin)


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, origin: _Origin, results: list[Tensor], *own: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.origin = origin
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        name, named, options = origin = ctx.origin
        means = _Spread.apply(origin, *incoming)
        if captured := [(key, p) for key, p in named() if _internals.is_captured(p)]:
            _require_same(incoming, means, name, options)
            if (captures := _by_pass.get(_internals.current_pass())) is None:
                captures = _by_pass[_internals.current_pass()] = _Captures()
                _internals.at_end_of_pass(captures.end)
            for key, parameter in captured:
                captures.add(parameter, f"{name}.{key}", origin)
        return None, None, *means


def join_graphs(
    pairs: Sequence[tuple[Tensor, Tensor]], name: str, named: Named, options: Options
) -> tuple[Tensor, ...]:
    own, results = zip(*pairs, strict=True)
    origin = _Origin(f"{name}.second_order", named, options)
    with torch.enable_grad():
        joined: tuple[Tensor, ...] = _Reduced.apply(origin, list(results), *own)
    return joined
