"""Tells an elastic job that is only unlucky from one that makes no progress."""

from dataclasses import dataclass

from horovod.runner.base.job_result import JobResult

# So many resets in a row with no progress between them end the job. An exception, a crash or a
# deadlock that keeps coming back is a bug; workers that keep being killed may only be bad luck.
_BUGS_TO_GIVE_UP = 3
_LOSSES_TO_GIVE_UP = 12
# After a reset, the function may repeat two commits, its last batch's and its last epoch's. Those
# are not progress.
_REPEATED_COMMITS = 2


@dataclass(frozen=True)
class Loss:
    result: JobResult
    bug: str = ""  # Its kind, such as an exception's class; empty if it may be bad luck.
    rank: int | None = None


class Progress:
    def __init__(self) -> None:
        self._commits = 0
        self._bugs = self._losses = 0  # In a row.
        self._last_bug = ""

    def judge(self, commits: int, losses: list[Loss]) -> JobResult | None:
        """Call it at the end of each membership. Returns a result if the job should give up."""
        new, self._commits = commits - self._commits, commits
        cause = max(losses, key=lambda loss: bool(loss.bug), default=None)
        is_same_bug = cause is not None and cause.bug == self._last_bug != ""
        if new > (_REPEATED_COMMITS if is_same_bug or cause is None else 0):
            self._bugs = 0
        if new > 0:
            self._losses = 0
        if cause is None:
            return None
        self._bugs += bool(cause.bug)
        self._losses += 1
        self._last_bug = cause.bug or self._last_bug
        if self._bugs < _BUGS_TO_GIVE_UP and self._losses < _LOSSES_TO_GIVE_UP:
            return None
        count, result = max(self._bugs, self._losses), cause.result
        message = f"giving up after {count} failures with no progress between them"
        return JobResult(result.status or 1, f"{message}: {result.message}", result.rank)
