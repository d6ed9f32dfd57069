"""The helpers in horovod.common.util."""

import importlib.machinery
import os
import sys

import pytest

from horovod.common import util


def test_env_puts_everything_back_even_after_an_error(monkeypatch):
    monkeypatch.setenv("TEST_OLD", "old")
    monkeypatch.setenv("TEST_KEPT", "kept")
    names = "TEST_OLD", "TEST_NEW", "TEST_KEPT"
    with pytest.raises(KeyError), util.env(TEST_OLD="1", TEST_NEW="2", TEST_KEPT=None):
        inside = list(map(os.environ.get, names))
        raise KeyError
    with pytest.raises(TypeError), util.env(TEST_OLD="1", TEST_NEW=2):
        pass
    assert inside == ["1", "2", "kept"]
    assert list(map(os.environ.get, names)) == ["old", None, "kept"]


def test_the_helpers_on_lists_and_numbers():
    assert util.split_list(list(range(7)), 3) == [[0, 1, 2], [3, 4], [5, 6]]
    assert util.split_list("ab", 3) == ["a", "b", ""]
    with pytest.raises(ValueError, match="n is 0"):
        util.split_list([1], 0)
    assert list(filter(util.num_rank_is_power_2, range(-4, 9))) == [1, 2, 4, 8]
    assert list(map(util.is_iterable, ([], "", iter(()), 3, None))) == [True] * 3 + [False] * 2


def test_check_extension(tmp_path, monkeypatch):
    util.check_extension("horovod.torch", "HOROVOD_WITH_PYTORCH", __file__, "mpi_lib_v2")
    foreign = "other.ops", "WITH_OPS", str(tmp_path / "__init__.py"), "lib"
    with pytest.raises(ImportError, match=r"other.ops has not been built.*WITH_OPS=1"):
        util.check_extension(*foreign)
    (tmp_path / f"lib{importlib.machinery.EXTENSION_SUFFIXES[0]}").touch()
    util.check_extension(*foreign)
    monkeypatch.setattr(util, "why_not_built", lambda part: f"{part} was switched off")
    with pytest.raises(ImportError, match="pytorch was switched off"):
        util.check_extension("horovod.torch", "HOROVOD_WITH_PYTORCH", __file__, "mpi_lib_v2")


def test_gpu_available_asks_the_framework_in_another_process(tmp_path, monkeypatch):
    def with_torch(source):
        (tmp_path / "torch.py").write_text(source)
        return util.gpu_available.__wrapped__("torch")

    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert with_torch("class cuda: is_available = lambda: True") is True
    assert with_torch("class cuda: is_available = lambda: False") is False
    with pytest.warns(UserWarning, match="torch failed: OSError: no driver"):
        assert with_torch("raise OSError('no driver')") is False
    assert util.gpu_available("no such framework") is False


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_gpu_available_on_the_real_frameworks(framework, monkeypatch, recwarn):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (util.gpu_available.__wrapped__(framework), recwarn.list) == (False, [])


def test_versions_are_compared_by_number():
    versions = "2.15.1", "2.6", "2.6.0-tf", "2.5.9"
    found = [util.is_version_greater_equal_than(one, "2.6.0") for one in versions]
    assert found == [True, True, True, False]
    with pytest.raises(ValueError, match="must be versions"):
        util.is_version_greater_equal_than("latest", "2.6.0")
