"""Starting jobs: `horovodrun`, and `horovod.run`."""

from horovod.runner.function import run

__all__ = ["run"]
