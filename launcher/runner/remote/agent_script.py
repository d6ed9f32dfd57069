"""The shell script that starts an agent on another host, or says why it cannot.

The script prints one line: a random mark, and then its answer, which is "ready" or what the host
lacks.
"""

import contextlib
import os
import shlex
import sys

import horovod

# What Python needs in order to start and to find the package.
_EARLY_VARIABLES = (
    *("LD_LIBRARY_PATH", "LD_PRELOAD"),
    *("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "PYTHONNOUSERSITE"),
)

# This code must run with any version of the package, or with none.
_PYTHON = """
import os, sys
sys.path = list(filter(None, sys.path))
def refuse(answer):
    sys.exit(print({mark!r}, answer if os.access({python!r}, os.X_OK) else "python"))
try:
    import horovod
    version = horovod.__version__
    if version == {version!r}:
        from horovod.runner.remote.{module} import {function}
except Exception as error:
    missing = isinstance(error, ModuleNotFoundError) and error.name == "horovod"
    refuse("package" if missing else "import %r" % error)
if version != {version!r}:
    refuse("version %s" % version)
{function}({mark!r} + " ready")
"""


def _working_directory() -> str:
    """The path as the user's shell has it, since a symlink may lead elsewhere on another host."""
    named = os.environ.get("PWD", "")
    with contextlib.suppress(OSError):
        if os.path.isabs(named) and os.path.samefile(named, "."):
            return named
    return os.getcwd()


def script(mark: str, module: str, function: str) -> str:
    """The script, on one line. It ends by calling `function`, which must print its argument."""
    python = shlex.quote(sys.executable)
    fields = {"mark": mark, "version": horovod.__version__, "python": sys.executable}
    source = shlex.quote(f"exec({_PYTHON.format(module=module, function=function, **fields)!r})")
    lines = [
        f"export {name}={shlex.quote(os.environ[name])}"
        for name in _EARLY_VARIABLES
        if name in os.environ
    ]
    if folder := shlex.quote(os.environ["TMPDIR"]) if os.environ.get("TMPDIR") else None:
        lines.append(f"[ -d {folder} ] && export TMPDIR={folder}")
    lines += [
        f"cd {shlex.quote(_working_directory())} || {{ echo {mark} directory; exit; }}",
        f"for candidate in {python} python3 python",
        f'do [ -x "$(command -v "$candidate")" ] && exec "$candidate" -c {source}; done',
        f"echo {mark} python; exit",
    ]
    # In braces, so that the shell has read it all before any of it runs.
    return "{ " + "; ".join(lines) + "; }"


def explain(answer: str) -> str:
    word, _, detail = answer.partition(" ")
    install = f"install horovod-ng {horovod.__version__} for {sys.executable} there"
    return {
        "directory": f"the working directory, {_working_directory()}, is missing there; create "
        "it, or start the job from one that every host has, such as /",
        "python": f"it has no Python at {sys.executable}; create this environment there, or put "
        f"a Python with horovod-ng {horovod.__version__} on the PATH that `ssh` finds there",
        "package": f"its Python has no horovod package; {install}",
        "import": f"its Python cannot import horovod: {detail}; {install}",
        "version": f"it has version {detail} of horovod, and this host has {horovod.__version__}; "
        f"{install}",
    }.get(word, f"its answer is garbled: {answer!r}")
