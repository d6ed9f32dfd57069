"""A collective's arguments, and the name by which the ranks match it."""

import re
import weakref
from collections import Counter
from typing import Any, NamedTuple

from horovod.tensorflow._internals import current_graph, outside_control_flow

NAMES = "allreduce", "allgather", "broadcast", "alltoall", "reducescatter"  # By collective.


class Call(NamedTuple):
    """The fields of native/call.h."""

    collective: int
    process_set: int
    argument: int = 0
    prescale: float = 1.0
    postscale: float = 1.0
    flags: int = 0
    by_iteration: int = 0
    key: str = ""

    def text(self) -> bytes:
        return " ".join(map(str, self)).encode()

    @classmethod
    def parse(cls, text: bytes) -> "Call":
        kinds = cls.__annotations__.values()
        fields = text.decode().split(" ", len(kinds) - 1)
        return cls(*(kind(field) for kind, field in zip(kinds, fields, strict=True)))


_uses: "weakref.WeakKeyDictionary[Any, Counter[str]]" = weakref.WeakKeyDictionary()


def _unique(graph: Any, name: str) -> str:
    uses = _uses.setdefault(graph, Counter())
    uses[name] += 1
    return name if uses[name] == 1 else f"{name}:{uses[name]}"


def key_for(kind: str, name: str | None = None, ignore_name_scope: bool = False) -> str:
    """It depends on nothing that differs where one rank has traced more, or has more ops.

    In eager mode the engine numbers what has no name. In a graph, whose ops run in any order, each
    is numbered within its function.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str or None, not {name!r}")
    graph = current_graph()
    if graph is None:
        return name or ""
    if name:
        scope = graph.get_name_scope()
        key = _unique(graph, f"{scope}/{name}" if scope else name)
        return key.removeprefix(f"{scope}/") if scope and ignore_name_scope else key
    function = outside_control_flow(graph)
    label = re.sub(r"_\d+", "", getattr(function, "name", "graph"))
    return _unique(function, f"{label}/{kind}")


def part_of(key: str, part: str) -> str:
    return key and f"{key}/{part}"


def gradient_key(key: str) -> str:
    graph = current_graph()
    if graph is None:
        return part_of(key, "gradient")
    return _unique(graph, f"{key}/gradient") if key else key_for("gradient")
