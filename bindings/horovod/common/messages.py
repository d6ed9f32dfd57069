"""The JSON form of the launcher's messages: a NamedTuple's class name, and then its fields."""

from typing import Any, NamedTuple, get_args


def to_list(message: NamedTuple) -> list[object]:
    return [type(message).__name__, *message]


def from_list(fields: Any, expected: Any) -> Any:
    """`expected` is a message class, or a union of them. Raises ValueError for anything else."""
    classes = {one.__name__: one for one in get_args(expected) or (expected,)}
    try:
        name, *values = fields
        return classes[name](*values)
    except (KeyError, TypeError):
        raise ValueError(f"the message is not a valid {' or '.join(classes)}") from None
