"""On a real Spark, in local mode."""

import contextlib
import io
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyspark.sql import SparkSession

import horovod.spark
from harness import ROOT, eventually, is_running, lines_of
from horovod.runner.transport.auth_tcp import AuthListener, Ticket

OPTIONS = {"env": {"PYTHONPATH": ROOT / "tests"}, "stderr": io.StringIO()}


@pytest.fixture(scope="module")
def spark():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        builder = SparkSession.builder.master("local[3]").config("spark.ui.enabled", "false")
        session = builder.config("spark.driver.host", "127.0.0.1").getOrCreate()
        yield session
        session.stop()


@pytest.mark.wide
def test_results_output_and_variables_job_after_job(spark):
    def work(factor, suffix):
        from horovod.common import basics, collectives

        basics.init()
        print("hello from", basics.rank())
        return collectives.allgather_object(factor * basics.local_rank()), os.environ["A"] + suffix

    for size in (None, 2):
        output = io.StringIO()
        results = horovod.spark.run(
            work, (2,), {"suffix": "!"}, size, env={"A": "a"}, stdout=output
        )
        assert results == [([0, 2, 4][:size], "a!")] * (size or 3)
        assert "[1]<stdout>:hello from 1\n" in output.getvalue()


@pytest.mark.wide
def test_each_of_yarns_containers_counts_its_own_local_ranks(spark, monkeypatch):
    def in_container(ticket, number, rows):
        from unittest import mock

        from horovod.spark.slots import _task

        with mock.patch.dict(os.environ, CONTAINER_ID="aba"[number]):
            return _task(ticket, number, rows)

    def work():
        from horovod.common import basics

        basics.init()
        return os.environ["CONTAINER_ID"], basics.local_rank(), basics.local_size()

    monkeypatch.setattr("horovod.spark.slots._task", in_container)
    assert horovod.spark.run(work) == [("a", 0, 2), ("a", 1, 2), ("b", 0, 1)]


@pytest.mark.wide
def test_the_first_cause_is_raised(spark):
    def work(how):
        from faults.rank import RANK, basics, train

        basics.init()
        if RANK == 1:
            os.kill(os.getpid(), 9) if how == "kill" else {}["label"]
        train()

    with pytest.raises(KeyError, match="label"):
        horovod.spark.run(work, ("raise",), **OPTIONS)
    with pytest.raises(RuntimeError, match=r"rank 1 on \S+ failed first: it was killed by SIGKILL"):
        horovod.spark.run(work, ("kill",), **OPTIONS)


@pytest.mark.slow
def test_more_ranks_than_spark_has_slots(spark):
    with pytest.raises(RuntimeError, match="has started 0 of 4 tasks within 2 s"):
        horovod.spark.run(print, num_proc=4, start_timeout=2)


@pytest.fixture
def dynamic(spark):
    """Spark then refuses a barrier stage, though in local mode it allocates nothing."""
    keys = [f"spark.dynamicAllocation.{name}" for name in ("enabled", "testing")]
    spark.sparkContext._conf.setAll([(key, "true") for key in keys])
    yield
    spark.sparkContext._conf.setAll([(key, "false") for key in keys])


def slots_are_free(spark):
    return spark.sparkContext.range(3, numSlices=3).barrier().mapPartitions(iter).count() == 3


@pytest.mark.usefixtures("dynamic")
def test_dynamic_allocation_and_each_ranks_gpus(monkeypatch):
    def with_gpus(ticket, number, rows):
        from unittest import mock

        from pyspark import TaskContext
        from pyspark.resource import ResourceInformation

        from horovod.spark.slots import _task

        resources = {"gpu": ResourceInformation("gpu", ["7", "5"])} if number else {}
        with mock.patch.object(TaskContext, "resources", return_value=resources):
            return _task(ticket, number, rows)

    def work():
        from horovod.common import basics, collectives
        from horovod.spark.task import get_available_devices

        basics.init()
        given = get_available_devices()
        os.environ["HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX"] = "1"
        return collectives.allgather_object((given, get_available_devices()))

    monkeypatch.setattr("horovod.spark.slots._task", with_gpus)
    assert horovod.spark.run(work, num_proc=2) == [[([], ["0"]), (["7", "5"], ["1"])]] * 2
    assert horovod.spark.task.get_available_devices() == []


@pytest.mark.slow
@pytest.mark.parametrize("run", [horovod.spark.run, horovod.spark.run_elastic])
@pytest.mark.usefixtures("dynamic")
def test_tasks_that_have_started_give_up_on_the_rest(spark, run):
    with pytest.raises(RuntimeError, match=r"has started [0-3] of 4 tasks within 10 s"):
        run(print, num_proc=4, start_timeout=10)
    eventually(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())


@pytest.mark.wide
@pytest.mark.parametrize("run", [horovod.spark.run, horovod.spark.run_elastic])
def test_tasks_that_cannot_start(spark, monkeypatch, run):
    monkeypatch.setattr("horovod.spark.slots._task", lambda *_: __import__("absent"))
    with pytest.raises(RuntimeError, match=r"(?s)could not start the tasks.*No module named 'abs"):
        run(print, num_proc=2)


