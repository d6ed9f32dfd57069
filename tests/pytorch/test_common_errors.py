"""Every refusal of `horovod.common` in a running job. Those of start-up have their own tests."""

import os
import threading
import types
from unittest import mock

import numpy as np
import pytest

import horovod
from horovod.common import (
    arguments,
    basics,
    collectives,
    elastic,
    process_sets,
    replicas,
)
from horovod.common.constants import ALLGATHER, Average, Sum
from horovod.common.exceptions import (
    HorovodInternalError,
    HorovodMismatchError,
    HostsUpdatedInterrupt,
)
from horovod.common.job import Job
from horovod.common.process_sets import ProcessSet, global_process_set

pytestmark = pytest.mark.on_cpu

UNBUILT = types.SimpleNamespace(trainable_weights=[], built=False, name="dense")


def make_state(kind=elastic.ObjectState, **values):
    return kind(collectives.broadcast_object, basics.rank, **values)


def compare(model):
    replicas.compare_variables(model, np.asarray, global_process_set)


REFUSALS = [
    (NotImplementedError, None, lambda: arguments.Compressor.compress(1)),
    (NotImplementedError, None, lambda: arguments.Compressor.decompress(1, None)),
    (TypeError, "compression is 'fp16'", lambda: arguments.check_compression("fp16")),
    (ValueError, "passes_per_step is 0", lambda: arguments.check_passes(0)),
    (ValueError, "passes_per_step is 1.5", lambda: arguments.check_passes(1.5)),
    (TypeError, r"a ProcessSet, not \[0\]", lambda: arguments.check_process_set([0])),
    (ValueError, "op is 'sum'", lambda: arguments.check_reduction("sum", 1)),
    (ValueError, "factor is 0; it must be above", lambda: arguments.check_reduction(Average, 0)),
    (ValueError, "needs op=Average", lambda: arguments.check_reduction(Sum, 2)),
    (ValueError, "groups must be", lambda: arguments.read_groups(-1, 0)),
    (ValueError, "groups must be", lambda: arguments.read_groups([["weight"]], 0)),
    (ValueError, "local_layers is 3", lambda: arguments.trainable_variables_of(3)),
    (ValueError, "dense has no variables yet", lambda: arguments.trainable_variables_of(UNBUILT)),
    (TypeError, "bytes, not str", lambda: collectives.run(ALLGATHER, "", None, global_process_set)),
    (ValueError, "pass only one", lambda: collectives.resolve_op(Sum, True)),
    (ValueError, "handle must be .*, not 1", lambda: collectives.poll(1)),
    (ValueError, "handle must be .*, not None", lambda: collectives.synchronize(None)),
    (TypeError, "list of variables, not int", lambda: compare(3)),
    (ValueError, "no tensors to compare", lambda: compare([])),
    (TypeError, "must be a list of ranks, not 3", lambda: ProcessSet(3)),
    (ValueError, r"is \[-1\]; ranks run from 0", lambda: ProcessSet([-1])),
    (ValueError, "no process set 9", lambda: process_sets.by_id(9)),
    (ValueError, "already registered", lambda: process_sets.add_process_set(global_process_set)),
    (TypeError, "a ProcessSet, not list", lambda: process_sets.remove_process_set([0])),
    (ValueError, "MPI is not in use", basics.mpi_threads_supported),
    (ValueError, "must not have a NUL", lambda: basics.start_timeline("a\0")),
    (NotImplementedError, None, lambda: make_state(elastic.State).save()),
    (NotImplementedError, None, lambda: make_state(elastic.State).restore()),
    (NotImplementedError, None, lambda: make_state(elastic.State).sync()),
    (ValueError, "'commit' is a method", lambda: make_state(commit=1)),
    (TypeError, "must be an elastic state, not 1", lambda: elastic.run(print)(1)),
    (AttributeError, "no attribute 'walk'", lambda: horovod.walk),
]


@pytest.mark.ranks(2)
@pytest.mark.only_on("shm")
def test_each_refusal_names_its_cause_and_the_job_goes_on():
    for kind, message, call in REFUSALS:
        with pytest.raises(kind, match=message):
            call()
    assert collectives.allgather_object(basics.rank()) == [0, 1]


@pytest.mark.ranks(2)
@pytest.mark.only_on("shm")
def test_refusals_that_depend_on_the_rank():
    rank = basics.rank()
    lock, kind = (threading.Lock(), TypeError) if rank == 0 else (None, HorovodInternalError)
    for send in (collectives.broadcast_object, collectives.allgather_object):
        with pytest.raises(kind, match="pickle"):
            send(lock)
    with pytest.raises(HorovodMismatchError, match=r"rank 1 has variable 0, float64\[2\] where"):
        compare([np.ones(1 + rank)])
    with pytest.raises(HorovodMismatchError, match="'w' of rank 1 on a differs from rank 0's"):
        compare({"w": np.full(1, rank)})
    first = process_sets.add_process_set([0])
    if rank == 1:
        with pytest.raises(ValueError, match="rank 1 is not part of"):
            first.rank()
        with (
            mock.patch.object(Job, "is_alone", True),
            pytest.raises(ValueError, match="has not joined the others yet"),
        ):
            collectives.broadcast_object(1)


@pytest.mark.ranks(2)
@pytest.mark.only_on("shm")
def test_what_an_elastic_function_lets_through():
    state = make_state()
    state.on_hosts_updated()
    with pytest.raises(HostsUpdatedInterrupt):
        state.commit()
    with pytest.raises(HorovodMismatchError, match="variable 0"):
        elastic.run(lambda _: compare([np.ones(1 + basics.rank())]))(state)
    with (
        mock.patch.dict(os.environ, HOROVOD_RENDEZVOUS=""),
        pytest.raises(RuntimeError, match="cannot work under mpirun"),
    ):
        elastic.run(print)(state)


@pytest.mark.ranks(1)
def test_a_question_after_shutdown():
    basics.shutdown()
    with pytest.raises(ValueError, match=r"call hvd\.init\(\) first"):
        basics.rank()
    basics.init(comm=range(1))
