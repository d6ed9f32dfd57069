"""What each release offered to programs is still there. It may only have grown."""

import json
import re
import sys
from pathlib import Path

import pytest

import horovod
from harness import HOROVODRUN, lines_of, succeed

HERE = Path(__file__).parent
PACKAGE = Path(horovod.cmake_prefix_path)
each_release = pytest.mark.parametrize(
    "release", sorted(path.parent for path in HERE.glob("*/surface.json")), ids=lambda one: one.name
)
# A caller tells the library which size it has built these with, so they may gain fields at the end.
MAY_GROW = ("hvd_init_options", "hvd_request", "hvd_setting")
# With these parameters they only raised NotImplementedError, so no program can rely on them.
WERE_REFUSED = {"horovod.spark.run_elastic": "*args, **kwargs"}


def accepts_all_calls_of(old, new):
    """For two lists of parameters, as `surface.parameters_of` writes them."""
    old, new = (re.split(r", (?=[\w*]+(?:=|,|$))", text) if text else [] for text in (old, new))
    # A parameter that had no default may gain one.
    new = [name if (name := word.partition("=")[0]) in old else word for word in new]
    by_position = next((at for at, word in enumerate(old) if word.startswith("*")), len(old))
    if by_position < len(old) and re.fullmatch(r"\*\w+", old[by_position]):
        by_position += 1
    added = [word for word in new if word not in old]
    return (
        new[:by_position] == old[:by_position]
        and set(old) - {"*"} <= set(new)
        and all("=" in word or word.startswith("*") for word in added)
    )


def breaks(old, new):
    for part, entries in old.items():
        for name, value in entries.items():
            now = new[part].get(name, "gone")
            if (name, value) in WERE_REFUSED.items() and now != "gone":
                continue
            has_grown = part == "python" and all(isinstance(one, str) for one in (value, now))
            if now != value and not (
                has_grown and now != "gone" and accepts_all_calls_of(value, now)
            ):
                yield f"{part}: {name} was {value!r}, and is {now!r}"


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("a, b=(1, 2), c=None, *, key=1, more=2", True),
        ("a, b=(1, 2), key=1", True),
        ("a=None, b=(1, 2), *, key=1", True),
        ("a, b, *, key=1", False),
        ("a, c=None, b=(1, 2), *, key=1", False),
        ("a, b=(1, 3), *, key=1", False),
        ("x, b=(1, 2), *, key=1", False),
        ("a, b=(1, 2), *, key=1, needed", False),
        ("a, *, b=(1, 2), key=1", False),
        ("a, b=(1, 2)", False),
    ],
)
def test_the_comparison_of_signatures(new, is_kept):
    old = {"python": {"f": "a, b=(1, 2), *, key=1"}}
    assert (list(breaks(old, {"python": {"f": new}})) == []) == is_kept
    assert list(breaks(old, {"python": {}}))


@each_release
def test_names_flags_variables_and_reports(release):
    now = json.loads(succeed(sys.executable, HERE / "surface.py"))
    assert list(breaks(json.loads((release / "surface.json").read_text()), now)) == []


def declarations(include, folder):
    """Each function's prototype, as the compiler has understood it."""
    listing = folder / "prototypes"
    flags = ["-fsyntax-only", "-aux-info", listing, "-I", include]
    succeed("gcc", *flags, "-xc", "-", input="#include <horovod/horovod.h>")
    return set(re.findall(r"extern (.*\bhvd_\w+ \(.*);", listing.read_text()))


def layout(released_header, include, folder):
    """The values of the release's constants, and the places of its fields, by another header."""
    text = re.sub(r"(?s)/\*.*?\*/", "", released_header.read_text())
    numbers = re.findall(r"\b(HVD_\w+) =", text)
    for body, name in re.findall(r"typedef struct \w+ \{([^}]*)\} (\w+);", text):
        numbers += [f"sizeof({name})"] * (name not in MAY_GROW)
        for field in re.findall(r"(\w+)(?:[,;]|\)\([^)]*\);)", body):
            numbers += [f"offsetof({name}, {field})", f"sizeof((({name}*)0)->{field})"]
    prints = "".join(f'printf("{one} %ld\\n", (long){one});\n' for one in numbers)
    source = f"#include <horovod/horovod.h>\n#include <stdio.h>\nint main(void) {{{prints}}}"
    succeed("gcc", "-I", include, "-o", folder / "layout", "-xc", "-", input=source)
    return succeed(folder / "layout").splitlines()


@each_release
def test_the_c_abi(release, tmp_path):
    then, now = release / "include", PACKAGE / "include"
    functions = declarations(then, tmp_path)
    header = then / "horovod" / "horovod.h"
    assert len(functions) == header.read_text().count("\nHVD_API ")
    assert functions - declarations(now, tmp_path) == set()
    exported = succeed(
        "nm", "-D", "--defined-only", "-j", PACKAGE / "lib" / "libhorovod.so"
    ).split()
    assert {re.search(r"(hvd_\w+) \(", one)[1] for one in functions} <= set(exported)
    assert len(layout(header, then, tmp_path)) > 140
    assert layout(header, now, tmp_path) == layout(header, then, tmp_path)


@each_release
def test_a_c_program_built_with_the_released_header(release, tmp_path):
    library = PACKAGE / "lib"
    flags = ["-I", release / "include", "-L", library, "-lhorovod", f"-Wl,-rpath,{library}"]
    succeed("gcc", HERE / "program.c", "-o", tmp_path / "program", *flags)
    output = succeed(HOROVODRUN, "-np", 2, tmp_path / "program", timeout=120)
    assert lines_of(output, 1) == ["rank 1 of 2: mean 15, gathered 10 20, alone 20, operations 3"]
