"""Starts the launcher's own helper programs."""

import sys


def python_command(source: str) -> list[str]:
    """Runs one line with this Python, where files in the working directory hide no module."""
    return [sys.executable, "-c", f"import sys; sys.path = list(filter(None, sys.path)); {source}"]
