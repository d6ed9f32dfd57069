import contextlib
import io
import os
import socket
import sys
import time

import pytest

import horovod
from harness import succeed
from horovod.common import basics, collectives


def gather(base, *, scale):
    basics.init()
    return basics.rank(), collectives.allgather_object(base + basics.rank() * scale)


def test_results_come_back_in_rank_order():
    results = horovod.run(gather, (10,), {"scale": 2}, num_proc=3, hosts="localhost:3")
    assert results == [(rank, [10, 12, 14]) for rank in range(3)]


def test_the_first_exception_is_raised_with_its_traceback():
    def fail_on_rank_1():
        basics.init()
        return {}["missing"] if basics.rank() == 1 else collectives.barrier()

    with pytest.raises(KeyError, match="missing") as caught:
        horovod.run(fail_on_rank_1, num_proc=3)
    assert str(caught.value.__cause__).startswith("rank 1\n")
    assert "in fail_on_rank_1" in str(caught.value.__cause__)


def test_the_callers_default_timeout_for_sockets_does_not_matter():
    socket.setdefaulttimeout(0.001)
    try:
        assert horovod.run(time.sleep, (0.1,)) == [None]
    finally:
        socket.setdefaulttimeout(None)


def test_ranks_import_what_the_caller_would(tmp_path, monkeypatch):
    for path in ("first/colorsys.py", "current/secrets.py"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text("")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "first"), *filter(None, sys.path)])
    monkeypatch.chdir(tmp_path / "current")
    found = horovod.run(lambda: __import__("colorsys").__file__)
    assert found == [str(tmp_path / "first/colorsys.py")]


def test_other_failures():
    with pytest.raises(RuntimeError, match="exited with status 4"):
        horovod.run(os._exit, (4,))
    with pytest.raises(RuntimeError, match="rank 0 exited before the function returned"):
        horovod.run(os._exit, (0,))
    with pytest.raises(ValueError, match="num_proc is 0"):
        horovod.run(print, num_proc=0)
    with pytest.raises(ValueError, match="use_gloo and use_mpi are both true"):
        horovod.run(print, use_gloo=True, use_mpi=True)
    with pytest.raises(TypeError, match="it must be one string"):
        horovod.run(print, hosts=["localhost:1"])
    with pytest.raises(ValueError, match="the port is 'ssh'"):
        horovod.run(print, ssh_port="ssh")


def test_an_elastic_limit_without_an_elastic_job_gets_a_warning(capsys):
    assert horovod.run(os.getenv, ("HOROVOD_SIZE",), num_proc=2, max_np=1) == ["2", "2"]
    assert "warning: --max-np will do nothing, since the job is not" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"use_mpi": True}, {"min_num_proc": 1}], ids=str)
def test_output_goes_to_the_callers_streams(options, capfd):
    def speak():
        print("déjà vu")
        print("déjà dit", file=sys.stderr)

    stdout, stderr = io.StringIO(), io.TextIOWrapper(io.BytesIO(), "ascii")
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        horovod.run(speak, **options)
    assert stdout.getvalue() == "[0]<stdout>:déjà vu\n"
    assert stderr.buffer.getvalue() == b"[0]<stderr>:d\\xe9j\\xe0 dit\n"
    assert capfd.readouterr() == ("", "")


def test_what_the_caller_has_printed_comes_first():
    source = "import horovod; print('before'); horovod.run(print, ['during'])"
    output = succeed(sys.executable, "-c", source, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert output == "before\n[0]<stdout>:during\n"
