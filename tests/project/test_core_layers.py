"""The core's includes point one way. docs/architecture.md has the same layers, with their jobs."""

import graphlib
import re
from pathlib import PurePosixPath

import pytest

from harness import ROOT

# From the bottom up. A folder may include only those before it.
LAYERS = [
    *("base", "kernels", "protocol", "exchange", "net", "host", "backends"),
    *("bootstrap", "trace", "relay", "engine", "api"),
]
# Negotiation is plain logic, which the simulation drives with no threads, clocks or sockets.
NOT_IN_PROTOCOL = r"<(thread|mutex|atomic|chrono|future|condition_variable|unistd\.h|sys/.*)>"


def sources():
    core = ROOT / "horovod_core"
    paths = (path for path in core.rglob("*") if path.suffix in (".h", ".cc", ".cu"))
    found = {path.relative_to(core).as_posix(): path.read_text() for path in paths}
    return {name: text for name, text in found.items() if not name.startswith("include/")}


def faults(files):
    """Of a tree that is given as each file's text, by its path."""
    includes = {name: re.findall(r'#include "(.*)"', text) for name, text in files.items()}
    folders = {}
    for name, included in includes.items():
        for other in included:
            own, theirs = (PurePosixPath(one).parts[0] for one in (name, other))
            if LAYERS.index(theirs) > LAYERS.index(own):
                yield f"{name} includes {other}, which is above it"
            own, theirs = (PurePosixPath(one).parent for one in (name, other))
            folders.setdefault(own, set()).update({theirs} - {own})
        if name.startswith("protocol/") and re.search(NOT_IN_PROTOCOL, files[name]):
            yield f"{name} is not plain logic"
    for graph in (includes, folders):
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield f"a cycle: {' -> '.join(map(str, error.args[1]))}"


def test_the_core_has_no_upward_include_and_no_cycle():
    files = sources()
    assert {name.partition("/")[0] for name in files} == set(LAYERS)
    assert list(faults(files)) == []


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"base/a.h": '#include "engine/b.h"'}, "which is above it"),
        ({"net/a.h": '#include "net/b.h"', "net/b.h": '#include "net/a.h"'}, "a cycle"),
        (
            {
                "backends/x/a.h": '#include "backends/y/b.h"',
                "backends/y/c.h": '#include "backends/x/d.h"',
            },
            "a cycle",
        ),
        ({"protocol/a.cc": "#include <sys/socket.h>"}, "is not plain logic"),
    ],
)
def test_the_check_finds_each_kind_of_fault(files, fault):
    (found,) = faults(files)
    assert fault in found
