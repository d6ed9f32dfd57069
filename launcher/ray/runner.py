"""Horovod's path to these names."""

from horovod.ray.coordinator import Coordinator
from horovod.ray.executor import RayExecutor
from horovod.ray.settings import MiniSettings

__all__ = ["Coordinator", "MiniSettings", "RayExecutor"]
