"""A clock that leaves out the time for which this process was suspended."""

import time


class AwakeClock:
    """Its owner calls `advance` at least every `longest_step` seconds.

    The monotonic clock runs on through SIGSTOP, so a longer gap is taken for a suspension, and
    counts as only that much. Timeouts would otherwise all expire when a job is resumed.
    """

    def __init__(self, longest_step: float) -> None:
        self.now = 0.0  # Seconds since it was made.
        self._longest_step = longest_step
        self._advanced_at = time.monotonic()

    def advance(self) -> float:
        """Returns the seconds that it has added to `now`."""
        before, self._advanced_at = self._advanced_at, time.monotonic()
        step = min(self._advanced_at - before, self._longest_step)
        self.now += step
        return step
