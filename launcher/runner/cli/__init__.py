"""Reads horovodrun's flags and config file."""
