"""Which libstdc++ and libgcc_s `import horovod` loads. tests/conda has the real environments.

A newer or an older copy here is a stand-in: this machine's own, with its versions renamed.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from environments import INSTALLED, attempt, copy_installation, empty_venv, output_of
from harness import succeed
from horovod.common.elf import read_dynamic

STDCXX, GCC = "libstdc++.so.6", "libgcc_s.so.1"


def systems(name):
    return Path(succeed("c++", f"-print-file-name={name}").strip()).resolve()


def stand_in(folder, name, pattern, replacement):
    content, count = re.subn(pattern, replacement, systems(name).read_bytes())
    assert count
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)
    return str(folder / name)


def newer(folder, minor=98):
    """The versions that it renames are ones that nothing here needs."""
    return [
        stand_in(folder, STDCXX, rb"GLIBCXX_3\.4\.13\0", b"GLIBCXX_3.4.%d\0" % minor),
        stand_in(folder, GCC, rb"GCC_1\d\.0", b"GCC_%d.0" % minor),
    ]


def older(folder):
    return stand_in(folder, STDCXX, rb"GLIBCXX_3\.4\.(2[2-9]|[3-9]\d)\0", b"GLIBCXX_3.3.00\0")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """As after `pip install --target`, so that our own place says nothing of the environment."""
    folder = tmp_path_factory.mktemp("target")
    copy_installation(folder)
    return folder


@pytest.fixture
def python(tmp_path):
    return empty_venv(tmp_path / "env")[0]


def loaded(python, *path, **changes):
    steps = ["use=horovod", "show_cxx_runtime"]
    return output_of(
        python, INSTALLED, *steps, PYTHONPATH=":".join(map(str, path)), **changes
    ).split()


def test_the_environments_newer_copies_are_loaded(python, target, tmp_path):
    copies = newer(tmp_path / "env" / "lib")
    assert loaded(python, target) == copies


def test_so_are_those_of_an_environment_whose_packages_are_on_the_path(python, target, tmp_path):
    copies = newer(tmp_path / "other" / "lib")
    assert loaded(python, target, tmp_path / "other/lib/python3.11/site-packages") == copies


def test_so_are_those_on_the_interpreters_rpath(python, target, tmp_path):
    copies = newer(tmp_path / "env" / "runtime")
    original = python.resolve()
    python.unlink()
    origin = str(original.parent)
    folders = [one.replace("$ORIGIN", origin) for one in read_dynamic(original)[1]]
    rpath = ":".join([*folders, "$ORIGIN/../runtime"])
    patchelf = Path(sys.executable).with_name("patchelf")
    succeed(patchelf, "--force-rpath", "--set-rpath", rpath, "--output", python, original)
    python.chmod(0o755)
    assert loaded(python, target) == copies


def test_a_newer_copy_on_the_library_path_wins_and_an_older_one_does_not(python, target, tmp_path):
    own = newer(tmp_path / "env" / "lib")
    for minor in (97, 99):
        others = newer(tmp_path / "module", minor)
        expected = others if minor == 99 else own
        assert loaded(python, target, LD_LIBRARY_PATH=tmp_path / "module") == expected


def test_an_older_or_damaged_copy_is_passed_over(python, target, tmp_path):
    copy = Path(older(tmp_path / "env" / "lib"))
    assert os.path.samefile(loaded(python, target)[0], systems(STDCXX))
    copy.write_bytes(copy.read_bytes()[:100])
    assert os.path.samefile(loaded(python, target)[0], systems(STDCXX))


def test_no_second_copy_is_loaded(python, target, tmp_path):
    newer(tmp_path / "env" / "lib")
    first = shutil.copy(systems(STDCXX), tmp_path / STDCXX)
    assert loaded(python, target, LD_PRELOAD=first)[:-1] == [str(first)]


def test_an_older_copy_that_was_loaded_first_is_named_with_the_remedy(python, target, tmp_path):
    prefix = tmp_path / "env"
    (prefix / "conda-meta").mkdir()
    copy = older(prefix / "lib")
    source = f"import ctypes; ctypes.CDLL({copy!r}); import horovod"
    last = attempt(python, "-c", source, PYTHONPATH=target).stderr.splitlines()[-1]
    assert last.startswith("ImportError: this process's libstdc++ is older than this build")
    assert copy in last
    assert f"run `conda install --prefix {prefix} -c conda-forge libstdcxx`" in last
