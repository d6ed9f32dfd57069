"""A deadline, with the message for when it has passed."""

import time


class TimeoutException(TimeoutError):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class Timeout:
    """Expires `timeout` seconds after it is made. `message` may have an `{activity}` in it."""

    def __init__(self, timeout: float, message: str) -> None:
        self._timeout, self._message = timeout, message
        # The wall clock, since a settings object takes its timeout along to other hosts.
        self._deadline = time.time() + timeout

    def remaining(self) -> float:
        return max(self._deadline - time.time(), 0.0)

    def timed_out(self) -> bool:
        return self.remaining() == 0

    def check_time_out_for(self, activity: str) -> None:
        if self.timed_out():
            sentence = self._message.format(activity=activity).rstrip().removesuffix(".")
            raise TimeoutException(f"{sentence}. Timeout after {self._timeout} seconds.")
