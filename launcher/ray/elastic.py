"""Horovod's path to these names."""

from horovod.ray.discovery import RayHostDiscovery, TestDiscovery
from horovod.ray.executor import ElasticRayExecutor

__all__ = ["ElasticRayExecutor", "RayHostDiscovery", "TestDiscovery"]
