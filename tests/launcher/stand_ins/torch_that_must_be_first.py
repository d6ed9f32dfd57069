"""A PyTorch that fails as one does whose libstdc++ we have displaced."""

import importlib
import sys

if "horovod" in sys.modules:
    raise OSError("version GLIBCXX_3.4.99 not found")
horovod = importlib.import_module("horovod")
horovod.torch = sys.modules["horovod.torch"] = horovod
