"""The launcher's standard input, for a rank 0 that cannot simply inherit it."""

import contextlib
import os
import select
import time
from collections.abc import Iterator

from horovod.runner.sockets import start_thread

_SECONDS_BETWEEN_LOOKS = 0.2


def no_input() -> int:
    return os.open(os.devnull, os.O_RDONLY)


def _is_in_background() -> bool:
    """Reading the terminal from there would suspend the launcher."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) != os.getpgrp()
    return False


def _copy(writer: int, stop: int) -> None:
    def wait(descriptor: int, event: int) -> bool:
        poller = select.poll()
        poller.register(descriptor, event)
        poller.register(stop, select.POLLIN)
        return stop not in dict(poller.poll())

    with contextlib.suppress(OSError):
        while wait(writer, select.POLLOUT) and wait(0, select.POLLIN):
            if _is_in_background():
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            elif data := os.read(0, select.PIPE_BUF):  # So much fits without waiting.
                os.write(writer, data)
            else:
                break
    os.close(writer)
    os.close(stop)


@contextlib.contextmanager
def copied_input() -> Iterator[int]:
    """A pipe, the caller's to close, that gets the input until the context ends."""
    reader, writer = os.pipe()
    stop, stopper = os.pipe()
    start_thread(lambda: _copy(writer, stop))
    try:
        yield reader
    finally:
        os.close(stopper)
