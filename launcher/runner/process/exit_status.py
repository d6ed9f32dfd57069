"""Exit statuses, as `subprocess` gives them: negative for a signal."""

import contextlib
import signal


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
