"""Reports a collision between Horovod and horovod-ng, which both install the package `horovod`.

Installing Horovod replaces our `horovod/__init__.py` and `horovodrun`, and uninstalling it deletes
them, so nothing inside the package can report it. horovod-ng.pth makes Python import this module at
startup. It imports nothing new, and reads no file until a program looks for `horovod`.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every program.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_SITE = os.path.dirname(__file__)
_REINSTALL = (
    "install horovod-ng again, from the same wheel or source, with "
    "`pip install --force-reinstall --no-deps`"
)
_PREVENTION = (
    "A package that requires horovod brings it back, unless it is installed with --no-deps"
)


def _text(*path: str) -> str:
    try:
        with open(os.path.join(*path), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _real_horovod(site: str) -> str:
    """Horovod's metadata folder, or "". A placeholder package that installs no files is ignored."""
    for name in os.listdir(site):
        if name.startswith("horovod-") and name.endswith((".dist-info", ".egg-info")):
            files = _text(site, name, "RECORD")
            if name[len("horovod-")].isdigit() and (not files or "horovod/__init__.py" in files):
                return os.path.join(site, name)
    return ""


def _collision(initializer: str) -> str:
    """Describes the collision, and its remedy, for the package with this `__init__.py`; or ""."""
    site = os.path.dirname(os.path.dirname(initializer))
    is_ours, real = "horovod-ng" in _text(initializer), _real_horovod(site)
    is_here = os.path.samefile(site, _SITE)
    if is_ours and not (real and is_here):
        return ""
    by_conda = real and _text(real, "INSTALLER").strip() == "conda"
    remove = f"run `{'conda remove --force' if by_conda else 'pip uninstall'} horovod`"
    if is_ours:
        return (
            f"horovod-ng has been installed over Horovod in {site}, and their files are mixed; "
            f"{remove}, and then {_REINSTALL}"
        )
    if is_here:
        return (
            f"Horovod has been installed over horovod-ng in {site}, so `import horovod` gives "
            f"Horovod; {remove}, and then {_REINSTALL}. {_PREVENTION}"
        )
    return (
        f"`import horovod` gives {initializer}, which comes before horovod-ng in {_SITE}; "
        f"{remove if real else 'take it off the path'}, or `pip uninstall horovod-ng` to keep it"
    )


def _warn(message: str) -> None:
    # Not through `warnings`, whose filters could hide the message or make it an error.
    if sys.stderr is not None:
        sys.stderr.write(f"horovod-ng: warning: {message}\n")


def _reporting(spec: "ModuleSpec | None") -> "ModuleSpec | None":
    """A spec that reports the collision once it is imported, or None if there is none."""
    from importlib.machinery import ModuleSpec, SourceFileLoader

    initializer = spec.origin if spec else None
    if initializer is None:
        if os.path.exists(f"{_SITE}/horovod/__init__.py"):  # The program has changed sys.path.
            return None
        message = (
            f"horovod-ng's files are gone from {_SITE}, as happens when Horovod, which has files "
            f"of the same names, is uninstalled; {_REINSTALL}"
        )
    elif not (initializer.endswith("/__init__.py") and (message := _collision(initializer))):
        return None

    class Loader(SourceFileLoader):
        def exec_module(self, module: "ModuleType") -> None:
            # Warn even if we then raise: a script may catch ImportError and train alone.
            _warn(message)
            if initializer is None:
                raise ImportError(message, name="horovod")
            super().exec_module(module)

    spec = spec or ModuleSpec("horovod", None, is_package=True)
    spec.loader = Loader("horovod", initializer or __file__)
    return spec


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "horovod":
            return None
        from importlib.machinery import PathFinder

        try:
            return _reporting(PathFinder.find_spec(name))
        except OSError:  # As for a package in a zip file.
            return None


# Insert ours just before the finder that searches sys.path, so that the others keep their priority.
_names = [getattr(finder, "__name__", "") for finder in sys.meta_path]
if "PathFinder" in _names:
    sys.meta_path.insert(_names.index("PathFinder"), _Finder)
