"""Runs a job through mpirun."""
