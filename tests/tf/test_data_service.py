"""The tf.data service: a compute job, a training job, and the registry where they meet."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from cluster.testbed import Testbed, why_unavailable
from harness import HOROVODRUN, slow, succeed, wide
from horovod.tensorflow.data.compute_service import TfDataServiceConfig, tf_data_service
from horovod.tensorflow.data.compute_worker import plan, published

TRAINER = [sys.executable, Path(__file__).parent / "programs" / "data_trainer.py"]
WORKER = [sys.executable, "-m", "horovod.tensorflow.data.compute_worker"]
LOOPBACK = {"HOROVOD_GLOO_IFACE": "lo"}


def run_both(service, trainer, folder, variables):
    """Each must succeed, so the service must end once the trainer has shut it down."""
    (folder / "owner").write_text("service")
    service = [*service, "--timeout", 240]  # Either job may be slow to start on a busy machine.
    environment, log = os.environ | variables, folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, service)),
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        succeed(*trainer, env=environment, timeout=400)
        assert process.wait(120) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # spark-submit passes no signal on to Python.
        process.wait(60)
        print(log.read_text())


@pytest.mark.parametrize(
    ("side", "dispatchers", "ranks", "sharing"),
    [
        wide("compute", 1, 1, "first-come"),
        slow("compute", 1, 2, "first-come"),
        slow("compute", 1, 2, "round-robin"),
        slow("compute", 2, 2, "first-come"),
        slow("training", 1, 2, "none"),
        slow("training", 2, 2, "none"),
    ],
)
def test_the_service_computes_every_element(side, dispatchers, ranks, sharing, tmp_path):
    config, job = tmp_path / "config", [HOROVODRUN, "-np", ranks]
    flags = ["--dispatcher-side", side, "--dispatchers", dispatchers]
    run_both([*job, *WORKER, *flags, config], [*job, *TRAINER, config, sharing], tmp_path, LOOPBACK)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["compute", "training"])
def test_the_jobs_may_be_on_different_hosts(side, tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    config = tmp_path / "config"
    with Testbed(3) as hosts:
        service = [HOROVODRUN, "-np", 2, "-H", "node0:1,node1:1", *WORKER, config]
        service = hosts.command(0, [*service, "--dispatcher-side", side])
        run_both(service, hosts.command(2, [*TRAINER, config]), tmp_path, {})


@pytest.mark.slow
def test_the_service_runs_on_spark(tmp_path):
    pytest.importorskip("pyspark")
    from horovod.spark.tensorflow import compute_worker

    config, tools = tmp_path / "config", Path(sys.executable).parent
    submit = [tools / "spark-submit", "--master", "local[2]", "--conf", "spark.ui.enabled=false"]
    variables = {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    variables |= LOOPBACK | {"PATH": f"{tools}:{os.environ['PATH']}"}
    run_both([*submit, compute_worker.__file__, config], [*TRAINER, config], tmp_path, variables)


# ---- In this process ----


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Of a registry for 2 dispatchers with 2 workers each, none of which has started."""
    monkeypatch.setenv("HOROVOD_GLOO_IFACE", "lo")
    with published(plan(4, 2, "compute", 0.05), tmp_path / "config") as config:
        yield config


def test_the_config_file_is_private_and_reads_back(config, tmp_path):
    assert TfDataServiceConfig.read(tmp_path / "config") == config
    assert [one.stat().st_mode & 0o777 for one in tmp_path.iterdir()] == [0o600]
    assert "key" not in repr(config)


def test_a_missing_or_foreign_config_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "0.01")
    with pytest.raises(TimeoutError, match=r"no data service has written .*absent"):
        TfDataServiceConfig.read(tmp_path / "absent", wait_for_file_creation=True)
    for text in ("", "[]", '{"addresses": {}}'):
        (tmp_path / "other").write_text(text)
        with pytest.raises(ValueError, match="other is not a data service's config"):
            TfDataServiceConfig.read(tmp_path / "other")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, 2, "compute", 60), "multiple of --dispatchers"),
        ((3, 0, "compute", 60), "0 dispatchers"),
        ((3, 1, "both", 60), "dispatcher_side is 'both'"),
        ((3, 1, "compute", 0), "timeout is 0"),
    ],
)
def test_a_bad_argument_of_the_service_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(*arguments)


def test_a_bad_argument_of_a_trainer_is_named(config):
    send = tf.data.Dataset.range(3).send_to_data_service
    with pytest.raises(IndexError, match="2 dispatchers, so none for rank 2"):
        send(config, 2)
    with pytest.raises(RuntimeError, match="with tf_data_service"):
        send(dataclasses.replace(config, dispatcher_side="training"), 0)
    with pytest.raises(ValueError, match="round_robin needs size"):
        send(dataclasses.replace(config, dispatchers=1), 0, reuse_dataset=True, round_robin=True)


def test_each_wait_ends_and_names_what_is_missing(config):
    def enter():
        with tf_data_service(config, 1) as address:
            return address

    client = config.compute_client()
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        there, gone = (f"127.0.0.1:{one.getsockname()[1]}" for one in (server, refusing))
        with pytest.raises(TimeoutError, match="dispatcher 1 did not join"):
            enter()
        client.register_dispatcher(1, f"grpc://{there}")
        with pytest.raises(ValueError, match="already been started"):
            client.register_dispatcher(1, f"grpc://{gone}")
        for worker in range(3):  # The first two are the other dispatcher's.
            client.register_worker_for_dispatcher(worker // 2, worker, there)
        with pytest.raises(TimeoutError, match="1 of the 2 workers of dispatcher 1 did not join"):
            enter()
        client.register_worker_for_dispatcher(1, 3, gone)
        with pytest.raises(ConnectionError, match=f"worker at {gone}"):
            enter()
        client.register_worker_for_dispatcher(1, 3, there)
        assert enter() == f"grpc://{there}"
    client.shutdown()
    client.wait_for_shutdown()
    with pytest.raises(ConnectionError, match="shut down before dispatcher 0"):
        client.wait_for_dispatcher_registration(0, 600)


def test_the_registry_serves_only_well_formed_requests_with_its_key(config):
    with pytest.raises(ConnectionError, match=r"another key.*earlier run"):
        dataclasses.replace(config, key=b"other").compute_client().shutdown()
    client = config.compute_client()
    for line in (b'["AddDispatcher", 0, 7]\n', b'["Exit"]\n', b"\xff\n", b" " * (1 << 20)):
        with client._connect() as connection, contextlib.suppress(ConnectionResetError):
            connection.sendall(line)
            assert connection.recv(1) == b""
    with pytest.raises(TimeoutError):
        client.wait_for_dispatcher_registration(0, 0)
