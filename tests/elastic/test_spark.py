"""On a real Spark, in local mode."""

import contextlib
import importlib
import io
import os
import socket
import sys

import pytest
from pyspark.sql import SparkSession

import horovod.spark
from harness import ROOT
from horovod.runner.transport.auth_tcp import AuthListener, Ticket


@pytest.fixture(scope="module")
def spark():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        builder = SparkSession.builder.master("local[3]").config("spark.ui.enabled", "false")
        session = builder.config("spark.driver.host", "127.0.0.1").getOrCreate()
        yield session
        session.stop()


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


def test_each_of_yarns_containers_counts_its_own_local_ranks(spark, monkeypatch):
    def in_container(ticket, number, rows):
        from unittest import mock

        from horovod.spark.runner import _task

        with mock.patch.dict(os.environ, CONTAINER_ID="aba"[number]):
            return _task(ticket, number, rows)

    def work():
        from horovod.common import basics

        basics.init()
        return os.environ["CONTAINER_ID"], basics.local_rank(), basics.local_size()

    monkeypatch.setattr("horovod.spark.runner._task", in_container)
    assert horovod.spark.run(work) == [("a", 0, 2), ("a", 1, 2), ("b", 0, 1)]


def test_the_first_cause_is_raised(spark):
    def work(how):
        from faults.rank import RANK, basics, train

        basics.init()
        if RANK == 1:
            os.kill(os.getpid(), 9) if how == "kill" else {}["label"]
        train()

    options = {"env": {"PYTHONPATH": ROOT / "tests"}, "stderr": io.StringIO()}
    with pytest.raises(KeyError, match="label"):
        horovod.spark.run(work, ("raise",), **options)
    with pytest.raises(RuntimeError, match=r"rank 1 on \S+ failed first: it was killed by SIGKILL"):
        horovod.spark.run(work, ("kill",), **options)


@pytest.mark.wide
def test_more_ranks_than_spark_has_slots(spark):
    with pytest.raises(RuntimeError, match="has started 0 of 4 tasks within 2 s"):
        horovod.spark.run(print, num_proc=4, start_timeout=2)


@pytest.mark.parametrize("name", ["keras", "torch", "lightning", "common.store"])
def test_the_estimators_say_that_they_are_absent(name):
    with pytest.raises(ImportError, match="Spark estimators, which horovod-ng does not have"):
        importlib.import_module(f"horovod.spark.{name}")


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
