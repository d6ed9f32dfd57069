"""A user's script is checked against the types that the installed package ships."""

import re
import sys

import pytest

from harness import ROOT, succeed

SCRIPT = ROOT / "tests/project/programs/typed_script.py"


def uses_of_every_name():
    for section in (ROOT / "docs" / "api.md").read_text().split("\n## ")[1:]:
        heading, _, entries = section.partition("\n")
        for module in re.findall("`(.*?)`", heading):
            yield f"import {module}"
            for name in re.findall(r"^- \*\*`(\w+)`", entries, re.MULTILINE):
                yield f"{module}.{name}"


@pytest.mark.slow
def test_right_use_passes_and_wrong_use_is_caught(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.read_text())
    (tmp_path / "names.py").write_text("\n".join(uses_of_every_name()))
    # Reading all of PyTorch's types takes half a minute, so they are kept for the next run.
    cache = ROOT / "build" / "mypy-user"
    succeed(sys.executable, "-m", "mypy", "--strict", "--cache-dir", cache, ".", cwd=tmp_path)
