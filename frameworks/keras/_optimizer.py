"""Makes an optimizer of Keras 3, of Keras 2, or of Keras 2's `legacy` reduce its gradients.

The wrapper shares the optimizer's `__dict__`, so its slots, step count and schedule stay as they
are. It reports the optimizer's class as its `__class__`, so Keras saves a plain optimizer.
"""

import copy
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

from horovod.common.arguments import GradientOptions
from horovod.common.constants import Adasum
from horovod.keras._flavour import backend, keras, unconverted


class _ThreadState(threading.local):
    is_applying = False  # The gradients are reduced, so an inner wrapper only passes them on.


_state = _ThreadState()


def _update(updater: Any, gradients: Any, variables: Any, apply: Callable[[list[Any]], Any]) -> Any:
    def apply_final(final: list[Any]) -> Any:
        _state.is_applying = True
        try:
            return apply(final)
        finally:
            _state.is_applying = False

    if updater is None or _state.is_applying or not variables:
        return apply(list(gradients))
    return updater.update(list(gradients), variables, apply_final)


def build(optimizer: Any, variables: list[Any]) -> None:
    """Creates the optimizer's slots, if it has none yet."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(optimizer, "apply"):
        if not optimizer.built:
            optimizer.build(variables)
            optimizer.built = True
    elif hasattr(inner, "_create_all_weights"):
        inner._create_all_weights(variables)
    elif not getattr(inner, "_built", False):
        inner.build(variables)


def _updater_of(optimizer: Any) -> Any:
    """The updater of this optimizer, or of the one inside a LossScaleOptimizer; or None."""
    for one in optimizer, getattr(optimizer, "inner_optimizer", None):
        if (updater := getattr(type(one), "_horovod_updater", None)) is not None:
            return updater
    return None


def _reducing_apply(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Keras 3's `apply`."""

    @unconverted
    @functools.wraps(plain)
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        updater = _updater_of(self)
        if updater is None or len(grads) == 0 or (trainable_variables is None and not self.built):
            return plain(self, grads, trainable_variables)
        variables = list(
            self._trainable_variables if trainable_variables is None else trainable_variables
        )
        build(self, variables)  # Now, since variables cannot be created inside a tf.cond.
        _update(updater, grads, variables, lambda final: plain(self, final, variables))
        return None

    return apply


def _reducing_apply_gradients(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Keras 2's `apply_gradients`."""

    @unconverted
    @functools.wraps(plain)
    def apply_gradients(self: Any, grads_and_vars: Any, *arguments: Any, **keywords: Any) -> Any:
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]
        is_reduced = keywords.get("skip_gradients_aggregation") or not keywords.get(
            "experimental_aggregate_gradients", True
        )

        def apply(final: list[Any]) -> Any:
            return plain(self, list(zip(final, variables, strict=True)), *arguments, **keywords)

        updater = None if is_reduced else _updater_of(self)
        return _update(updater, [gradient for gradient, _ in pairs], variables, apply)

    return apply_gradients


def _reducing_compute(plain: Callable[..., Any], updater: Any) -> Callable[..., Any]:
    """Wraps Keras 2's `compute_gradients`, so that a script clips reduced gradients."""

    @unconverted
    @functools.wraps(plain)
    def compute(self: Any, *arguments: Any, **keywords: Any) -> Any:
        pairs = plain(self, *arguments, **keywords)
        variables = [variable for _, variable in pairs]
        reduced = updater.reduce([gradient for gradient, _ in pairs], variables)
        return list(zip(reduced, variables, strict=True))

    return compute


def _reducing_get_gradients(plain: Callable[..., Any], updater: Any) -> Callable[..., Any]:
    """Wraps a `legacy` optimizer's `get_gradients`, which v1 graphs use."""

    @functools.wraps(plain)
    def get_gradients(self: Any, loss: Any, params: Any) -> Any:
        return updater.reduce(plain(self, loss, params), list(params))

    return get_gradients


@functools.cache
def _patch_loss_scalers(package: Any) -> None:
    """Makes LossScaleOptimizer reduce the gradients before it checks that they are finite.

    `compile()` puts one around our wrapper, and all ranks must skip the same steps. Around any
    other optimizer, it is unchanged.
    """
    scaler = package.mixed_precision.LossScaleOptimizer
    if hasattr(scaler, "apply"):
        scaler.apply = _reducing_apply(scaler.apply)
        return
    for kind in scaler.__subclasses__():
        kind.apply_gradients = _reducing_apply_gradients(kind.apply_gradients)


def _package_of(optimizer: Any) -> Any:
    """The Keras package that the optimizer comes from, which need not be `tf.keras`."""
    for kind in type(optimizer).__mro__:
        name = kind.__module__.partition(".")[0]
        if name in ("keras", "tf_keras") and hasattr(optimizer, "apply_gradients"):
            return keras if name == keras.__name__ else __import__(name)
    raise ValueError(
        f"optimizer is a {type(optimizer).__name__}; it must be one of Keras's, or of tf.compat.v1"
    )


def distribute(optimizer: Any, options: GradientOptions) -> Any:
    optimizer = getattr(type(optimizer), "_horovod_plain", optimizer)
    _patch_loss_scalers(_package_of(optimizer))
    if options.op == Adasum:
        raise ValueError("op is Adasum, which Keras's optimizers do not take; use Average or Sum")
    base, updater = type(optimizer), backend.Updater(options)
    members: dict[str, Any] = {
        "__class__": property(lambda _: base),
        "__module__": base.__module__,
        "__deepcopy__": lambda _, memo: distribute(*copy.deepcopy((optimizer, options), memo)),
        "__reduce_ex__": lambda _, protocol: (distribute, (optimizer, options)),
        "_horovod_plain": optimizer,
        "_horovod_updater": updater,
        "register_local_var": lambda _, var: options.local_variables.append(var),
    }
    if hasattr(base, "apply"):
        members["apply"] = _reducing_apply(base.apply)
    else:
        members["apply_gradients"] = _reducing_apply_gradients(base.apply_gradients)
        name = "compute_gradients" if hasattr(base, "compute_gradients") else "_compute_gradients"
        members[name] = _reducing_compute(getattr(base, name), updater)
        if hasattr(base, "get_gradients"):
            members["get_gradients"] = _reducing_get_gradients(base.get_gradients, updater)
    subclass = types.new_class(base.__name__, (base,), None, lambda body: body.update(members))
    wrapper: Any = object.__new__(subclass)
    object.__setattr__(wrapper, "__dict__", optimizer.__dict__)
    return wrapper
