"""Explains what a job did, and why it failed."""
