"""Runs a job on the hosts, from its specification to its result."""
