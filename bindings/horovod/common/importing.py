"""Reports a failure to import a framework, which a script may take to mean "train alone"."""

import contextlib
import importlib.util
from collections.abc import Iterator

from horovod.common import _core


@contextlib.contextmanager
def loading(adapter: str, framework: str) -> Iterator[None]:
    """Turns an error into an ImportError, or into a RuntimeError in a job of several ranks.

    A script that caught an ImportError would train alone on every rank. A framework that is not
    installed is always an ImportError, since libraries try each adapter in turn.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == framework:
            raise ModuleNotFoundError(
                f"{adapter} needs {framework}; run `pip install {framework}`", name=framework
            ) from None
        kind = RuntimeError if _core.has_launched_peers() else ImportError
        raise kind(
            f"{adapter} cannot be used: {error} ({type(error).__name__}); run `pip install "
            f"--upgrade --force-reinstall {framework}`, or see `horovodrun --check-build`"
        ) from error


def require(module: str, package: str, extra: str) -> None:
    if importlib.util.find_spec(package) is None:
        message = f"{module} needs {package}; install it by `pip install 'horovod-ng[{extra}]'`"
        raise ModuleNotFoundError(message, name=package)
