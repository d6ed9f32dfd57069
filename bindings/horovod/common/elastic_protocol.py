"""The messages between an elastic job's workers and its driver.

Each is a line of JSON, on a Unix socket that the worker opens with the job's key.
"""

import json
from typing import Any, NamedTuple

from horovod.common import messages


class Hello(NamedTuple):
    """A worker's first message."""

    worker: int


class JoinRequest(NamedTuple):
    """Asks for a place in the next membership. The driver sends one `Answer`."""

    version: list[int] | None  # Of the worker's state; higher is newer. None if it has no state.
    sets: list[list[int]]  # The ranks of each of its process sets.
    is_starting: bool
    has_failed: bool
    has_finished: bool


class ErrorCaught(NamedTuple):
    text: str


class RunState(NamedTuple):
    """The worker has entered the function of `elastic.run`, or is done with it."""

    is_done: bool


class Assignment(NamedTuple):
    """A worker's place. In membership 0 the worker is alone."""

    environment: dict[str, str]
    sets: list[list[int]] | None = None  # Rank 0's process sets. With None, it keeps its own.
    commits: int = 0  # How many rank 0's state has had.
    is_founding: bool = False  # No worker has any state yet.
    have_finished: bool = False  # Every worker has finished its function.
    is_handover: bool = False  # Rank 0 leaves once the others have its state.


class Dismissal(NamedTuple):
    """The worker is to exit, with status 0."""


class Refusal(NamedTuple):
    reason: str


class ResetNotice(NamedTuple):
    """The driver wants this membership to end at its next commit."""

    membership: int


Report = JoinRequest | ErrorCaught | RunState
Answer = Assignment | Dismissal | Refusal


def encode(message: Hello | Report | Answer | ResetNotice) -> bytes:
    return json.dumps(messages.to_list(message)).encode() + b"\n"


def decode(line: bytes, expected: Any) -> Any:
    """`expected` is a message class, or a union of them. Raises ValueError for anything else."""
    return messages.from_list(json.loads(line), expected)
