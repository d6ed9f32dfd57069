"""Keeps new workers off a host that keeps failing."""

from collections.abc import Sequence
from dataclasses import dataclass

_FAILURES_TO_COOL = 3
# Workers that fail within this long of one another have one cause.
_SECONDS_PER_INCIDENT = 1.0
# A host that has been available for this long with no failure starts afresh.
_SECONDS_TO_FORGIVE = 120.0
# Even the first failure keeps its slot empty for a moment, so that nothing can spin.
_SECONDS_TO_RETRY = 1.0


@dataclass
class Cooldown:
    """One host's record of failures. Times are in seconds, on the driver's clock."""

    limits: Sequence[float]  # The shortest and the longest.
    failures: int = 0
    _last: float = 0.0
    _seconds: float = 0.0

    def note_failure(self, now: float, is_grave: bool = False) -> float | None:
        """Returns the length of the cooldown, if this failure starts one."""
        if self.failures and now - self._last < _SECONDS_PER_INCIDENT and not is_grave:
            return None
        if now - self._last > self._seconds + _SECONDS_TO_FORGIVE:
            self.failures = 0
        self.failures = max(self.failures + 1, _FAILURES_TO_COOL * is_grave)
        self._last, self._seconds = now, _SECONDS_TO_RETRY
        if self.failures < _FAILURES_TO_COOL:
            return None
        shortest, longest = self.limits
        self._seconds = min(shortest * 2.0 ** min(self.failures - _FAILURES_TO_COOL, 30), longest)
        return self._seconds

    def is_over(self, now: float, is_needed: bool) -> bool:
        """If the host `is_needed`, the job is idle without it, so the shortest cooldown applies."""
        seconds = min(self._seconds, self.limits[0]) if is_needed else self._seconds
        return not self.failures or now - self._last >= max(seconds, _SECONDS_TO_RETRY)
