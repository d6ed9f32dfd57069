"""Which gradients have been reduced, so that none is reduced twice.

Tensors cannot be tagged, and a script may clip a gradient on its way to the optimizer. So the note
is kept by variable, from when its gradient is reduced until it is applied.
"""

import enum
import functools
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from horovod.tensorflow._internals import current_graph
from horovod.tensorflow._optim.exchange import GradientResult

_READS = frozenset(("ReadVariableOp", "VariableV2"))


class Status(enum.Enum):
    LOCAL = enum.auto()
    FINAL = enum.auto()  # It is a reduction's result, or is computed only from results.
    UNSURE = enum.auto()  # It is probably computed from its variable's reduced gradient.


class _Origin(enum.Flag):
    """What a graph's tensor is computed from, ignoring scalar and integer constants."""

    NOTHING = 0
    RESULT = enum.auto()
    SCALAR_VARIABLE = enum.auto()  # Such as a loss scale.
    OTHER = enum.auto()


@dataclass
class _Note:
    """Records that a variable's gradient was reduced. It holds only weak references and names."""

    variable: "weakref.ref[Any]"
    graph: "weakref.ref[Any] | None"
    is_local: bool
    values: "list[weakref.ref[Any]]" = field(default_factory=list)  # Eager, and not yet applied.
    value_names: tuple[str, ...] = ()
    condition_names: tuple[str, ...] = ()

    def is_from(self, graph: Any) -> bool:
        return self.graph is None if graph is None else (self.graph and self.graph()) is graph


_notes: dict[int, _Note] = {}


def _tensors_of(value: Any) -> list[Any]:
    return [one for one in tf.nest.flatten(value, expand_composites=True) if one is not None]


def record(variable: Any, result: GradientResult, is_local: bool) -> None:
    if not isinstance(variable, tf.Variable):
        return
    key, graph = id(variable), current_graph()
    earlier = _notes[key].values if key in _notes else []
    reference = weakref.ref(variable, lambda _: _notes.pop(key, None))
    note = _notes[key] = _Note(reference, graph and weakref.ref(graph), is_local)
    if graph is None:
        note.values = [value for value in earlier if value() is not None]
        note.values += [] if result.value is None else [weakref.ref(result.value)]
    else:
        note.value_names = tuple(tensor.name for tensor in _tensors_of(result.value))
        note.condition_names = tuple("" if tensor is None else tensor.name for tensor in result[1:])


def _direct_origin(tensor: Any) -> _Origin | None:
    op = tensor.op
    if op.type in _READS:
        return _Origin.SCALAR_VARIABLE if tensor.shape.rank == 0 else _Origin.OTHER
    if op.type == "Const" and (tensor.shape.rank == 0 or tensor.dtype.is_integer):
        return _Origin.NOTHING
    is_source = not op.inputs or op.op_def.is_stateful or op.type == "NextIteration"
    return _Origin.OTHER if is_source else None


def _origin_of(gradient: Any, known: dict[str, _Origin]) -> _Origin:
    """`known` has the origins of tensors, by name, and gains those that are found."""

    def of_all(tensors: Any) -> _Origin:
        return functools.reduce(operator.or_, (known[t.name] for t in tensors), _Origin.NOTHING)

    tensors = _tensors_of(gradient)
    if not all(map(tf.is_symbolic_tensor, tensors)):
        return _Origin.OTHER
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if tensor.name in known:
            continue
        if (origin := _direct_origin(tensor)) is not None:
            known[tensor.name] = origin
        elif unknown := [one for one in tensor.op.inputs if one.name not in known]:
            pending += [tensor, *unknown]
        else:
            known[tensor.name] = of_all(tensor.op.inputs)
    return of_all(tensors)


def _examine_eagerly(gradient: Any, note: _Note) -> tuple[Status, GradientResult]:
    others = [value for value in note.values if value() is not gradient and value() is not None]
    is_final = gradient is None or any(value() is gradient for value in note.values)
    note.values = others if is_final else []
    return Status.FINAL if is_final else Status.UNSURE, GradientResult(gradient)


def _examine_in_graph(
    gradient: Any, note: _Note, known: dict[str, _Origin]
) -> tuple[Status, GradientResult]:
    origin = _origin_of(gradient, known)
    if gradient is not None and (_Origin.RESULT not in origin or _Origin.OTHER in origin):
        return Status.UNSURE, GradientResult(gradient)
    # A dense gradient that a scalar variable went into may be nonzero even if no rank had one.
    if origin != _Origin.RESULT and not isinstance(gradient, tf.IndexedSlices):
        return Status.FINAL, GradientResult(gradient)
    conditions = [
        current_graph().get_tensor_by_name(n) if n else None for n in note.condition_names
    ]
    return Status.FINAL, GradientResult(gradient, *conditions)


def is_local(variable: Any) -> bool:
    """Whether the last wrapper that gave the variable's gradient has it as a local variable."""
    return id(variable) in _notes and _notes[id(variable)].is_local


def comes_from_a_function(variable: Any) -> bool:
    """Whether the variable's gradient was reduced in another graph, where it cannot be traced."""
    return id(variable) in _notes and not _notes[id(variable)].is_from(current_graph())


def examine(
    gradients: Sequence[Any], variables: Sequence[Any]
) -> list[tuple[Status, GradientResult]]:
    """Each gradient's status. Consumes the notes, except those of a function that may run again."""
    graph = current_graph()
    notes = [_notes.get(id(variable)) for variable in variables]
    here = [note for note in notes if note is not None and note.is_from(graph)]
    known = {name: _Origin.RESULT for note in here for name in note.value_names}
    answers = []
    for gradient, variable, note in zip(gradients, variables, notes, strict=True):
        status, result = Status.LOCAL if note is None else Status.UNSURE, GradientResult(gradient)
        if note is not None and note.is_from(graph):
            if graph is None:
                status, result = _examine_eagerly(gradient, note)
            else:
                status, result = _examine_in_graph(gradient, note, known)
            if not note.values and not note.is_local:
                _notes.pop(id(variable), None)
        answers.append((Status.FINAL if note is not None and note.is_local else status, result))
    return answers
