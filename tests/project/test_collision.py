"""Horovod beside horovod-ng. Here Horovod is a stand-in; tests/conda has the real one."""

import pytest

from checked_host import write
from environments import attempt, copy_installation, empty_venv

UNRELATED = "import importlib.util, json; print(bool(importlib.util.find_spec('horovod')))"
VERSION = "import horovod; print(horovod.__version__)"
AGAIN = "install horovod-ng again, from the same wheel or source, with `pip install --force-rein"


@pytest.fixture
def environment(tmp_path):
    python, site = empty_venv(tmp_path / "env")
    copy_installation(site)
    return python, site


def record_horovod(site, files="horovod/__init__.py,,", installer="pip"):
    write(site / "horovod-0.28.1.dist-info" / "RECORD", files)
    write(site / "horovod-0.28.1.dist-info" / "INSTALLER", installer)


def install_horovod(site, **record):
    record_horovod(site, **record)
    write(site / "horovod" / "__init__.py", "__version__ = '0.28.1'")


def importing(python, **changes):
    """Also checks that a program which only looks for Horovod hears nothing."""
    quiet = attempt(python, "-W", "error", "-c", UNRELATED, **changes)
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "True\n", "")
    return attempt(python, "-c", VERSION, **changes)


def test_nothing_is_said_of_a_whole_installation_or_of_an_empty_distribution(environment):
    python, site = environment
    done = importing(python)
    assert (done.returncode, done.stderr) == (0, "")
    record_horovod(site, files="horovod-0.28.1.dist-info/METADATA,,")
    assert importing(python).stderr == ""


def test_every_program_loads_only_one_more_module(environment):
    python, site = environment
    source = "import sys; print(*sys.modules)"
    guarded = attempt(python, "-c", source).stdout.split()
    write(site / "horovod-ng.pth", "import sys")
    assert {*guarded} - {*attempt(python, "-c", source).stdout.split()} == {"_horovod_ng_guard"}


@pytest.mark.parametrize(
    ("installer", "removal"), [("pip", "pip uninstall"), ("conda", "conda remove --force")]
)
def test_horovod_over_us(environment, installer, removal):
    python, site = environment
    install_horovod(site, installer=installer)
    done = importing(python)
    assert (done.returncode, done.stdout) == (0, "0.28.1\n")
    assert f"Horovod has been installed over horovod-ng in {site}" in done.stderr
    assert f"run `{removal} horovod`, and then {AGAIN}" in done.stderr


def test_we_over_horovod(environment):
    python, site = environment
    record_horovod(site)
    done = importing(python)
    assert done.returncode == 0
    assert "horovod-ng has been installed over Horovod" in done.stderr
    assert f"run `pip uninstall horovod`, and then {AGAIN}" in done.stderr


def test_horovod_earlier_on_the_path(environment, tmp_path):
    python, _ = environment
    install_horovod(tmp_path / "user")
    done = importing(python, PYTHONPATH=tmp_path / "user")
    assert (done.returncode, done.stdout) == (0, "0.28.1\n")
    assert f"{tmp_path}/user/horovod/__init__.py, which comes before horovod-ng" in done.stderr


def test_horovod_was_uninstalled_and_took_our_files(environment):
    python, site = environment
    (site / "horovod" / "__init__.py").unlink()
    done = importing(python)
    assert done.stderr.splitlines()[-1].startswith("ImportError: horovod-ng's files are gone")
    optional = "try: import horovod.torch\nexcept ImportError: pass"
    assert AGAIN in attempt(python, "-c", optional).stderr
