"""Chooses the process's libstdc++ and libgcc_s, before our extension brings in the system's.

The first copy that is loaded serves the whole process. A conda environment's packages need its own
copy, which the loader would not find for us, since our RUNPATH hides the interpreter's RPATH. But
that copy may be older than we need. The libraries are backward compatible, so we load the newest of
all the copies.
"""

import contextlib
import os
import re
import sys

from horovod.common.elf import read_dynamic

# Each library, and the pattern of its symbol versions. libgcc_s is first, since libstdc++ needs it.
_LIBRARIES = {
    "libgcc_s.so.1": rb"GCC_(\d+)\.(\d+)",
    "libstdc++.so.6": rb"GLIBCXX_3\.4\.(\d+)()",
}
_EXTENSION = os.path.join(os.path.dirname(__file__), "_core.abi3.so")


def _search_path(program: str) -> list[str]:
    origin = os.path.dirname(os.path.realpath(program))
    _, folders = read_dynamic(program)
    return [one.replace("$ORIGIN", origin).replace("${ORIGIN}", origin) for one in folders]


def _environment_folders() -> list[str]:
    """The library folders of the interpreter's environment, whether or not it is activated."""
    folders = [f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix)]
    # Packages of another environment may be on the path, as PREFIX/lib/python3.X/site-packages.
    folders += [str(entry).rpartition("/python3.")[0] for entry in sys.path]
    return folders + _search_path("/proc/self/exe")


def _copies(name: str, folders: list[str]) -> list[str]:
    paths = (f"{folder}/{name}" for folder in dict.fromkeys(folders) if folder)
    return list(filter(os.path.exists, paths))


def _loaders_copies(name: str) -> list[str]:
    """The copies that the dynamic loader would consider for our extension."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":") + _search_path(_EXTENSION)
    with contextlib.suppress(OSError), open("/etc/ld.so.cache", "rb") as cache:
        suffix = f"/{name}".encode()
        texts = cache.read().split(b"\0")
        folders += [os.fsdecode(os.path.dirname(text)) for text in texts if text.endswith(suffix)]
    return _copies(name, [*folders, "/usr/lib64", "/usr/lib"])


def _newest_version(path: str, pattern: bytes) -> tuple[int, int]:
    found = re.findall(pattern, read_dynamic(path)[0])
    return max(((int(major), int(minor or 0)) for major, minor in found), default=(0, 0))


def _load_newest(name: str, paths: list[str]) -> None:
    import ctypes  # Imported late: it takes milliseconds, and most environments never get here.

    with contextlib.suppress(OSError):
        ctypes.CDLL(name, os.RTLD_NOLOAD)
        return
    # The sort is stable, so the environment's copy wins a tie.
    for path in sorted(paths, key=lambda one: _newest_version(one, _LIBRARIES[name]), reverse=True):
        with contextlib.suppress(OSError):  # As for a copy that needs a newer glibc.
            ctypes.CDLL(path)
            return


def load() -> None:
    folders = _environment_folders()
    for name in _LIBRARIES:
        if own := _copies(name, folders):
            _load_newest(name, own + _loaders_copies(name))


def explain(error: ImportError) -> ImportError:
    """Adds the remedy, if our extension did not load because the libstdc++ in use is too old."""
    match = re.match(r"(.*libstdc\+\+[^/]*): version `(?:GLIBCXX|CXXABI)_", str(error))
    if match is None:
        return error
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(match[1])))
    if os.path.isdir(f"{prefix}/conda-meta"):
        remedy = f"run `conda install --prefix {prefix} -c conda-forge libstdcxx`"
    else:
        remedy = "put the folder of a newer one on LD_LIBRARY_PATH"
    return ImportError(
        f"this process's libstdc++ is older than this build of horovod-ng needs ({error}); "
        f"{remedy}, or install the manylinux_2_28 wheel, which needs only that of GCC 8"
    )
