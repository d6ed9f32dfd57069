"""Files that other processes reach through /proc, and that nothing can leave behind."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from horovod.runner.process.reaper import memory_file


def _path(descriptor: int) -> str:
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"


@contextlib.contextmanager
def readable(text: str) -> Iterator[str]:
    with open(memory_file(), "wb", buffering=0) as file:
        file.write(os.fsencode(text))
        yield _path(file.fileno())


@contextlib.contextmanager
def _unlinked_script(text: str, folder: str) -> Iterator[str]:
    with contextlib.ExitStack() as cleanup:
        # The kernel runs no file that is open for writing.
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(os.fsencode(text))
            os.fchmod(file.fileno(), 0o700)
            reader = cleanup.enter_context(open(_path(file.fileno()), "rb"))
        yield _path(reader.fileno())


@contextlib.contextmanager
def executable(text: str) -> Iterator[str]:
    """Yields the path of a script that can be run.

    It tries several places: vm.memfd_noexec may forbid running a memory file, and a folder may be
    mounted noexec.
    """
    folders = [os.environ.get("TMPDIR") or "/tmp", "/dev/shm", os.path.expanduser("~"), "."]
    for candidate in (readable(text), *(_unlinked_script(text, folder) for folder in folders)):
        with contextlib.ExitStack() as cleanup:
            try:
                path = cleanup.enter_context(candidate)
            except OSError:
                continue
            if os.access(path, os.X_OK):
                yield path
                return
    raise PermissionError(
        "mpirun needs a script in place of ssh, and neither a memory file (vm.memfd_noexec) nor a "
        f"file in {', '.join(folders)} may be run; set TMPDIR to a folder that allows it"
    )
