"""Python environments of a test's own, in which horovod-ng is run as a user would run it."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, lines_of, succeed

DIGITS = ROOT / "examples" / "digits.py"
INSTALLED = ROOT / "tests" / "programs" / "installed.py"


def variables(**changes):
    """Ours, without any that would activate an environment or lead to a library."""
    leads = ("PYTHON", "CONDA_", "VIRTUAL_ENV", "LD_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(leads)}
    return kept | {"PATH": os.defpath} | {name: str(value) for name, value in changes.items()}


def attempt(*command, **changes):
    return subprocess.run(
        list(map(str, command)),
        env=variables(**changes),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def output_of(*command, **changes):
    return succeed(*command, env=variables(**changes))


def empty_venv(prefix, python=sys.executable, *options):
    """Returns its interpreter and its folder of packages."""
    succeed(python, "-m", "venv", "--without-pip", *options, prefix)
    return prefix / "bin" / "python", next(prefix.glob("lib/*/site-packages"))


def copy_installation(site):
    """Copies horovod-ng and nanobind's back end from this environment, sooner than pip would."""
    for name in ("horovod-ng", "nanobind-backend"):
        for file in importlib.metadata.files(name):
            if file.parts[0] != ".." and file.suffix != ".pyc":
                (site / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file.locate(), site / file)


def conda_environment(prefix, *arguments):
    if shutil.which("micromamba") is None:
        pytest.fail("micromamba is not on PATH, and this test makes conda environments with it")
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "-c", "conda-forge"]
    succeed(*create, *arguments, timeout=1500)
    return prefix


def pip(python, *arguments):
    """Runs this environment's pip on another interpreter."""
    return succeed(sys.executable, "-m", "pip", "--python", python, *arguments)


def only_wheel(pattern="dist/*.whl"):
    wheels = list((ROOT / "build").glob(pattern))
    assert len(wheels) == 1, f"`make wheel` builds {pattern}, which this installs"
    return Path(wheels[0])


def final_accuracy(output):
    """In percent, from what examples/digits.py prints."""
    return float(re.search(r"([\d.]+)%", lines_of(output, 0)[-1])[1])
