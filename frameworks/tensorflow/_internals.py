"""What the adapter uses of TensorFlow beyond its public API."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

_Function = TypeVar("_Function", bound=Callable[..., Any])


def unconverted(function: _Function) -> _Function:
    """Keeps AutoGraph from rewriting a function and those that it calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def converted(function: _Function) -> _Function:
    """A script's function, as AutoGraph would rewrite it if no unconverted function called it."""
    autograph = tf.__internal__.autograph
    result: _Function = autograph.tf_convert(function, autograph.control_status_ctx(), False)
    return result


def current_graph() -> Any:
    """The graph that is being built, or None in eager mode."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def outside_control_flow(graph: Any) -> Any:
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def orders_its_ops(graph: Any) -> bool:
    """Whether all ops with side effects are run, in the order in which they were made."""
    return getattr(graph, "experimental_acd_manager", None) is not None


def exempt_from_order(op: Any) -> None:
    """Lets the op wait only for its inputs, not for earlier stateful ops. It still always runs."""
    if orders_its_ops(op.graph):
        op.graph.experimental_acd_manager.run_independently(op)


def is_for_xla() -> bool:
    graph = current_graph()
    return graph is not None and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


def is_saving() -> bool:
    """Whether a function is being traced for a SavedModel."""
    return bool(save_context.in_save_context())


def variable_behind(source: Any) -> Any:
    """The tf.Variable inside a Keras 3 variable or Keras 2's AutoCastVariable; else `source`."""
    if hasattr(source, "path") and isinstance(getattr(source, "_value", None), tf.Variable):
        return source._value
    return (
        getattr(source, "_variable", source)
        if type(source).__name__ == "AutoCastVariable"
        else source
    )


def call_xla_module(text: str, arguments: list[Any], results: list[tf.TensorSpec]) -> list[Any]:
    from tensorflow.compiler.tf2xla.python import xla

    outputs = xla.call_module(
        arguments,
        version=5,
        module=text.encode(),
        Tout=[result.dtype for result in results],
        Sout=[result.shape for result in results],
    )
    return list(outputs)
