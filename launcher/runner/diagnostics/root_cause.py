"""Finds the root cause of a job's failure, behind the ranks that failed because of it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from horovod.common.script_end import Raised
from horovod.runner.base.job_result import JobResult
from horovod.runner.process.exit_status import describe_status, exit_status
from horovod.runner.rendezvous.state import Blame, BlameKind, RendezvousState

# A rank that raises may still be tearing Python down when the ranks that waited for it have exited.
SECONDS_FOR_CULPRIT = 5.0
# The two ends of a cut link notice it within a heartbeat of each other.
_SECONDS_FOR_OTHER_END = 0.5

# Waits until a condition holds, for at most the given seconds.
Wait = Callable[[float, Callable[[], object]], object]


@dataclass
class RankStatuses:
    """What has become of the ranks."""

    hosts: dict[int, str] = field(default_factory=dict)
    statuses: dict[int, int] = field(default_factory=dict)  # In order of exit.
    # The ranks that the launcher has given up on, and why. Each counts as having exited with status
    # 1.
    given_up: dict[int, Callable[[], JobResult]] = field(default_factory=dict)
    exceptions: dict[int, str] = field(default_factory=dict)  # The one that ended its script.
    noun: str = "rank"  # "worker" in an elastic job.

    def name(self, rank: int) -> str:
        return f"{self.noun} {rank} on {self.hosts[rank]}"


def find_root_cause(
    rank: int, ranks: RankStatuses, rendezvous: RendezvousState, wait: Wait
) -> JobResult:
    """Follows the blame from `rank`, which has exited, to a rank that has nobody to blame."""
    chain = [rank]
    while rank not in ranks.given_up:
        blame = rendezvous.final_blame_by(rank)
        status = exit_status(ranks.statuses[rank]) or 1
        # After a mismatch the job can go on, so the rank may have failed for another reason.
        if blame is None or (
            blame.kind is BlameKind.MISMATCH
            and (status != 1 or _raised_another(rank, blame, ranks))
        ):
            return _own_failure(rank, ranks, rendezvous)
        culprit = blame.culprit
        if culprit in ranks.given_up:
            return ranks.given_up[culprit]()
        if not blame.kind.is_loss or culprit is None or culprit in chain:
            message = _best_account(rank, blame, rendezvous, wait).message
            return JobResult(status, f"the job failed: {message}", rank)
        wait(SECONDS_FOR_CULPRIT, functools.partial(ranks.statuses.__contains__, culprit))
        if ranks.statuses.get(culprit, 0) != 0:
            chain.append(rank := culprit)
            continue
        if reason := rendezvous.own_failure_of(culprit):
            return JobResult(status, f"{ranks.name(culprit)} failed first: {reason}", rank)
        if culprit not in ranks.statuses or rendezvous.blame_by(culprit) is not None:
            message = (rendezvous.blame_by(culprit) or blame).message
            return JobResult(status, f"the job failed: {message}", rank)
        how = "it exited with status 0 while other ranks still needed it"
        return JobResult(status, f"{ranks.name(culprit)} failed first: {how}", rank)
    return ranks.given_up[rank]()


def _raised_another(rank: int, blame: Blame, ranks: RankStatuses) -> bool:
    """Whether the rank's script ended with an exception other than the mismatch in `blame`."""
    raised = Raised.parse(ranks.exceptions.get(rank, ""))
    # A framework may wrap the mismatch in an exception of its own, which then quotes it.
    return raised is not None and not raised.is_mismatch and blame.message[:80] not in raised.text


def _own_failure(rank: int, ranks: RankStatuses, rendezvous: RendezvousState) -> JobResult:
    status = ranks.statuses[rank]
    reason = ranks.exceptions.get(rank) or f"it {describe_status(status)}"
    # The rank may have caught the exception that it shut down with, and exited much later.
    if not ranks.exceptions.get(rank) and (own_failure := rendezvous.own_failure_of(rank)):
        reason = own_failure if status == 1 else f"{reason}, after {own_failure}"
    elif (blame := rendezvous.blame_by(rank)) and not ranks.exceptions.get(rank):
        reason += f", after this: {blame.message}"
    message = f"{ranks.name(rank)} failed first: {reason}"
    # Every rank raises a mismatch, and its text says which of them is at fault.
    if status == 1 and (raised := Raised.parse(reason)) and raised.is_mismatch:
        message = f"the job failed: {raised.text}"
    is_explained = (
        ranks.exceptions.get(rank) or rendezvous.own_failure_of(rank) or rendezvous.blame_by(rank)
    )
    return JobResult(exit_status(status), message, rank, is_unexplained=not is_explained)


def _best_account(rank: int, blame: Blame, rendezvous: RendezvousState, wait: Wait) -> Blame:
    """Prefers rank 0's account when a link is cut, and the two sides blame each other."""
    if blame.kind is BlameKind.MISMATCH or blame.culprit != 0 or rank == 0:
        return blame
    wait(_SECONDS_FOR_OTHER_END, lambda: rendezvous.blame_by(0))
    theirs = rendezvous.blame_by(0)
    if theirs is None or theirs.kind is BlameKind.MISMATCH:
        return blame
    return theirs if theirs.kind.is_loss == blame.kind.is_loss else blame
