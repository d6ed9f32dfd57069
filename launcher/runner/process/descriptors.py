"""This process's standard descriptors, and its limit on open files."""

import contextlib
import os
import resource
from collections.abc import Iterator

# Pipes, saved output and connections, at both ends of a tunnel.
_FILES_PER_RANK = 24


def fill_standard_descriptors() -> None:
    """Opens /dev/null as any of 0 to 2 that is closed, or the next file opened would be it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def allow_for(size: int) -> None:
    """Raises the limit on open files as far as `size` ranks need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = len(os.listdir("/proc/self/fd")) + _FILES_PER_RANK * (size + 2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))


@contextlib.contextmanager
def enough_for(size: int) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    allow_for(size)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
