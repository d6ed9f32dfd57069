"""Which workers are at fault, and why, from what the ranks have told the store."""

import signal
from typing import NamedTuple

from horovod.common.script_end import Raised
from horovod.runner.elastic.workers import Worker
from horovod.runner.rendezvous.state import BlameKind, RendezvousState

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class Exit(NamedTuple):
    reason: str
    bug: str  # The exception's class or the crash, which may recur; empty if it was only killed.
    is_mismatch: bool


class Culprits(NamedTuple):
    workers: list[Worker]
    reason: str
    is_grave: bool  # Their host is at fault.


def explain_exit(rendezvous: RendezvousState, rank: int | None, status: int, how: str) -> Exit:
    if rank is not None:
        blame = rendezvous.final_blame_by(rank) if 0 < status < 128 else None
        if blame and blame.kind is BlameKind.MISMATCH:
            return Exit(blame.message, blame.kind.value, is_mismatch=True)
        if reason := rendezvous.own_failure_of(rank):
            raised = Raised.parse(reason) or Raised(reason, "")
            return Exit(reason, raised.class_name, raised.is_mismatch)
    return Exit(f"it {how}", how * (status - 128 in _CRASHES), is_mismatch=False)


def find_culprits(
    rendezvous: RendezvousState, members: list[Worker], is_overdue: bool
) -> Culprits | None:
    """The live workers that must be evicted. A stuck one is spared until it `is_overdue`."""
    by_rank = {one.rank: one for one in members if one.rank is not None}
    for rank, accuser in by_rank.items():
        blame = rendezvous.blame_by(rank)
        if blame is None or blame.culprit is None or blame.culprit not in by_rank:
            continue
        culprit, retort = by_rank[blame.culprit], rendezvous.blame_by(blame.culprit)
        # Each end of a cut link blames the other, and no membership could have both.
        if retort and retort.culprit == rank < blame.culprit and culprit.host != accuser.host:
            neighbours = [one for one in members if one.host == culprit.host]
            return Culprits(neighbours, blame.message, is_grave=True)
        # A rank that has only stalled blames itself, as the others do. If it blames another rank,
        # the charge is disputed.
        is_disputed = retort is not None and retort.culprit != blame.culprit
        if blame.kind is BlameKind.STUCK and not culprit.request and is_overdue and not is_disputed:
            return Culprits([culprit], blame.message, is_grave=False)
    return None