@pytest.mark.wide
def test_the_ranks_end_when_spark_ends_their_tasks(spark):
    def work():
        from faults.rank import basics, say, train

        basics.init()
        say(os.getpid())
        train(size=8)

    output = io.StringIO()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(horovod.spark.run, work, num_proc=2, stdout=output, **OPTIONS)
        eventually(lambda: lines_of(output.getvalue(), 0) and lines_of(output.getvalue(), 1), 120)
        spark.sparkContext.cancelAllJobs()
        with pytest.raises(RuntimeError, match=r"the Spark task of rank . on \S+ was lost"):
            job.result(120)
    pids = [int(lines_of(output.getvalue(), rank)[0]) for rank in (0, 1)]
    eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.wide
def test_a_killed_task_is_replaced(spark):
    def work():
        from elastic.worker import WORKER, count, kill_spark_task, sizes_end_with

        def before_step(state):
            if WORKER == 0 and state.step == 2:
                kill_spark_task()

        return WORKER, count(sizes_end_with(2, 1, 2), before_step).sizes

    options = OPTIONS | {"stdout": io.StringIO(), "num_proc": 2, "min_num_proc": 1}
    (first, sizes), (second, same) = horovod.spark.run_elastic(work, **options)
    assert (first, second, sizes[:3], same) == (1, 2, [2, 2, 1], sizes)


@pytest.mark.slow
def test_an_elastic_job_grows_to_sparks_slots_and_outlasts_failures(spark, monkeypatch, capsys):
    def one_cannot_start(ticket, number, rows):
        from horovod.spark.slots import _task

        return __import__("absent") if number == 4 else _task(ticket, number, rows)

    def work():
        from elastic.worker import WORKER, basics, count, die

        def before_step(state):
            if WORKER < 6 and basics.rank() == 2 and state.sizes[-1:] == [3]:
                die()

        count(lambda state: state.sizes[-5:] == [3] * 5, before_step)
        return WORKER, basics.local_rank()

    monkeypatch.setattr("horovod.spark.slots._task", one_cannot_start)
    options = OPTIONS | {"stdout": io.StringIO(), "num_proc": 2, "max_num_proc": 5}
    workers, local_ranks = zip(*horovod.spark.run_elastic(work, **options), strict=True)
    assert (max(workers), local_ranks) == (6, (0, 1, 2))
    assert "is to try again: ModuleNotFoundError: No module" in capsys.readouterr().err
    assert slots_are_free(spark)


@pytest.mark.slow
def test_an_elastic_job_starts_though_its_first_task_fails(spark, monkeypatch, capsys):
    def first_cannot_start(ticket, number, rows):
        from horovod.spark.slots import _task

        if number == 1:  # It is cancelled before it connects, so none has when task 0 fails.
            time.sleep(120)
        return __import__("absent") if number == 0 else _task(ticket, number, rows)

    def work():
        from elastic.worker import basics, count

        count(lambda state: True, lambda state: None)
        return basics.size()

    monkeypatch.setattr("horovod.spark.slots._task", first_cannot_start)
    options = OPTIONS | {"num_proc": 1, "max_num_proc": 2}
    assert horovod.spark.run_elastic(work, **options) == [1]
    assert "is to try again: ModuleNotFoundError" in capsys.readouterr().err


@pytest.mark.wide
def test_an_elastic_job_raises_a_bug(spark):
    def work():
        from elastic.worker import count

        count(lambda state: False, lambda state: {}["label"])

    with pytest.raises(KeyError, match="label"):
        horovod.spark.run_elastic(work, num_proc=2, stdout=io.StringIO(), **OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_proc": 0}, "num_proc is 0; it must be an int, at least 1"),
        ({"max_num_proc": "2"}, "max_num_proc is '2'; it must be an int"),
        ({"num_proc": 2, "min_num_proc": 3}, "min_num_proc is 3, num_proc is 2 and max_num_proc"),
        ({"elastic_timeout": "soon"}, "HOROVOD_ELASTIC_TIMEOUT"),
    ],
)
def test_bad_arguments_for_an_elastic_job(spark, options, message):
    with pytest.raises(ValueError, match=message):
        horovod.spark.run_elastic(print, **options)


def test_the_gate_drops_strangers():
    def serve(number, connection):
        connection.sendall(b"%d" % number)

    with contextlib.closing(AuthListener("127.0.0.1", "key", serve)) as gate:
        place = gate.ticket.host, gate.ticket.port
        with pytest.raises(ConnectionError, match="has another key"):
            Ticket(*place, "another job's").connect(1)
        with socket.create_connection(place, 30), socket.create_connection(place, 30) as forger:
            forger.sendall(bytes(32 + 4 + 32))
            assert len(forger.makefile("rb").read()) == 64  # The challenge, and no more.
            with gate.ticket.connect(7) as guest:
                assert guest.recv(1) == b"7"
