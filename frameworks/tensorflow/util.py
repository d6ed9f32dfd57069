"""Horovod's half-private helpers, which copies of its optimizer and other libraries call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from horovod.common.arguments import GradientOptions, read_groups
from horovod.common.constants import Average
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow._internals import unconverted
from horovod.tensorflow._optim.updater import Updater

_executing_eagerly = tf.executing_eagerly
_make_subgraph = tf.function


def _cache(f: Callable[..., Any]) -> Callable[..., Any]:
    """Remembers results, those of eager mode apart from those of graphs."""
    cached = functools.cache(lambda _, *arguments: f(*arguments))
    return lambda *arguments: cached(tf.executing_eagerly(), *arguments)


def vars_to_refs(vars: Any) -> Any:
    """Nested lists of variables, as nested tuples that can be hashed."""
    return tuple(map(vars_to_refs, vars)) if isinstance(vars, list) else vars.ref()


def refs_to_vars(refs: Any) -> Any:
    """Undoes `vars_to_refs`."""
    return list(map(refs_to_vars, refs)) if isinstance(refs, tuple) else refs.deref()


def _make_allreduce_grads_fn(
    name: str,
    device_dense: str,
    device_sparse: str,
    compression: Any,
    sparse_as_dense: bool,
    op: int,
    gradient_predivide_factor: float = 1.0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[..., list[Any]]:
    """A function that reduces a list of gradients. Where one is None, so is its result."""
    factor = gradient_predivide_factor if op == Average else 1.0
    options = GradientOptions(
        compression, op, factor, sparse_as_dense, read_groups(groups, 0), process_set, device_dense,
        device_sparse,
    )  # fmt: skip
    updater = Updater(options, has_sparse_kernels=False)

    @unconverted
    def allreduce_grads(
        grads: Sequence[Any], vars: Sequence[Any] | None = None, use_generic_names: bool = False
    ) -> list[Any]:
        pairs = zip(grads, map(_like, grads) if vars is None else vars, strict=True)
        present = [(gradient, source) for gradient, source in pairs if gradient is not None]
        results = iter(updater.reduce(*zip(*present, strict=True)) if present else ())
        return [None if gradient is None else next(results) for gradient in grads]

    return allreduce_grads


def _like(gradient: Any) -> Any:
    """Stands for a gradient's source, of which only the dtype and the shape of a row are needed."""
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
