"""How a job ended."""

from dataclasses import dataclass


@dataclass
class JobResult:
    status: int = 0  # For the launcher to exit with.
    message: str = ""
    rank: int | None = None  # The rank that failed first.
    details: str = ""  # To be shown before the message.
    why_final: str = ""  # Why the job must not be started again, if it must not.
    gone_at: float = 0.0  # The monotonic time by which the ranks on lost hosts will have ended.
    is_unexplained: bool = False  # Nothing is known of `rank` but its exit status.


class NotStarted(Exception):
    """The job has ended before its ranks could start."""

    def __init__(self, result: JobResult) -> None:
        super().__init__(result.message)
        self.result = result
