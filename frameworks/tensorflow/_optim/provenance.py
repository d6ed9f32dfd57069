"""Which gradients have been reduced, so that none is reduced twice.

Tensors cannot be tagged, and a script may clip a gradient on its way to the optimizer. So the note
is kept by variable, from when its gradient is reduced until it is applied.
"""

import enum
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from horovod.tensorflow._internals import current_graph
from horovod.tensorflow._optim.exchange import Result

_READS = frozenset(("ReadVariableOp", "VariableV2", "VarHandleOp", "VariableShape"))


class Status(enum.Enum):
    LOCAL = enum.auto()
    FINAL = enum.auto()  # It is a result, or is made from nothing but results.
    UNSURE = enum.auto()  # Its variable has a result, which it is probably made from.


class _Note(NamedTuple):
    """It keeps nothing alive. A graph's tensors are there by name."""

    variable: "weakref.ref[Any]"
    graph: "weakref.ref[Any] | None"
    value: "weakref.ref[Any] | None"
    value_names: tuple[str, ...]
    doubt_names: tuple[str, ...]

    def is_from(self, graph: Any) -> bool:
        return self.graph is None if graph is None else (self.graph and self.graph()) is graph


_notes: dict[int, _Note] = {}


def _tensors_of(value: Any) -> list[Any]:
    return [] if value is None else tf.nest.flatten(value, expand_composites=True)


def record(variable: Any, result: Result) -> None:
    if not isinstance(variable, tf.Variable):
        return
    key, graph = id(variable), current_graph()
    reference = weakref.ref(variable, lambda _: _notes.pop(key, None))
    if graph is None:
        value = None if result.value is None else weakref.ref(result.value)
        _notes[key] = _Note(reference, None, value, (), ())
        return
    names = tuple(tensor.name for tensor in _tensors_of(result.value) if tensor is not None)
    doubts = tuple("" if tensor is None else tensor.name for tensor in result[1:])
    _notes[key] = _Note(reference, weakref.ref(graph), None, names, doubts)


def _is_made_from(gradient: Any, names: set[str], cleared: set[Any]) -> bool:
    """Whether it comes from these tensors, variables and small constants alone.

    `cleared` holds the ops that are known to, and gains those that are found to.
    """
    pending, seen = [t for t in _tensors_of(gradient) if t is not None], set()
    while pending:
        tensor = pending.pop()
        op = tensor.op
        if tensor.name in names or op in cleared or op in seen or op.type in _READS:
            continue
        seen.add(op)
        if op.type == "Const":
            if tensor.shape.rank and not tensor.dtype.is_integer:
                return False
        elif not op.inputs or op.op_def.is_stateful:
            return False
        pending.extend(op.inputs)
    cleared |= seen
    return True


def examine(gradients: Sequence[Any], variables: Sequence[Any]) -> list[tuple[Status, Result]]:
    """Also forgets the notes, but for those from a function that may run again."""
    graph = current_graph()
    notes = [_notes.get(id(variable)) for variable in variables]
    names = {name for note in notes if note and note.is_from(graph) for name in note.value_names}
    cleared: set[Any] = set()
    answers = []
    for gradient, variable, note in zip(gradients, variables, notes, strict=True):
        status, doubts = Status.LOCAL if note is None else Status.UNSURE, []
        if note is not None and note.is_from(graph):
            _notes.pop(id(variable), None)
            if graph is None:
                is_final = gradient is (note.value and note.value())
            else:
                is_final = gradient is None or _is_made_from(gradient, names, cleared)
                doubts = [graph.get_tensor_by_name(n) if n else None for n in note.doubt_names]
            status = Status.FINAL if is_final else Status.UNSURE
        answers.append((status, Result(gradient, *doubts)))
    return answers
