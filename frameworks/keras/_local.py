"""Lets an optimizer's decisions see all ranks' local variables, as one process would.

A loss scaler skips a step if any gradient is not finite, and `global_clipnorm` scales by the norm
of all. With local variables, each rank would decide differently and the replicas would drift. So
each decision is shown one more gradient, a scalar that stands for all ranks' local ones.

A rank cannot know whether another has local variables, so it always takes part. If it has none,
its term depends on nothing, and is summed while the step is being computed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from horovod.common.arguments import identity_of
from horovod.keras._flavour import backend
from horovod.keras._state import optimizers_in

Method = Callable[..., Any]


@contextlib.contextmanager
def _overriding(owner: Any, name: str, override: Method) -> Iterator[None]:
    """`override` gets the plain method first. Keras's `__setattr__` would track it."""
    attributes = vars(owner)
    own = attributes.get(name)
    attributes[name] = functools.partial(override, getattr(owner, name))
    try:
        yield
    finally:
        attributes.pop(name) if own is None else attributes.update({name: own})


def _clip(clip: Method, gradients: Sequence[Any], are_local: list[bool], total: Method) -> Any:
    """`clip` is the optimizer's own clipping. It gets the same list on every rank."""
    pairs = list(zip(gradients, are_local, strict=True))
    shared = [gradient for gradient, is_local in pairs if not is_local]
    local = [gradient for gradient, is_local in pairs if is_local]
    norm = backend.cast_like(total(local, lambda g: g * g) ** 0.5, (shared or local)[0])
    *clipped, after = clip([*shared, norm])
    results = iter(clipped)
    return [backend.scaled(g, after, norm) if is_local else next(results) for g, is_local in pairs]


class Decisions:
    """One step's. It is made outside any branch, since ranks may trace different branches."""

    def __init__(self, optimizer: Any, updater: Any, variables: list[Any]) -> None:
        family = optimizers_in(optimizer) if updater.options.takes_part() else []
        self._scalers = [one for one in family if _loss_scale_check(one)]
        self._clippers = [
            one
            for one in family
            if vars(one).get("global_clipnorm") or vars(one).get("_global_clipnorm")
        ]
        self._variables = variables
        if self._scalers or self._clippers:
            self._total = backend.Totals(updater.options.process_set)
            pairs = zip(variables, updater.are_local(variables), strict=True)
            self._local = {identity_of(variable) for variable, is_local in pairs if is_local}

    def _are_local(self, variables: Sequence[Any]) -> list[bool]:
        return [identity_of(variable) in self._local for variable in variables]

    @contextlib.contextmanager
    def shared(self, gradients: list[Any]) -> Iterator[None]:
        """Surrounds the optimizer's step on these final gradients."""
        given = [(g, v) for g, v in zip(gradients, self._variables, strict=True) if g is not None]
        with contextlib.ExitStack() as stack:
            if self._scalers:
                local = [gradient for gradient, v in given if identity_of(v) in self._local]
                zero_or_nan = self._total("finite", local, backend.zero_if_finite)
            for scaler in self._scalers:
                owner, name = _loss_scale_check(scaler)
                check = _overriding(owner, name, lambda plain, grads: plain([*grads, zero_or_nan]))
                stack.enter_context(check)
            for number, optimizer in enumerate(self._clippers):
                total = functools.partial(self._total, f"norm {number}")
                for name, override in self._clipping(optimizer, given, total).items():
                    stack.enter_context(_overriding(optimizer, name, override))
            yield

    def _clipping(self, optimizer: Any, given: list[Any], total: Method) -> dict[str, Method]:
        def clip_pairs(plain: Method, pairs: Any) -> Any:
            gradients, variables = zip(*pairs, strict=True)

            def clip(values: list[Any]) -> list[Any]:
                return [value for value, _ in plain([(value, None) for value in values])]

            clipped = _clip(clip, gradients, self._are_local(variables), total)
            return list(zip(clipped, variables, strict=True))

        if hasattr(optimizer, "_global_clipnorm_fn"):  # Keras 2's `legacy`.
            return {"_global_clipnorm_fn": clip_pairs}

        # `_clip_gradients` is not given the variables, but a method that is called before it is.
        variables: list[Any] = []

        def backend_apply_gradients(plain: Method, grads: Any, trainable_variables: Any) -> Any:
            variables[:] = trainable_variables
            return plain(grads, trainable_variables)

        def build(plain: Method, var_list: Any) -> Any:
            has_gradient = {identity_of(variable) for _, variable in given}
            variables[:] = [one for one in var_list if identity_of(one) in has_gradient]
            return plain(var_list)

        def clip_gradients(plain: Method, grads: Any) -> Any:
            are_local = self._are_local(variables) if self._local else [False] * len(grads)
            clipped = _clip(plain, grads, are_local, total)
            # Keras 3's clipping makes a sparse gradient dense, which changes a lazy step.
            is_dense = hasattr(optimizer, "apply")
            pairs = zip(clipped, are_local, strict=True)
            return [backend.dense(g) if is_local and is_dense else g for g, is_local in pairs]

        if hasattr(optimizer, "apply"):
            overrides = {"_backend_apply_gradients": backend_apply_gradients}
            return overrides | {"_clip_gradients": clip_gradients}
        return {"build": build, "_clip_gradients": clip_gradients}


def _loss_scale_check(optimizer: Any) -> tuple[Any, ...]:
    """The object and the method that look for infinities, if it is a dynamic LossScaleOptimizer."""
    if hasattr(type(optimizer), "check_finite"):
        return optimizer, "check_finite"
    scale = vars(optimizer).get("_loss_scale")
    return (scale, "update") if hasattr(scale, "update") else ()
