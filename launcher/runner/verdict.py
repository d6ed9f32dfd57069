"""Finds the first cause of a job's failure, behind the ranks that failed because of it."""

import contextlib
import functools
import signal
from collections.abc import Callable
from dataclasses import dataclass, field

from horovod.runner.spec import Ending
from horovod.runner.world import Blame, BlameKind, World

# A rank that raises may still be tearing Python down when the ranks that waited for it have exited.
SECONDS_FOR_CULPRIT = 5.0
# The two ends of a link find that it is cut within a heartbeat of each other.
_SECONDS_FOR_OTHER_END = 0.5

# Waits for at most so many seconds, until a condition holds.
Wait = Callable[[float, Callable[[], object]], object]


def signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def describe_status(status: int) -> str:
    """`status` is negative for a signal."""
    if status < 0:
        return f"was killed by {signal_name(-status)}"
    return f"exited with status {status}"


def exit_status(status: int) -> int:
    return 128 - status if status < 0 else status


@dataclass
class Fates:
    """What has become of the ranks."""

    hosts: dict[int, str] = field(default_factory=dict)
    statuses: dict[int, int] = field(default_factory=dict)  # In order of exit.
    # Why the launcher has given a rank up, which then counts as having exited with status 1.
    given_up: dict[int, Callable[[], Ending]] = field(default_factory=dict)
    last_words: dict[int, str] = field(default_factory=dict)  # The exception that ended its script.
    noun: str = "rank"  # In an elastic job, they are numbered as workers.

    def name(self, rank: int) -> str:
        return f"{self.noun} {rank} on {self.hosts[rank]}"


def first_cause(rank: int, fates: Fates, world: World, wait: Wait) -> Ending:
    """Follows the blame from `rank`, which has exited, to a rank that has nobody to blame."""
    chain = [rank]
    while rank not in fates.given_up:
        blame = world.last_words(rank)
        status = exit_status(fates.statuses[rank]) or 1
        # After a mismatch the job can go on, so the rank may have failed for another reason.
        if blame is None or (
            blame.kind is BlameKind.MISMATCH
            and (status != 1 or _raised_another(rank, blame, fates))
        ):
            return _own_failure(rank, fates, world)
        culprit = blame.culprit
        if culprit in fates.given_up:
            return fates.given_up[culprit]()
        if not blame.kind.is_loss or culprit is None or culprit in chain:
            message = _best_account(rank, blame, world, wait).message
            return Ending(status, f"the job failed: {message}", rank)
        wait(SECONDS_FOR_CULPRIT, functools.partial(fates.statuses.__contains__, culprit))
        if fates.statuses.get(culprit, 0) != 0:
            chain.append(rank := culprit)
            continue
        if reason := world.confession_of(culprit):
            return Ending(status, f"{fates.name(culprit)} failed first: {reason}", rank)
        if culprit not in fates.statuses or world.blame_by(culprit) is not None:
            message = (world.blame_by(culprit) or blame).message
            return Ending(status, f"the job failed: {message}", rank)
        how = "it exited with status 0 while other ranks still needed it"
        return Ending(status, f"{fates.name(culprit)} failed first: {how}", rank)
    return fates.given_up[rank]()


def _raised_another(rank: int, blame: Blame, fates: Fates) -> bool:
    words = fates.last_words.get(rank, "")
    return bool(words) and "Mismatch" not in words and blame.message[:80] not in words


def _own_failure(rank: int, fates: Fates, world: World) -> Ending:
    status = fates.statuses[rank]
    reason = fates.last_words.get(rank) or f"it {describe_status(status)}"
    # It may have handled the exception with which it shut down, and have ended much later.
    if not fates.last_words.get(rank) and (confession := world.confession_of(rank)):
        reason = confession if status == 1 else f"{reason}, after {confession}"
    elif (blame := world.blame_by(rank)) and not fates.last_words.get(rank):
        reason += f", after this: {blame.message}"
    # Every rank raises this one, and its text says which of them is at fault.
    _, is_mismatch, difference = reason.partition("it raised HorovodMismatchError: ")
    message = f"{fates.name(rank)} failed first: {reason}"
    if is_mismatch and status == 1:
        message = f"the job failed: {difference}"
    return Ending(exit_status(status), message, rank)


def _best_account(rank: int, blame: Blame, world: World, wait: Wait) -> Blame:
    """Across a cut link each side blames the other, and rank 0's side is the rest of the job."""
    if blame.kind is BlameKind.MISMATCH or blame.culprit != 0 or rank == 0:
        return blame
    wait(_SECONDS_FOR_OTHER_END, lambda: world.blame_by(0))
    theirs = world.blame_by(0)
    if theirs is None or theirs.kind is BlameKind.MISMATCH:
        return blame
    return theirs if theirs.kind.is_loss == blame.kind.is_loss else blame
