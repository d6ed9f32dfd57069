"""Calls Python on the script's thread just before a graph runs. It uses TensorFlow's private API.

The graph gains no op, so XLA compiles it and a SavedModel holds it as before.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from horovod.tensorflow._internals import current_graph, is_saving, outside_control_flow
from tensorflow.python.client.session import BaseSession


@functools.lru_cache(256)
def _constant(value: int | tuple[int, ...]) -> Any:
    with tf.init_scope(), tf.device("CPU"):
        return tf.constant(value)


def before_each_call(
    key: object, hook: Callable[[], int | tuple[int, ...]], length: int | None = None
) -> Any:
    """Gives the function that is being traced an input, which `hook` computes for each call.

    It is a number, or `length` of them; zeros where no hook can run. If another function calls this
    one, the input passes to that. The outermost function calls one hook for each `key`, once.
    """
    zeros = 0 if length is None else (0,) * length

    def value() -> Any:
        if is_saving():
            return _constant(zeros)
        if tf.executing_eagerly():
            return _constant(hook())
        if tf.compat.v1.executing_eagerly_outside_functions():
            return before_each_call(key, hook, length)
        return tf.constant(zeros)

    graph = outside_control_flow(current_graph())
    spec = tf.TensorSpec([] if length is None else [length], tf.int32)
    placeholder = graph.capture_call_time_value(value, spec, key)
    # TensorFlow's wrapper of `value` is slow, and gives a tf.cond's branch an input it cannot take.
    graph.function_captures.by_ref_external[key] = value
    return placeholder


SessionHook = Callable[[Any], object]

_STEP_OPS = "HorovodNg", "If"  # Under `backward_passes_per_step`, the collectives are in a branch.


class _SessionHooks:
    """One graph's hooks, each with the ops that it is for."""

    def __init__(self) -> None:
        self._hooks: list[tuple[object, SessionHook, set[Any]]] = []
        self._needed: dict[tuple[Any, ...], list[SessionHook]] = {}

    def add(self, key: object, hook: SessionHook, ops: set[Any]) -> None:
        self._hooks.append((key, hook, ops))
        self._needed.clear()

    def needed_by(self, targets: tuple[Any, ...]) -> list[SessionHook]:
        if targets not in self._needed:
            pending, reached = list(targets), set()
            while pending:
                if (op := pending.pop()) not in reached:
                    reached.add(op)
                    pending += [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
            hooks = {key: hook for key, hook, ops in self._hooks if not ops.isdisjoint(reached)}
            self._needed[targets] = list(hooks.values())
        return self._needed[targets]


@functools.cache
def _patch_sessions() -> None:
    plain = BaseSession._do_run

    @functools.wraps(plain)
    def do_run(session: Any, handle: Any, targets: Any, fetches: Any, *others: Any) -> Any:
        hooks = getattr(session.graph, "_horovod_hooks", None)
        if hooks is not None and handle is None:
            for hook in hooks.needed_by((*targets, *(tensor.op for tensor in fetches))):
                hook(session)
        return plain(session, handle, targets, fetches, *others)

    BaseSession._do_run = do_run


@contextlib.contextmanager
def before_each_run(key: object, hook: SessionHook) -> Iterator[None]:
    """In a v1 graph: a `Session.run` that needs a collective made in this block calls `hook`."""
    graph = current_graph()
    known = len(graph.get_operations())
    yield
    ops = {op for op in graph.get_operations()[known:] if op.type.startswith(_STEP_OPS)}
    _patch_sessions()
    if not hasattr(graph, "_horovod_hooks"):
        graph._horovod_hooks = _SessionHooks()
    graph._horovod_hooks.add(key, hook, ops)
