"""Reads the ranks' flight recorders, and describes their last operations and their waits."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from horovod.common import _core
from horovod.runner.base.console import list_ranks

# A rank's heartbeat comes ten times a second.
_SECONDS_OF_SILENCE = 1.0
_EVENTS_ON_FAILURE = 4
_LINES_ON_FAILURE = 8


@dataclass
class RecorderSnapshot:
    job: int
    rank: int
    size: int
    process: int
    host: str
    state: Literal["running", "left", "failed"]
    silence: float  # Seconds since its last heartbeat.
    events: list[tuple[str, bool, float]]  # An operation, whether it failed, and its age.
    transfer: str
    waits: str

    @classmethod
    def read(cls, copy: bytes, nanoseconds: int) -> "RecorderSnapshot | None":
        """`nanoseconds` is the host's monotonic time. None if the rank has not called init()."""
        fields = json.loads(_core.read_journal(copy, nanoseconds))
        return None if fields is None else cls(**fields)


def describe_now(snapshot: RecorderSnapshot | None, how_exited: str = "") -> str:
    """One rank's line for `--status`. `how_exited` is empty while the rank runs."""
    if snapshot is None:
        return how_exited or "has not joined the job yet"
    completed = [(name, age) for name, has_failed, age in snapshot.events if not has_failed]
    parts = [how_exited] if how_exited else []
    if not how_exited and snapshot.state != "running":
        parts.append("has shut down" if snapshot.state == "left" else "has seen the job fail")
    elif not how_exited and snapshot.silence > _SECONDS_OF_SILENCE:
        parts.append(f"has given no heartbeat for {snapshot.silence:.0f} s")
    parts += [f"completed {name} {age:.1f} s ago" for name, age in completed[:1]]
    parts += [] if completed else ["has completed nothing"]
    if snapshot.transfer:
        parts.append(f"is transferring {snapshot.transfer}")
    elif snapshot.waits:
        parts.append(f"waits for {snapshot.waits}")
    elif not how_exited and snapshot.state == "running":
        parts.append("waits for nothing")
    return "; ".join(parts)


def describe_failure(snapshots: Mapping[int, RecorderSnapshot]) -> str:
    """A line for each group of ranks that have done the same, the smallest groups first."""
    groups: dict[str, list[int]] = {}
    for rank, snapshot in sorted(snapshots.items()):
        parts = [name + " (failed)" * failed for name, failed, _ in snapshot.events]
        del parts[_EVENTS_ON_FAILURE:]
        if snapshot.transfer:
            parts.insert(0, f"{snapshot.transfer} (in transfer)")
        elif snapshot.waits:
            parts.insert(0, f"{snapshot.waits.partition(', which has lacked')[0]} (pending)")
        groups.setdefault(", ".join(parts), []).append(rank)
    if not any(groups):
        return ""
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    lines = [f"  {list_ranks(ranks)}: {text or 'none'}" for text, ranks in ordered]
    if rest := sum(len(ranks) for _, ranks in ordered[_LINES_ON_FAILURE:]):
        lines[_LINES_ON_FAILURE:] = [f"  and {rest} more ranks"]
    return "\n".join(["the ranks' last operations, the newest first:", *lines])
