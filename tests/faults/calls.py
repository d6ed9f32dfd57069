"""Lets a test run a function of a module in a `programs` folder as a rank's script."""

import json

from harness import ROOT


def calls_into(module):
    """Returns `program(name, *arguments)`, which gives the line for `python -c` that calls one.

    The arguments arrive as JSON would carry them, and paths as strings.
    """

    def program(name, *arguments):
        plain = json.loads(json.dumps(arguments, default=str))
        find = f"import sys; sys.path.append({str(ROOT / 'tests')!a})"
        return f"{find}; from {module} import {name}; {name}(*{plain!a})"

    return program
