"""Distributed training with Horovod's interface. Import an adapter, such as `horovod.torch`."""

# _horovod_ng_guard tells this file from Horovod's by the word "horovod-ng".

import os as _os
from typing import TYPE_CHECKING, Any

from horovod.common import cxx_runtime as _cxx_runtime

_cxx_runtime.load()
try:
    from horovod.common._core import version as _version
except ImportError as _error:
    raise _cxx_runtime.explain(_error) from _error.__cause__

__version__ = _version()

# For CMAKE_PREFIX_PATH, so that find_package(horovod) finds the library inside this package.
cmake_prefix_path = _os.path.dirname(__file__)


if TYPE_CHECKING:  # Hide `__getattr__`, or a type checker would accept any name.
    from horovod.runner import run as run
else:

    def __getattr__(name: str) -> Any:
        # Imported lazily: the launcher imports this package, and workers do not need the launcher.
        if name == "run":
            from horovod.runner import run

            return run
        raise AttributeError(f"module 'horovod' has no attribute '{name}'")
