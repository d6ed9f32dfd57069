"""Horovod's name for helpers that its tests and other libraries import."""
