"""Starts and controls a reaper on each host, through an agent if the host is another."""
